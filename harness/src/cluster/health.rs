//! The one health check, run between all other steps.

use std::time::Duration;

use anyhow::{Result, ensure};
use futures_util::future::try_join_all;
use k8s_openapi::api::{
    apps::v1::DaemonSet,
    core::v1::{Node, Pod},
};
use kube::{Api, ResourceExt, api::ListParams};
use nodekiln_bootstrap::{
    expected::{self, ExpectedPods},
    gpu::DEVICE_PLUGIN,
    lifecycle,
};
use nodekiln_profiles::Name;

use super::Cluster;
use crate::{
    api::{self, PodExt, SYSTEM_NAMESPACE},
    fault::{Fault, Log},
};

const DEADLINE: Duration = Duration::from_secs(240);

impl Cluster {
    /// Waits until the API server is ready, every planned node is Ready with a kubelet that
    /// answers, and every system pod is rolled out and ready. Fails if SELinux has denied anything.
    pub async fn await_health(&self) -> Result<()> {
        // A Node stays Ready for most of a minute after its kubelet stops, so systemd is asked first.
        let units = self.plan.nodes().iter().map(|node| self.check_kubelet_unit(node));
        self.within("the kubelets' units", DEADLINE, try_join_all(units)).await?;
        self.until("a healthy cluster", DEADLINE, async || self.check_health().await).await?;
        let enforcing = self.plan.nodes().iter().filter(|node| self.image(node).selinux);
        let audits = enforcing.map(|node| self.check_denials(&node.name));
        self.within("the audit logs", DEADLINE, try_join_all(audits)).await?;
        Ok(())
    }

    /// Waits until Kubernetes has noticed that `node` is gone.
    pub(crate) async fn await_not_ready(&self, node: &Name) -> Result<()> {
        self.until(&format!("{node} to be missed"), DEADLINE, async || {
            let nodes = api::nodes(self.api().await?).await?;
            ensure!(check_node(node, &nodes).is_err(), "it is still Ready");
            Ok(())
        })
        .await
    }

    async fn check_denials(&self, node: &Name) -> Result<()> {
        let audit = "journalctl --quiet --output cat _TRANSPORT=audit + _TRANSPORT=kernel; \
            grep -s avc: /var/log/audit/audit.log";
        match first_denial(&self.try_run(node, audit).await?.text) {
            Some(denial) => {
                Err(Fault::fatal(node, Log::Journal, format!("SELinux on {node}: {denial}")))
            }
            None => Ok(()),
        }
    }

    async fn check_kubelet_unit(&self, node: &nodekiln_bootstrap::Node) -> Result<()> {
        let unit = lifecycle::units(&self.state.software, node.role).kubelet;
        let output = self.try_run(&node.name, &format!("systemctl is-active {unit}")).await?;
        match output.text.trim() {
            state @ ("inactive" | "failed") => {
                let cause =
                    format!("the kubelet on {} is not running: {unit} is {state}", node.name);
                Err(Fault::fatal(&node.name, Log::Journal, cause))
            }
            _ => Ok(()),
        }
    }

    async fn check_health(&self) -> Result<()> {
        let client = self.api().await?;
        let server = &self.api_server().name;
        api::get_text(client, "/readyz").await.map_err(|error| {
            // The answer lists every check, and marks those that fail.
            let error = error.to_string();
            let failing = error.lines().find_map(|line| line.split_once("[-]"));
            let cause = failing.map_or(&*error, |(_, check)| check);
            Fault::pending(server, Log::Containers, format!("the API server is not ready: {cause}"))
        })?;
        let nodes = api::nodes(client).await?;
        for planned in self.plan.nodes() {
            check_node(&planned.name, &nodes)?;
        }
        let pods = Api::<Pod>::namespaced(client.clone(), SYSTEM_NAMESPACE);
        let mut pods = pods.list(&ListParams::default()).await?.items;
        // The device plugin cannot start without a device. The step `check-gpu` judges it.
        pods.retain(|pod| pod.workload() != DEVICE_PLUGIN);
        check_pods(&pods, &expected::pods(&self.plan, &self.state.software))?;
        let sets = Api::<DaemonSet>::namespaced(client.clone(), SYSTEM_NAMESPACE);
        let sets = sets.list(&ListParams::default()).await?;
        sets.iter().filter(|set| set.name_any() != DEVICE_PLUGIN).try_for_each(check_rollout)?;
        for name in self.plan.nodes().iter().map(|node| &node.name) {
            let path = format!("/api/v1/nodes/{name}/proxy/healthz");
            api::get_text(client, &path).await.map_err(|error| {
                Fault::pending(
                    name,
                    Log::Journal,
                    format!("{name}'s kubelet does not answer: {error}"),
                )
            })?;
        }
        Ok(())
    }
}

