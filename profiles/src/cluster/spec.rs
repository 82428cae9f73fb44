//! The keys of a cluster file. `docs/clusters.md` says what each means.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use toml::Spanned;

use super::values::{Address, Cidr, Host, MacAddress, SecretSource, Taint};
use crate::{ByteSize, Cni, Name, addon::AddonSpec, checked_string, keyword_enum};

/// Keys for K3s's or RKE2's `config.yaml`.
pub type PassThrough = BTreeMap<Spanned<String>, toml::Value>;

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ClusterSpec {
    #[serde(rename = "format")]
    _format: Option<u32>,
    pub name: Name,
    pub(super) profile: Spanned<String>,
    pub token: Option<Spanned<SecretSource>>,
    pub agent_token: Option<Spanned<SecretSource>>,
    /// What add-ons select this cluster by.
    #[serde(default)]
    pub labels: BTreeMap<String, String>,
    /// OpenSSH public keys for the image's default user.
    #[serde(default)]
    pub ssh_keys: Vec<Spanned<String>>,
    /// Paths of PEM files.
    #[serde(default)]
    pub trusted_cas: Vec<Spanned<String>>,
    #[serde(default)]
    pub tls_names: Vec<Host>,
    pub pod_cidr: Option<Spanned<Cidr>>,
    pub service_cidr: Option<Spanned<Cidr>>,
    pub cni: Option<Spanned<Cni>>,
    pub gateway_api: Option<Spanned<bool>>,
    #[serde(default)]
    pub disable: Vec<Spanned<String>>,
    pub api: Option<Spanned<Api>>,
    pub proxy: Option<Spanned<Proxy>>,
    #[serde(default)]
    pub registries: BTreeMap<String, Spanned<Registry>>,
    /// For every server.
    #[serde(default)]
    pub config: PassThrough,
    /// Pass-through keys that are newer than our lists.
    #[serde(default)]
    pub allow_unknown_keys: Vec<String>,
    #[serde(default)]
    pub networks: BTreeMap<Name, Spanned<Network>>,
    pub pools: BTreeMap<Name, Spanned<Pool>>,
    #[serde(default)]
    pub addons: BTreeMap<Name, Spanned<AddonSpec>>,
}

/// A fixed address for the API.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Api {
    pub address: Host,
    /// Whether the servers hold the address themselves, rather than an outside balancer.
    #[serde(default)]
    pub kube_vip: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Proxy {
    pub http: Option<String>,
    pub https: Option<String>,
    #[serde(default)]
    pub no_proxy: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Registry {
    #[serde(default)]
    pub mirrors: Vec<String>,
    /// Regular expressions on image names, and their replacements.
    #[serde(default)]
    pub rewrite: BTreeMap<String, String>,
    pub username: Option<String>,
    pub password: Option<Spanned<SecretSource>>,
    /// The path of a PEM file.
    pub ca: Option<Spanned<String>>,
    #[serde(default)]
    pub insecure: bool,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Network {
    pub cidr: Option<Spanned<Cidr>>,
    pub gateway: Option<Spanned<Address>>,
    #[serde(default)]
    pub dns: Vec<Address>,
    #[serde(default)]
    pub search: Vec<Host>,
    #[serde(default)]
    pub ntp: Vec<Host>,
    pub mtu: Option<Spanned<u16>>,
    pub vlan: Option<Spanned<u16>>,
    /// The network whose link carries this one's VLAN.
    pub on: Option<Spanned<Name>>,
    pub bond: Option<Spanned<Bond>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Bond {
    pub mode: BondMode,
    #[serde(default = "two")]
    pub links: u8,
}

keyword_enum! {
    pub enum BondMode {
        ActiveBackup = "active-backup",
        Lacp = "802.3ad",
        BalanceAlb = "balance-alb",
        BalanceRr = "balance-rr",
        BalanceTlb = "balance-tlb",
        BalanceXor = "balance-xor",
        Broadcast = "broadcast",
    }
}

/// Like nodes, named `<cluster>-<pool>-1`, `-2`, … unless `nodes` names them.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Pool {
    pub role: Role,
    /// For agents whose image is not the cluster's.
    pub profile: Option<Spanned<String>>,
    /// Whether GPU nodes keep other pods off. By default they do if the cluster has other workers.
    pub gpu_taint: Option<bool>,
    /// By default the length of `nodes`, or else 1.
    pub count: Option<u16>,
    pub cpus: Option<Spanned<u16>>,
    pub memory: Option<Spanned<ByteSize>>,
    pub disk: Option<Spanned<ByteSize>>,
    pub data_disk: Option<Spanned<DataDisk>>,
    #[serde(default)]
    pub labels: BTreeMap<Spanned<String>, String>,
    #[serde(default)]
    pub taints: Vec<Taint>,
    pub schedulable: Option<Spanned<bool>>,
    /// By default, servers are on every network and agents on `cluster` alone.
    pub networks: Option<Vec<Spanned<Name>>>,
    #[serde(default)]
    pub config: PassThrough,
    /// The pool's first nodes, in order.
    #[serde(default)]
    pub nodes: Vec<Spanned<StatedNode>>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DataDisk {
    pub size: ByteSize,
    pub mount: String,
    /// By default, the virtio disk whose serial number is `data`.
    pub device: Option<String>,
}

/// What is given outright for one node. The maps are by network.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct StatedNode {
    pub name: Option<Name>,
    #[serde(default)]
    pub addresses: BTreeMap<Name, Spanned<Address>>,
    #[serde(default)]
    pub macs: BTreeMap<Name, Spanned<Macs>>,
    /// The host's GPUs that the node gets under QEMU.
    #[serde(default)]
    pub vfio: Vec<PciAddress>,
}

/// One address, or one for each link of a bond.
#[derive(Debug, Clone, Deserialize)]
#[serde(
    untagged,
    expecting = "expected a MAC address such as \"52:54:00:12:34:56\", or a list of them"
)]
pub enum Macs {
    One(MacAddress),
    Several(Vec<MacAddress>),
}

checked_string!(
    PciAddress,
    "a PCI address as `lspci -D` prints it, such as \"0000:41:00.0\"",
    |text| {
        let shape = |c| if matches!(c, '0'..='9' | 'a'..='f') { '0' } else { c };
        text.chars().map(shape).eq("0000:00:00.0".chars())
    }
);

keyword_enum! {
    pub enum Role {
        /// Runs the control plane.
        Server = "server",
        Agent = "agent",
    }
}

impl Macs {
    pub fn as_slice(&self) -> &[MacAddress] {
        match self {
            Self::One(mac) => std::slice::from_ref(mac),
            Self::Several(macs) => macs,
        }
    }
}

fn two() -> u8 {
    2
}
