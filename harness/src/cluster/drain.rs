//! Cordons and drains nodes, as `kubectl drain` does.

use std::time::Duration;

use anyhow::{Result, bail};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::{
    Api, ResourceExt,
    api::{EvictParams, ListParams, Patch, PatchParams},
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

impl Cluster {
    /// Evicts the node's pods, within their disruption budgets, and waits until they are gone.
    pub(super) async fn drain(&self, node: &Name) -> Result<()> {
        self.await_controllers().await?;
        self.set_schedulable(node, false).await?;
        self.until(&format!("{node} to drain"), DEADLINE, async || {
            let client = self.api().await?;
            let on_node = ListParams::default().fields(&format!("spec.nodeName={node}"));
            let pods = Api::<Pod>::all(client.clone()).list(&on_node).await?;
            let mut remaining = Vec::new();
            for pod in pods.iter().filter(|pod| must_move(pod)) {
                let (namespace, name) = (pod.namespace().unwrap_or_default(), pod.name_any());
                if pod.metadata.deletion_timestamp.is_none() {
                    let pods = Api::<Pod>::namespaced(client.clone(), &namespace);
                    match pods.evict(&name, &EvictParams::default()).await {
                        Err(kube::Error::Api(refusal)) if refusal.code != 404 => {
                            let causes = refusal.details.iter().flat_map(|details| &details.causes);
                            let cause = causes.map(|cause| &cause.message).next();
                            remaining.push(format!(
                                "{namespace}/{name} ({})",
                                cause.unwrap_or(&refusal.message)
                            ));
                            continue;
                        }
                        Err(kube::Error::Api(_)) | Ok(_) => {}
                        Err(error) => bail!(error),
                    }
                }
                remaining.push(format!("{namespace}/{name}"));
            }
            if remaining.is_empty() {
                return Ok(());
            }
            Err(Fault::pending(
                node,
                Log::Journal,
                format!("it still runs {}", remaining.join(", ")),
            ))
        })
        .await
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
