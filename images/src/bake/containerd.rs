//! containerd's store with the OCI images unpacked in it, written by the image's own containerd.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use fs_err as fs;
use nodekiln_store::{
    Entry, Inputs,
    archive::{Archive, Data, Member},
};

use super::{Kiln, oci, os, script, tools};
use crate::bake::bolt::{self, Bucket, Item};

const SCRIPT: &str = include_str!("containerd.sh");
const LAYERS: [&str; 2] = ["containerd.tar", "containerd-metadata.tar"];
const DATABASES: [&str; 2] = [
    "/var/lib/containerd/io.containerd.metadata.v1.bolt/meta.db",
    "/var/lib/containerd/io.containerd.snapshotter.v1.overlayfs/metadata.db",
];

/// Go counts seconds from the year 1.
const GO_SECONDS_AT_1970: u64 = 62_135_596_800;

pub(super) fn entry(kiln: &Kiln) -> Result<Entry> {
    let inputs = Inputs::default()
        .with("the operating system", os::entry(kiln)?)?
        .with("the OCI images", oci::entries(kiln)?)?
        .with("nodekiln's script", script(&[SCRIPT]))?;
    super::entry_of("containerd", inputs)
}

/// The layers to lay over the operating system, by name.
pub(super) fn bake(kiln: &Kiln) -> Result<[(&'static str, PathBuf); 2]> {
    let entry = entry(kiln)?;
    let (tools, system, images) = (tools::bake(kiln)?, os::bake(kiln)?, oci::bake_all(kiln)?);
    let folder = kiln.stage(&entry, "containerd's store", |work| {
        let mut sandbox = system.sandbox(&tools, work)?;
        for (name, image) in &images {
            sandbox.link(&format!("images/{name}"), image)?;
        }
        kiln.store.require_space(sandbox.input_size()?, "it")?;
        sandbox.set("DATABASES", DATABASES.join(" "));
        sandbox.run(&script(&[SCRIPT]), &kiln.store.log(&entry))?;
        metadata_layer(&work.out(), system.epoch()?)?.write(&work.out().join(LAYERS[1]))
    })?;
    Ok(LAYERS.map(|name| (name, folder.join(name))))
}

/// Takes the databases out of `folder`, and gives them in a canonical form.
fn metadata_layer(folder: &Path, epoch: u64) -> Result<Archive> {
    // As Go marshals a time: a version, seconds, nanoseconds, and -1 for UTC.
    let time =
        [&[1][..], &(GO_SECONDS_AT_1970 + epoch).to_be_bytes(), &[0, 0, 0, 0, 0xff, 0xff]].concat();
    let mut layer = Archive::default();
    for path in DATABASES {
        let file = folder.join(path.rsplit('/').next().unwrap_or(path));
        let mut root =
            bolt::read(&fs::read(&file)?).with_context(|| format!("cannot read {path}"))?;
        set_times(&mut root, &time);
        layer.add(path, Member::File { mode: 0o600, data: Data::Bytes(bolt::write(&root)?) })?;
        fs::remove_file(file)?;
    }
    Ok(layer)
}

fn set_times(bucket: &mut Bucket, time: &[u8]) {
    for (key, item) in &mut bucket.items {
        match item {
            Item::Bucket(inner) => set_times(inner, time),
            Item::Value(value) if matches!(&key[..], b"createdat" | b"updatedat") => {
                *value = time.to_vec()
            }
            Item::Value(_) => {}
        }
    }
}
