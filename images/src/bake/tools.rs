//! The tools tree: locked Debian packages, unpacked and never configured.

use std::path::PathBuf;

use anyhow::{Context, Result};
use fs_err as fs;

use super::{Kiln, unpacked_size};
use crate::{deb, parallel, sandbox::MOUNT_POINTS, store::Entry};

pub(super) fn entry(kiln: &Kiln) -> Result<Entry> {
    let digests: Vec<_> = kiln.locked.pins().tools.packages.iter().map(|it| it.sha256).collect();
    super::entry("tools", (digests, MOUNT_POINTS))
}

pub(super) fn bake(kiln: &Kiln) -> Result<PathBuf> {
    let (entry, tools) = (entry(kiln)?, &kiln.locked.pins().tools);
    if let Some(folder) = kiln.store.find(&entry) {
        return Ok(folder);
    }
    kiln.fetch(&[tools])?;
    kiln.stage(&entry, "the tools tree", |work| {
        kiln.store.require_space(unpacked_size(tools), "it")?;
        parallel::map(&tools.packages, parallel::cores(), |package| {
            deb::unpack(&kiln.store.file(package.sha256), &work.out())
                .with_context(|| format!("cannot unpack {}", package.path.file_name()))
        })?;
        for folder in MOUNT_POINTS {
            fs::create_dir_all(work.out().join(folder))?;
        }
        Ok(())
    })
}
