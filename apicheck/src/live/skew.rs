//! Kubernetes' version skew policy, applied to the next step of the upgrade.

use kube::core::ObjectMeta;
use serde::Deserialize;

use crate::{Check, Hazard, Minor};

#[derive(Deserialize)]
pub(super) struct Node {
    pub(super) metadata: ObjectMeta,
    #[serde(default)]
    status: NodeStatus,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct NodeStatus {
    node_info: NodeInfo,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct NodeInfo {
    kubelet_version: String,
}

pub(super) fn check(nodes: &[Node], server: Minor, target: Minor) -> Vec<Hazard> {
    let hazard =
        |subject, (blocks, message)| Hazard { check: Check::VersionSkew, subject, message, blocks };
    let step = target.clamp(server, server.next());
    let route = if target < server {
        Some(format!("it runs {server}, and Kubernetes does not support a downgrade to {target}"))
    } else {
        (target > step)
            .then(|| format!("it runs {server}; upgrade one minor at a time, to {step} first"))
    };
    let route = route.map(|message| hazard("API server".to_owned(), (false, message)));
    let nodes = nodes.iter().filter_map(|node| {
        let problem = kubelet_problem(&node.status.node_info.kubelet_version, server, step)?;
        Some(hazard(format!("Node {}", super::full_name(&node.metadata)), problem))
    });
    route.into_iter().chain(nodes).collect()
}

/// Whether the problem blocks, and what it is.
fn kubelet_problem(version: &str, server: Minor, step: Minor) -> Option<(bool, String)> {
    let Ok(kubelet) = version.parse::<Minor>() else {
        return Some((false, "it has not reported its kubelet's version".to_owned()));
    };
    let allowed = if kubelet < Minor::new(1, 25) { 2 } else { 3 };
    if kubelet.behind(step) > allowed {
        let message = format!(
            "kubelet {kubelet} may be at most {allowed} minors behind API server {step}; upgrade \
             this node first"
        );
        Some((true, message))
    } else {
        let message = format!("kubelet {kubelet} is newer than API server {server}");
        (kubelet > server).then_some((kubelet > step, message))
    }
}
