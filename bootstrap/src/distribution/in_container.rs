//! The settings without which Kubernetes does not start on a node that is a container.

use nodekiln_profiles::Minor;

use crate::{Software, distribution};

/// A file that a container node has, and a VM has not.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ContainerFile {
    pub path: String,
    pub text: String,
}

/// The files keep their effect through an install on the node, and through its upgrades.
pub fn container_files(software: &Software) -> Vec<ContainerFile> {
    distribution::of(software.distribution).container_files(software)
}

/// Without their leading dashes.
pub(super) fn kubelet_flags(software: &Software) -> Vec<&'static str> {
    let mut flags = vec![
        // The kubelet then goes on when it may not set the kernel's global values.
        "feature-gates=KubeletInUserNamespace=true",
        // The swap and the disk that the kubelet sees are the host's.
        "fail-swap-on=false",
        "eviction-hard=nodefs.available<256Mi",
        "image-gc-high-threshold=100",
    ];
    if software.kubernetes.minor >= Minor::new(1, 31) {
        flags.push("fail-cgroupv1=false");
    }
    flags
}
