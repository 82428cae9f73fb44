//! What a healthy cluster runs, and how its nodes are marked.

use std::{collections::BTreeSet, net::IpAddr};

use anyhow::Result;
use nodekiln_profiles::{Cni, Name, cluster::Taint};
use serde_json::Value;

use crate::{
    Node, Plan,
    addons::{Addon, Content},
};

pub const SYSTEM_NAMESPACE: &str = "kube-system";

/// The kinds of object in an add-on's manifests that run pods in their own namespace.
pub const WORKLOADS: [&str; 5] = ["DaemonSet", "Deployment", "Job", "Pod", "StatefulSet"];

/// What the distribution and the add-ons run.
#[derive(Debug, Clone)]
pub struct Expected {
    pub pods: Vec<ExpectedPods>,
    /// Whatever runs in these must be ready.
    pub namespaces: BTreeSet<String>,
    /// `None` where no controller installs HelmCharts.
    pub helm: Option<Helm>,
    /// The address of the Service that pods ask for names.
    pub dns: IpAddr,
    /// The class of the packaged ingress controller, which listens on port 80 of each untainted node.
    pub ingress_class: Option<&'static str>,
    pub enforces_network_policy: bool,
    /// How the names begin of the release's workloads that may ask for more pods than the nodes can take.
    pub(crate) oversized_prefixes: &'static [&'static str],
    /// How the names of the release's own charts begin.
    pub(crate) chart_prefixes: &'static [&'static str],
    /// How the field manager that applies the servers' manifests begins.
    pub(crate) applier_prefix: Option<&'static str>,
    /// The kind and name of each object that an add-on brings.
    addon_objects: BTreeSet<(String, String)>,
}

#[derive(Debug, Clone)]
pub struct Helm {
    /// HelmCharts that must exist. The release may have more.
    pub charts: BTreeSet<String>,
    /// Whether the release's own charts refuse an older API server, and so may not install until
    /// every server is upgraded.
    pub needs_every_server: bool,
}

#[derive(Debug, Clone)]
pub struct ExpectedPods {
    /// The name of their static pod, DaemonSet or Deployment. Where there are several, any will do.
    pub names: Vec<&'static str>,
    /// With `None`, any of [`Expected::namespaces`].
    pub namespace: Option<&'static str>,
    pub spread: Spread,
    /// Whether their image's tag is the cluster's version, once an upgrade is over.
    pub is_versioned: bool,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Spread {
    AtLeast(usize),
    OnEach(Vec<Name>),
}

/// The words after `node-role.kubernetes.io/` in the labels that a distribution gives a node.
#[derive(Debug, Clone, Default)]
pub struct RoleLabels {
    pub required: Vec<&'static str>,
    /// Only some releases set these.
    pub optional: Vec<&'static str>,
}

/// Tells the labels and taints that the cluster file states from those that follow from it.
#[derive(Debug, Clone)]
pub struct Marks {
    pub roles: RoleLabels,
    pub stated_labels: BTreeSet<String>,
    /// The distribution's for a server that is not `schedulable`, and a GPU node's.
    pub implied_taints: Vec<Taint>,
}

impl Expected {
    pub(crate) fn with_addons(mut self, plan: &Plan, addons: &[Addon]) -> Result<Self> {
        let context = plan.addon_context();
        for addon in addons {
            match &addon.content {
                Content::Chart(release) => {
                    self.add_chart(addon.name.as_str(), release.namespace().as_str());
                }
                Content::Manifests(files) => {
                    for file in files {
                        file.objects(&context)?.iter().for_each(|it| self.add_object(it));
                    }
                }
            }
        }
        Ok(self)
    }

    /// These pods, with no chart and no other namespace.
    pub(crate) fn new(plan: &Plan, pods: Vec<ExpectedPods>) -> Self {
        Self {
            pods,
            namespaces: [SYSTEM_NAMESPACE.to_owned()].into(),
            helm: None,
            dns: plan.cluster_dns(),
            ingress_class: None,
            enforces_network_policy: matches!(plan.cni, Cni::Calico | Cni::Canal | Cni::Cilium),
            oversized_prefixes: &[],
            chart_prefixes: &[],
            applier_prefix: None,
            addon_objects: BTreeSet::new(),
        }
    }

