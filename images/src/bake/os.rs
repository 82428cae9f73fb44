//! The operating system, with nothing of the Kubernetes release in it.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use fs_err as fs;
use nodekiln_bootstrap::payload::first_boot;
use nodekiln_profiles::lock::{Package, PackageSet, Repository};
use nodekiln_store::{Entry, Inputs, Work};

use super::{Kiln, tools, unpacked_size};
use crate::sandbox::Sandbox;

const INIT: &str = include_str!("init.sh");
const EPOCH_FILE: &str = "epoch";

/// The stage's output.
pub(super) struct System(PathBuf);

pub(super) fn entry(kiln: &Kiln) -> Result<Entry> {
    let (pins, profile) = (kiln.locked.pins(), kiln.locked.profile());
    let mut inputs = Inputs::default()
        .with("the tools", tools::entry(kiln)?)?
        .with("the platform", (profile.os, profile.platform))?
        .with("the repositories' keys", (&pins.repositories, kiln.script_inputs()))?
        .with("nodekiln's script", (script(kiln), INIT))?;
    for package in &pins.os.packages {
        inputs = inputs
            .with(format!("the package {}", package.name), (package.sha256, package.bootstrap))?;
    }
    super::entry_of("os", inputs)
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
        let folder = |package: &Package| match package.repository {
            _ if package.bootstrap => "bootstrap",
            Repository::Local => "local",
            _ => "packages",
        };
        let epoch = link_packages(kiln, os, &sandbox, folder)?;
        fs::write(work.out().join(EPOCH_FILE), epoch.to_string())?;
        fs::write(sandbox.input("init")?, INIT)?;
        sandbox.set("SOURCE_DATE_EPOCH", epoch);
        sandbox.set("PLATFORM", kiln.locked.profile().platform);
        if kiln.locked.pins().modules.is_some() {
            sandbox.set("MODULES_APART", true);
        }
        kiln.prepare(&sandbox)?;
        sandbox.run(&script(kiln), &kiln.store.log(&entry))
    })?;
    Ok(System(folder))
}

/// Shows each package in its `folder` under `/in`, and returns the date of the newest.
pub(super) fn link_packages(
    kiln: &Kiln,
    set: &PackageSet,
    sandbox: &Sandbox,
    folder: fn(&Package) -> &'static str,
) -> Result<u64> {
    let mut epoch = 0;
    for package in &set.packages {
        let (file, name) = (kiln.store.file(package.sha256), package.path.file_name());
        sandbox.link(&format!("{}/{name}", folder(package)), &file)?;
        epoch = epoch
            .max(kiln.family().build_time(&file).with_context(|| format!("cannot read {name}"))?);
    }
    Ok(epoch)
}

fn script(kiln: &Kiln) -> String {
    let first_boot = format!(
        "FIRST_BOOT_PENDING={} FIRST_BOOT_RESUMED={} JOIN_UNIT={}\n{}",
        first_boot::PENDING,
        first_boot::RESUMED,
        first_boot::JOIN_UNIT,
        include_str!("first-boot.sh"),
    );
    kiln.script(&[
        kiln.family().install_script(),
        include_str!("initramfs.sh"),
        &first_boot,
        include_str!("os.sh"),
    ])
}

impl System {
    /// The date of the newest package, which follows from the lock. No packaged file is younger.
    pub(super) fn epoch(&self) -> Result<u64> {
        Ok(fs::read_to_string(self.0.join(EPOCH_FILE))?.parse()?)
    }

    /// A sandbox with the system as `/in/os.tar`, and its epoch as `SOURCE_DATE_EPOCH`.
    pub(super) fn sandbox(&self, tools: &Path, work: &Work) -> Result<Sandbox> {
        let mut sandbox = Sandbox::new(tools, work)?;
        sandbox.link("os.tar", &self.0.join("root.tar"))?;
        sandbox.set("SOURCE_DATE_EPOCH", self.epoch()?);
        Ok(sandbox)
    }
}
