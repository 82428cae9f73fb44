//! A two-replica web server behind a Service, and the pods that ask it for pages.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::{Pod, Service};
use kube::{
    Api,
    api::{DeleteParams, ListParams, LogParams},
};
use nodekiln_bootstrap::recipe::TOOLBOX_IMAGE;
use nodekiln_profiles::{Minor, Name};
use serde_json::{Value, json};

use super::{objects::DEFAULT_NAMESPACE, step::Request};
use crate::{
    Cluster,
    api::{self, PodExt},
    fault::{Fault, Log},
    files,
};

pub(super) const NAMESPACE: &str = "nodekiln-e2e";
const WEB: &str = "web";
const POLLER: &str = "poller";
const PINNED: &str = "nodekiln-pinned";
const REPLICAS: usize = 2;
const NOBODY: u32 = 65534;

pub(super) const DEADLINE: Duration = Duration::from_secs(120);

/// Each replica answers with its node's name.
const SERVE: &str =
    r#"echo "$NODE" > /www/index.html; trap 'exit 0' TERM; httpd -f -p 8080 -h /www & wait"#;

/// Asks by DNS name until a replica on another node answers. The Service picks one at random.
const PROBE: &str = r#"for try in $(seq 60); do
  if answer=$(wget -q -T 3 -O - "http://$HOST" 2>&1) && [ "$answer" != "$NODE" ]; then
    echo "$answer"; exit 0
  fi
  sleep 0.3
done
echo "no answer from another node; the last was: $answer"; exit 1"#;

/// Asks until the answer holds `$EXPECT`. A new Service takes a moment to reach every node.
const REQUEST: &str = r#"for try in $(seq 30); do
  if answer=$(wget -q -T 3 -O - "$URL" 2>&1); then case $answer in *"$EXPECT"*) exit 0 ;; esac; fi
  sleep 0.5
done
echo "the last answer was: $answer"; exit 1"#;

/// Prints a line for each request, and never retries.
const POLL: &str = r#"while :; do
  if answer=$(wget -q -T 5 -O - "http://$HOST" 2>&1); then echo ok; else echo "failed at $(date +%T): $answer"; fi
  sleep 0.25
done"#;

pub(super) async fn start(cluster: &Cluster) -> Result<String> {
    let client = cluster.api().await?;
    for object in web_objects(cluster) {
        api::apply(client, &object).await?;
    }
    cluster.until("the web replicas", DEADLINE, async || ready_replicas(cluster).await).await
}

/// The version under which the cluster serves disruption budgets and endpoint slices.
fn stable_since_1_21(cluster: &Cluster) -> &'static str {
    if cluster.software().kubernetes.minor < Minor::new(1, 21) { "v1beta1" } else { "v1" }
}

pub(super) async fn ready_endpoints(cluster: &Cluster) -> Result<usize> {
    let api_version = format!("discovery.k8s.io/{}", stable_since_1_21(cluster));
    let kind =
        json!({"apiVersion": api_version, "kind": "EndpointSlice", "metadata": metadata(WEB)});
    let of_web = ListParams::default().labels(&format!("kubernetes.io/service-name={WEB}"));
    let slices = api::endpoint(cluster.api().await?, &kind)?.list(&of_web).await?;
    let endpoints = slices.iter().filter_map(|slice| slice.data["endpoints"].as_array()).flatten();
    Ok(endpoints.filter(|endpoint| endpoint["conditions"]["ready"] == true).count())
}

/// Says where the replicas run, if all of them are ready.
pub(super) async fn ready_replicas(cluster: &Cluster) -> Result<String> {
    let replicas = ListParams::default().labels(&format!("app={WEB}"));
    let pods = pods(cluster).await?.list(&replicas).await?.items;
    if let Some(pod) = pods.iter().find(|pod| !pod.is_ready()) {
        return Err(pod.fault());
    }
    ensure!(pods.len() == REPLICAS, "there are {} of {REPLICAS}", pods.len());
    let mut nodes: Vec<&str> = pods.iter().filter_map(PodExt::node).collect();
    nodes.sort();
    Ok(format!("replicas on {}", nodes.join(" and ")))
}

pub(super) async fn probe(cluster: &Cluster, from: &Name) -> Result<String> {
    let host = format!("{WEB}.{NAMESPACE}.svc.cluster.local");
    let answer = run_to_end(cluster, "probe", from, pod_spec(PROBE, &[("HOST", &host)])).await?;
    Ok(format!("a pod on {from} reached {host}, answered from {}", answer.trim()))
}

