//! A pod that asks the web Service without pause, and so sees any request fail.

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::Service;
use kube::{Api, api::LogParams};
use nodekiln_cluster::{
    api::PodExt,
    fault::{Fault, Log},
};
use nodekiln_profiles::Name;

use super::{
    pods::{DEADLINE, NAMESPACE, create_pod, delete_pod, pod_spec, pods},
    workload::WEB,
};
use crate::LocalCluster;

const POLLER: &str = "poller";

/// Prints a line for each request, and never retries.
const POLL: &str = r#"while :; do
  if answer=$(wget -q -T 5 -O - "http://$HOST" 2>&1); then echo ok; else echo "failed at $(date +%T): $answer"; fi
  sleep 0.25
done"#;

/// The poller asks by cluster address, and its node must not be drained while it does.
pub(super) async fn start(cluster: &LocalCluster, node: &Name) -> Result<String> {
    let service = Api::<Service>::namespaced(cluster.api().await?, NAMESPACE).get(WEB).await?;
    let address =
        service.spec.and_then(|spec| spec.cluster_ip).context("the Service has no address")?;
    create_pod(cluster, POLLER, node, pod_spec(POLL, &[("HOST", &address)])).await?;
    log_beyond(cluster, 0).await?;
    Ok(format!("from {node}"))
}

pub(super) async fn check(cluster: &LocalCluster) -> Result<String> {
    // A further line proves that the poller was still at work when the step began.
    let so_far = log_beyond(cluster, 0).await?.lines().count();
    let log = log_beyond(cluster, so_far).await?;
    let failures: Vec<&str> = log.lines().filter(|line| *line != "ok").collect();
    let requests = log.lines().count();
    if let Some(first) = failures.first() {
        let cause = format!("{} of {requests} requests failed; the first {first}", failures.len());
        return Err(Fault::fatal(&cluster.plan().first_server().name, Log::Containers, cause));
    }
    delete_pod(cluster, POLLER).await?;
    Ok(format!("{requests} requests, none failed"))
}

async fn log_beyond(cluster: &LocalCluster, lines: usize) -> Result<String> {
    let read = async || {
        let pods = pods(cluster).await?;
        let pod = pods.get(POLLER).await?;
        if pod.phase() != "Running" {
            return Err(pod.fault());
        }
        let log = pods.logs(POLLER, &LogParams::default()).await?;
        ensure!(log.lines().count() > lines, "it has made no new request");
        Ok(log)
    };
    cluster.until("the poller", DEADLINE, read).await
}
