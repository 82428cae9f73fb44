//! Cordons and drains nodes, as `kubectl drain` does, and has the API forget them.

use std::{collections::BTreeSet, time::Duration};

use anyhow::{Result, ensure};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use nodekiln_bootstrap::step::Step;
use nodekiln_profiles::Name;

use super::{Cluster, SHORT_DEADLINE};
use crate::{
    Site,
    api::PodExt,
    fault::{Fault, Log},
    wait::POLL,
};

const DEADLINE: Duration = Duration::from_secs(180);
/// How long a budget may wait for a replica that no node can take.
const PATIENCE: Duration = Duration::from_secs(10);

impl<S: Site> Cluster<S> {
    /// Looks at every node that `steps` would drain, before any is touched.
    pub(super) async fn refuse_unmanaged_pods(&self, steps: &[Step]) -> Result<()> {
        let drained = BTreeSet::from_iter(steps.iter().filter_map(|step| match step {
            Step::Drain(node) => Some(node.as_str()),
            _ => None,
        }));
        // An upgrade that goes on may find the API away until it has joined a job. Each drain
        // looks again.
        if drained.is_empty()
            || self.allowances.force
            || self.record.state.upgrading.as_ref().is_some_and(|it| it.replacing.is_none())
        {
            return Ok(());
        }
        let pods =
            self.until("the list of pods", SHORT_DEADLINE, async || self.site.pods().await).await?;
        check_managed(pods.iter().filter(|pod| pod.node().is_some_and(|it| drained.contains(it))))
    }

    /// Evicts the node's pods, within their disruption budgets, and waits until they are gone.
    pub(super) async fn drain(&self, node: &Name) -> Result<()> {
        self.await_controllers().await?;
        self.set_schedulable(node, false).await?;
        let mut stuck_for = Duration::ZERO;
        self.until(&format!("{node} to drain"), DEADLINE, async || {
            let pods = self.site.pods().await?;
            let own = pods.iter().filter(|pod| pod.node() == Some(node.as_str()) && must_move(pod));
            if !self.allowances.force {
                check_managed(own.clone())
                    .map_err(|error| Fault::blame(node, Log::Journal, error))?;
            }
            let (mut remaining, mut is_stuck) = (Vec::new(), true);
            for pod in own {
                let is_going = pod.metadata.deletion_timestamp.is_some();
                let refusal = if is_going { None } else { self.site.evict(pod).await? };
                let homeless = refusal.as_ref().and_then(|_| homeless_sibling(pod, &pods));
                is_stuck &= homeless.is_some();
                let reasons = refusal.into_iter().chain(homeless.map(|it| it.fault().to_string()));
                remaining.push(match Vec::from_iter(reasons).join("; ") {
                    reasons if reasons.is_empty() => full_name(pod),
                    reasons => format!("{} ({reasons})", full_name(pod)),
                });
            }
            if remaining.is_empty() {
                return Ok(());
            }
            let remaining = remaining.join(", ");
            stuck_for = if is_stuck { stuck_for + POLL } else { Duration::ZERO };
            Err(match stuck_for > PATIENCE {
                true => Fault::fatal(
                    node,
                    Log::Journal,
                    format!("{node} cannot be drained of {remaining}"),
                ),
                false => Fault::pending(node, Log::Journal, format!("it still runs {remaining}")),
            })
        })
        .await?;
        self.progress.note(&format!("{node} is drained"));
        Ok(())
    }

    pub(super) async fn set_schedulable(&self, node: &Name, schedulable: bool) -> Result<()> {
        let change = async || self.site.set_schedulable(node, schedulable).await;
        self.until(&format!("the API to take a change to {node}"), DEADLINE, change).await
    }

    pub(super) async fn forget(&self, node: &Name, secret: Option<&str>) -> Result<()> {
        self.until(&format!("the cluster to forget {node}"), SHORT_DEADLINE, async || {
            self.site.delete_node(node).await?;
            // A new machine of this name would inherit them, with the old one's images and status.
            for pod in self.site.pods().await?.iter().filter(|it| it.node() == Some(node.as_str()))
            {
                self.site.delete_pod(pod).await?;
            }
            match secret {
                Some(secret) => self.site.delete_secret(secret).await,
                None => Ok(()),
            }
        })
        .await?;
        self.progress.note(&format!("{node} has left"));
        Ok(())
    }

    /// A server that has restarted is Ready well before its controllers are at work, and until then
    /// an evicted pod stays in its Service. So they are given an empty ReplicaSet to notice.
    pub(super) async fn await_controllers(&self) -> Result<()> {
        let what = "the controllers to be at work";
        // One that an interrupted run has left was noticed too long ago.
        self.until(what, DEADLINE, async || self.site.delete_canary().await).await?;
        self.until(what, DEADLINE, async || {
            ensure!(self.site.is_canary_noticed().await?, "they have not noticed a new ReplicaSet");
            self.site.delete_canary().await
        })
        .await
    }
}

fn check_managed<'a>(pods: impl Iterator<Item = &'a Pod>) -> Result<()> {
    let is_lost = |pod: &&Pod| {
        must_move(pod)
            && pod.metadata.deletion_timestamp.is_none()
            && pod.owner_references().iter().all(|owner| owner.controller != Some(true))
    };
    let place = |pod: &Pod| format!("{} on {}", full_name(pod), pod.node().unwrap_or_default());
    let lost = Vec::from_iter(pods.filter(is_lost).map(place));
    ensure!(
        lost.is_empty(),
        "a drain would delete pods that no controller will bring back: {}\n\
         hint: move or delete them, or go on with --force",
        lost.join(", ")
    );
    Ok(())
}

fn full_name(pod: &Pod) -> String {
    format!("{}/{}", pod.namespace().unwrap_or_default(), pod.name_any())
}

/// Static pods and those of DaemonSets belong to the node, and finished ones run nothing.
fn must_move(pod: &Pod) -> bool {
    !pod.is_static()
        && !matches!(pod.owner_kind(), Some("Node" | "DaemonSet"))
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
    use crate::testing::objects::owned_pod as pod;

    #[test]
    fn pods_that_belong_to_the_node_stay() {
        let moves = |kind: Option<&str>| must_move(&pod("x", kind.map(|kind| (kind, "y")), true));
        assert_eq!([Some("ReplicaSet"), None].map(moves), [true, true]);
        assert_eq!([Some("DaemonSet"), Some("Node")].map(moves), [false, false]);
    }
}
