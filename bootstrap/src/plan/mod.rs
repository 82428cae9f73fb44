//! Checks what a cluster file means, and expands it into nodes.

mod addresses;
mod check;
mod difference;
mod images;
mod networks;
mod pools;
#[cfg(test)]
mod tests;

use std::{collections::BTreeMap, net::Ipv4Addr};

pub use addresses::Assignments;
pub(crate) use check::{Check, span};
pub use difference::Difference;
use ipnet::Ipv4Net;
pub use networks::{Network, Nic};
use nodekiln_profiles::{
    ByteSize, ClusterFile, ClusterSpec, Cni, Distribution, FileError, FileErrors, Name, Role,
    cluster::{ByPool, DataDisk, Host, Inputs, PciAddress, Taint},
};
use serde::Serialize;

use crate::{Contents, addons, firewall::Rule};

pub const API_PORT: u16 = 6443;

const DEFAULT_POD_CIDR: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(10, 42, 0, 0), 16);
const DEFAULT_SERVICE_CIDR: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(10, 43, 0, 0), 16);
const DNS_OFFSET: u32 = 10;

/// The network that administrators reach the servers on, if the cluster has one of this name.
const MANAGEMENT: &str = "management";

/// A cluster file's expansion. What it serialises holds no secret.
#[derive(Clone, Serialize)]
pub struct Plan {
    pub name: Name,
    pub distribution: Distribution,
    pub cni: Cni,
    /// The cluster network comes first.
    networks: Vec<Network>,
    pub pod_cidr: Ipv4Net,
    pub service_cidr: Ipv4Net,
    pub api_address: Option<Host>,
    pub kube_vip: bool,
    /// Servers first, led by the one that founds the cluster. There is at least one.
    nodes: Vec<Node>,
    pub firewall: Vec<Rule>,
    /// Whether the cluster is known to exist, so that no server may found it.
    pub founded: bool,
    #[serde(skip)]
    pub warnings: Vec<FileError>,
    /// For the settings that pass into payloads as they were written.
    #[serde(skip)]
    pub(crate) spec: ClusterSpec,
    #[serde(skip)]
    pub(crate) images: ByPool<Contents>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Node {
    pub name: Name,
    pub pool: Name,
    pub role: Role,
    /// On the cluster network.
    pub address: Ipv4Addr,
    /// In the order of the plan's networks.
    pub nics: Vec<Nic>,
    pub cpus: u16,
    pub memory: ByteSize,
    pub disk: ByteSize,
    pub data_disk: Option<DataDisk>,
    pub labels: BTreeMap<String, String>,
    pub taints: Vec<Taint>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub vfio: Vec<PciAddress>,
}

/// What a distribution has to say about a plan.
pub(crate) trait Rules {
    /// The default comes first.
    fn cnis(&self) -> &'static [Cni];
    /// CPUs and memory, which are also the defaults.
    fn least_size(&self, role: Role) -> (u16, ByteSize);
    /// What keeps workloads off a server, unless it is `schedulable`.
    fn server_taint(&self, schedulable: Option<bool>) -> Option<Taint>;
    fn check(&self, check: &mut Check, plan: &Plan, inputs: &Inputs);
    fn firewall(&self, plan: &Plan) -> Vec<Rule>;
}

impl Plan {
    pub(crate) fn under(
        rules: &dyn Rules,
        file: &ClusterFile,
        images: &ByPool<Contents>,
        inputs: &Inputs,
        assignments: &mut Assignments,
    ) -> Result<Self, FileErrors> {
        let kubernetes = images.cluster.kubernetes;
        let spec = &file.spec;
        let mut check = Check::new(file);
        let api = spec.api.as_ref().map(|api| api.get_ref());
        let mut plan = Self {
            name: spec.name.clone(),
            distribution: kubernetes.distribution,
            cni: (spec.cni.as_ref().map(|cni| *cni.get_ref()).or(kubernetes.cni))
                .unwrap_or(rules.cnis()[0]),
            networks: networks::expand(&mut check),
            pod_cidr: networks::range_or(&spec.pod_cidr, DEFAULT_POD_CIDR),
            service_cidr: networks::range_or(&spec.service_cidr, DEFAULT_SERVICE_CIDR),
            api_address: api.map(|api| api.address.clone()),
            kube_vip: api.is_some_and(|api| api.kube_vip),
            nodes: Vec::new(),
            firewall: Vec::new(),
            founded: false,
            warnings: Vec::new(),
            spec: spec.clone(),
            images: images.clone(),
        };
        let mut updated = assignments.clone();
        plan.nodes = pools::expand(rules, &mut check, &plan, &mut updated);
        plan.founded = updated.put_founder_first(&mut plan.nodes);
        plan.firewall = rules.firewall(&plan);
        networks::check_ranges(&mut check, &plan);
        check.general(&plan, rules);
        images::check(&mut check, &plan);
        rules.check(&mut check, &plan, inputs);
        plan.warnings = check.finish()?;
        *assignments = updated;
        Ok(plan)
    }

