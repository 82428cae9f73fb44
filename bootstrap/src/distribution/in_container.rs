//! The settings without which Kubernetes does not start on a node that is a container.

use std::collections::BTreeSet;

use nodekiln_profiles::Distribution;

use crate::distribution;

/// A file that a container node has, and a VM has not.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct ContainerFile {
    pub path: String,
    pub text: String,
}

/// Those of every distribution, since `apply` may install any on the node. The files keep their effect
/// through that install, and through upgrades.
pub fn container_files() -> BTreeSet<ContainerFile> {
    Distribution::ALL.iter().flat_map(|one| distribution::of(*one).container_files()).collect()
}

/// Without their leading dashes.
pub(super) const KUBELET_FLAGS: [&str; 5] = [
    // The kubelet then goes on when it may not set the kernel's global values.
    "feature-gates=KubeletInUserNamespace=true",
    // The cgroups, the swap and the disk that the kubelet sees are the host's.
    "fail-cgroupv1=false",
    "fail-swap-on=false",
    "eviction-hard=nodefs.available<256Mi",
    "image-gc-high-threshold=100",
];
