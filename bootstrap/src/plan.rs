//! Checks what a cluster file means, and expands it into nodes.

use std::{net::Ipv4Addr, ops::Range};

use ipnet::Ipv4Net;
use nodekiln_profiles::{
    ByteSize, ClusterFile, FileError, FileErrors, Name, Role,
    cluster::{Cidr, Pool},
};
use serde::Serialize;
use toml::Spanned;

use crate::{Assignments, MacAddress};

const DEFAULT_CIDR: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(10, 20, 0, 0), 24);
const DEFAULT_POD_CIDR: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(10, 42, 0, 0), 16);
const DEFAULT_SERVICE_CIDR: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(10, 43, 0, 0), 16);

/// Kubernetes gives each node a pod range of this prefix length.
const NODE_POD_PREFIX: u8 = 24;
/// The API server takes at most 20 host bits, and cluster DNS needs the tenth address.
const SERVICE_PREFIXES: std::ops::RangeInclusive<u8> = 12..=28;
const DNS_OFFSET: u32 = 10;

const DEFAULT_DISK: ByteSize = ByteSize::gib(16);
const SMALLEST_DISK: ByteSize = ByteSize::gib(6);

/// A cluster file's expansion.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Plan {
    pub name: Name,
    pub network: Network,
    pub pod_cidr: Ipv4Net,
    pub service_cidr: Ipv4Net,
    pub ssh_keys: Vec<String>,
    /// Servers first. There is at least one.
    nodes: Vec<Node>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Network {
    pub cidr: Ipv4Net,
    /// Kubernetes needs a default route even where nothing answers, so there always is one.
    pub gateway: Ipv4Addr,
    pub dns: Vec<Ipv4Addr>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Node {
    pub name: Name,
    pub pool: Name,
    pub role: Role,
    pub address: Ipv4Addr,
    pub mac: MacAddress,
    pub cpus: u16,
    pub memory: ByteSize,
    pub disk: ByteSize,
}

impl Plan {
    /// Reports every problem at once. On success, `assignments` has gained the new nodes.
    pub fn new(file: &ClusterFile, assignments: &mut Assignments) -> Result<Self, FileErrors> {
        let mut check = Check { file, errors: Vec::new() };
        let spec = &file.spec;
        let stated = &spec.networks.cluster;
        let cidr = range_or(&stated.cidr, DEFAULT_CIDR);
        let gateway = stated.gateway.as_ref().map(|gateway| gateway.get_ref().0);
        let mut plan = Self {
            name: spec.name.clone(),
            network: Network {
                cidr,
                gateway: gateway.or(cidr.hosts().next()).unwrap_or(cidr.addr()),
                dns: stated.dns.iter().map(|address| address.0).collect(),
            },
            pod_cidr: range_or(&spec.pod_cidr, DEFAULT_POD_CIDR),
            service_cidr: range_or(&spec.service_cidr, DEFAULT_SERVICE_CIDR),
            ssh_keys: spec.ssh_keys.iter().map(|key| check.ssh_key(key)).collect(),
            nodes: spec.pools.iter().flat_map(|(name, pool)| check.pool(name, pool)).collect(),
        };
        plan.nodes.sort_by_key(|node| node.role);
        if plan.servers().next().is_none() {
            let hint = "add a pool with `role = \"server\"` and a count of at least 1";
            check.fail(None, "the cluster has no server".into(), hint);
        }
        check.ranges(&plan);

        let mut updated = assignments.clone();
        let names: Vec<&Name> = plan.nodes.iter().map(|node| &node.name).collect();
        let addresses = updated.assign(&names, cidr, plan.network.gateway).unwrap_or_else(|| {
            let cause = format!("{cidr} has no room for {} nodes", names.len());
            check.fail(span(&stated.cidr), cause, "widen `networks.cluster.cidr`");
            Vec::new()
        });
        for (node, address) in plan.nodes.iter_mut().zip(addresses) {
            (node.address, node.mac) = (address, MacAddress::for_address(address));
        }
        if !check.errors.is_empty() {
            check.errors.sort_by_key(|error| error.line);
            return Err(FileErrors(check.errors));
        }
        *assignments = updated;
        Ok(plan)
    }

    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    pub fn servers(&self) -> impl Iterator<Item = &Node> {
        self.nodes.iter().take_while(|node| node.role == Role::Server)
    }

    pub fn agents(&self) -> impl Iterator<Item = &Node> {
        self.nodes.iter().filter(|node| node.role == Role::Agent)
    }

    /// The server that founds the cluster, and that the others join.
    pub fn first_server(&self) -> &Node {
        &self.nodes[0]
    }

    pub(crate) fn cluster_dns(&self) -> Ipv4Addr {
        Ipv4Addr::from_bits(self.service_cidr.addr().to_bits() + DNS_OFFSET)
    }
}

fn range_or(stated: &Option<Spanned<Cidr>>, default: Ipv4Net) -> Ipv4Net {
    stated.as_ref().map_or(default, |range| range.get_ref().0)
}

fn span<T>(value: &Option<Spanned<T>>) -> Option<Range<usize>> {
    value.as_ref().map(Spanned::span)
}

/// Collects the problems of one file.
struct Check<'a> {
    file: &'a ClusterFile,
    errors: Vec<FileError>,
}

