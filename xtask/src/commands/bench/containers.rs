//! The four scenarios on container nodes, beside the same on emulated VMs.

use anyhow::Result;

use super::{Comparison, NEXT_PROFILE, PROFILE, Scratch};

pub(super) fn compare(scratch: &Scratch) -> Result<Comparison> {
    // No bake is timed, but the container side still unpacks its root.
    scratch.run(&format!("build {PROFILE} --format qcow2 --format tar"))?;
    scratch.bundle(NEXT_PROFILE)?;
    let e2e = |driver: &str| {
        let mut command = scratch.nodekiln(&format!("e2e --strict --driver {driver}"))?;
        scratch.time(command.env("NODEKILN_ACCEL", "tcg").env_remove("NODEKILN_CHECKOUT"))
    };
    let containers = e2e("container");
    // The user cannot delete the unpacked root with the rest of the scratch folder.
    nodekiln_harness::cache_limit::collect_roots(&scratch.home(), false)?;
    Ok(Comparison {
        work: "the four scenarios on containers",
        beside: "emulated VMs",
        unit: "s",
        figures: [containers?, e2e("qemu")?],
        target: 0.2,
    })
}
