//! The few programs that come from the host. None of them writes an image's bytes.

use std::{env, path::PathBuf, process::Command};

use anyhow::{Result, bail};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct HostNeed {
    pub program: &'static str,
    pub debian_package: &'static str,
    pub purpose: &'static str,
}

pub(crate) const APT_GET: HostNeed = HostNeed::new("apt-get", "apt", "resolves packages");
pub(crate) const APT_CONFIG: HostNeed = HostNeed::new("apt-config", "apt", "reads apt's settings");
pub(crate) const UNSHARE: HostNeed = HostNeed::new("unshare", "util-linux", "makes the sandbox");
pub(crate) const SETPRIV: HostNeed =
    HostNeed::new("setpriv", "util-linux", "ends the sandbox with its parent");
pub(crate) const MOUNT: HostNeed = HostNeed::new("mount", "mount", "lays out the sandbox");
pub(crate) const NEWUIDMAP: HostNeed =
    HostNeed::new("newuidmap", "uidmap", "gives the sandbox its user ids");
pub(crate) const NEWGIDMAP: HostNeed =
    HostNeed::new("newgidmap", "uidmap", "gives the sandbox its group ids");

/// What this user needs on the host to lock and bake.
pub fn host_needs() -> Vec<HostNeed> {
    let mut needs = vec![APT_GET, UNSHARE, SETPRIV, MOUNT];
    if !rustix::process::geteuid().is_root() {
        needs.push(NEWUIDMAP);
    }
    needs
}

impl HostNeed {
    const fn new(
        program: &'static str,
        debian_package: &'static str,
        purpose: &'static str,
    ) -> Self {
        Self { program, debian_package, purpose }
    }

    pub(crate) fn locate(self) -> Result<PathBuf> {
        let Self { program, debian_package, purpose } = self;
        let search = env::var_os("PATH").unwrap_or_default();
        let mut candidates = env::split_paths(&search).map(|folder| folder.join(program));
        match candidates.find(|path| path.is_file()) {
            Some(path) => Ok(path),
            None => bail!(
                "`{program}`, which {purpose}, is not installed\n\
                 hint: sudo apt-get install {debian_package}"
            ),
        }
    }

    pub fn command(self) -> Result<Command> {
        let mut command = Command::new(self.locate()?);
        command.env("LC_ALL", "C");
        Ok(command)
    }
}