impl Check<'_> {
    fn fail(&mut self, span: Option<Range<usize>>, cause: String, hint: impl Into<String>) {
        let error = match span {
            Some(span) => self.file.text.error_at(span, cause),
            None => self.file.text.error(cause),
        };
        self.errors.push(error.with_hint(hint));
    }

    /// The pool's nodes, as yet without addresses.
    fn pool(&mut self, name: &Name, pool: &Spanned<Pool>) -> Vec<Node> {
        let Pool { role, count, cpus, memory, disk } = pool.get_ref();
        let (least_cpus, least_memory, default_memory) = match role {
            Role::Server => (2, ByteSize::gib(2), ByteSize::gib(3)),
            Role::Agent => (1, ByteSize::gib(1), ByteSize::gib(2)),
        };
        let cpus = self.at_least(cpus, "cpus", least_cpus).unwrap_or(least_cpus);
        let memory = self.at_least(memory, "memory", least_memory).unwrap_or(default_memory);
        let disk = self.at_least(disk, "disk", SMALLEST_DISK).unwrap_or(DEFAULT_DISK);
        let node = |number| {
            let address = Ipv4Addr::UNSPECIFIED;
            format!("{}-{name}-{number}", self.file.spec.name).parse().map(|node_name| Node {
                name: node_name,
                pool: name.clone(),
                role: *role,
                address,
                mac: MacAddress::for_address(address),
                cpus,
                memory,
                disk,
            })
        };
        (1..=*count).map(node).collect::<Result<_, _>>().unwrap_or_else(|error| {
            self.fail(Some(pool.span()), error.to_string(), "shorten the cluster's or pool's name");
            Vec::new()
        })
    }

    fn at_least<T>(&mut self, value: &Option<Spanned<T>>, key: &str, least: T) -> Option<T>
    where
        T: Copy + Ord + std::fmt::Display,
    {
        let stated = *value.as_ref()?.get_ref();
        if stated < least {
            let cause = format!("`{key}` is {stated}, too little for this node");
            self.fail(span(value), cause, format!("raise it to at least {least}"));
        }
        Some(stated)
    }

    fn ssh_key(&mut self, key: &Spanned<String>) -> String {
        let text = key.get_ref().trim();
        // Only the outline is checked, since sshd knows more key types than we could list.
        let mut words = text.split_whitespace().skip(1);
        if text.contains('\n') || !words.any(|word| word.starts_with("AAAA")) {
            let hint = "paste the line from a `.pub` file, such as `ssh-ed25519 AAAA… name`";
            self.fail(Some(key.span()), "this is not an OpenSSH public key".into(), hint);
        }
        text.to_owned()
    }

    fn ranges(&mut self, plan: &Plan) {
        let spec = &self.file.spec;
        let network = &spec.networks.cluster;
        let ranges = [
            ("networks.cluster.cidr", plan.network.cidr, span(&network.cidr)),
            ("pod_cidr", plan.pod_cidr, span(&spec.pod_cidr)),
            ("service_cidr", plan.service_cidr, span(&spec.service_cidr)),
        ];
        for (index, (key, range, at)) in ranges.iter().enumerate() {
            for (other_key, other, other_at) in &ranges[..index] {
                if range.contains(other) || other.contains(range) {
                    let cause = format!("`{key}` {range} overlaps `{other_key}` {other}");
                    self.fail(at.clone().or(other_at.clone()), cause, "move one of the two ranges");
                }
            }
        }
        let Network { cidr, gateway, .. } = plan.network;
        if !cidr.contains(&gateway) {
            let cause = format!("the gateway {gateway} is outside {cidr}");
            self.fail(span(&network.gateway), cause, "give an address on the nodes' network");
        }
        let node_bits = NODE_POD_PREFIX.checked_sub(plan.pod_cidr.prefix_len());
        if node_bits.is_none_or(|bits| plan.nodes.len() > 1 << bits) {
            let cause = format!(
                "{} has no room for a /{NODE_POD_PREFIX} on each of {} nodes",
                plan.pod_cidr,
                plan.nodes.len()
            );
            self.fail(span(&spec.pod_cidr), cause, "widen `pod_cidr`");
        }
        if !SERVICE_PREFIXES.contains(&plan.service_cidr.prefix_len()) {
            let cause = format!("{} is not a size that Kubernetes takes", plan.service_cidr);
            let (widest, narrowest) = SERVICE_PREFIXES.into_inner();
            self.fail(span(&spec.service_cidr), cause, format!("use /{widest} to /{narrowest}"));
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::testing::{EDGE, try_plan};

    #[test]
    fn servers_come_first_whatever_their_pool_is_called() {
        let plan = try_plan(&EDGE.replace("pools.cp", "pools.zz")).unwrap();
        let nodes: Vec<String> = (plan.nodes().iter())
            .map(|node| format!("{} {} {} {}", node.name, node.role, node.address, node.mac))
            .collect();
        insta::assert_snapshot!(nodes.join("\n"), @r"
        edge-zz-1 server 10.20.0.10 4e:4b:0a:14:00:0a
        edge-zz-2 server 10.20.0.11 4e:4b:0a:14:00:0b
        edge-work-1 agent 10.20.0.12 4e:4b:0a:14:00:0c
        ");
    }

    #[test]
    fn every_problem_is_reported_in_one_pass() {
        let errors = try_plan(
            "name = 'edge'
             profile = 'x'
             ssh_keys = ['~/.ssh/id_ed25519.pub']
             pod_cidr = '10.20.0.0/23'
             service_cidr = '10.96.0.0/11'
             [networks.cluster]
             cidr = '10.20.0.0/30'
             gateway = '10.21.0.1'
             [pools.work]
             role = 'agent'
             count = 3
             memory = '256M'",
        );
        insta::assert_snapshot!(errors.unwrap_err());
    }
}
