//! The cluster's networks and ranges.

use std::{net::Ipv4Addr, ops::RangeInclusive};

use ipnet::Ipv4Net;
use nodekiln_profiles::{
    Name, Spanned,
    cluster::{self, Bond, Cidr, Host, MacAddress},
    read,
};
use serde::Serialize;

use super::{Check, Plan, span};

const CLUSTER: Name = Name::known("cluster");
const DEFAULT_CIDR: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(10, 20, 0, 0), 24);

/// Interfaces are named after their network, and Linux allows them 15 characters.
const LONGEST_NAME: usize = 13;
/// Kubernetes gives each node a pod range of this prefix length.
const NODE_POD_PREFIX: u8 = 24;
/// The API server takes at most 20 host bits, and cluster DNS needs the tenth address.
const SERVICE_PREFIXES: RangeInclusive<u8> = 12..=28;

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Network {
    pub name: Name,
    pub cidr: Ipv4Net,
    /// Kubernetes needs a default route even where nothing answers, so the cluster network always
    /// has one.
    pub gateway: Option<Ipv4Addr>,
    pub dns: Vec<Ipv4Addr>,
    pub search: Vec<Host>,
    pub ntp: Vec<Host>,
    pub mtu: Option<u16>,
    pub vlan: Option<u16>,
    /// The network whose link carries this one's VLAN.
    pub on: Option<Name>,
    pub bond: Option<Bond>,
}

/// A node's place on a network.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Nic {
    pub network: Name,
    pub address: Ipv4Addr,
    /// One for each of the network's [links](Network::links).
    pub macs: Vec<MacAddress>,
}

impl Network {
    /// The interface that holds a node's address. It has this name whatever the hardware.
    pub(crate) fn interface(&self) -> String {
        format!("{}0", self.name)
    }

    /// How many cables a node has for this network.
    pub(crate) fn links(&self) -> u8 {
        if self.on.is_some() { 0 } else { self.bond.map_or(1, |bond| bond.links) }
    }
}

pub(super) fn range_or(stated: &Option<Spanned<Cidr>>, default: Ipv4Net) -> Ipv4Net {
    stated.as_ref().map_or(default, |range| range.get_ref().0)
}

/// The cluster network, then the others by name.
pub(super) fn expand(check: &mut Check) -> Vec<Network> {
    let stated = &check.spec().networks;
    let cluster = stated.get(&CLUSTER).map(|network| network.get_ref().clone()).unwrap_or_default();
    let mut networks = vec![network(check, &CLUSTER, &cluster)];
    for (name, other) in stated.iter().filter(|(name, _)| **name != CLUSTER) {
        if other.get_ref().cidr.is_none() {
            check.fail(
                other.span(),
                format!("network `{name}` has no `cidr`"),
                "add `cidr = \"…\"`",
            );
            continue;
        }
        if name.as_str().len() > LONGEST_NAME {
            let hint = format!("use at most {LONGEST_NAME} characters");
            check.fail(other.span(), format!("`{name}` is too long to name an interface"), hint);
        }
        networks.push(network(check, name, other.get_ref()));
    }
    networks
}

fn network(check: &mut Check, name: &Name, stated: &cluster::Network) -> Network {
    let cidr = range_or(&stated.cidr, DEFAULT_CIDR);
    let gateway = stated.gateway.as_ref().map(|gateway| gateway.get_ref().0);
    if let Some(gateway) = gateway.filter(|gateway| !cidr.contains(gateway)) {
        let cause = format!("the gateway {gateway} is outside {cidr}");
        check.fail(span(&stated.gateway), cause, "give an address on this network");
    }
    let mut within = |key, value: Option<u16>, at, range: RangeInclusive<u16>| {
        if let Some(value) = value.filter(|value| !range.contains(value)) {
            let hint = format!("use {} to {}", range.start(), range.end());
            check.fail(at, format!("`{key}` cannot be {value}"), hint);
        }
        value
    };
    let value = |stated: &Option<Spanned<u16>>| stated.as_ref().map(|value| *value.get_ref());
    let bond = stated.bond.as_ref().map(|bond| *bond.get_ref());
    within("links", bond.map(|bond| bond.links.into()), span(&stated.bond), 2..=8);
    let network = Network {
        name: name.clone(),
        cidr,
        gateway: gateway.or(cidr.hosts().next().filter(|_| *name == CLUSTER)),
        dns: stated.dns.iter().map(|address| address.0).collect(),
        search: stated.search.clone(),
        ntp: stated.ntp.clone(),
        mtu: within("mtu", value(&stated.mtu), span(&stated.mtu), 1280..=9216),
        vlan: within("vlan", value(&stated.vlan), span(&stated.vlan), 1..=4094),
        on: stated.on.as_ref().map(|on| on.get_ref().clone()),
        bond,
    };
    if let Some(on) = &stated.on {
        check_carrier(check, &network, on);
    }
    network
}

