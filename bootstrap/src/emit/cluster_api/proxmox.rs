//! The objects of Cluster API's provider for Proxmox.

use std::{collections::BTreeSet, net::IpAddr};

use ipnet::IpNet;
use nodekiln_profiles::cluster::Proxmox;
use serde_json::{Value, json};

use super::{Handoff, Infrastructure, endpoint, namespace};
use crate::{Network, Node, Plan, plan::ranges};

impl Infrastructure for Proxmox {
    fn kind(&self) -> (&'static str, &'static str) {
        ("Proxmox", "v1alpha2")
    }

    fn provider_id(&self) -> &'static str {
        "proxmox://{{ ds.meta_data.instance_id }}"
    }

    fn cluster(&self, plan: &Plan, out: &mut Handoff) -> Value {
        let network = plan.cluster_network();
        let mut dns = Vec::from_iter(network.dns.iter().map(ToString::to_string));
        dns.extend(
            dns.is_empty().then(|| out.or_placeholder(None::<&str>, "networks.cluster.dns")),
        );
        let credentials = plan.spec.cluster_api.credentials.as_ref();
        let mut spec = json!({
            "controlPlaneEndpoint": endpoint(out.or_placeholder(plan.api_address.as_ref(), "api.address")),
            "allowedNodes": self.hosts,
            "dnsServers": dns,
            "credentialsRef": credentials.map(|name| json!({"name": name, "namespace": namespace(plan)})),
        });
        for (range, gateway) in network.cidrs().zip([network.gateway, network.gateway6]) {
            spec[if ranges::is_v6(range) { "ipv6Config" } else { "ipv4Config" }] = json!({
                "addresses": pool(plan, network, range, gateway),
                "prefix": range.prefix_len(),
                "gateway": out.or_placeholder(gateway, "networks.cluster.gateway"),
            });
        }
        spec
    }

    fn machine(&self, plan: &Plan, node: &Node, image: &str, out: &mut Handoff) -> Value {
        if node.data_disk.is_some() || !self.gpus_of(&node.pool).is_empty() {
            out.warn(
                format!("the provider gives the pool `{}` no data disk and no GPU", node.pool),
                "add them to its VM template",
            );
        }
        out.warn(
            format!("machines are cloned from the VM template with the tag `{image}`"),
            "make one from the image, on scsi0 and with ide0 free",
        );
        let cables = plan.cables(self, node);
        let device = |(at, (network, nic)): (usize, (&Network, &crate::Nic))| {
            let carrier = network.on.as_ref().and_then(|it| node.nic(it)).unwrap_or(nic);
            let cable = cables.iter().find(|it| carrier.macs.contains(&it.mac));
            let mut device = json!({
                "name": format!("net{at}"),
                "bridge": cable.map(|it| &it.bridge),
                "vlan": network.vlan.or(cable.and_then(|it| it.vlan)),
                "mtu": network.mtu,
                "routes": network.routes,
            });
            if at > 0 {
                let name = format!("{}-{}", plan.name, network.name);
                out.warn(
                    format!(
                        "network `{}` takes its addresses from the InClusterIPPool `{name}`",
                        network.name
                    ),
                    format!("make it, within {}", network.cidr),
                );
                device["ipPoolRef"] = json!([{"apiGroup": "ipam.cluster.x-k8s.io", "kind": "InClusterIPPool", "name": name}]);
            }
            device
        };
        json!({
            "templateSelector": {"matchTags": [image]},
            "allowedNodes": self.hosts_of(&node.pool),
            "full": true,
            "storage": self.storage_of(&node.pool),
            "pool": self.resource_pool,
            "tags": self.tags,
            "numSockets": 1,
            "numCores": node.cpus,
            "memoryMiB": node.memory.as_mib().next_multiple_of(8),
            "disks": {"bootVolume": {"disk": "scsi0", "sizeGb": node.disk.as_gib().max(5)}},
            "network": {"networkDevices": Vec::from_iter(plan.attachments(node).enumerate().map(device))},
            // Both ask QEMU's guest agent, which an image has only if its profile adds it.
            "checks": {"skipCloudInitStatus": true, "skipQemuGuestAgent": true},
        })
    }
}

/// The addresses that nodes would get, in runs around the gateway and the API's.
fn pool(plan: &Plan, network: &Network, range: IpNet, gateway: Option<IpAddr>) -> Vec<String> {
    let others = plan.api_ip().into_iter().chain(gateway);
    let taken = BTreeSet::from_iter(
        others.filter(|it| range.contains(it)).map(|it| ranges::place(range, it)),
    );
    let places = network.places();
    let (mut first, end) = (
        *places.start().max(&1),
        (*places.end()).min(ranges::place(network.cidr, network.cidr.broadcast()) - 1) + 1,
    );
    let mut runs = Vec::new();
    for stop in taken.range(first..end.max(first)).copied().chain([end]) {
        runs.extend(
            (first < stop)
                .then(|| format!("{}-{}", ranges::at(range, first), ranges::at(range, stop - 1))),
        );
        first = stop + 1;
    }
    runs
}
