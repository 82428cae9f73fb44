//! The platforms that make a cluster's machines, and NetBox. The keys' comments are the manual's reference.

use std::{collections::BTreeMap, fmt, num::NonZeroU16, str::FromStr};

use schemars::JsonSchema;
use serde::Deserialize;

use super::{Address, Cidr, MaybeSecret, SecretSource, SshAddress};
use crate::{
    InvalidValue, Name, Sha256Digest, Spanned, checked_string, keyword_enum, serde_as_string, url,
};

#[derive(Debug, Clone, Copy)]
pub enum Platform<'a> {
    Proxmox(&'a Proxmox),
    CloudStack(&'a CloudStack),
}

#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Proxmox {
    /// Of any one host, as in `https://pve.example.com:8006`. `apply` needs it.
    pub url: Option<ApiUrl>,
    /// `USER@REALM!ID=SECRET`, given as the cluster's `token` is. `apply` needs it.
    pub token: Option<Spanned<SecretSource>>,
    /// The path of the authority's certificate, a copy of `/etc/pve/pve-root-ca.pem`.
    pub ca: Option<Spanned<String>>,
    /// In place of `ca`: the SHA-256 fingerprint of that host's certificate.
    pub fingerprint: Option<Spanned<CertificatePin>>,
    /// Those that may have the VMs. By default, all that are online.
    pub hosts: Vec<ProxmoxId>,
    /// For disks, by default `local-lvm`.
    pub storage: Option<ProxmoxId>,
    /// For images and seeds, by default `local`. It must allow `import` and `iso`.
    pub upload_storage: Option<ProxmoxId>,
    /// The resource pool that new VMs are put in.
    pub resource_pool: Option<ProxmoxId>,
    /// The type of CPU, by default `host`.
    pub cpu: Option<ProxmoxId>,
    /// Whether a VM starts with its host. By default it does.
    pub start_at_boot: Option<bool>,
    /// For every VM, beside ours.
    pub tags: Vec<ProxmoxTag>,
    /// Where each network is plugged in.
    pub networks: BTreeMap<Spanned<Name>, ProxmoxPort>,
    /// What differs for a pool.
    pub pools: BTreeMap<Spanned<Name>, ProxmoxPool>,
    /// How the VMs are reached.
    pub ssh: Approach,
}

#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ProxmoxPort {
    /// By default `vmbr0` for `cluster`, and `vmbr1` and so on for the others, by name.
    pub bridge: Option<ProxmoxId>,
    /// The tag that the bridge adds, unseen by the node.
    pub vlan: Option<Spanned<u16>>,
}

#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ProxmoxPool {
    /// In place of the provider's.
    pub hosts: Vec<ProxmoxId>,
    /// In place of the provider's.
    pub storage: Option<ProxmoxId>,
    /// PCI mappings, of which each node gets a device. Name one twice for two.
    pub gpus: Vec<ProxmoxId>,
}

#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct CloudStack {
    /// As in `https://cloud.example.com/client/api`. `apply` needs it, and both keys.
    pub url: Option<ApiUrl>,
    /// It may be given as `token` is.
    pub api_key: Option<Spanned<MaybeSecret>>,
    /// Given as `token` is.
    pub secret_key: Option<Spanned<SecretSource>>,
    /// The path of an authority's certificate, to trust beside this machine's.
    pub ca: Option<Spanned<String>>,
    /// A name or an id, as the offerings and networks are too. `apply` takes the only one by default.
    pub zone: Option<Label>,
    /// The id of the project that owns everything.
    pub project: Option<Label>,
    /// The compute offering. A custom one is given each pool's sizes.
    pub offering: Option<Label>,
    /// For data disks.
    pub disk_offering: Option<Label>,
    /// Of templates, by default `Other PV (64-bit)`. It must be one that gets virtio disks.
    pub os_type: Option<Label>,
    /// The cloud's network for each of the file's, by default the one of the same name.
    pub networks: BTreeMap<Spanned<Name>, Label>,
    /// What differs for a pool.
    pub pools: BTreeMap<Spanned<Name>, CloudStackPool>,
    /// How servers are kept on different hosts. By default `preferred`.
    pub anti_affinity: Option<AntiAffinity>,
    /// An address that the cluster's network has acquired. It gets load-balancer and firewall rules
    /// for the API and the ingress.
    pub public_address: Option<Spanned<Address>>,
    /// The ranges that the firewall and the security groups let in.
    pub clients: Vec<Cidr>,
    /// How the VMs are reached.
    pub ssh: Approach,
}

