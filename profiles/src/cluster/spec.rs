//! The keys of a cluster file. Their comments are the manual's reference.

use std::{collections::BTreeMap, num::NonZeroU16};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    Address, AddressRange, Cidr, ClusterApi, Fleet, Host, MacAddress, MaybeSecret, NetBox,
    NodeFile, Provider, SecretSource, SshAddress, Taint, TlsName, User, UserName,
};
use crate::{
    ByteSize, Cni, Name, Spanned, addon::AddonSpec, checked_string, custom::NodePath, keyword_enum,
};

/// Keys for K3s's or RKE2's `config.yaml`.
pub type PassThrough = BTreeMap<Spanned<String>, toml::Value>;

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ClusterSpec {
    /// The version of this file's format, which is 1.
    #[serde(rename = "format")]
    _format: Option<u32>,
    /// The path of a cluster file that this one is laid over, as an environment is.
    #[serde(rename = "extends")]
    _extends: Option<String>,
    /// Lower-case letters, digits and hyphens.
    pub name: Name,
    /// A built-in name, or the path of a profile or of a release's folder.
    pub(super) profile: Spanned<String>,
    /// `{ env = "VARIABLE" }`, `{ file = "path" }` or `{ command = ["program", "argument"] }`.
    /// Without it, one is generated once and kept.
    pub token: Option<Spanned<SecretSource>>,
    /// K3s and RKE2 only. As `token`, for agents alone.
    pub agent_token: Option<Spanned<SecretSource>>,
    /// Keeps the generated secrets beside this file, encrypted.
    pub secrets: Option<Spanned<Sharing>>,
    /// Where `apply` finds or makes the real machines. It holds one table, which replaces any other
    /// kind in the file beneath.
    pub provider: Option<Provider>,
    /// For `emit cluster-api`.
    #[serde(default)]
    pub cluster_api: ClusterApi,
    /// For `emit fleet`.
    #[serde(default)]
    pub fleet: Fleet,
    /// How many agents an upgrade or a restart takes at once. By default 1.
    pub max_unavailable: Option<NonZeroU16>,
    /// Ends every node's name, on the node and in Kubernetes.
    pub domain: Option<Spanned<Host>>,
    /// Files for every node, by their path there.
    #[serde(default)]
    pub files: BTreeMap<NodePath, Spanned<NodeFile>>,
    /// Accounts on every node, beside the image's default one.
    #[serde(default)]
    pub users: BTreeMap<UserName, Spanned<User>>,
    /// K3s and RKE2 only. The folder that holds their data on every node.
    pub data_dir: Option<Spanned<NodePath>>,
    /// What add-ons select this cluster by.
    #[serde(default)]
    pub labels: BTreeMap<String, String>,
    /// OpenSSH public keys for the image's default user, such as `debian`.
    #[serde(default)]
    pub ssh_keys: Vec<Spanned<String>>,
    /// Paths of PEM files that nodes trust.
    #[serde(default)]
    pub trusted_cas: Vec<Spanned<String>>,
    /// More names and addresses for the API's certificate. A name may start with `*.`.
    #[serde(default)]
    pub tls_names: Vec<TlsName>,
    /// By default `10.42.0.0/16`. Each node takes a /24 of it, or what `node-cidr-mask-size` says.
    pub pod_cidr: Option<Spanned<Cidr>>,
    /// By default `10.43.0.0/16`.
    pub service_cidr: Option<Spanned<Cidr>>,
    /// A second range for pods, of IPv6, which makes the cluster dual stack.
    pub pod_cidr6: Option<Spanned<Cidr>>,
    /// With `pod_cidr6`, by default `fd00:43::/112`.
    pub service_cidr6: Option<Spanned<Cidr>>,
    /// By default the profile's.
    pub cni: Option<Spanned<Cni>>,
    /// Helm values for the CNI's chart, merged over nodekiln's. K3s's flannel has no chart.
    #[schemars(with = "Option<BTreeMap<String, crate::Anything>>")]
    pub cni_values: Option<Spanned<toml::Table>>,
    /// RKE2 only. Runs Multus beside the CNI.
    pub multus: Option<Spanned<bool>>,
    /// K3s and RKE2 only. Turns on Cilium's Gateway API, and installs its CRDs.
    pub gateway_api: Option<Spanned<bool>>,
    /// K3s and RKE2 only. Packaged components to leave out.
    #[serde(default)]
    pub disable: Vec<Spanned<String>>,
    /// A fixed address for the API.
    pub api: Option<Spanned<Api>>,
    /// K3s and RKE2 only. The HTTP proxy that nodes use.
    pub proxy: Option<Spanned<Proxy>>,
    /// K3s and RKE2 only. Login and TLS settings apply to the mirrors if there are any, else to the
    /// registry.
    #[serde(default)]
    pub registries: BTreeMap<String, Spanned<Registry>>,
    /// K3s and RKE2 only. Keys for every server's `config.yaml`. A value may be given as `token` is.
    #[serde(default)]
    #[schemars(with = "BTreeMap<String, crate::Anything>")]
    pub config: PassThrough,
    /// Keys in `config` that are newer than 1.37.
    #[serde(default)]
    pub allow_unknown_keys: Vec<String>,
    /// Makes `e2e` snapshot what varies by distribution too, such as the system pods.
    #[serde(default)]
    pub detailed_snapshots: bool,
    /// Nodes reach each other on `cluster`. If one is named `management`, the kubeconfig points at
    /// it.
    #[serde(default)]
    pub networks: BTreeMap<Name, Spanned<Network>>,
    /// Each gives the nodes `<cluster>-<pool>-1`, `-2` and so on.
    pub pools: BTreeMap<Name, Spanned<Pool>>,
    /// K3s and RKE2 only. Manifests and Helm charts to install.
    #[serde(default)]
    pub addons: BTreeMap<Name, Spanned<AddonSpec>>,
}

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Sharing {
    /// The public keys of all who may read them: `age1…`, `ssh-ed25519 …` or `ssh-rsa …`.
    pub recipients: Vec<Spanned<String>>,
}

