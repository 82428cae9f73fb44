//! Stand-ins for NVIDIA's repositories, and for the registry with its device plugin.

use std::{path::Path, process::Command};

use anyhow::{Result, ensure};
use serde_json::Value;

use super::{Project, server::serve_folder};

/// Runs `nvidia.py`, which says what the arguments are.
pub(crate) fn make(arguments: &[&str], out: &Path) -> Result<()> {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/common/nvidia.py");
    ensure!(Command::new("python3").arg(script).args(arguments).arg(out).status()?.success());
    Ok(())
}

/// Gives `profile` a `[gpu]` table that draws on repositories of `kind`, and builds it as `gpu.toml`.
/// Returns the proof.
pub(crate) fn build(project: &Project, kind: &str, profile: &str) -> Result<Value> {
    make(&[kind], &project.path("nvidia"))?;
    let url = serve_folder(project.path("nvidia"))?;
    let gpu = format!(
        "\n[gpu]\nmodel = 'h100'\nbranch = 595\nfabric_manager = true\ndevice_plugin_image = '{}/plugin:1'\n\
         [repositories.nvidia-toolkit]\nurl = '{url}/toolkit'\nkey = 'nvidia/toolkit/gpgkey'\n",
        url.trim_start_matches("http://")
    );
    project.write("gpu.toml", &format!("{profile}{gpu}"));
    let mut command = project.online_command("build gpu.toml --format raw --output json");
    let output = command.env("NODEKILN_NVIDIA_MIRROR", format!("{url}/cuda")).output()?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let lock = project.read("gpu.lock");
    ensure!(lock.contains("PGP PUBLIC KEY") && lock.contains("plugin:1"), "{lock}");
    ensure!(
        !lock.contains("name = \"dkms\"") && !lock.contains("595.20") && !lock.contains("610.10"),
        "{lock}"
    );
    Ok(serde_json::from_slice::<Value>(&output.stdout)?["gpu"].take())
}
