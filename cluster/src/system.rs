//! Whether what the distribution and the add-ons run is all there, and ready.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::api::{
    apps::v1::{DaemonSet, Deployment},
    batch::v1::Job,
    core::v1::{Node, Pod},
};
use kube::{
    Api, Client, ResourceExt,
    api::{DynamicObject, ListParams, ObjectMeta},
    core::{ApiResource, GroupVersionKind},
};
use nodekiln_bootstrap::{
    Plan,
    expected::{Expected, ExpectedPods, Helm, Spread},
    gpu::DEVICE_PLUGIN,
};

use crate::{
    api::{self, PodExt, SYSTEM_NAMESPACE},
    fault::{Fault, Log},
};

/// On a HelmChart's Job and on that Job's pods.
const CHART_LABEL: &str = "helmcharts.helm.cattle.io/chart";
/// A HelmChart with this annotation gets no Job.
const UNMANAGED: &str = "helmcharts.helm.cattle.io/unmanaged";

/// The objects of every namespace.
#[derive(Debug, Clone, Default)]
pub struct System {
    pub pods: Vec<Pod>,
    pub daemon_sets: Vec<DaemonSet>,
    pub deployments: Vec<Deployment>,
    pub jobs: Vec<Job>,
    /// HelmCharts, without the charts that they carry.
    pub charts: Vec<ObjectMeta>,
}

impl System {
    pub(crate) async fn read(client: &Client, expected: &Expected) -> Result<Self> {
        let mut system = Self::default();
        if expected.helm.is_some() {
            let kind = GroupVersionKind::gvk("helm.cattle.io", "v1", "HelmChart");
            let charts =
                Api::<DynamicObject>::all_with(client.clone(), &ApiResource::from_gvk(&kind));
            let charts = charts.list_metadata(&ListParams::default()).await;
            let charts = charts.context("cannot list the HelmCharts")?;
            system.charts = charts.into_iter().map(|chart| chart.metadata).collect();
        }
        // Makers are read before what they make, so nothing that a finished one made is missed.
        system.jobs = api::list(client).await?;
        system.daemon_sets = api::list(client).await?;
        system.deployments = api::list(client).await?;
        system.pods = api::list(client).await?;
        Ok(system)
    }

    pub fn check(&self, plan: &Plan, expected: &Expected, nodes: &[Node]) -> Result<()> {
        let must_wait = expected.helm.as_ref().is_some_and(|helm| helm.needs_every_server)
            && servers_differ(plan, nodes);
        let is_held_up = |chart: &str| must_wait && expected.is_packaged_chart(chart);
        let is_watched = |of: &ObjectMeta| {
            of.namespace.as_ref().is_some_and(|it| expected.namespaces.contains(it))
        };

        // The device plugin cannot start without a device. The step `check-gpu` judges it.
        let pods = Vec::from_iter(self.pods.iter().filter(|pod| {
            is_watched(&pod.metadata)
                && pod.workload() != DEVICE_PLUGIN
                && !self.is_over(pod)
                && !pod.labels().get(CHART_LABEL).is_some_and(|chart| is_held_up(chart))
        }));
        if let Some(pod) = pods.iter().find(|pod| !pod.is_ready()) {
            return Err(pod.fault());
        }
        if let Some(helm) = &expected.helm {
            self.check_charts(helm, is_held_up)?;
        }
        expected.pods.iter().try_for_each(|wanted| check_presence(wanted, &pods))?;
        let sets = self.daemon_sets.iter().filter(|set| is_watched(&set.metadata));
        sets.filter(|set| set.name_any() != DEVICE_PLUGIN).try_for_each(check_rollout)?;
        self.deployments.iter().filter(|it| is_watched(&it.metadata)).try_for_each(check_replicas)
    }

    /// Whether a pod has done its work. An add-on's Job may also have made up for one that failed.
    fn is_over(&self, pod: &Pod) -> bool {
        let owns = |job: &&Job| {
            job.namespace() == pod.namespace()
                && pod.owner_kind() == Some("Job")
                && job.name_any() == pod.workload()
        };
        pod.phase() == "Succeeded"
            || pod.phase() == "Failed"
                && pod.namespace().as_deref() != Some(SYSTEM_NAMESPACE)
                && self.jobs.iter().find(owns).is_some_and(is_complete)
    }

