//! The one interface behind which the Kubernetes distributions differ.

use anyhow::Result;
use nodekiln_profiles::{Distribution, KubernetesVersion, Profile, Role};

use crate::{
    Node, Plan, Secrets, Software,
    cloud_init::NodeSetup,
    kubeadm::Kubeadm,
    lifecycle::{ExpectedPods, Units, UpgradeStep},
    recipe::{Recipe, Requirements, Versions},
};

pub(crate) trait Bootstrap {
    fn requirements(&self, profile: &Profile) -> Result<Requirements>;
    fn recipe(&self, versions: &Versions) -> Result<Recipe>;
    fn kubernetes_version(&self, versions: &Versions) -> Result<KubernetesVersion>;
    fn node_setup(
        &self,
        plan: &Plan,
        node: &Node,
        software: &Software,
        secrets: &Secrets,
    ) -> Result<NodeSetup>;
    fn units(&self, role: Role) -> Units;
    fn expected_pods(&self, plan: &Plan) -> Vec<ExpectedPods>;
    fn upgrade(&self, plan: &Plan, from: &Software, to: &Software) -> Result<Vec<UpgradeStep>>;
}

pub(crate) fn of(distribution: Distribution) -> &'static dyn Bootstrap {
    match distribution {
        Distribution::Kubeadm => &Kubeadm,
    }
}