pub(super) async fn request(cluster: &Cluster, from: &Name, request: &Request) -> Result<String> {
    let url = format!(
        "http://{}.{}.svc.cluster.local:{}/{}",
        request.service,
        request.namespace.as_ref().map_or(DEFAULT_NAMESPACE, Name::as_str),
        request.port.unwrap_or(80),
        request.path.as_deref().unwrap_or_default().trim_start_matches('/'),
    );
    // Kubernetes expands `$(NAME)` in a variable's value, and reads `$$` as one `$`.
    let [address, expect] =
        [&url, request.expect.as_deref().unwrap_or_default()].map(|it| it.replace('$', "$$"));
    api::apply(cluster.api().await?, &namespace(NAMESPACE)).await?;
    run_to_end(
        cluster,
        "request",
        from,
        pod_spec(REQUEST, &[("URL", &address), ("EXPECT", &expect)]),
    )
    .await?;
    Ok(format!("a pod on {from} reached {url}"))
}

/// Two replicas that only `node` can run, with a budget that lets one go. So the gate passes, and
/// a drain of that node cannot finish.
pub(super) async fn pin(cluster: &Cluster, node: &Name) -> Result<String> {
    let client = cluster.api().await?;
    let mut pod = pod_spec("trap 'exit 0' TERM; sleep 86400 & wait", &[]);
    pod["nodeSelector"] = json!({"kubernetes.io/hostname": node});
    let [budget, deployment] = replicated(cluster, PINNED, PINNED, pod);
    for object in [&namespace(PINNED), &budget, &deployment] {
        api::apply(client, object).await?;
    }
    let ready = async || {
        let budget = api::endpoint(client, &budget)?.get(PINNED).await?;
        ensure!(budget.data["status"]["disruptionsAllowed"] == 1, "they are not both ready");
        Ok(format!("to {node}"))
    };
    cluster.until("the pinned replicas", DEADLINE, ready).await
}

/// The poller asks by cluster address, and its node must not be drained while it does.
pub(super) async fn start_polling(cluster: &Cluster, node: &Name) -> Result<String> {
    let service =
        Api::<Service>::namespaced(cluster.api().await?.clone(), NAMESPACE).get(WEB).await?;
    let address =
        service.spec.and_then(|spec| spec.cluster_ip).context("the Service has no address")?;
    create_pod(cluster, POLLER, node, pod_spec(POLL, &[("HOST", &address)])).await?;
    poller_log_beyond(cluster, 0).await?;
    Ok(format!("from {node}"))
}

pub(super) async fn check_polling(cluster: &Cluster) -> Result<String> {
    // A further line proves that the poller was still at work when the step began.
    let so_far = poller_log_beyond(cluster, 0).await?.lines().count();
    let log = poller_log_beyond(cluster, so_far).await?;
    let failures: Vec<&str> = log.lines().filter(|line| *line != "ok").collect();
    let requests = log.lines().count();
    if let Some(first) = failures.first() {
        let cause = format!("{} of {requests} requests failed; the first {first}", failures.len());
        return Err(Fault::fatal(&cluster.plan().first_server().name, Log::Containers, cause));
    }
    delete_pod(cluster, POLLER).await?;
    Ok(format!("{requests} requests, none failed"))
}

async fn poller_log_beyond(cluster: &Cluster, lines: usize) -> Result<String> {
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

/// Runs a pod on `node` until it ends, and returns its output.
pub(super) async fn run_to_end(
    cluster: &Cluster,
    name: &str,
    node: &Name,
    spec: Value,
) -> Result<String> {
    create_pod(cluster, name, node, spec).await?;
    let ended = async || {
        let pods = pods(cluster).await?;
        let pod = pods.get(name).await?;
        if !matches!(pod.phase(), "Succeeded" | "Failed") {
            return Err(pod.fault());
        }
        let log = pods.logs(name, &LogParams::default()).await?;
        if pod.phase() == "Failed" {
            let cause = format!("pod {name} on {node} failed: {}", files::tail(&log, 3));
            return Err(Fault::fatal(node, Log::Containers, cause));
        }
        Ok(log)
    };
    let log = cluster.until(&format!("pod {name} to finish"), DEADLINE, ended).await?;
    delete_pod(cluster, name).await?;
    Ok(log)
}

/// A pod that runs `script` with no privileges, its node's name in `$NODE`.
pub(super) fn pod_spec(script: &str, env: &[(&str, &str)]) -> Value {
    let node = json!({"name": "NODE", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}});
    let env = env.iter().map(|(name, value)| json!({"name": name, "value": value}));
    json!({
        "automountServiceAccountToken": false,
        "enableServiceLinks": false,
        "tolerations": [
            {"key": "node-role.kubernetes.io/control-plane", "operator": "Exists"},
            {"key": "CriticalAddonsOnly", "operator": "Exists"},
        ],
        "securityContext": {"runAsUser": NOBODY},
        "containers": [{
            "name": "main",
            "image": TOOLBOX_IMAGE,
            "imagePullPolicy": "Never",
            "command": ["sh", "-c", script],
            "env": env.chain([node]).collect::<Vec<_>>(),
        }],
    })
}

