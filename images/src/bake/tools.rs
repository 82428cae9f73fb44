//! The tools tree: locked Debian packages, unpacked and never configured.

use std::path::PathBuf;

use anyhow::{Context, Result};
use fs_err as fs;
use nodekiln_host::parallel;
use nodekiln_profiles::lock::PackageSet;
use nodekiln_store::{Entry, Inputs, Store, Work};

use super::{Kiln, unpacked_size};
use crate::{deb, sandbox::MOUNT_POINTS};

pub(super) fn entry(kiln: &Kiln) -> Result<Entry> {
    entry_of(&kiln.locked.pins().tools)
}

pub(super) fn bake(kiln: &Kiln) -> Result<PathBuf> {
    let (entry, tools) = (entry(kiln)?, &kiln.locked.pins().tools);
    if let Some(folder) = kiln.store.find(&entry) {
        return Ok(folder);
    }
    kiln.fetch(&[tools])?;
    kiln.stage(&entry, "the tools tree", |work| unpack(tools, kiln.store, work))
}

pub(crate) fn entry_of(tools: &PackageSet) -> Result<Entry> {
    let mut inputs = Inputs::default().with("the mount points", MOUNT_POINTS)?;
    for package in &tools.packages {
        inputs = inputs.with(format!("the tool {}", package.name), package.sha256)?;
    }
    super::entry_of("tools", inputs)
}

/// The packages must be in the store.
pub(crate) fn unpack(tools: &PackageSet, store: &Store, work: &Work) -> Result<()> {
    store.require_space(unpacked_size(tools), "it")?;
    parallel::map(&tools.packages, parallel::cores(), |package| {
        deb::unpack(&store.file(package.sha256), &work.out())
            .with_context(|| format!("cannot unpack {}", package.path.file_name()))
    })?;
    for folder in MOUNT_POINTS {
        fs::create_dir_all(work.out().join(folder))?;
    }
    Ok(())
}
