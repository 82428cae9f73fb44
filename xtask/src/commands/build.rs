//! `build`: bakes a profile into a disk image.

use anyhow::Result;
use nodekiln_harness::Home;
use nodekiln_images::DiskFormat;
use serde_json::json;

use crate::{
    host_packages,
    output::Output,
    profile::{self, LockArgs, Workshop},
};

#[derive(clap::Args)]
#[command(after_help = "Example: nodekiln build debian13-kubeadm-1.32 --format raw --output json")]
pub(crate) struct Args {
    /// A built-in profile's name, or a profile's path
    #[arg(value_name = "P")]
    profile: String,
    /// The disk format: qcow2 or raw
    #[arg(long, default_value = "qcow2")]
    format: DiskFormat,
    #[command(flatten)]
    lock: LockArgs,
    #[command(flatten)]
    output: Output,
}

pub(crate) fn run(args: Args) -> Result<()> {
    let source = profile::find(&args.profile)?;
    host_packages::ensure_installed(&nodekiln_images::host_needs())?;
    let workshop = Workshop::open(&Home::from_env()?, args.lock)?;
    let locked = workshop.locked(&source)?;
    let image = nodekiln_images::build(&locked, &workshop.store, args.format, &*workshop.progress)?;
    drop(workshop);
    let data = json!({
        "files": [{"format": image.format, "path": image.disk, "sha256": image.sha256}],
        "kernel": image.kernel,
        "initrd": image.initrd,
        "cmdline": image.cmdline,
        "cached": image.cached,
    });
    args.output.print(format!("{}  {}", image.sha256, image.disk.display()), &data)
}
