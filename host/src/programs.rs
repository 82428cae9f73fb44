//! The few programs that come from the host. None of them writes an image's bytes.

use std::{env, path::PathBuf, process::Command};

use anyhow::{Context, Result};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct HostNeed {
    /// A name on the PATH, or an absolute path.
    pub program: &'static str,
    /// The package that has it for apt, and for dnf.
    packages: [&'static str; 2],
    pub purpose: &'static str,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PackageManager {
    Apt,
    Dnf,
}

pub const HELM: HostNeed = HostNeed::new("helm", ["helm"; 2], "renders and installs charts");
pub const APT_GET: HostNeed = HostNeed::new("apt-get", ["apt"; 2], "resolves packages");
pub const APT_CONFIG: HostNeed = HostNeed::new("apt-config", ["apt"; 2], "reads apt's settings");
pub const UNSHARE: HostNeed = HostNeed::new("unshare", ["util-linux"; 2], "makes the sandbox");
pub const SETPRIV: HostNeed =
    HostNeed::new("setpriv", ["util-linux"; 2], "ends the sandbox with its parent");
pub const MOUNT: HostNeed = HostNeed::new("mount", ["mount", "util-linux"], "lays out the sandbox");
pub const NEWUIDMAP: HostNeed =
    HostNeed::new("newuidmap", ["uidmap", "shadow-utils"], "gives the sandbox its user ids");
pub const NEWGIDMAP: HostNeed =
    HostNeed::new("newgidmap", ["uidmap", "shadow-utils"], "gives the sandbox its group ids");

impl PackageManager {
    /// By the host's release, since either kind of host may have the other's tool too.
    pub fn of_host() -> Option<Self> {
        Self::of(&std::fs::read_to_string("/etc/os-release").ok()?)
    }

    fn of(os_release: &str) -> Option<Self> {
        let ids = os_release
            .lines()
            .filter_map(|line| line.strip_prefix("ID=").or(line.strip_prefix("ID_LIKE=")));
        ids.flat_map(|ids| ids.split(['"', '\'', ' '])).find_map(|id| match id {
            "debian" | "ubuntu" => Some(Self::Apt),
            "fedora" | "rhel" => Some(Self::Dnf),
            _ => None,
        })
    }
}

impl HostNeed {
    pub const fn new(
        program: &'static str,
        packages: [&'static str; 2],
        purpose: &'static str,
    ) -> Self {
        Self { program, packages, purpose }
    }

    pub fn package(self, manager: PackageManager) -> &'static str {
        self.packages[manager as usize]
    }

    pub fn is_installed(self) -> bool {
        self.find().is_some()
    }

    pub fn locate(self) -> Result<PathBuf> {
        self.find().with_context(|| {
            let hint = match PackageManager::of_host() {
                Some(apt @ PackageManager::Apt) => {
                    format!("sudo apt-get install {}", self.package(apt))
                }
                Some(dnf @ PackageManager::Dnf) => {
                    format!("sudo dnf install {}", self.package(dnf))
                }
                None => "install it with this host's package manager".to_owned(),
            };
            format!("`{}`, which {}, is not installed\nhint: {hint}", self.program, self.purpose)
        })
    }

    fn find(self) -> Option<PathBuf> {
        let search = env::var_os("PATH").unwrap_or_default();
        env::split_paths(&search)
            .map(|folder| folder.join(self.program))
            .find(|path| path.is_file())
    }

    pub fn command(self) -> Result<Command> {
        let mut command = Command::new(self.locate()?);
        command.env("LC_ALL", "C");
        Ok(command)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_is_known_by_its_own_id_or_one_that_it_is_like() {
        let found = [
            "ID=fedora",
            "ID=\"rocky\"\nID_LIKE=\"rhel centos fedora\"",
            "ID=pop\nID_LIKE='ubuntu debian'",
            "VERSION_ID=debian\nID=nixos",
        ];
        let (apt, dnf) = (Some(PackageManager::Apt), Some(PackageManager::Dnf));
        assert_eq!(found.map(PackageManager::of), [dnf, dnf, apt, None]);
    }
}
