//! Inputs shared by this crate's tests.

#[path = "../../cluster/src/testing/objects.rs"]
pub(crate) mod clusters;

pub(crate) use self::clusters::{image, owned_pod as pod};

pub(crate) fn plan() -> nodekiln_bootstrap::Plan {
    clusters::plan_named("x", clusters::KUBEADM, "pools.cp.role = 'server'")
}
