//! containerd's store with the OCI images unpacked in it, written by the image's own containerd.

use std::path::PathBuf;

use anyhow::Result;
use fs_err as fs;

use super::{Kiln, oci, os, script, tools};
use crate::store::Entry;

const SCRIPT: &str = include_str!("containerd.sh");

pub(super) fn entry(kiln: &Kiln) -> Result<Entry> {
    super::entry("containerd", (os::entry(kiln)?, oci::entries(kiln)?, script(&[SCRIPT])))
}

/// A layer to lay over the operating system.
pub(super) fn bake(kiln: &Kiln) -> Result<PathBuf> {
    let entry = entry(kiln)?;
    let (tools, system, images) = (tools::bake(kiln)?, os::bake(kiln)?, oci::bake_all(kiln)?);
    let folder = kiln.stage(&entry, "containerd's store", |work| {
        let sandbox = system.sandbox(&tools, work)?;
        let mut size = 0;
        for (name, image) in &images {
            sandbox.link(&format!("images/{name}"), image)?;
            size += fs::metadata(image)?.len();
        }
        kiln.store.require_space(size, "it")?;
        sandbox.run(&script(&[SCRIPT]), &kiln.store.log(&entry))
    })?;
    Ok(folder.join("containerd.tar"))
}
