//! Cordons and drains nodes, as `kubectl drain` does.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::{
    Api, ResourceExt,
    api::{EvictParams, Patch, PatchParams},
};
use nodekiln_bootstrap::recipe::TOOLBOX_IMAGE;
use nodekiln_profiles::Name;
use serde_json::json;

use super::Cluster;
use crate::{
    api::{self, PodExt, SYSTEM_NAMESPACE},
    fault::{Fault, Log},
};

const DEADLINE: Duration = Duration::from_secs(180);
/// How long a budget may wait for a replica that no node can take.
const PATIENCE: Duration = Duration::from_secs(10);

impl Cluster {
    /// Evicts the node's pods, within their disruption budgets, and waits until they are gone.
    pub(super) async fn drain(&self, node: &Name) -> Result<()> {
        self.await_controllers().await?;
        self.set_schedulable(node, false).await?;
        let mut stuck_since = None;
        self.until(&format!("{node} to drain"), DEADLINE, async || {
            let pods = api::pods(self.api().await?).await?;
            let on_node = |pod: &&Pod| pod.node() == Some(node.as_str()) && must_move(pod);
            let (mut remaining, mut is_stuck) = (Vec::new(), true);
            for pod in pods.iter().filter(on_node) {
                let name = format!("{}/{}", pod.namespace().unwrap_or_default(), pod.name_any());
                let refusal = self.evict(pod).await?;
                let homeless = refusal.as_ref().and_then(|_| homeless_sibling(pod, &pods));
                is_stuck &= homeless.is_some();
                let reasons = refusal.into_iter().chain(homeless.map(|it| it.fault().to_string()));
                remaining.push(match Vec::from_iter(reasons).join("; ") {
                    reasons if reasons.is_empty() => name,
                    reasons => format!("{name} ({reasons})"),
                });
            }
            if remaining.is_empty() {
                return Ok(());
            }
            let remaining = remaining.join(", ");
            stuck_since = is_stuck.then(|| stuck_since.unwrap_or_else(Instant::now));
            let patience = self.state.accelerator.on_host(PATIENCE);
            Err(match stuck_since.is_some_and(|since| since.elapsed() > patience) {
                true => Fault::fatal(
                    node,
                    Log::Journal,
                    format!("{node} cannot be drained of {remaining}"),
                ),
                false => Fault::pending(node, Log::Journal, format!("it still runs {remaining}")),
            })
        })
        .await
    }

    /// Returns why the API refuses, if it does.
    async fn evict(&self, pod: &Pod) -> Result<Option<String>> {
        if pod.metadata.deletion_timestamp.is_some() {
            return Ok(None);
        }
        let namespace = pod.namespace().unwrap_or_default();
        let pods = Api::<Pod>::namespaced(self.api().await?.clone(), &namespace);
        match pods.evict(&pod.name_any(), &EvictParams::default()).await {
            Err(kube::Error::Api(refusal)) if refusal.code != 404 => {
                let cause = refusal.details.iter().flat_map(|details| &details.causes).next();
                Ok(Some(cause.map_or(&refusal.message, |cause| &cause.message).clone()))
            }
            Err(kube::Error::Api(_)) | Ok(_) => Ok(None),
            Err(error) => bail!(error),
        }
    }

    /// A server that has restarted is Ready well before its controllers are at work, and until then
    /// an evicted pod stays in its Service. So they are given an empty ReplicaSet to notice.
    async fn await_controllers(&self) -> Result<()> {
        let name = format!("nodekiln-canary-{}", jiff::Timestamp::now().as_millisecond());
        let labels = json!({"app": name});
        let pod = json!({"containers": [{"name": "none", "image": TOOLBOX_IMAGE}]});
        let canary = json!({
            "apiVersion": "apps/v1",
            "kind": "ReplicaSet",
            "metadata": {"name": name, "namespace": SYSTEM_NAMESPACE},
            "spec": {
                "replicas": 0,
                "selector": {"matchLabels": labels},
                "template": {"metadata": {"labels": labels}, "spec": pod},
            },
        });
        self.until("the controllers to be at work", DEADLINE, async || {
            let sets = api::endpoint(self.api().await?, &canary)?;
            match sets.get_opt(&name).await? {
                None => api::apply_at(&sets, &canary).await?,
                Some(set) if set.data["status"]["observedGeneration"].is_null() => {}
                Some(_) => return Ok(sets.delete(&name, &Default::default()).await.map(drop)?),
            }
            bail!("they have not noticed a new ReplicaSet")
        })
        .await
    }

    pub(super) async fn set_schedulable(&self, node: &Name, schedulable: bool) -> Result<()> {
        let patch = Patch::Merge(json!({"spec": {"unschedulable": !schedulable}}));
        self.until(&format!("the API to take a change to {node}"), DEADLINE, async || {
            let nodes = Api::<Node>::all(self.api().await?.clone());
            nodes.patch(node.as_str(), &PatchParams::default(), &patch).await?;
            Ok(())
        })
        .await
    }
}

/// Static pods and those of DaemonSets belong to the node, and finished ones run nothing.
fn must_move(pod: &Pod) -> bool {
    !matches!(pod.owner_kind(), Some("Node" | "DaemonSet"))
        && !matches!(pod.phase(), "Succeeded" | "Failed")
}

/// A pod of the same owner that the scheduler has found no node for.
fn homeless_sibling<'a>(pod: &Pod, pods: &'a [Pod]) -> Option<&'a Pod> {
    let owner = &pod.owner_references().first()?.uid;
    pods.iter().find(|other| {
        let mut conditions = other.status.iter().flat_map(|status| &status.conditions).flatten();
        other.owner_references().first().is_some_and(|it| it.uid == *owner)
            && conditions.any(|condition| condition.reason.as_deref() == Some("Unschedulable"))
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::pod;

    #[test]
    fn pods_that_belong_to_the_node_stay() {
        let moves = |kind: Option<&str>| must_move(&pod("x", kind.map(|kind| (kind, "y")), true));
        assert_eq!([Some("ReplicaSet"), None].map(moves), [true, true]);
        assert_eq!([Some("DaemonSet"), Some("Node")].map(moves), [false, false]);
    }
}
