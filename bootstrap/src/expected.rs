//! What a healthy cluster runs.

use crate::{Plan, Software, distribution};

/// Pods that a healthy cluster runs in `kube-system`.
#[derive(Debug, Clone)]
pub struct ExpectedPods {
    /// The name of their static pod, DaemonSet or Deployment.
    pub name: &'static str,
    /// At least this many.
    pub count: usize,
}

pub fn pods(plan: &Plan, software: &Software) -> Vec<ExpectedPods> {
    distribution::of(software.distribution).expected_pods(plan)
}
