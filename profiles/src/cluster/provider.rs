//! Where a cluster's real machines are. The keys' comments are the manual's reference.

use std::{fmt, net::Ipv6Addr, num::NonZeroU16, str::FromStr};

use schemars::JsonSchema;
use serde::Deserialize;

use super::{CloudStack, ClusterSpec, Platform, Proxmox};
use crate::{InvalidValue, Spanned, checked_string, keyword_enum, serde_as_string};

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Provider {
    /// Hosts that already run the profile's OS. What is not given here is as `~/.ssh/config` has it.
    pub ssh: Option<Spanned<SshProvider>>,
    /// VMs on Proxmox VE.
    pub proxmox: Option<Spanned<Proxmox>>,
    /// VMs on Apache CloudStack, with KVM.
    pub cloudstack: Option<Spanned<CloudStack>>,
}

#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SshProvider {
    /// `root`, or a user whom `sudo` asks for no password.
    pub user: Option<SshWord>,
    /// By default 22.
    pub port: Option<NonZeroU16>,
    /// The path of a private key. Without it, the agent's keys and the usual files are tried.
    pub key: Option<Spanned<String>>,
    /// The host to go through, as `user@host:port` or any part of that with the host in it.
    pub jump: Option<SshAddress>,
    /// The path of a file of host keys, in place of `~/.ssh/known_hosts`.
    pub known_hosts: Option<String>,
    /// Lets `apply` install the OS packages that a host lacks, from the host's own repositories.
    #[serde(default)]
    pub install_packages: bool,
    /// The checks whose findings you have dealt with in another way, such as `"firewall"`.
    #[serde(default)]
    pub skip_checks: Vec<HostCheck>,
    /// Multiplies every deadline, for slow hosts. By default 1.
    pub patience: Option<NonZeroU16>,
}

keyword_enum! {
    /// Those that can be skipped.
    pub enum HostCheck {
        Cgroups = "cgroups",
        Clock = "clock",
        Cpus = "cpus",
        Disk = "disk",
        Firewall = "firewall",
        Gpu = "gpu",
        Hostname = "hostname",
        MachineId = "machine-id",
        Memory = "memory",
        Modules = "modules",
        Mounts = "mounts",
        NetworkManager = "network-manager",
        Os = "os",
        Packages = "packages",
        Ports = "ports",
        Route = "route",
        Swap = "swap",
    }
}

checked_string!(SshWord, "a name of letters, digits, `.`, `_` and `-`", is_word);

/// The host may be an alias from `~/.ssh/config`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SshAddress {
    pub user: Option<SshWord>,
    pub host: String,
    pub port: Option<NonZeroU16>,
}

serde_as_string!(SshAddress);

/// OpenSSH would take a word that starts with a hyphen for an option.
fn is_word(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
}

impl FromStr for SshAddress {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        let read = || {
            let (user, rest) = match text.split_once('@') {
                Some((user, rest)) => (Some(user.parse().ok()?), rest),
                None => (None, text),
            };
            let (host, port) = match rest.rsplit_once(':') {
                Some((host, port)) if !host.contains(':') || host.ends_with(']') => {
                    (host, Some(port.parse().ok()?))
                }
                _ => (rest, None),
            };
            let host = host.strip_prefix('[').and_then(|it| it.strip_suffix(']')).unwrap_or(host);
            let is_host = is_word(host) || host.parse::<Ipv6Addr>().is_ok();
            is_host.then(|| Self { user, host: host.to_owned(), port })
        };
        read()
            .ok_or_else(|| InvalidValue::new(text, "a host, as in `gate` or `ops@192.0.2.7:2222`"))
    }
}

impl fmt::Display for SshAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.user.iter().try_for_each(|user| write!(f, "{user}@"))?;
        match self.port {
            Some(port) if self.host.contains(':') => write!(f, "[{}]:{port}", self.host),
            Some(port) => write!(f, "{}:{port}", self.host),
            None => f.write_str(&self.host),
        }
    }
}

impl ClusterSpec {
    pub fn ssh_provider(&self) -> Option<&SshProvider> {
        Some(self.provider.as_ref()?.ssh.as_ref()?.get_ref())
    }

    /// The provider, if it makes machines.
    pub fn platform(&self) -> Option<Platform<'_>> {
        let Provider { proxmox, cloudstack, .. } = self.provider.as_ref()?;
        let proxmox = proxmox.as_ref().map(|it| Platform::Proxmox(it.get_ref()));
        proxmox.or(cloudstack.as_ref().map(|it| Platform::CloudStack(it.get_ref())))
    }

    /// What every deadline on the real machines is multiplied by.
    pub fn patience(&self) -> u32 {
        let stated = self.ssh_provider().and_then(|it| it.patience);
        stated
            .or(self.platform().and_then(|it| it.approach().patience))
            .map_or(1, |it| it.get().into())
    }

    /// How many agents may be out of service at once.
    pub fn agents_at_once(&self) -> NonZeroU16 {
        self.max_unavailable.unwrap_or(NonZeroU16::MIN)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_ssh_address_has_a_host_and_perhaps_a_user_and_a_port() {
        let parts = |text: &str| {
            let address = text.parse::<SshAddress>().ok()?;
            assert_eq!(address.to_string(), text);
            Some((address.user.map(|it| it.0), address.host, address.port.map(u16::from)))
        };
        assert_eq!(parts("my_gate"), Some((None, "my_gate".into(), None)));
        assert_eq!(parts("fd00::1"), Some((None, "fd00::1".into(), None)));
        assert_eq!(
            parts("o.p@[fd00::1]:22"),
            Some((Some("o.p".into()), "fd00::1".into(), Some(22)))
        );
        for wrong in ["", "-oProxyCommand=x", "a b", "a:0", "a:65536", "@a", "ssh://a", "a@b@c"] {
            assert_eq!(parts(wrong), None, "{wrong}");
        }
    }
}