    /// Whether a HelmChart, or the Helm release of its name, comes with the distribution.
    pub fn is_packaged_chart(&self, name: &str) -> bool {
        self.chart_prefixes.iter().any(|prefix| name.starts_with(prefix))
            && !self.is_from_addon("HelmChart", name)
    }

    /// Whether the plan calls for this workload. `release` is the Helm release that made it, if any.
    pub fn includes(&self, kind: &str, name: &str, release: Option<&str>) -> bool {
        let is_planned_chart =
            |chart| self.is_packaged_chart(chart) || self.is_from_addon("HelmChart", chart);
        self.is_from_addon(kind, name)
            || release.is_some_and(is_planned_chart)
            || self.pods.iter().any(|pods| pods.names.contains(&name))
    }

    /// Whether it is no fault that some of this workload's pods fit on no node.
    pub fn may_be_oversized(&self, workload: &str) -> bool {
        self.oversized_prefixes.iter().any(|prefix| workload.starts_with(prefix))
    }

    /// Whether an object that `manager` wrote is from one of the distribution's own manifests.
    pub fn is_packaged_object(&self, manager: &str, kind: &str, name: &str) -> bool {
        self.applier_prefix.is_some_and(|prefix| manager.starts_with(prefix))
            && !self.is_from_addon(kind, name)
    }

    fn is_from_addon(&self, kind: &str, name: &str) -> bool {
        self.addon_objects.contains(&(kind.to_owned(), name.to_owned()))
    }

    fn add_chart(&mut self, name: &str, namespace: &str) {
        self.addon_objects.insert(("HelmChart".to_owned(), name.to_owned()));
        self.namespaces.insert(namespace.to_owned());
        if let Some(helm) = &mut self.helm {
            helm.charts.insert(name.to_owned());
        }
    }

    fn add_object(&mut self, object: &Value) {
        let kind = object["kind"].as_str().unwrap_or_default();
        let name = object["metadata"]["name"].as_str().unwrap_or_default();
        let namespace = object["metadata"]["namespace"].as_str().unwrap_or("default");
        self.addon_objects.insert((kind.to_owned(), name.to_owned()));
        if let Some(items) = object["items"].as_array().filter(|_| kind.ends_with("List")) {
            items.iter().for_each(|item| self.add_object(item));
        } else if kind == "HelmChart" {
            self.add_chart(name, object["spec"]["targetNamespace"].as_str().unwrap_or(namespace));
        } else if WORKLOADS.contains(&kind) {
            self.namespaces.insert(namespace.to_owned());
        }
    }
}

impl ExpectedPods {
    pub(crate) fn at_least(count: usize, name: &'static str) -> Self {
        Self {
            names: vec![name],
            namespace: Some(SYSTEM_NAMESPACE),
            spread: Spread::AtLeast(count),
            is_versioned: false,
        }
    }

    pub(crate) fn on_each<'a>(
        nodes: impl IntoIterator<Item = &'a Node>,
        name: &'static str,
    ) -> Self {
        let nodes = nodes.into_iter().map(|node| node.name.clone());
        Self { spread: Spread::OnEach(nodes.collect()), ..Self::at_least(0, name) }
    }
}

impl Marks {
    pub(crate) fn with_roles(plan: &Plan, node: &Node, roles: RoleLabels) -> Self {
        let pool = plan.spec.pools.get(&node.pool).map(|pool| pool.get_ref());
        let own = || pool.iter().flat_map(|pool| &pool.nodes).map(|node| node.get_ref());
        let labels = pool.iter().map(|it| &it.labels).chain(own().map(|it| &it.labels));
        let labels = labels.flat_map(|labels| labels.keys());
        let stated =
            || pool.iter().flat_map(|it| &it.taints).chain(own().flat_map(|it| &it.taints));
        let is_implied = |taint: &&Taint| stated().all(|it| it.get_ref() != *taint);
        Self {
            roles,
            stated_labels: labels.map(|key| key.get_ref().trim().to_owned()).collect(),
            implied_taints: node.taints.iter().filter(is_implied).cloned().collect(),
        }
    }
}
