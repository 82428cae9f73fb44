//! Everything that knows QEMU: its command line, its monitor and its disks.

mod accelerator;
mod machine;
mod qmp;
mod vfio;

use std::path::Path;

pub use accelerator::Accelerator;
use anyhow::{Context, Result, ensure};
pub(crate) use machine::{CONTROL_ADDRESS, CONTROL_MAC, Machine};
use nodekiln_images::Image;
use nodekiln_profiles::ByteSize;
pub(crate) use qmp::Qmp;
pub(crate) use vfio::check_vfio;

pub(crate) const PROGRAM: &str = "qemu-system-x86_64";
pub(crate) const IMAGE_PROGRAM: &str = "qemu-img";

/// Makes a copy-on-write disk over `image`, which is never written to.
pub(crate) async fn create_overlay(image: &Image, size: ByteSize, path: &Path) -> Result<()> {
    let output = tokio::process::Command::new(IMAGE_PROGRAM)
        .args(["create", "-q", "-f", "qcow2", "-F", &image.format.to_string(), "-b"])
        .args([&image.disk, path])
        .arg(format!("{}M", size.as_mib()))
        .output()
        .await
        .with_context(|| format!("cannot run {IMAGE_PROGRAM}"))?;
    let stderr = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "cannot create {}: {}", path.display(), stderr.trim());
    Ok(())
}
