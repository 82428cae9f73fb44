//! What must stay put when pools grow, shrink or are added: addresses, and who founded the cluster.

use std::{
    collections::{BTreeMap, HashSet},
    net::IpAddr,
    ops::RangeInclusive,
};

use nodekiln_profiles::{Name, Role};
use serde::{Deserialize, Serialize};

use super::{Network, Node, ranges};

const FORMAT: u32 = 1;

/// In a range with room, the first nine addresses are left to routers and the like.
const RESERVED: u128 = 9;
const FEWEST_HOST_BITS_WITH_RESERVE: u8 = 6;

/// What earlier plans of a cluster decided. It holds no secret.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Assignments {
    format: u32,
    pub(crate) founder: Option<Name>,
    /// Set once the cluster is known to run.
    #[serde(default)]
    pub founded: bool,
    /// Nodes that have left are still here.
    #[serde(default)]
    pub(crate) addresses: ByNetwork<IpAddr>,
    /// Those that a change of range has taken away. If it is undone, they come back.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) former: ByNetwork<Vec<IpAddr>>,
    /// What existing hosts call the NICs that have these addresses.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub interfaces: ByNetwork<String>,
    /// What other clusters hold on shared networks, with their names.
    #[serde(skip)]
    pub neighbours: BTreeMap<IpAddr, Name>,
}

/// By network, then by node.
pub type ByNetwork<T> = BTreeMap<Name, BTreeMap<Name, T>>;

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Refusal {
    Full,
    Held { address: IpAddr, by: Name },
}

impl Assignments {
    /// Every address on `network`, those of nodes that have left too.
    pub fn on(&self, network: &Name) -> impl Iterator<Item = IpAddr> {
        self.addresses.get(network).into_iter().flat_map(BTreeMap::values).copied()
    }

    pub fn addresses(&self) -> &ByNetwork<IpAddr> {
        &self.addresses
    }

    /// Takes addresses that were decided elsewhere. Any other node that had one of them loses it.
    pub fn settle(&mut self, decided: &ByNetwork<IpAddr>) {
        for (network, nodes) in decided {
            let (own, taken) = (
                self.addresses.entry(network.clone()).or_default(),
                HashSet::<_>::from_iter(nodes.values()),
            );
            own.retain(|_, address| !taken.contains(address));
            own.extend(nodes.clone());
        }
    }

    /// For a cluster that is to be founded anew, by whichever server now comes first.
    pub fn unfound(&mut self) {
        (self.founder, self.founded) = (None, false);
    }

    /// Keeps the founder at the head of `nodes`, and says whether the cluster is known to exist.
    pub(super) fn put_founder_first(&mut self, nodes: &mut [Node]) -> bool {
        let is_founder =
            |node: &Node| node.role == Role::Server && Some(&node.name) == self.founder.as_ref();
        match nodes.iter().position(is_founder) {
            Some(index) => nodes[..=index].rotate_right(1),
            None => {
                // A founder that has left had a cluster to leave.
                self.founded |= self.founder.is_some();
                self.founder = nodes.first().map(|node| node.name.clone());
            }
        }
        self.founded
    }

    /// Returns an address for each of `nodes`, in order: the stated one, else the earlier one, else
    /// a free one. A node that has left keeps its address in case it returns, until it is needed.
    pub(super) fn assign(
        &mut self,
        network: &Network,
        nodes: &[(&Name, Option<IpAddr>)],
        reserved: &[IpAddr],
    ) -> Result<Vec<IpAddr>, Refusal> {
        let (range, kept) = (network.cidr, self.addresses.entry(network.name.clone()).or_default());
        let stated = || nodes.iter().filter_map(|(name, address)| Some((*name, (*address)?)));
        let asked_for: HashSet<IpAddr> =
            stated().map(|(_, address)| address).chain(reserved.iter().copied()).collect();
        for (name, _) in nodes.iter().filter(|(_, stated)| stated.is_none()) {
            if let Some(address) = kept.get(name).filter(|address| asked_for.contains(address)) {
                return Err(Refusal::Held { address: *address, by: (*name).clone() });
            }
        }
        let former = self.former.entry(network.name.clone()).or_default();
        for (name, address) in kept.extract_if(.., |_, it| !ranges::is_host(range, *it)) {
            former.entry(name).or_default().push(address);
        }
        let mut held = HashSet::<IpAddr>::from_iter(kept.values().copied());
        for (name, addresses) in
            former.iter_mut().filter(|(name, _)| !kept.contains_key(*name)).collect::<Vec<_>>()
        {
            let fits = |it: &IpAddr| ranges::is_host(range, *it) && held.insert(*it);
            kept.extend(
                addresses.iter().rposition(fits).map(|at| (name.clone(), addresses.remove(at))),
            );
        }
        former.retain(|_, addresses| !addresses.is_empty());
        self.former.retain(|_, nodes| !nodes.is_empty());
        kept.retain(|_, address| !asked_for.contains(address));
        kept.extend(stated().map(|(name, address)| (name.clone(), address)));

        let present: HashSet<&Name> = nodes.iter().map(|(name, _)| *name).collect();
        let absent: Vec<Name> =
            kept.keys().filter(|name| !present.contains(name)).cloned().collect();
        let foreign = self.neighbours.keys().filter(|_| network.shared);
        let taken: HashSet<IpAddr> =
            kept.values().chain(reserved).chain(foreign).copied().collect();
        let is_free = |it: &IpAddr| {
            ranges::is_host(range, *it)
                && !taken.contains(it)
                && network.twin(*it).is_none_or(|twin| !taken.contains(&twin))
        };
        let mut free = network.places().map(|place| ranges::at(range, place)).filter(is_free);
        let mut absent = absent.iter();
        let address_of = |(name, _): &(&Name, _)| {
            if let Some(address) = kept.get(*name) {
                return Ok(*address);
            }
            let address =
                free.next().or_else(|| kept.remove(absent.next()?)).ok_or(Refusal::Full)?;
            kept.insert((*name).clone(), address);
            Ok(address)
        };
        nodes.iter().map(address_of).collect()
    }
}

impl Network {
    /// The places in `cidr` that nodes' addresses are taken from.
    pub(crate) fn places(&self) -> RangeInclusive<u128> {
        let (place, last) = (|it| ranges::place(self.cidr, it), self.cidr.broadcast());
        match self.range {
            Some(it) => place(it.first)..=place(it.last),
            None if ranges::host_bits(self.cidr) >= FEWEST_HOST_BITS_WITH_RESERVE => {
                RESERVED + 1..=place(last)
            }
            None => 0..=place(last),
        }
    }
}

impl Default for Assignments {
    fn default() -> Self {
        let (addresses, former, interfaces, neighbours) = Default::default();
        Self {
            format: FORMAT,
            founder: None,
            founded: false,
            addresses,
            former,
            interfaces,
            neighbours,
        }
    }
}