fn check_carrier(check: &mut Check, network: &Network, on: &Spanned<Name>) {
    let networks = &check.spec().networks;
    let carrier = networks.get(on.get_ref()).map(Spanned::get_ref);
    let mtu = |mtu: Option<u16>| mtu.unwrap_or(1500);
    let carrier_mtu =
        mtu(carrier.and_then(|carrier| carrier.mtu.as_ref()).map(|mtu| *mtu.get_ref()));
    if carrier.is_none() && *on.get_ref() != CLUSTER {
        let hint = read::suggestion(
            on.get_ref().as_str(),
            &Vec::from_iter(networks.keys().map(Name::as_str)),
        );
        check.fail(on.span(), format!("there is no network `{on}`"), hint);
    } else if carrier.is_some_and(|carrier| carrier.on.is_some()) {
        check.fail(
            on.span(),
            format!("`{on}` has no link of its own"),
            "name a network without `on`",
        );
    } else if network.vlan.is_none() || network.bond.is_some() {
        let hint = "give this network a `vlan`, and leave any `bond` to the one that carries it";
        check.fail(on.span(), "only a VLAN can ride on another network's link", hint);
    } else if network.mtu.is_some_and(|mtu| mtu > carrier_mtu) {
        let cause = format!("this VLAN's MTU is above the {carrier_mtu} of `{on}`");
        check.fail(on.span(), cause, format!("raise `mtu` on `{on}` too"));
    }
}

pub(super) fn check_ranges(check: &mut Check, plan: &Plan) {
    let spec = check.spec();
    let of_network = |network: &Network| {
        let at = spec.networks.get(&network.name).and_then(|stated| span(&stated.get_ref().cidr));
        (format!("networks.{}.cidr", network.name), network.cidr, at)
    };
    let mut ranges: Vec<_> = plan.networks.iter().map(of_network).collect();
    ranges.push(("pod_cidr".into(), plan.pod_cidr, span(&spec.pod_cidr)));
    ranges.push(("service_cidr".into(), plan.service_cidr, span(&spec.service_cidr)));
    for (index, (key, range, at)) in ranges.iter().enumerate() {
        for (other_key, other, other_at) in &ranges[..index] {
            if range.contains(other) || other.contains(range) {
                let cause = format!("`{key}` {range} overlaps `{other_key}` {other}");
                check.fail(at.clone().or(other_at.clone()), cause, "move one of the two ranges");
            }
        }
    }
    let (pods, nodes) = (plan.pod_cidr, plan.nodes.len());
    if NODE_POD_PREFIX.checked_sub(pods.prefix_len()).is_none_or(|bits| nodes > 1 << bits) {
        let cause = format!("{pods} has no room for a /{NODE_POD_PREFIX} on each of {nodes} nodes");
        check.fail(span(&spec.pod_cidr), cause, "widen `pod_cidr`");
    }
    if !SERVICE_PREFIXES.contains(&plan.service_cidr.prefix_len()) {
        let cause = format!("{} is not a size that Kubernetes takes", plan.service_cidr);
        let (widest, narrowest) = SERVICE_PREFIXES.into_inner();
        check.fail(span(&spec.service_cidr), cause, format!("use /{widest} to /{narrowest}"));
    }
}
