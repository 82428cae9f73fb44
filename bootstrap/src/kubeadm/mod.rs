//! Upstream Kubernetes, set up by kubeadm.

mod config;
mod coredns;
mod image;
mod node;
mod pod_network;
mod upgrade;

use anyhow::Result;
use nodekiln_profiles::{KubernetesVersion, Profile, Role};

use crate::{
    Node, Plan, Secrets, Software,
    cloud_init::NodeSetup,
    distribution::Bootstrap,
    lifecycle::{ExpectedPods, Units, UpgradeStep},
    recipe::{Recipe, Requirements, Versions},
};

const KUBECTL: &str = "kubectl --kubeconfig /etc/kubernetes/admin.conf";

pub(crate) struct Kubeadm;

impl Bootstrap for Kubeadm {
    fn requirements(&self, profile: &Profile) -> Result<Requirements> {
        image::requirements(profile)
    }

    fn recipe(&self, versions: &Versions) -> Result<Recipe> {
        image::recipe(versions)
    }

    fn kubernetes_version(&self, versions: &Versions) -> Result<KubernetesVersion> {
        image::kubernetes_version(versions)
    }

    fn node_setup(
        &self,
        plan: &Plan,
        node: &Node,
        software: &Software,
        secrets: &Secrets,
    ) -> Result<NodeSetup> {
        node::setup(plan, node, software, secrets)
    }

    fn units(&self, _: Role) -> Units {
        Units { join: node::JOIN_UNIT, kubelet: "kubelet.service" }
    }

    fn expected_pods(&self, plan: &Plan) -> Vec<ExpectedPods> {
        let servers = plan.servers().count();
        let others = [("kube-proxy", plan.nodes().len()), ("coredns", coredns::REPLICAS)];
        (image::CONTROL_PLANE.map(|name| (name, servers)).into_iter().chain(others))
            .map(|(name, count)| ExpectedPods { name, count })
            .collect()
    }

    fn upgrade(&self, plan: &Plan, from: &Software, to: &Software) -> Result<Vec<UpgradeStep>> {
        upgrade::steps(plan, from, to)
    }
}