#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct CloudStackPool {
    /// In place of the provider's.
    pub offering: Option<Label>,
}

keyword_enum! {
    pub enum AntiAffinity {
        Strict = "strict",
        Preferred = "preferred",
        Off = "off",
    }
}

#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Approach {
    /// The host to go through, as `user@host:port` or any part of that with the host in it.
    pub jump: Option<SshAddress>,
    /// The path of a private key for that host.
    pub key: Option<Spanned<String>>,
    /// The path of a file with that host's key, in place of `~/.ssh/known_hosts`.
    pub known_hosts: Option<String>,
    /// Multiplies every deadline, for slow machines. By default 1.
    pub patience: Option<NonZeroU16>,
}

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NetBox {
    /// As in `https://netbox.example.com`.
    pub url: ApiUrl,
    /// Given as the cluster's `token` is.
    pub token: Spanned<SecretSource>,
    /// The path of an authority's certificate, to trust beside this machine's.
    pub ca: Option<Spanned<String>>,
    /// The name of the prefix's VRF. By default it is in the global table.
    pub vrf: Option<Label>,
}

checked_string!(
    ApiUrl,
    "an address that starts with https:// or http://, with no login or query in it",
    |text| { url::fault(text).is_none() && !text.contains(['@', '?', '#']) }
);

checked_string!(ProxmoxId, "a name of letters, digits, `.`, `_`, `-` and `/`", |text| {
    text.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "._-/".contains(c))
});

checked_string!(ProxmoxTag, "a tag of lower-case letters, digits, `_`, `+`, `.` and `-`", |text| {
    let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '_';
    text.starts_with(is_plain) && text.chars().all(|c| is_plain(c) || "+.-".contains(c))
});

checked_string!(
    /// What another system calls something.
    Label,
    "a name on one line",
    |text| !text.is_empty() && !text.contains(char::is_control)
);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct CertificatePin(pub Sha256Digest);

serde_as_string!(CertificatePin);

impl FromStr for CertificatePin {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        let digits = text.replace(':', "").to_ascii_lowercase();
        digits.parse().map(Self).map_err(|_| {
            InvalidValue::new(
                text,
                "a SHA-256 fingerprint: 64 hexadecimal digits, with or without colons",
            )
        })
    }
}

impl fmt::Display for CertificatePin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl<'a> Platform<'a> {
    pub fn approach(self) -> &'a Approach {
        match self {
            Self::Proxmox(it) => &it.ssh,
            Self::CloudStack(it) => &it.ssh,
        }
    }
}

impl Proxmox {
    pub fn hosts_of(&self, pool: &Name) -> &[ProxmoxId] {
        self.pools.get(pool).map(|it| &it.hosts).filter(|it| !it.is_empty()).unwrap_or(&self.hosts)
    }

    pub fn storage_of(&self, pool: &Name) -> &str {
        let own = self.pools.get(pool).and_then(|it| it.storage.as_ref());
        own.or(self.storage.as_ref()).map_or("local-lvm", ProxmoxId::as_str)
    }

    pub fn gpus_of(&self, pool: &Name) -> &[ProxmoxId] {
        self.pools.get(pool).map_or(&[], |it| &it.gpus)
    }

    pub fn uploads(&self) -> &str {
        self.upload_storage.as_ref().map_or("local", ProxmoxId::as_str)
    }

    pub fn cpu_type(&self) -> &str {
        self.cpu.as_ref().map_or("host", ProxmoxId::as_str)
    }
}

impl CloudStack {
    pub fn offering_of(&self, pool: &Name) -> Option<&Label> {
        self.pools.get(pool).and_then(|it| it.offering.as_ref()).or(self.offering.as_ref())
    }

    pub fn network<'a>(&'a self, own: &'a Name) -> &'a str {
        self.networks.get(own).map_or(own.as_str(), Label::as_str)
    }

    pub fn template_os(&self) -> &str {
        self.os_type.as_ref().map_or("Other PV (64-bit)", Label::as_str)
    }

    /// The type of the servers' affinity group.
    pub fn affinity_type(&self) -> Option<&'static str> {
        match self.anti_affinity.unwrap_or(AntiAffinity::Preferred) {
            AntiAffinity::Strict => Some("host anti-affinity"),
            AntiAffinity::Preferred => Some("non-strict host anti-affinity"),
            AntiAffinity::Off => None,
        }
    }
}
