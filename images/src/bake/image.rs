//! A finished image: the raw disk, its conversion to another format or the root's tar archive, with its digest.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use fs_err as fs;
use nodekiln_host::parallel;
use nodekiln_profiles::{Profile, Sha256Digest, keyword_enum};
use nodekiln_store::{Entry, Inputs, digest::sha256_of_file};
use serde::{Deserialize, Serialize};

use super::{Kiln, disk, script, tools};
use crate::{GpuProof, sandbox::Sandbox};

const SCRIPT: &str = include_str!("convert.sh");
const MANIFEST: &str = "image.json";
const CMDLINE: &str = "cmdline";
const INITRD: &str = "initrd.img";
const KERNEL: &str = "vmlinuz";
const PACKAGES: &str = "packages.txt";

keyword_enum! {
    pub enum DiskFormat {
        Qcow2 = "qcow2",
        Raw = "raw",
        RawZstd = "raw.zst",
        Vmdk = "vmdk",
        /// The root file system alone, which container nodes boot.
        Tar = "tar",
    }
}

impl DiskFormat {
    /// What the file is made from.
    fn source(self) -> disk::Output {
        if self == Self::Tar { disk::Output::Tar } else { disk::Output::RawDisk }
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
    pub selinux: bool,
    pub needs_avx2: bool,
    pub gpu: Option<GpuProof>,
}

/// A row of the image's own package database.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Installed {
    pub(crate) name: String,
    pub(crate) version: String,
    pub(crate) architecture: String,
}

/// What is known of a disk beside its files.
#[derive(Serialize, Deserialize)]
struct Manifest {
    format: DiskFormat,
    sha256: Sha256Digest,
    cmdline: String,
    gpu: Option<GpuProof>,
}

pub(super) fn entry(kiln: &Kiln, format: DiskFormat) -> Result<Entry> {
    let source = disk::entry_for(kiln, format.source())?;
    let inputs = Inputs::default().with("the disk", source)?.with("the format", format)?;
    super::entry_of("format", inputs.with("nodekiln's script", SCRIPT)?)
}

pub(super) fn bake(kiln: &Kiln, format: DiskFormat) -> Result<PathBuf> {
    let (entry, raw) = (entry(kiln, format)?, disk::bake(kiln, format.source())?);
    let tools = tools::bake(kiln)?;
    kiln.stage(&entry, &format!("the {format} file"), |work| {
        let out = work.out();
        if matches!(format, DiskFormat::Raw | DiskFormat::Tar) {
            fs::hard_link(disk_path(&raw, format), disk_path(&out, format))?;
        } else {
            let mut sandbox = Sandbox::new(&tools, work)?;
            sandbox.link("disk.raw", &disk_path(&raw, DiskFormat::Raw))?;
            kiln.store.require_space(sandbox.input_size()?, "it")?;
            sandbox.set("FORMAT", format);
            sandbox.set("CONTENT_ID", format!("{:.8}", entry.key()));
            sandbox.run(&script(&[SCRIPT]), &kiln.store.log(&entry))?;
        }
        for name in [CMDLINE, INITRD, KERNEL, PACKAGES] {
            fs::copy(raw.join(name), out.join(name))?;
        }
        // The store would flush it afterwards, which leaves the processor idle.
        let disk = disk_path(&out, format);
        let flush = || Ok(fs::File::open(&disk)?.sync_all()?);
        let ((), sha256) = parallel::join(flush, || sha256_of_file(&disk))?;
        let (cmdline, gpu) = (fs::read_to_string(out.join(CMDLINE))?, disk::gpu_proof(&raw)?);
        let manifest = Manifest { format, sha256, cmdline, gpu };
        Ok(fs::write(out.join(MANIFEST), serde_json::to_vec_pretty(&manifest)?)?)
    })
}

impl Image {
    pub(super) fn read(folder: &Path, profile: &Profile) -> Result<Self> {
        let read = || anyhow::Ok(serde_json::from_slice(&fs::read(folder.join(MANIFEST))?)?);
        let Manifest { format, sha256, cmdline, gpu } = read().with_context(|| {
            format!("{} is damaged\nhint: delete it, and build again", folder.display())
        })?;
        let (kernel, initrd) = (folder.join(KERNEL), folder.join(INITRD));
        Ok(Self {
            disk: disk_path(folder, format),
            format,
            sha256,
            kernel,
            initrd,
            cmdline,
            selinux: profile.selinux,
            needs_avx2: profile.os.needs_avx2(),
            gpu,
        })
    }

    pub(crate) fn packages(&self) -> Result<Vec<Installed>> {
        let path = self.disk.with_file_name(PACKAGES);
        let row = |line: &str| match <[String; 3]>::try_from(Vec::from_iter(
            line.split(' ').map(str::to_owned),
        )) {
            Ok([name, version, architecture]) => Some(Installed { name, version, architecture }),
            Err(_) => None,
        };
        let rows: Option<_> = fs::read_to_string(&path)?.lines().map(row).collect();
        rows.with_context(|| format!("{} is not a list of packages", path.display()))
    }
}

fn disk_path(folder: &Path, format: DiskFormat) -> PathBuf {
    folder.join(format!("disk.{format}"))
}
