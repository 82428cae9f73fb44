//! A node's `network-config`, in version 2 of cloud-init's format.

use ipnet::IpNet;
use serde_json::{Value, json};

use crate::{Network, Node, Plan};

/// The cluster network's default route may lead nowhere, so any other wins over it.
const CLUSTER_METRIC: usize = 2000;
const OTHER_METRIC: usize = 1000;

/// `on_link` become routes of the cluster network's interface.
pub(crate) fn config(plan: &Plan, node: &Node, on_link: &[IpNet]) -> Value {
    let mut cluster_routes =
        Vec::from_iter(on_link.iter().map(|to| json!({"to": to, "scope": "link"})));
    let mut config = json!({"version": 2});
    for (index, (network, nic)) in plan.attachments(node).enumerate() {
        let mut add = |section: &str, name: &str, mut device: Value| {
            if let Some(mtu) = network.mtu {
                device["mtu"] = json!(mtu);
            }
            config[section][name] = device;
        };
        let (interface, link) = (network.interface(), untagged(network));
        let (section, name) = match network.bond {
            Some(bond) => {
                let members: Vec<String> =
                    (1..=nic.macs.len()).map(|n| format!("{}-{n}", network.name)).collect();
                for (member, mac) in members.iter().zip(&nic.macs) {
                    add(
                        "ethernets",
                        member,
                        json!({"match": {"macaddress": mac}, "set-name": member}),
                    );
                }
                let parameters = json!({"mode": bond.mode, "mii-monitor-interval": 100});
                add("bonds", &link, json!({"interfaces": members, "parameters": parameters}));
                ("bonds", &link)
            }
            None => {
                for mac in &nic.macs {
                    add(
                        "ethernets",
                        &link,
                        json!({"match": {"macaddress": mac}, "set-name": link}),
                    );
                }
                ("ethernets", &link)
            }
        };
        let (section, name) = match network.vlan {
            Some(id) => {
                let carrier =
                    plan.networks().iter().find(|other| Some(&other.name) == network.on.as_ref());
                add(
                    "vlans",
                    &interface,
                    json!({"id": id, "link": carrier.map_or(link.clone(), untagged)}),
                );
                ("vlans", &interface)
            }
            None => (section, name),
        };

        let device = &mut config[section][name];
        let fixed = nic.addresses().zip(network.cidrs()).skip(network.dhcp.into());
        let fixed = Vec::from_iter(fixed.map(|(it, range)| format!("{it}/{}", range.prefix_len())));
        if !fixed.is_empty() {
            device["addresses"] = json!(fixed);
        }
        let metric = if index == 0 { CLUSTER_METRIC } else { OTHER_METRIC + index };
        let mut routes = std::mem::take(&mut cluster_routes);
        if network.dhcp {
            device["dhcp4"] = json!(true);
            device["dhcp4-overrides"] = json!({"route-metric": metric});
        }
        routes.extend(network.gateway.into_iter().chain(network.gateway6).map(|via| {
            let everywhere = if via.is_ipv6() { "::/0" } else { "0.0.0.0/0" };
            json!({"to": everywhere, "via": via, "metric": metric})
        }));
        routes.extend(network.routes.iter().map(|route| json!(route)));
        if !routes.is_empty() {
            device["routes"] = json!(routes);
        }
        if !network.dns.is_empty() {
            device["nameservers"]["addresses"] = json!(network.dns);
        }
        if !network.search.is_empty() {
            device["nameservers"]["search"] = json!(network.search);
        }
    }
    config
}

/// The NIC or bond that the network's frames leave by.
fn untagged(network: &Network) -> String {
    match network.vlan {
        Some(_) => format!("{}-0", network.name),
        None => network.interface(),
    }
}
