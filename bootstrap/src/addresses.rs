//! Gives nodes addresses that stay put when pools grow, shrink or are added.

use std::{
    collections::{BTreeMap, HashSet},
    fmt,
    net::Ipv4Addr,
};

use ipnet::Ipv4Net;
use nodekiln_profiles::{
    FileError, Name,
    read::{self, Text},
};
use serde::{Deserialize, Serialize};

const FORMAT: u32 = 1;

/// In a range with room, the first nine addresses are left to routers and the like.
const RESERVED: usize = 9;
const SMALLEST_PREFIX_WITH_RESERVE: u8 = 26;

/// The address of every node that the cluster has had. It holds no secret.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Assignments {
    format: u32,
    #[serde(default)]
    addresses: BTreeMap<Name, Ipv4Addr>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct MacAddress(pub [u8; 6]);

impl Assignments {
    pub fn parse(text: &Text) -> Result<Self, FileError> {
        let assignments: Self = read::parse(text, FORMAT)?;
        let mut owners = BTreeMap::new();
        for (name, address) in &assignments.addresses {
            if let Some(other) = owners.insert(address, name) {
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

    /// Returns an address for each of `nodes`, in order, or `None` if `range` is too small.
    ///
    /// A node that has left keeps its address in case it returns, until the range runs out.
    pub(crate) fn assign(
        &mut self,
        nodes: &[&Name],
        range: Ipv4Net,
        gateway: Ipv4Addr,
    ) -> Option<Vec<Ipv4Addr>> {
        self.addresses.retain(|_, address| range.contains(&*address) && *address != gateway);
        let present: HashSet<&Name> = nodes.iter().copied().collect();
        let taken: HashSet<Ipv4Addr> = self.addresses.values().copied().chain([gateway]).collect();
        let absent: Vec<Name> =
            self.addresses.keys().filter(|name| !present.contains(name)).cloned().collect();

        let reserved =
            if range.prefix_len() <= SMALLEST_PREFIX_WITH_RESERVE { RESERVED } else { 0 };
        let mut free = range.hosts().skip(reserved).filter(|address| !taken.contains(address));
        let mut absent = absent.iter();
        let mut address_of = |name: &&Name| {
            if let Some(address) = self.addresses.get(name) {
                return Some(*address);
            }
            let address = free.next().or_else(|| self.addresses.remove(absent.next()?))?;
            self.addresses.insert((*name).clone(), address);
            Some(address)
        };
        nodes.iter().map(&mut address_of).collect()
    }
}

impl Default for Assignments {
    fn default() -> Self {
        Self { format: FORMAT, addresses: BTreeMap::new() }
    }
}

impl MacAddress {
    /// A locally administered address that is unique wherever `address` is.
    pub(crate) fn for_address(address: Ipv4Addr) -> Self {
        let [a, b, c, d] = address.octets();
        Self([b'N', b'K', a, b, c, d])
    }
}

impl fmt::Display for MacAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0.map(|byte| format!("{byte:02x}")).join(":"))
    }
}

impl Serialize for MacAddress {
    fn serialize<S: serde::Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.collect_str(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The last byte of each node's address.
    fn assign(assignments: &mut Assignments, range: &str, nodes: &str) -> Option<Vec<u8>> {
        let names: Vec<Name> = nodes.split(' ').map(|name| name.parse().unwrap()).collect();
        let nodes: Vec<&Name> = names.iter().collect();
        let addresses = assignments.assign(&nodes, range.parse().unwrap(), [10, 0, 0, 1].into())?;
        Some(addresses.iter().map(|address| address.octets()[3]).collect())
    }

    #[test]
    fn addresses_stay_put_as_nodes_come_and_go() {
        let mut kept = Assignments::default();
        assert_eq!(assign(&mut kept, "10.0.0.0/24", "s w1 w2").unwrap(), [10, 11, 12]);
        let mut kept = Assignments::parse(&Text::new("x", &kept.to_toml().unwrap())).unwrap();
        assert_eq!(assign(&mut kept, "10.0.0.0/24", "s gpu w1").unwrap(), [10, 13, 11]);
        assert_eq!(assign(&mut kept, "10.0.0.0/24", "s w1 w2").unwrap(), [10, 11, 12]);
    }

    #[test]
    fn a_full_range_takes_back_the_addresses_of_absent_nodes() {
        let mut kept = Assignments::default();
        assert_eq!(assign(&mut kept, "10.0.0.0/29", "a b c d e").unwrap(), [2, 3, 4, 5, 6]);
        assert_eq!(assign(&mut kept, "10.0.0.0/29", "a f c d e").unwrap(), [2, 3, 4, 5, 6]);
        assert_eq!(assign(&mut kept, "10.0.0.0/29", "a b c d e f"), None);
    }

    #[test]
    fn a_merge_that_gives_two_nodes_one_address_is_refused() {
        let text = Text::new("x", "format = 1\n[addresses]\na = '10.0.0.9'\nb = '10.0.0.9'");
        assert_eq!(
            Assignments::parse(&text).unwrap_err().cause,
            "a and b both have the address 10.0.0.9"
        );
    }
}
