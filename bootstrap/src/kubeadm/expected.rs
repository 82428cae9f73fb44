//! What a healthy kubeadm cluster runs.

use super::{coredns, image};
use crate::{Plan, expected::ExpectedPods};

pub(super) fn pods(plan: &Plan) -> Vec<ExpectedPods> {
    let servers = plan.servers().count();
    let others = [("kube-proxy", plan.nodes().len()), ("coredns", coredns::REPLICAS)];
    (image::CONTROL_PLANE.map(|name| (name, servers)).into_iter().chain(others))
        .map(|(name, count)| ExpectedPods { name, count })
        .collect()
}
