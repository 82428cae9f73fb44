//! Requests to the web workload that pass through the ingress, or meet a NetworkPolicy.

use std::net::SocketAddr;

use anyhow::{Context, Result};
use kube::api::DeleteParams;
use nodekiln_bootstrap::Node;
use nodekiln_cluster::api;
use nodekiln_profiles::Name;
use serde_json::{Value, json};

use super::{
    pods::{NAMESPACE, metadata, pod_spec, run_to_end},
    workload::WEB,
};
use crate::LocalCluster;

const HOST: &str = "web.nodekiln.test";
/// The name of the one pod that the policy admits.
const ADMITTED: &str = "admitted";

/// The controller answers 404 until it has seen the Ingress, and for any other host.
const THROUGH_INGRESS: &str = r#"ask() { wget -q -T 3 -O - --header "Host: $1" "http://$ADDRESS/" 2>&1; }
for try in $(seq 60); do
  if answer=$(ask "$HOST"); then
    ask "other.$HOST" >/dev/null && echo "another host was answered too" && exit 1
    echo "$answer"; exit 0
  fi
  sleep 0.5
done
echo "the last answer was: $answer"; exit 1"#;

/// Asks until several requests in a row end as `$WANTED`, since each node applies a policy in its own time.
const UNTIL_SETTLED: &str = r#"in_a_row=0
for try in $(seq 60); do
  result=refused
  wget -q -T 1 -O /dev/null "http://$ADDRESS/" 2>/dev/null && result=answered
  [ $result = "$WANTED" ] && in_a_row=$((in_a_row + 1)) || { in_a_row=0; sleep 0.5; }
  [ $in_a_row = 6 ] && exit 0
done
echo "its requests were not $WANTED"; exit 1"#;

/// A pod on `from` asks port 80 of `to`.
pub(super) async fn probe_ingress(
    cluster: &LocalCluster,
    from: &Name,
    to: &Node,
) -> Result<String> {
    let class =
        cluster.expected()?.ingress_class.context("the cluster has no ingress controller")?;
    let backend = json!({"service": {"name": WEB, "port": {"number": 80}}});
    let paths = json!([{"path": "/", "pathType": "Prefix", "backend": backend}]);
    let spec =
        json!({"ingressClassName": class, "rules": [{"host": HOST, "http": {"paths": paths}}]});
    api::apply(&cluster.api().await?, &networking_object("Ingress", spec)).await?;
    let address = SocketAddr::new(to.address, 80).to_string();
    let pod = pod_spec(THROUGH_INGRESS, &[("HOST", HOST), ("ADDRESS", &address)]);
    let answer = run_to_end(cluster, "ingress", from, pod).await?;
    Ok(format!("{class} on {} passed a request to the replica on {}", to.name, answer.trim()))
}

/// The policy is deleted again, and the same pod is then answered.
pub(super) async fn probe_network_policy(cluster: &LocalCluster, from: &Name) -> Result<String> {
    let client = &cluster.api().await?;
    let web = json!({"matchLabels": {"app": WEB}});
    let admitted = json!({"podSelector": {"matchLabels": {"app": ADMITTED}}});
    let policy = networking_object(
        "NetworkPolicy",
        json!({"podSelector": web, "ingress": [{"from": [admitted]}]}),
    );
    let address = format!("{WEB}.{NAMESPACE}.svc.cluster.local");
    let ask = async |name, wanted| {
        run_to_end(
            cluster,
            name,
            from,
            pod_spec(UNTIL_SETTLED, &[("ADDRESS", &address), ("WANTED", wanted)]),
        )
        .await
    };
    api::apply(client, &policy).await?;
    ask("stranger", "refused").await?;
    ask(ADMITTED, "answered").await?;
    api::endpoint(client, &policy)?.delete(WEB, &DeleteParams::default()).await?;
    ask("stranger-again", "answered").await?;
    Ok("only the pod that the policy admits was answered".to_owned())
}

fn networking_object(kind: &str, spec: Value) -> Value {
    json!({"apiVersion": "networking.k8s.io/v1", "kind": kind, "metadata": metadata(WEB), "spec": spec})
}