    /// A Job's pod is Ready as soon as it runs, so only the Job says that a chart is installed.
    fn check_charts(&self, helm: &Helm, is_held_up: impl Fn(&str) -> bool) -> Result<()> {
        for name in &helm.charts {
            let exists = self.charts.iter().any(|chart| chart.name.as_ref() == Some(name));
            ensure!(exists, "there is no HelmChart {name}");
        }
        for chart in &self.charts {
            let name = chart.name.as_deref().unwrap_or_default();
            let is_unmanaged = chart.annotations.iter().any(|all| all.contains_key(UNMANAGED));
            if is_unmanaged || is_held_up(name) {
                continue;
            }
            ensure!(chart.deletion_timestamp.is_none(), "HelmChart {name} is being uninstalled");
            let wanted = format!("helm-install-{name}");
            let is_its_job =
                |job: &&Job| job.namespace() == chart.namespace && job.name_any() == wanted;
            let job = self.jobs.iter().find(is_its_job);
            if job.is_some_and(is_complete) {
                continue;
            }
            let state = if job.is_some() { "has not completed" } else { "does not exist" };
            let cause = format!("HelmChart {name} is not installed: Job {wanted} {state}");
            let pod = self.pods.iter().find(|pod| pod.workload() == wanted);
            match pod.and_then(|pod| pod.node()?.parse().ok()) {
                Some(node) => return Err(Fault::pending(&node, Log::Containers, cause)),
                None => bail!(cause),
            }
        }
        Ok(())
    }
}

/// Whether some servers have been upgraded, and others not yet.
fn servers_differ(plan: &Plan, nodes: &[Node]) -> bool {
    let is_server = |node: &&Node| plan.servers().any(|it| it.name.as_str() == node.name_any());
    let mut versions = nodes.iter().filter(is_server).map(api::kubelet_version);
    versions.next().is_some_and(|first| versions.any(|other| other != first))
}

/// One that is being deleted is about to be replaced, for a chart that has changed.
fn is_complete(job: &Job) -> bool {
    let mut conditions = job.status.iter().flat_map(|status| &status.conditions).flatten();
    job.metadata.deletion_timestamp.is_none()
        && conditions.any(|condition| condition.type_ == "Complete" && condition.status == "True")
}

fn check_presence(wanted: &ExpectedPods, pods: &[&Pod]) -> Result<()> {
    let found = Vec::from_iter(pods.iter().filter(|pod| pod.is_one_of(wanted)));
    let name = wanted.names.join(" or ");
    match &wanted.spread {
        Spread::AtLeast(count) => {
            let found = found.len();
            ensure!(found >= *count, "{name} has {found} pods, and should have {count}");
        }
        Spread::OnEach(nodes) => {
            let served = BTreeSet::from_iter(found.iter().filter_map(|pod| pod.node()));
            for node in nodes {
                if !served.contains(node.as_str()) {
                    let cause = format!("{name} has no pod on {node}");
                    return Err(Fault::pending(node, Log::Journal, cause));
                }
            }
        }
    }
    Ok(())
}

fn check_rollout(set: &DaemonSet) -> Result<()> {
    let status = set.status.clone().unwrap_or_default();
    let strategy =
        set.spec.as_ref().and_then(|spec| spec.update_strategy.as_ref()?.type_.as_deref());
    let is_updated = strategy == Some("OnDelete")
        || status.updated_number_scheduled.unwrap_or(0) == status.desired_number_scheduled;
    let current = status.observed_generation >= set.metadata.generation
        && is_updated
        && status.number_ready == status.desired_number_scheduled;
    ensure!(current, "DaemonSet {} is still rolling out", set.name_any());
    Ok(())
}

/// Finds what no pod shows: replicas that have yet to be made, or that admission refuses.
fn check_replicas(deployment: &Deployment) -> Result<()> {
    let (spec, status) = (deployment.spec.as_ref(), deployment.status.clone().unwrap_or_default());
    let wanted = spec.and_then(|spec| spec.replicas).unwrap_or(1);
    let is_updated = spec.is_some_and(|spec| spec.paused == Some(true))
        || status.updated_replicas.unwrap_or(0) >= wanted;
    let current = status.observed_generation >= deployment.metadata.generation
        && is_updated
        && status.ready_replicas.unwrap_or(0) >= wanted;
    ensure!(current, "Deployment {} is still rolling out", deployment.name_any());
    Ok(())
}

#[cfg(test)]
mod tests;
