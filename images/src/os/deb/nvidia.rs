//! NVIDIA's driver as Debian, Ubuntu and NVIDIA's own repository for Debian package it.

use nodekiln_profiles::{
    FileError, Os,
    gpu::{Branch, DriverSource, Flavour},
};

use super::archive::is_ubuntu;
use crate::gpu::{Driver, Needs, USUAL_BRANCH};

pub(super) fn driver(os: Os, needs: &Needs) -> Result<Driver, FileError> {
    if is_ubuntu(os) { ubuntu(needs) } else { debian(os, needs) }
}

fn debian(os: Os, needs: &Needs) -> Result<Driver, FileError> {
    // Debian's own branch, the first in NVIDIA's repository for the release, and our choice there.
    let (own, first, usual) = match os {
        Os::Debian12 => (Branch(535), Branch(545), USUAL_BRANCH),
        _ => (Branch(550), Branch(590), Branch(595)),
    };
    let gpu = needs.gpu;
    let serves = |branch| needs.check(branch, "", "").is_ok();
    let is_own_best = match gpu.branch {
        Some(branch) => branch == own,
        // Debian's own does not compile against its current kernels, so it is the last resort.
        None => !gpu.fabric_manager && serves(own) && !serves(usual),
    };
    let source =
        gpu.source.unwrap_or(if is_own_best { DriverSource::Os } else { DriverSource::Nvidia });
    let is_open = needs.flavour == Flavour::Open;
    let (branch, mut packages, sources) = match source {
        DriverSource::Os => {
            let way_out = "set `source = \"nvidia\"`";
            needs.check(own, "source", way_out)?;
            if gpu.fabric_manager {
                return Err(gpu.error(
                    "fabric_manager",
                    "Debian has no Fabric Manager",
                    "use branch 580 or later, from `source = \"nvidia\"`",
                ));
            }
            if gpu.branch.is_some_and(|branch| branch != own) {
                return Err(gpu.error("branch", format!("{os} has only branch {own}"), way_out));
            }
            let sources = if is_open { "nvidia-open-kernel-dkms" } else { "nvidia-kernel-dkms" };
            (own, vec!["libcuda1".to_owned(), "nvidia-smi".to_owned()], sources)
        }
        DriverSource::Nvidia => {
            let (branch, way_out) = (gpu.branch.unwrap_or(usual), "use Debian 12, Ubuntu or Rocky");
            needs.check(branch, "model", &format!("NVIDIA has none for {os}, so {way_out}"))?;
            if branch < first {
                let cause = format!("NVIDIA's repository for {os} starts at branch {first}");
                return Err(gpu.error(
                    "branch",
                    cause,
                    format!("use {own}, which is Debian's, or {first} or later"),
                ));
            }
            let sources = if is_open { "nvidia-kernel-open-dkms" } else { "nvidia-kernel-dkms" };
            (branch, vec!["nvidia-driver-cuda".to_owned()], sources)
        }
    };
    packages.extend(["firmware-nvidia-gsp", "nvidia-modprobe"].map(str::to_owned));
    packages.extend(gpu.fabric_manager.then(|| match branch < USUAL_BRANCH {
        true => format!("nvidia-fabricmanager-{branch}"),
        false => "nvidia-fabricmanager".to_owned(),
    }));
    Ok(Driver {
        source,
        branch: Some(branch),
        flavour: needs.flavour,
        packages,
        sources: Some(sources.into()),
    })
}

/// Canonical compiles and signs the modules for each of its kernels.
fn ubuntu(needs: &Needs) -> Result<Driver, FileError> {
    let gpu = needs.gpu;
    if gpu.source == Some(DriverSource::Nvidia) {
        let hint = "remove `source`, or name NVIDIA's packages in `gpu.driver`";
        return Err(gpu.error(
            "source",
            "on Ubuntu the driver comes from Ubuntu's own archive",
            hint,
        ));
    }
    let branch = gpu.branch.unwrap_or(USUAL_BRANCH);
    let open = if needs.flavour == Flavour::Open { "-open" } else { "" };
    let parts =
        ["libnvidia-compute", "nvidia-compute-utils", "nvidia-kernel-common", "nvidia-utils"];
    let mut packages = Vec::from(parts.map(|part| format!("{part}-{branch}-server")));
    packages.extend(gpu.fabric_manager.then(|| format!("nvidia-fabricmanager-{branch}")));
    let sources =
        needs.must_compile().then(|| format!("nvidia-kernel-source-{branch}-server{open}"));
    if sources.is_none() {
        packages.push(format!("linux-modules-nvidia-{branch}-server{open}-generic"));
    }
    Ok(Driver {
        source: DriverSource::Os,
        branch: Some(branch),
        flavour: needs.flavour,
        packages,
        sources,
    })
}
