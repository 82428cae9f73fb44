//! Pods as a snapshot holds them: by what runs them, without names that are drawn at random.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use nodekiln_cluster::api::PodExt;
use serde::Serialize;

/// The pods of one Deployment, DaemonSet or static manifest.
#[derive(Default, Serialize)]
pub(super) struct PodGroup {
    images: BTreeSet<String>,
    pods: usize,
    ready: usize,
    /// Only where placement is not the scheduler's free choice.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    nodes: BTreeSet<String>,
}

/// A tag that is the Kubernetes `version` becomes `label`. Other tags move with every lock, and go.
pub(super) fn pod_groups(
    pods: &[Pod],
    namespace: &str,
    version: &str,
    label: &str,
) -> BTreeMap<String, PodGroup> {
    let mut groups: BTreeMap<String, PodGroup> = BTreeMap::new();
    let in_namespace = pods.iter().filter(|pod| pod.namespace().as_deref() == Some(namespace));
    for pod in in_namespace.filter(|pod| pod.phase() != "Succeeded") {
        let group = groups.entry(without_hash(&pod.workload()).to_owned()).or_default();
        group.pods += 1;
        group.ready += usize::from(pod.is_ready());
        let images = pod.spec.iter().flat_map(|spec| &spec.containers).flat_map(|one| &one.image);
        group.images.extend(images.map(|image| match image.rsplit_once(':') {
            Some((name, tag)) if tag == version => format!("{name}:{label}"),
            Some((name, _)) => name.to_owned(),
            None => image.clone(),
        }));
        if pod.owner_kind() != Some("ReplicaSet") {
            group.nodes.extend(pod.node().map(str::to_owned));
        }
    }
    groups
}

/// K3s names some DaemonSets after the first eight digits of their Service's uid.
fn without_hash(name: &str) -> &str {
    let is_hash = |end: &str| end.len() == 8 && end.chars().all(|c| c.is_ascii_hexdigit());
    name.rsplit_once('-').filter(|(_, end)| is_hash(end)).map_or(name, |(start, _)| start)
}
