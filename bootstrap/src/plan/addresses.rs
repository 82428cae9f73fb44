//! What must stay put when pools grow, shrink or are added: addresses, and who founded the cluster.

use std::{
    collections::{BTreeMap, HashSet},
    net::Ipv4Addr,
};

use nodekiln_profiles::{
    FileError, Name, Role,
    read::{self, Text},
};
use serde::{Deserialize, Serialize};

use super::{Network, Node};

const FORMAT: u32 = 1;

/// In a range with room, the first nine addresses are left to routers and the like.
const RESERVED: usize = 9;
const SMALLEST_PREFIX_WITH_RESERVE: u8 = 26;

/// What earlier plans of a cluster decided. It holds no secret.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Assignments {
    format: u32,
    founder: Option<Name>,
    /// Set once the cluster is known to run.
    #[serde(default)]
    pub founded: bool,
    /// By network, then by node. Nodes that have left are still here.
    #[serde(default)]
    addresses: BTreeMap<Name, BTreeMap<Name, Ipv4Addr>>,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Refusal {
    Full,
    Held { address: Ipv4Addr, by: Name },
}

impl Assignments {
    pub fn parse(text: &Text) -> Result<Self, FileError> {
        let assignments: Self = read::parse(text, FORMAT)?;
        let mut owners = BTreeMap::new();
        let networks = assignments.addresses.iter();
        for (network, (name, address)) in
            networks.flat_map(|(network, nodes)| std::iter::repeat(network).zip(nodes))
        {
            if let Some(other) = owners.insert((network, address), name) {
                return Err(text
                    .error(format!("{other} and {name} both have the address {address}"))
                    .with_hint("remove the line of the newer node, and it is given a free one"));
            }
        }
        Ok(assignments)
    }

    pub fn to_toml(&self) -> anyhow::Result<String> {
        Ok(toml::to_string(self)?)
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
        nodes: &[(&Name, Option<Ipv4Addr>)],
        reserved: &[Ipv4Addr],
    ) -> Result<Vec<Ipv4Addr>, Refusal> {
        let (range, kept) = (network.cidr, self.addresses.entry(network.name.clone()).or_default());
        let stated = || nodes.iter().filter_map(|(name, address)| Some((*name, (*address)?)));
        let asked_for: HashSet<Ipv4Addr> =
            stated().map(|(_, address)| address).chain(reserved.iter().copied()).collect();
        for (name, _) in nodes.iter().filter(|(_, stated)| stated.is_none()) {
            if let Some(address) = kept.get(name).filter(|address| asked_for.contains(address)) {
                return Err(Refusal::Held { address: *address, by: (*name).clone() });
            }
        }
        kept.retain(|_, address| range.contains(&*address) && !asked_for.contains(address));
        kept.extend(stated().map(|(name, address)| (name.clone(), address)));

        let present: HashSet<&Name> = nodes.iter().map(|(name, _)| *name).collect();
        let absent: Vec<Name> =
            kept.keys().filter(|name| !present.contains(name)).cloned().collect();
        let taken: HashSet<Ipv4Addr> = kept.values().chain(reserved).copied().collect();
        let skipped = if range.prefix_len() <= SMALLEST_PREFIX_WITH_RESERVE { RESERVED } else { 0 };
        let mut free = range.hosts().skip(skipped).filter(|address| !taken.contains(address));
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

impl Default for Assignments {
    fn default() -> Self {
        Self { format: FORMAT, founder: None, founded: false, addresses: BTreeMap::new() }
    }
}