/// The scheduler places the pod, so a node that is cordoned or tainted does not pass unseen.
async fn create_pod(cluster: &Cluster, name: &str, node: &Name, mut spec: Value) -> Result<()> {
    spec["nodeSelector"] = json!({"kubernetes.io/hostname": node});
    spec["restartPolicy"] = json!("Never");
    let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata(name), "spec": spec});
    // A new namespace's service account, which every pod needs, comes a moment after it.
    cluster
        .until(&format!("pod {name} to be admitted"), DEADLINE, async || {
            api::apply(cluster.api().await?, &pod).await
        })
        .await
}

async fn delete_pod(cluster: &Cluster, name: &str) -> Result<()> {
    pods(cluster).await?.delete(name, &DeleteParams::default().grace_period(0)).await?;
    Ok(())
}

async fn pods(cluster: &Cluster) -> Result<Api<Pod>> {
    Ok(Api::namespaced(cluster.api().await?.clone(), NAMESPACE))
}

pub(super) fn metadata(name: &str) -> Value {
    json!({"name": name, "namespace": NAMESPACE})
}

fn namespace(name: &str) -> Value {
    // A marker is written to a node's disk, which the CIS profile forbids by default.
    let labels = json!({"pod-security.kubernetes.io/enforce": "privileged"});
    json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}})
}

fn web_objects(cluster: &Cluster) -> [Value; 4] {
    let labels = json!({"app": WEB});
    let selector = json!({"matchLabels": labels});
    let mut pod = pod_spec(SERVE, &[]);
    pod["volumes"] = json!([{"name": "www", "emptyDir": {}}]);
    // One replica to a node, except while a drain leaves only one node to run on.
    let apart = json!({"topologyKey": "kubernetes.io/hostname", "labelSelector": selector});
    pod["affinity"]["podAntiAffinity"]["preferredDuringSchedulingIgnoredDuringExecution"] =
        json!([{"weight": 100, "podAffinityTerm": apart}]);
    let container = &mut pod["containers"][0];
    container["volumeMounts"] = json!([{"name": "www", "mountPath": "/www"}]);
    container["readinessProbe"] = json!({"tcpSocket": {"port": 8080}, "periodSeconds": 1, "timeoutSeconds": 3, "failureThreshold": 10});
    // An evicted replica keeps answering until every kube-proxy has dropped it.
    container["lifecycle"] = json!({"preStop": {"exec": {"command": ["sleep", "5"]}}});
    let spec = json!({"selector": labels, "ports": [{"port": 80, "targetPort": 8080}]});
    let service =
        json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata(WEB), "spec": spec});
    let [budget, deployment] = replicated(cluster, NAMESPACE, WEB, pod);
    [namespace(NAMESPACE), service, budget, deployment]
}

/// A budget that keeps one replica of `pod`, and the Deployment that runs them.
fn replicated(cluster: &Cluster, namespace: &str, name: &str, pod: Value) -> [Value; 2] {
    let (labels, metadata) = (json!({"app": name}), json!({"name": name, "namespace": namespace}));
    let selector = json!({"matchLabels": labels});
    let template = json!({"metadata": {"labels": labels}, "spec": pod});
    let object = |api_version: &str, kind, spec| json!({"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": spec});
    let policy = format!("policy/{}", stable_since_1_21(cluster));
    [
        object(&policy, "PodDisruptionBudget", json!({"minAvailable": 1, "selector": selector})),
        object(
            "apps/v1",
            "Deployment",
            json!({"replicas": REPLICAS, "selector": selector, "template": template}),
        ),
    ]
}
