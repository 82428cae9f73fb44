//! What a healthy kubeadm cluster runs.

use nodekiln_profiles::Role;

use super::{coredns, image};
use crate::{
    Node, Plan,
    expected::{Expected, ExpectedPods, RoleLabels},
};

pub(super) fn system(plan: &Plan) -> Expected {
    let control_plane = image::CONTROL_PLANE.map(|name| ExpectedPods {
        is_versioned: name != "etcd",
        ..ExpectedPods::on_each(plan.servers(), name)
    });
    let others = [
        ExpectedPods { is_versioned: true, ..ExpectedPods::on_each(plan.nodes(), "kube-proxy") },
        ExpectedPods::at_least(coredns::REPLICAS, "coredns"),
    ];
    Expected::new(plan, control_plane.into_iter().chain(others).collect())
}

pub(super) fn role_labels(node: &Node) -> RoleLabels {
    let required = Vec::from_iter((node.role == Role::Server).then_some("control-plane"));
    RoleLabels { required, optional: Vec::new() }
}