/// A fixed address for the API.
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Api {
    /// The name or address that nodes and clients use: an outside balancer's, for port 6443 and
    /// with RKE2 also 9345.
    pub address: Host,
    /// K3s and RKE2 only. Makes the servers hold the address themselves. List a `kube-vip` image in
    /// the profile's `images` to bake it.
    #[serde(default)]
    pub kube_vip: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Proxy {
    /// Its address, which may be given as `token` is.
    pub http: Option<Spanned<MaybeSecret>>,
    /// By default the same as `http`.
    pub https: Option<Spanned<MaybeSecret>>,
    /// `NO_PROXY` also gets every network, the pod and service ranges, the cluster's domain and the
    /// API address.
    #[serde(default)]
    pub no_proxy: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Registry {
    /// Addresses to ask first.
    #[serde(default)]
    pub mirrors: Vec<String>,
    /// Regular expressions on image names, and their replacements.
    #[serde(default)]
    pub rewrite: BTreeMap<String, String>,
    /// To log in with. It may be given as `token` is.
    pub username: Option<Spanned<MaybeSecret>>,
    /// Given as `token` is.
    pub password: Option<Spanned<SecretSource>>,
    /// The path of a PEM file.
    pub ca: Option<Spanned<String>>,
    /// The path of a client certificate, in PEM.
    pub cert: Option<Spanned<String>>,
    /// That certificate's key, given as `token` is.
    pub key: Option<Spanned<SecretSource>>,
    /// Don't check its certificate.
    #[serde(default)]
    pub insecure: bool,
}

#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Network {
    /// IPv4 or IPv6, for `cluster` by default `10.20.0.0/24`. In a /26 or wider, nodes start at the
    /// tenth address.
    pub cidr: Option<Spanned<Cidr>>,
    /// The part of `cidr` that nodes get their addresses from, as in `10.20.0.100-10.20.0.150`.
    pub range: Option<Spanned<AddressRange>>,
    /// Takes nodes' addresses from NetBox: from its prefix that is `cidr`, or its range that is `range`.
    pub netbox: Option<Spanned<NetBox>>,
    /// An IPv6 range beside an IPv4 `cidr`. A node has the same place in both.
    pub cidr6: Option<Spanned<Cidr>>,
    /// As `gateway`, in `cidr6`.
    pub gateway6: Option<Spanned<Address>>,
    /// Nodes ask a DHCP server for their IPv4 address, which should reserve the planned ones.
    #[serde(default)]
    pub dhcp: bool,
    /// This file's environments are on this very network, and must not get the same addresses.
    #[serde(default)]
    pub shared: bool,
    /// Static routes.
    #[serde(default)]
    pub routes: Vec<Spanned<Route>>,
    /// A default route. The cluster network always has one, through its first address unless given,
    /// because Kubernetes needs one. Any other network's wins over it.
    pub gateway: Option<Spanned<Address>>,
    /// Name servers.
    #[serde(default)]
    pub dns: Vec<Address>,
    /// Search domains.
    #[serde(default)]
    pub search: Vec<Host>,
    /// Time servers.
    #[serde(default)]
    pub ntp: Vec<Host>,
    /// 1280 to 9216.
    pub mtu: Option<Spanned<u16>>,
    /// The node tags its frames with this id.
    pub vlan: Option<Spanned<u16>>,
    /// The network whose NIC or bond carries this VLAN. Without it, the VLAN has its own.
    pub on: Option<Spanned<Name>>,
    /// Joins several NICs into one.
    pub bond: Option<Spanned<Bond>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Route {
    /// A range.
    pub to: Cidr,
    /// A router on this network.
    pub via: Address,
    /// The lowest wins.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub metric: Option<u32>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Bond {
    /// As Linux's bonding driver names it.
    pub mode: BondMode,
    /// By default 2.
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
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Pool {
    /// Servers run etcd and join in turn. An even number of them warns.
    pub role: Role,
    /// For agents whose image is not the cluster's: the same distribution, and with K3s or RKE2
    /// up to three minors older. `proxmox.sh` takes it from `IMAGE_<POOL>`.
    pub profile: Option<Spanned<String>>,
    /// Whether GPU nodes keep other pods off. By default they do if the cluster has other workers.
    pub gpu_taint: Option<bool>,
    /// By default the length of `nodes`, or else 1.
    pub count: Option<u16>,
    /// Numbered nodes that have left. The numbering passes over them, and `count` leaves them out.
    #[serde(default)]
    pub removed: Vec<Spanned<Name>>,
    /// By default the least that is accepted: 2 for a server, and 1 for an agent.
    pub cpus: Option<Spanned<u16>>,
    /// By default the least that is accepted: `"2GiB"` for a server, `"1GiB"` for an agent, and
    /// twice that with RKE2.
    pub memory: Option<Spanned<ByteSize>>,
    /// By default `"16GiB"`.
    pub disk: Option<Spanned<ByteSize>>,
    /// A second disk, which is formatted only if blank.
    pub data_disk: Option<Spanned<DataDisk>>,
    /// They apply when a node first registers, and whenever `apply` finds them changed.
    #[serde(default)]
    pub labels: BTreeMap<Spanned<String>, String>,
    /// Such as `"gpu=true:NoSchedule"`. They apply when a node first registers, and whenever `apply` finds them changed.
    #[serde(default)]
    pub taints: Vec<Spanned<Taint>>,
    /// As the cluster's `files`, which these add to and replace.
    #[serde(default)]
    #[schemars(with = "BTreeMap<String, crate::Anything>")]
    pub files: BTreeMap<NodePath, Spanned<NodeFile>>,
    /// As the cluster's `users`, likewise.
    #[serde(default)]
    #[schemars(with = "BTreeMap<String, crate::Anything>")]
    pub users: BTreeMap<UserName, Spanned<User>>,
    /// In place of the cluster's `data_dir`.
    pub data_dir: Option<Spanned<NodePath>>,
    /// For servers. By default `true`, or with kubeadm `false`.
    pub schedulable: Option<Spanned<bool>>,
    /// Those beside `cluster`. By default servers are on all, and agents on none.
    pub networks: Option<Vec<Spanned<Name>>>,
    /// K3s and RKE2 only. Keys for this pool's `config.yaml`. A list of flags, such as `kubelet-arg`,
    /// adds to the one in `[config]`, and any other value replaces it.
    #[serde(default)]
    #[schemars(with = "BTreeMap<String, crate::Anything>")]
    pub config: PassThrough,
    /// The pool's first nodes, given outright.
    #[serde(default)]
    pub nodes: Vec<Spanned<StatedNode>>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct DataDisk {
    /// Such as `"100GiB"`.
    pub size: ByteSize,
    /// An absolute path.
    pub mount: String,
    /// By default, the virtio disk whose serial number is `data`.
    pub device: Option<String>,
}

/// What is given outright for one node. The maps are by network.
#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct StatedNode {
    /// In place of the numbered one.
    pub name: Option<Name>,
    /// By network.
    #[serde(default)]
    pub addresses: BTreeMap<Name, Spanned<Address>>,
    /// With a provider: where to log in, as `jump` is given. By default its address on `cluster`.
    pub ssh: Option<SshAddress>,
    /// By network. A bond takes a list.
    #[serde(default)]
    pub macs: BTreeMap<Name, Spanned<Macs>>,
    /// Beside the pool's, whose value for a key they replace.
    #[serde(default)]
    pub labels: BTreeMap<Spanned<String>, String>,
    /// Beside the pool's, whose value for a key and effect they replace.
    #[serde(default)]
    pub taints: Vec<Spanned<Taint>>,
    /// The PCI addresses of the host's GPUs that the node gets under QEMU.
    #[serde(default)]
    pub vfio: Vec<PciAddress>,
}

/// One address, or one for each link of a bond.
#[derive(Debug, Clone, Deserialize, JsonSchema)]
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
