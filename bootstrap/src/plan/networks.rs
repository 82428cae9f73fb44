//! The cluster's networks.

use std::{
    net::IpAddr,
    ops::{Range, RangeInclusive},
};

use ipnet::IpNet;
use nodekiln_profiles::{
    Name, Spanned,
    cluster::{self, Address, AddressRange, Bond, Host, MacAddress, Route},
    read,
};
use serde::Serialize;

use super::{Check, ranges, span};

const CLUSTER: Name = Name::known("cluster");
const DEFAULT_CIDR: IpNet = ranges::v4([10, 20], 24);

/// Interfaces are named after their network, and Linux allows them 15 characters.
const LONGEST_NAME: usize = 13;

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Network {
    pub name: Name,
    pub cidr: IpNet,
    /// Kubernetes needs a default route even where nothing answers, so the cluster network always
    /// has one.
    pub gateway: Option<IpAddr>,
    pub dns: Vec<IpAddr>,
    pub search: Vec<Host>,
    pub ntp: Vec<Host>,
    pub mtu: Option<u16>,
    pub vlan: Option<u16>,
    /// The network whose link carries this one's VLAN.
    pub on: Option<Name>,
    pub bond: Option<Bond>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cidr6: Option<IpNet>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gateway6: Option<IpAddr>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub dhcp: bool,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub routes: Vec<Route>,
    /// These two only decide which address a new node gets.
    #[serde(skip)]
    pub range: Option<AddressRange>,
    #[serde(skip)]
    pub shared: bool,
}

/// A node's place on a network.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Nic {
    pub network: Name,
    pub address: IpAddr,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub address6: Option<IpAddr>,
    /// One for each of the network's [links](Network::links).
    pub macs: Vec<MacAddress>,
}

impl Nic {
    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        [self.address].into_iter().chain(self.address6)
    }
}

impl Network {
    pub(crate) fn cidrs(&self) -> impl Iterator<Item = IpNet> {
        [self.cidr].into_iter().chain(self.cidr6)
    }

    /// The address in `cidr6` that goes with one in `cidr`.
    pub(super) fn twin(&self, address: IpAddr) -> Option<IpAddr> {
        Some(ranges::at(self.cidr6?, ranges::place(self.cidr, address)))
    }

    /// The interface that holds a node's address. It has this name whatever the hardware.
    pub(crate) fn interface(&self) -> String {
        format!("{}0", self.name)
    }

    /// How many cables a node has for this network.
    pub(crate) fn links(&self) -> u8 {
        if self.on.is_some() { 0 } else { self.bond.map_or(1, |bond| bond.links) }
    }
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
    let (cidr, cidr6) =
        (ranges::stated(&stated.cidr).unwrap_or(DEFAULT_CIDR), ranges::stated(&stated.cidr6));
    let mut gateway =
        |stated: &Option<Spanned<Address>>, range: Option<IpNet>, is_implied: bool| {
            let Some(stated) = stated else {
                let first = |range: IpNet| range.hosts().find(|it| ranges::is_host(range, *it));
                return range.and_then(first).filter(|_| is_implied);
            };
            check_router(check, "the gateway", stated.get_ref().0, range, stated.span());
            Some(stated.get_ref().0)
        };
    let (gateway, gateway6) = (
        gateway(&stated.gateway, Some(cidr), *name == CLUSTER && !stated.dhcp),
        gateway(&stated.gateway6, cidr6, *name == CLUSTER),
    );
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
        gateway,
        cidr6,
        gateway6,
        dhcp: stated.dhcp,
        routes: stated.routes.iter().map(|route| *route.get_ref()).collect(),
        range: stated.range.as_ref().map(|range| *range.get_ref()),
        shared: stated.shared,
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
    check_addressing(check, &network, stated);
    network
}

fn check_addressing(check: &mut Check, network: &Network, stated: &cluster::Network) {
    let cidr = network.cidr;
    if let Some(range) =
        network.range.filter(|it| !cidr.contains(&it.first) || !cidr.contains(&it.last))
    {
        check.fail(
            span(&stated.range),
            format!("{range} is not within {cidr}"),
            "narrow it, or change `cidr`",
        );
    }
    if ranges::is_v6(cidr) && (network.dhcp || network.cidr6.is_some()) {
        check.fail(span(&stated.cidr), "`dhcp` and `cidr6` need an IPv4 `cidr`", "remove them");
    } else if network.cidr6.is_some_and(|it| ranges::host_bits(it) < ranges::host_bits(cidr)) {
        check.fail(
            span(&stated.cidr6),
            format!("`cidr6` has fewer addresses than {cidr}"),
            "use a /64",
        );
    }
    for route in &stated.routes {
        let Route { to, via, .. } = *route.get_ref();
        let range = network.cidrs().find(|range| ranges::is_v6(*range) == ranges::is_v6(to.0));
        check_router(check, "the router", via.0, range, route.span());
    }
}

fn check_router(
    check: &mut Check,
    what: &str,
    router: IpAddr,
    range: Option<IpNet>,
    at: Range<usize>,
) {
    let hint = "give an address on this network";
    let is_link_local = matches!(router, IpAddr::V6(it) if it.is_unicast_link_local());
    match range {
        None => {
            check.fail(at, format!("this network has no range for {what} {router}"), "add `cidr6`")
        }
        Some(range) if is_link_local && ranges::is_v6(range) => {}
        Some(range) if !range.contains(&router) => {
            check.fail(at, format!("{what} {router} is outside {range}"), hint);
        }
        Some(range) if !ranges::is_v6(range) && !ranges::is_host(range, router) => {
            check.refuse(at, format!("{what} {router} is not a host's address in {range}"), hint);
        }
        Some(_) => {}
    }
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
