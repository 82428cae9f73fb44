//! Reads the live cluster into the text that a snapshot holds.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::ResourceExt;
use nodekiln_apicheck::Finding;
use nodekiln_bootstrap::text::yaml;
use serde::Serialize;
use serde_json::{Value, json};

use super::{
    Runner,
    markers::{Found, Markers},
    planted::Planted,
    pods::{self, NAMESPACE},
    workload,
};
use crate::{
    Cluster,
    api::{self, PodExt, SYSTEM_NAMESPACE},
};

#[derive(Serialize)]
struct Observation {
    api_server: String,
    nodes: BTreeMap<String, NodeState>,
    system_pods: BTreeMap<String, PodGroup>,
    workload: BTreeMap<String, PodGroup>,
    service_endpoints: usize,
    markers: Option<Found>,
    /// What would block an upgrade to the next minor.
    findings: Vec<Value>,
}

#[derive(Serialize)]
struct NodeState {
    roles: Vec<String>,
    address: Option<String>,
    ready: bool,
    taints: Vec<String>,
    kubelet: String,
}

/// The pods of one Deployment, DaemonSet or static manifest.
#[derive(Default, Serialize)]
struct PodGroup {
    images: BTreeSet<String>,
    pods: usize,
    ready: usize,
    /// Only where placement is not the scheduler's free choice.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    nodes: BTreeSet<String>,
}

/// Versions are checked against the profiles, and then written `[from]` and `[to]`.
pub(super) async fn describe(
    cluster: &Cluster,
    run: &Runner,
    markers: Option<&Markers>,
    planted: Option<&Planted>,
) -> Result<String> {
    let client = cluster.api().await?;
    let settled = async || workload::ready_replicas(cluster).await;
    cluster.until("the web replicas", pods::DEADLINE, settled).await?;

    let version = cluster.software().kubernetes;
    let first = &run.blueprint.images.cluster;
    let upgraded = *cluster.software() != first.software
        || cluster.image(cluster.plan().first_server()).sha256 != first.image.sha256;
    let (version_text, label) = (version.to_string(), if upgraded { "[to]" } else { "[from]" });
    let checked = |what: &str, reported: &str| {
        ensure!(reported == version_text, "{what} reports {reported}, and should be {version}");
        Ok(label.to_owned())
    };

    let mut nodes = BTreeMap::new();
    for node in api::nodes(client).await? {
        let kubelet =
            checked(&format!("{}'s kubelet", node.name_any()), api::kubelet_version(&node))?;
        nodes.insert(node.name_any(), node_state(&node, kubelet));
    }
    let pods = api::pods(client).await?;
    let report = cluster.gate(version.minor.next(), None).await?;
    let blocking = report.findings.iter().filter(|finding| finding.blocks());
    let text = yaml(&Observation {
        api_server: checked("the API server", &client.apiserver_version().await?.git_version)?,
        nodes,
        system_pods: pod_groups(&pods, SYSTEM_NAMESPACE, &version_text, label),
        workload: pod_groups(&pods, NAMESPACE, &version_text, label),
        service_endpoints: workload::ready_endpoints(cluster).await?,
        markers: match markers {
            Some(markers) => Some(markers.find(cluster).await?),
            None => None,
        },
        findings: blocking.map(finding).collect(),
    })?;
    Ok(match planted {
        Some(planted) => planted.normalise(&text),
        None => text,
    })
}

fn node_state(node: &Node, kubelet: String) -> NodeState {
    let roles = node.labels().keys().filter_map(|key| key.strip_prefix("node-role.kubernetes.io/"));
    let mut addresses = node.status.iter().flat_map(|status| &status.addresses).flatten();
    let taints = node.spec.iter().flat_map(|spec| &spec.taints).flatten();
    NodeState {
        roles: roles.map(str::to_owned).collect(),
        address: addresses.find(|one| one.type_ == "InternalIP").map(|one| one.address.clone()),
        ready: api::ready_condition(node).is_some_and(|ready| ready.status == "True"),
        taints: taints.map(|taint| format!("{}:{}", taint.key, taint.effect)).collect(),
        kubelet,
    }
}

/// A tag that is the Kubernetes `version` becomes `label`. Other tags move with every lock, and go.
fn pod_groups(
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

fn finding(finding: &Finding) -> Value {
    json!({
        "api_version": finding.api_version,
        "kind": finding.kind,
        "name": finding.name,
        "status": finding.status,
        "replacement": finding.replacement,
    })
}
