//! What follows from a platform's making the nodes.

use nodekiln_profiles::{
    Name, Spanned,
    cluster::{CloudStack, Host, MacAddress, Platform, Proxmox},
    read,
};
use serde::Serialize;

use super::{Check, Network, Node, Plan, ranges, span};
use crate::firewall::{Party, Protocol, Rule};

/// A NIC of a VM on Proxmox.
#[derive(Debug, Serialize)]
pub struct Cable {
    pub mac: MacAddress,
    pub bridge: String,
    pub vlan: Option<u16>,
    pub mtu: Option<u16>,
}

/// A port of a cluster's public address.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Balanced {
    pub port: u16,
    pub to: Party,
    pub from: Party,
}

impl Plan {
    pub fn cables(&self, proxmox: &Proxmox, node: &Node) -> Vec<Cable> {
        let cable = |network: &Network, mac: &MacAddress| {
            let stated = proxmox.networks.get(&network.name);
            let cabled = self.networks().iter().filter(|it| it.links() > 0);
            let usual =
                || format!("vmbr{}", cabled.take_while(|it| it.name != network.name).count());
            Cable {
                mac: *mac,
                bridge: stated
                    .and_then(|it| it.bridge.as_ref())
                    .map_or_else(usual, ToString::to_string),
                vlan: stated.and_then(|it| Some(*it.vlan.as_ref()?.get_ref())),
                mtu: network.mtu,
            }
        };
        self.attachments(node)
            .flat_map(|(network, nic)| nic.macs.iter().map(move |mac| cable(network, mac)))
            .collect()
    }

    /// The API's ports and the ingress's. Nodes come to them only through `api.address`.
    pub fn balanced(&self) -> Vec<Balanced> {
        let is_ours = self.api_address.is_some() && !self.kube_vip;
        let counts = |it: &&Rule| match (it.from, it.to, it.protocol) {
            (Party::Clients, Party::Servers, Protocol::Tcp) => true,
            (Party::Nodes, Party::Servers, Protocol::Tcp) => is_ours,
            (Party::Clients, Party::Nodes, Protocol::Tcp) => [80, 443].contains(&it.first_port),
            _ => false,
        };
        self.firewall
            .iter()
            .filter(counts)
            .map(|it| Balanced { port: it.first_port, to: it.to, from: it.from })
            .collect()
    }
}

pub(super) fn check(check: &mut Check, plan: &Plan) {
    let spec = check.spec();
    for (name, network) in &spec.networks {
        let network = network.get_ref();
        if network.netbox.is_some() && network.cidr.is_none() {
            check.fail(
                span(&network.netbox),
                format!("network `{name}` has no `cidr` to look for in NetBox"),
                "give the prefix as `cidr`",
            );
        }
    }
    let Some(provider) = &spec.provider else { return };
    let named = Vec::from_iter(
        [span(&provider.ssh), span(&provider.proxmox), span(&provider.cloudstack)]
            .into_iter()
            .flatten(),
    );
    if named.len() != 1 {
        let hint = "give one of `[provider.ssh]`, `[provider.proxmox]` and `[provider.cloudstack]`";
        return check.fail(
            named.last().cloned(),
            format!("the file names {} providers", named.len()),
            hint,
        );
    }
    match spec.platform() {
        Some(Platform::Proxmox(it)) => check_proxmox(check, plan, it),
        Some(Platform::CloudStack(it)) => check_cloudstack(check, plan, it),
        None => {}
    }
}

fn check_proxmox(check: &mut Check, plan: &Plan, proxmox: &Proxmox) {
    check_names(check, plan, proxmox.networks.keys(), proxmox.pools.keys());
    if proxmox.ca.is_some() && proxmox.fingerprint.is_some() {
        check.fail(span(&proxmox.fingerprint), "both `ca` and `fingerprint` are given", "keep one");
    }
    for (name, port) in &proxmox.networks {
        let network = plan.networks().iter().find(|it| it.name == *name.get_ref());
        let Some((vlan, network)) = port.vlan.as_ref().zip(network) else { continue };
        if !(1..=4094).contains(vlan.get_ref()) {
            check.fail(vlan.span(), format!("`vlan` cannot be {vlan}"), "use 1 to 4094");
        } else if network.vlan.is_some() {
            check.fail(
                vlan.span(),
                format!("both the bridge and the nodes would tag `{name}`"),
                "keep one `vlan`",
            );
        }
    }
}

