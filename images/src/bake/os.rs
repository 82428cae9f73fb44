//! The operating system, with nothing of the Kubernetes release in it.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use fs_err as fs;
use nodekiln_profiles::Os;

use super::{Kiln, tools, unpacked_size};
use crate::{
    deb,
    sandbox::Sandbox,
    store::{Entry, Work},
};

const INIT: &str = include_str!("init.sh");
const EPOCH_FILE: &str = "epoch";

/// The stage's output.
pub(super) struct System(PathBuf);

pub(super) fn entry(kiln: &Kiln) -> Result<Entry> {
    let packages = kiln.locked.pins().os.packages.iter();
    let packages: Vec<_> = packages.map(|it| (&it.name, it.sha256, it.bootstrap)).collect();
    super::entry("os", (tools::entry(kiln)?, packages, script(kiln), INIT))
}

pub(super) fn bake(kiln: &Kiln) -> Result<System> {
    let (entry, os) = (entry(kiln)?, &kiln.locked.pins().os);
    if let Some(folder) = kiln.store.find(&entry) {
        return Ok(System(folder));
    }
    kiln.fetch(&[os])?;
    let tools = tools::bake(kiln)?;
    let folder = kiln.stage(&entry, "the operating system", |work| {
        kiln.store.require_space(unpacked_size(os), "it")?;
        let mut sandbox = Sandbox::new(&tools, work)?;
        let mut epoch = 0;
        for package in &os.packages {
            let (file, name) = (kiln.store.file(package.sha256), package.path.file_name());
            let folder = if package.bootstrap { "bootstrap" } else { "packages" };
            sandbox.link(&format!("{folder}/{name}"), &file)?;
            epoch =
                epoch.max(deb::build_time(&file).with_context(|| format!("cannot read {name}"))?);
        }
        fs::write(work.out().join(EPOCH_FILE), epoch.to_string())?;
        fs::write(sandbox.input("init")?, INIT)?;
        sandbox.set("SOURCE_DATE_EPOCH", epoch);
        sandbox.run(&script(kiln), &kiln.store.log(&entry))
    })?;
    Ok(System(folder))
}

fn script(kiln: &Kiln) -> String {
    let install = match kiln.locked.pins().release {
        Os::Debian13 => deb::INSTALL_SCRIPT,
    };
    super::script(&[install, include_str!("initramfs.sh"), include_str!("os.sh")])
}

impl System {
    pub(super) fn layer(&self) -> PathBuf {
        self.0.join("root.tar")
    }

    /// A sandbox with the system as `/in/os.tar`. Its `SOURCE_DATE_EPOCH` is the date of the
    /// newest package, so that it follows from the lock and no packaged file is younger.
    pub(super) fn sandbox(&self, tools: &Path, work: &Work) -> Result<Sandbox> {
        let mut sandbox = Sandbox::new(tools, work)?;
        sandbox.link("os.tar", &self.layer())?;
        sandbox.set("SOURCE_DATE_EPOCH", fs::read_to_string(self.0.join(EPOCH_FILE))?);
        Ok(sandbox)
    }
}
