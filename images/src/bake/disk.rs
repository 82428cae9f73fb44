//! The disk: the layers and the recipe's files in ext4, on a GPT.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use fs_err as fs;
use nodekiln_profiles::{Sha256Digest, keyword_enum};
use serde::{Deserialize, Serialize};

use super::{Kiln, containerd, content, os, script, tools};
use crate::{archive::sha256_of_file, store::Entry};

const SCRIPT: &str = include_str!("disk.sh");
const MANIFEST: &str = "image.json";

keyword_enum! {
    pub enum DiskFormat {
        Qcow2 = "qcow2",
        Raw = "raw",
    }
}

/// A baked image in the store. Its files must not be written to.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Image {
    pub disk: PathBuf,
    pub format: DiskFormat,
    /// Of `disk`.
    pub sha256: Sha256Digest,
    /// A copy of the disk's kernel, for booting it directly.
    pub kernel: PathBuf,
    pub initrd: PathBuf,
    pub cmdline: String,
    /// Whether it was in the store already.
    pub cached: bool,
}

/// What is known of a disk beside its files. Versioned by the stages' revision.
#[derive(Serialize, Deserialize)]
struct Manifest {
    format: DiskFormat,
    sha256: Sha256Digest,
    cmdline: String,
}

pub(super) fn entry(kiln: &Kiln, format: DiskFormat) -> Result<Entry> {
    super::entry("disk", (contents(kiln)?, format))
}

pub(super) fn bake(kiln: &Kiln, format: DiskFormat) -> Result<PathBuf> {
    let (entry, seed) = (entry(kiln, format)?, contents(kiln)?.key());
    let (tools, system) = (tools::bake(kiln)?, os::bake(kiln)?);
    let images = kiln.recipe.image_prefix.is_none().then(|| containerd::bake(kiln)).transpose()?;
    let files = content::node_files(kiln, "")?;
    kiln.stage(&entry, "the disk", |work| {
        let mut sandbox = system.sandbox(&tools, work)?;
        images.iter().try_for_each(|images| sandbox.link("containerd.tar", images))?;
        let files_layer = sandbox.input("files.tar")?;
        files.write(&files_layer)?;
        let mut size = 0;
        for layer in [&system.layer(), &files_layer].into_iter().chain(&images) {
            size += fs::metadata(layer)?.len();
        }
        // The raw disk and its conversion exist side by side.
        kiln.store.require_space(2 * size, "it")?;

        for name in ["DISK_ID", "BIOS_ID", "ESP_ID", "ROOT_ID", "ROOT_UUID", "HASH_SEED"] {
            sandbox.set(name, uuid(seed, name));
        }
        sandbox.set("UNITS", kiln.recipe.enabled_units.join(" "));
        sandbox.set("USERS", kiln.recipe.users.join(" "));
        sandbox.set("FORMAT", format);
        sandbox.run(&script(&[SCRIPT]), &kiln.store.log(&entry))?;

        let manifest = Manifest {
            format,
            sha256: sha256_of_file(&disk_path(&work.out(), format))?,
            cmdline: format!("root=UUID={} rw console=ttyS0,115200n8", uuid(seed, "ROOT_UUID")),
        };
        Ok(fs::write(work.out().join(MANIFEST), serde_json::to_vec_pretty(&manifest)?)?)
    })
}

impl Image {
    pub(super) fn read(folder: &Path, cached: bool) -> Result<Self> {
        let read = || anyhow::Ok(serde_json::from_slice(&fs::read(folder.join(MANIFEST))?)?);
        let Manifest { format, sha256, cmdline } = read().with_context(|| {
            format!("{} is damaged\nhint: delete it, and build again", folder.display())
        })?;
        let (kernel, initrd) = (folder.join("vmlinuz"), folder.join("initrd.img"));
        Ok(Self {
            disk: disk_path(folder, format),
            format,
            sha256,
            kernel,
            initrd,
            cmdline,
            cached,
        })
    }
}

/// Names what is on the disk, whatever its format.
fn contents(kiln: &Kiln) -> Result<Entry> {
    let recipe = &kiln.recipe;
    let files = (&recipe.files, content::entries(kiln, &recipe.files)?);
    super::entry(
        "disk",
        (
            containerd::entry(kiln)?,
            files,
            &recipe.enabled_units,
            &recipe.users,
            &recipe.image_prefix,
            script(&[SCRIPT]),
        ),
    )
}

fn disk_path(folder: &Path, format: DiskFormat) -> PathBuf {
    folder.join(format!("disk.{format}"))
}

/// A version 4 UUID that follows from `seed`, and differs for each `purpose`.
fn uuid(seed: Sha256Digest, purpose: &str) -> String {
    let hex = Sha256Digest::of(format!("{seed} {purpose}")).to_string();
    format!("{}-{}-4{}-8{}-{}", &hex[..8], &hex[8..12], &hex[13..16], &hex[17..20], &hex[20..32])
}
