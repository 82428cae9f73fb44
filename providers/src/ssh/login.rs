//! How OpenSSH's client logs in to a host.

use std::{fmt, process::Command};

use anyhow::{Context, Result};
use nodekiln_profiles::{ClusterFile, cluster::SshAddress};

/// What a root shell on any of the supported systems should start with.
pub(super) const ENVIRONMENT: &str = "export PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin LC_ALL=C.UTF-8; umask 022; cd /";

#[derive(Debug, Clone)]
pub struct Login {
    address: SshAddress,
    jump: Option<SshAddress>,
    /// For the jump host too.
    options: Vec<String>,
}

impl Login {
    /// With the settings of the file's `[provider.ssh]`.
    pub fn new(file: &ClusterFile, address: SshAddress) -> Result<Self> {
        let provider = file.spec.ssh_provider().with_context(|| {
            let hint = "add `[provider.ssh]` for existing hosts; `up` boots the file in QEMU";
            file.text.error("the file names no provider, so it has no real cluster").with_hint(hint)
        })?;
        let path = |stated: &str| {
            let path = if stated.starts_with('~') {
                stated.into()
            } else {
                std::path::absolute(file.folder().join(stated))?
            };
            // OpenSSH expands `%`, and splits at spaces.
            anyhow::Ok(format!(
                "\"{}\"",
                path.display()
                    .to_string()
                    .replace('%', "%%")
                    .replace('\\', "\\\\")
                    .replace('"', "\\\"")
            ))
        };
        let mut options = Vec::new();
        if let Some(key) = &provider.key {
            options.extend([
                format!("IdentityFile={}", path(key.get_ref().trim())?),
                "IdentitiesOnly=yes".into(),
            ]);
        }
        if let Some(known_hosts) = &provider.known_hosts {
            options.push(format!("UserKnownHostsFile={}", path(known_hosts.trim())?));
        }
        let (user, port) = (address.user.or(provider.user.clone()), address.port.or(provider.port));
        Ok(Self {
            address: SshAddress { user, port, host: address.host },
            jump: provider.jump.clone(),
            options,
        })
    }

    /// A login shell of root's, or else `command`, as `ssh` takes one.
    pub fn shell(&self, command: &[String], can_ask: bool) -> Result<Command> {
        let script = match command {
            [] => "exec bash --login".to_owned(),
            words => format!("{ENVIRONMENT}; {}", words.join(" ")),
        };
        let as_root = r#"[ "$(id -u)" = 0 ] || set -- sudo -H "$@"; exec "$@""#;
        let mut ssh =
            self.command(can_ask, if command.is_empty() && can_ask { &["-t"] } else { &[] })?;
        ssh.arg(shlex::try_join(["sh", "-c", as_root, "sh", "bash", "--norc", "-c", &script])?);
        Ok(ssh)
    }

    pub(super) fn has_jump(&self) -> bool {
        self.jump.is_some()
    }

    /// Lacks only the remote command. With `can_ask`, the terminal is asked about an unknown host key,
    /// and for a passphrase. A changed host key is refused, whatever the user's configuration says.
    pub(super) fn command(&self, can_ask: bool, flags: &[&str]) -> Result<Command> {
        let words = |address: &SshAddress, flags: &[&str]| {
            let (batch, unknown) = if can_ask { ("no", "ask") } else { ("yes", "yes") };
            let fixed = [
                format!("BatchMode={batch}"),
                format!("StrictHostKeyChecking={unknown}"),
                "ServerAliveInterval=20".into(),
                "ServerAliveCountMax=6".into(),
                "RemoteCommand=none".into(),
                "ControlPersist=no".into(),
            ];
            let mut words =
                Vec::from_iter(self.options.iter().chain(&fixed).map(|it| format!("-o{it}")));
            words.extend(address.user.iter().map(|user| format!("-l{user}")));
            words.extend(address.port.iter().map(|port| format!("-p{port}")));
            words.extend(flags.iter().map(|it| it.to_string()).chain([address.host.clone()]));
            words
        };
        let mut ssh = Command::new("ssh");
        // `ProxyJump` would not pass the key and the file of host keys on.
        if let Some(jump) = &self.jump {
            let words = shlex::try_join(words(jump, &[]).iter().map(String::as_str))?;
            ssh.arg(format!("-oProxyCommand=ssh -W '[%h]:%p' {}", words.replace('%', "%%")));
        }
        ssh.args(words(&self.address, flags));
        Ok(ssh)
    }
}

impl fmt::Display for Login {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.address.fmt(f)
    }
}