    pub fn spec(&self) -> &ClusterSpec {
        &self.spec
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

    pub fn has(&self, node: &Name) -> bool {
        self.nodes.iter().any(|planned| planned.name == *node)
    }

    /// The server that founds the cluster.
    pub fn first_server(&self) -> &Node {
        &self.nodes[0]
    }

    pub fn networks(&self) -> &[Network] {
        &self.networks
    }

    pub fn cluster_network(&self) -> &Network {
        &self.networks[0]
    }

    /// Each of the node's NICs, with its network.
    pub fn attachments<'a>(
        &'a self,
        node: &'a Node,
    ) -> impl Iterator<Item = (&'a Network, &'a Nic)> {
        self.networks.iter().filter_map(|network| Some((network, node.nic(&network.name)?)))
    }

    /// Where administrators reach the API: on the management network, if there is one.
    pub fn admin_host(&self) -> Host {
        let server = self.first_server();
        let management =
            self.attachments(server).find(|(network, _)| network.name.as_str() == MANAGEMENT);
        match (&self.api_address, management) {
            (Some(Host::Address(fixed)), Some((_, nic)))
                if self.cluster_network().cidr.contains(fixed) =>
            {
                Host::Address(nic.address)
            }
            (Some(fixed), _) => fixed.clone(),
            (None, management) => {
                Host::Address(management.map_or(server.address, |(_, nic)| nic.address))
            }
        }
    }

    /// The fixed API address, unless it lies on a network that `node` is not on.
    pub(crate) fn api_address_for(&self, node: &Node) -> Option<&Host> {
        let out_of_reach = |network: &Network| {
            matches!(self.api_address, Some(Host::Address(fixed)) if network.cidr.contains(&fixed))
                && node.nic(&network.name).is_none()
        };
        self.api_address.as_ref().filter(|_| !self.networks.iter().any(out_of_reach))
    }

    /// The names and addresses that `server`'s API certificate must carry.
    pub(crate) fn tls_names(&self, server: &Node) -> Vec<Host> {
        let own = server.nics.iter().skip(1).map(|nic| Host::Address(nic.address));
        self.api_address.iter().chain(&self.spec.tls_names).cloned().chain(own).collect()
    }

    pub(crate) fn cluster_dns(&self) -> Ipv4Addr {
        Ipv4Addr::from_bits(self.service_cidr.addr().to_bits() + DNS_OFFSET)
    }

    pub fn addon_context(&self) -> addons::Context {
        let first = || self.nodes.first().map(|node| node.address.to_string()).unwrap_or_default();
        addons::Context {
            name: self.name.clone(),
            pod_cidr: self.pod_cidr,
            service_cidr: self.service_cidr,
            cluster_dns: self.cluster_dns(),
            api_host: self.api_address.as_ref().map_or_else(first, Host::to_string),
            api_port: API_PORT,
            labels: self.spec.labels.clone(),
        }
    }
}

impl Node {
    pub fn nic(&self, network: &Name) -> Option<&Nic> {
        self.nics.iter().find(|nic| nic.network == *network)
    }
}
