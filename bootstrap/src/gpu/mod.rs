//! What a GPU node holds beside its driver, and what a cluster needs to use it.

#[cfg(test)]
mod tests;

use nodekiln_profiles::{
    cluster::{Taint, TaintEffect},
    gpu::GpuSetup,
};

use crate::recipe::{Content, File, Recipe};

/// The resource that pods ask for, and the key of the taint.
pub const RESOURCE: &str = "nvidia.com/gpu";

/// On every node with a GPU image. NVIDIA's own charts select by it too.
pub const LABEL: &str = "nvidia.com/gpu.present";

/// The RuntimeClass, and containerd's handler.
pub const RUNTIME_CLASS: &str = "nvidia";

/// The DaemonSet in `kube-system`.
pub const DEVICE_PLUGIN: &str = "nvidia-device-plugin";

const UNIT: &str = "nodekiln-gpu.service";
const FABRIC_MANAGER: &str = "nvidia-fabricmanager.service";

pub(crate) fn taint() -> Taint {
    Taint { key: RESOURCE.into(), value: Some("present".into()), effect: TaintEffect::NoSchedule }
}

pub(crate) fn extend_recipe(recipe: &mut Recipe, gpu: &GpuSetup) {
    let units = "/etc/systemd/system";
    recipe.files.extend([
        File::text("/etc/modprobe.d/nodekiln-gpu.conf", include_str!("modprobe.conf")),
        File::program(
            "/usr/local/sbin/nodekiln-gpu",
            Content::Text(include_str!("start.sh").into()),
        ),
        File::text(format!("{units}/{UNIT}"), include_str!("nodekiln-gpu.service")),
    ]);
    recipe.enabled_units.push(UNIT);
    recipe.enabled_units.extend(gpu.fabric_manager.then_some(FABRIC_MANAGER));
    // NVIDIA's units fail on a machine without their hardware, and leave it `degraded`.
    for unit in [FABRIC_MANAGER, "nvidia-persistenced.service", "nvidia-powerd.service"] {
        let condition = "[Service]\nExecCondition=/usr/local/sbin/nodekiln-gpu present\n";
        recipe.files.push(File::text(format!("{units}/{unit}.d/nodekiln.conf"), condition));
    }
    // Ours writes the same file, before Kubernetes starts, with any version of the toolkit.
    for kind in ["path", "service"] {
        recipe.files.push(File::link(format!("{units}/nvidia-cdi-refresh.{kind}"), "/dev/null"));
    }
}