fn check_cloudstack(check: &mut Check, plan: &Plan, cloud: &CloudStack) {
    check_names(check, plan, cloud.networks.keys(), cloud.pools.keys());
    for network in plan
        .networks()
        .iter()
        .filter(|it| it.vlan.is_some() || it.bond.is_some() || ranges::is_v6(it.cidr))
    {
        let at = check.spec().networks.get(&network.name).map(Spanned::span);
        let hint = "give it an IPv4 `cidr`, and neither `vlan` nor `bond`: the cloud has those";
        check.fail(
            at,
            format!("a VM on CloudStack cannot have network `{}` as it is", network.name),
            hint,
        );
    }
    let Some(public) = &cloud.public_address else { return };
    if cloud.clients.is_empty() {
        check.fail(
            public.span(),
            "nobody is let in at `public_address`",
            "list their ranges in `clients`",
        );
    } else if plan
        .api_names()
        .all(|it| matches!(it, Host::Address(other) if *other != public.get_ref().0))
    {
        check.warn(
            public.span(),
            format!("the API's certificate lacks {public}"),
            "give it as `api.address`, or in `tls_names`",
        );
    }
}

fn check_names<'a>(
    check: &mut Check,
    plan: &Plan,
    networks: impl Iterator<Item = &'a Spanned<Name>>,
    pools: impl Iterator<Item = &'a Spanned<Name>>,
) {
    let known_networks = Vec::from_iter(plan.networks().iter().map(|it| it.name.as_str()));
    let known_pools = Vec::from_iter(plan.spec.pools.keys().map(Name::as_str));
    let all = networks
        .map(|it| ("network", it, &known_networks))
        .chain(pools.map(|it| ("pool", it, &known_pools)));
    for (what, name, known) in
        all.filter(|(_, name, known)| !known.contains(&name.get_ref().as_str()))
    {
        check.fail(
            name.span(),
            format!("there is no {what} `{name}`"),
            read::suggestion(name.get_ref().as_str(), known),
        );
    }
}

#[cfg(test)]
mod tests {
    use crate::testing::{Fixture, SMALL};

    #[test]
    fn a_provider_that_does_not_fit_the_cluster_is_refused_with_its_line() {
        for (keys, line, cause) in [
            ("provider.proxmox = {}\nprovider.cloudstack = {}", 2, "the file names 2 providers"),
            ("provider.proxmox.pools.wrok.gpus = ['a']", 1, "there is no pool `wrok`"),
            ("\nprovider.cloudstack.networks.storage = 'a'", 2, "there is no network `storage`"),
            (
                "networks.cluster.vlan = 7\nprovider.proxmox.networks.cluster.vlan = 7",
                2,
                "both the bridge and the nodes would tag `cluster`",
            ),
            (
                "networks.cluster.vlan = 7\nprovider.cloudstack = {}",
                1,
                "a VM on CloudStack cannot have network `cluster` as it is",
            ),
            (
                "provider.cloudstack.public_address = '203.0.113.7'",
                1,
                "nobody is let in at `public_address`",
            ),
            (
                "networks.cluster.netbox = { url = 'https://a', token.env = 'T' }",
                1,
                "network `cluster` has no `cidr` to look for in NetBox",
            ),
        ] {
            let errors =
                Fixture::try_new("k3s", &format!("{keys}\n{SMALL}"), &mut Default::default())
                    .err()
                    .unwrap()
                    .0;
            assert_eq!(
                Vec::from_iter(errors.iter().map(|it| (it.line, it.cause.as_str()))),
                [(Some(line), cause)]
            );
        }
    }
}