/// A domain that the policy makes permissive logs denials too, and goes on.
fn first_denial(log: &str) -> Option<&str> {
    let mut records = log.lines().filter_map(|line| Some(line.split_once("avc:")?.1.trim()));
    records.find(|record| record.starts_with("denied") && !record.contains("permissive=1"))
}

/// Returns the node if it is registered and Ready.
pub(super) fn check_node<'a>(name: &Name, nodes: &'a [Node]) -> Result<&'a Node> {
    let fault = |cause| Fault::pending(name, Log::Journal, cause);
    let node = nodes.iter().find(|node| node.name_any() == name.as_str());
    let node = node.ok_or_else(|| fault(format!("{name} has not registered")))?;
    match api::ready_condition(node) {
        Some(ready) if ready.status == "True" => Ok(node),
        other => {
            let reason = other.and_then(|ready| ready.message.as_deref());
            Err(fault(format!("{name} is not Ready: {}", reason.unwrap_or("it has not reported"))))
        }
    }
}

fn check_pods(pods: &[Pod], expected: &[ExpectedPods]) -> Result<()> {
    if let Some(pod) = pods.iter().find(|pod| !pod.is_ready() && pod.phase() != "Succeeded") {
        return Err(pod.fault());
    }
    for ExpectedPods { name, count } in expected {
        let found = pods.iter().filter(|pod| pod.workload() == *name).count();
        ensure!(found >= *count, "{name} has {found} pods, and should have {count}");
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

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;
    use crate::testing::pod;

    #[test]
    fn only_an_enforced_denial_counts() {
        let harmless = "AVC avc:  denied  { read } for pid=1 permissive=1\navc:  op=load_policy\n";
        assert_eq!(first_denial(harmless), None);
        let log =
            format!("{harmless}type=AVC msg=audit(1:2): avc:  denied  {{ write }} permissive=0\n");
        assert_eq!(first_denial(&log), Some("denied  { write } permissive=0"));
    }

    #[test]
    fn a_node_that_is_not_ready_is_named_with_the_reason() {
        let ready =
            json!({"type": "Ready", "status": "Unknown", "message": "Kubelet stopped posting"});
        let node = json!({"metadata": {"name": "a"}, "status": {"conditions": [ready]}});
        let nodes = [from_value(node).unwrap()];
        let error =
            |name: &str| check_node(&name.parse().unwrap(), &nodes).unwrap_err().to_string();
        assert_eq!(error("a"), "a is not Ready: Kubelet stopped posting");
        assert_eq!(error("b"), "b has not registered");
    }

    #[test]
    fn pods_must_all_be_ready_and_all_be_there() {
        let expected = [ExpectedPods { name: "coredns", count: 2 }];
        let dns = |name, ready| pod(name, Some(("ReplicaSet", "coredns-5d78")), ready);
        let check = |pods: &[Pod]| check_pods(pods, &expected).map_err(|error| error.to_string());
        assert_eq!(check(&[dns("x", true), dns("y", true)]), Ok(()));
        assert_eq!(check(&[dns("x", true)]).unwrap_err(), "coredns has 1 pods, and should have 2");
        assert_eq!(
            check(&[dns("x", true), dns("y", false)]).unwrap_err(),
            "pod y on a is not ready"
        );
    }
}
