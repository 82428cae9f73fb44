//! kubeadm's configuration documents.

use anyhow::Result;
use nodekiln_profiles::{Role, cluster::Taint};
use serde_json::{Value, json};

use super::{api_address, image, pod_network};
use crate::{API_PORT, Node, Plan, Secrets, Software, plan::both, recipe::IMAGE_REPOSITORY};

const API_VERSION: &str = "kubeadm.k8s.io/v1beta4";

/// Nodes may be powered on together, so a joining one must outwait the first server's start.
const DISCOVERY_TIMEOUT: &str = "30m0s";

pub(super) fn init(
    plan: &Plan,
    node: &Node,
    software: &Software,
    secrets: &Secrets,
) -> Result<Vec<Value>> {
    let mut init = of_server(plan, node);
    // The token never expires, so that a payload emitted today joins a node next year.
    init["bootstrapTokens"] = json!([{"token": secrets.bootstrap_token, "ttl": "0s"}]);
    Ok(vec![
        init,
        cluster(plan, node, software)?,
        json!({
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "cgroupDriver": "systemd",
        }),
        json!({
            "apiVersion": "kubeproxy.config.k8s.io/v1alpha1",
            "kind": "KubeProxyConfiguration",
            "mode": "nftables",
        }),
    ])
}

pub(super) fn join(plan: &Plan, node: &Node, secrets: &Secrets) -> Result<Vec<Value>> {
    let mut join = json!({
        "apiVersion": API_VERSION,
        "kind": "JoinConfiguration",
        "discovery": {"bootstrapToken": {
            "apiServerEndpoint": api_address::endpoint(plan),
            "token": secrets.bootstrap_token,
            "caCertHashes": [format!("sha256:{}", secrets.pki.cluster_ca_pin()?)],
        }},
        "nodeRegistration": registration(plan, node),
        "timeouts": {"discovery": DISCOVERY_TIMEOUT},
    });
    if node.role == Role::Server {
        join["controlPlane"] = json!({"localAPIEndpoint": api_endpoint(node)});
    }
    Ok(vec![join])
}

/// What renders a server's manifests, beside the cluster's stored configuration.
pub(super) fn of_server(plan: &Plan, node: &Node) -> Value {
    json!({
        "apiVersion": API_VERSION,
        "kind": "InitConfiguration",
        "localAPIEndpoint": api_endpoint(node),
        "nodeRegistration": registration(plan, node),
    })
}

fn cluster(plan: &Plan, node: &Node, software: &Software) -> Result<Value> {
    let mut cluster = json!({
        "apiVersion": API_VERSION,
        "kind": "ClusterConfiguration",
        "clusterName": plan.name,
        "kubernetesVersion": software.kubernetes,
        "controlPlaneEndpoint": api_address::endpoint(plan),
        "apiServer": {
            "certSANs": plan.tls_names(node),
            // Otherwise open watches keep a server that is being replaced alive until it is killed.
            "extraArgs": [
                {"name": "shutdown-send-retry-after", "value": "true"},
                {"name": "shutdown-watch-termination-grace-period", "value": "1s"},
            ],
        },
        "imageRepository": IMAGE_REPOSITORY,
        "encryptionAlgorithm": "ECDSA-P256",
        "etcd": {"local": {"imageTag": image::etcd_tag(&software.versions)?}},
        "dns": {"disabled": true},
        "networking": {
            "podSubnet": both(plan.pod_cidr, pod_network::range6(plan)),
            "serviceSubnet": both(plan.service_cidr, plan.service_cidr6),
        },
    });
    if plan.pod_cidr6.is_some() {
        let size = pod_network::NODE_PREFIX6.to_string();
        cluster["controllerManager"] =
            json!({"extraArgs": [{"name": "node-cidr-mask-size-ipv6", "value": size}]});
    }
    Ok(cluster)
}

fn api_endpoint(node: &Node) -> Value {
    json!({"advertiseAddress": node.address, "bindPort": API_PORT})
}

fn registration(plan: &Plan, node: &Node) -> Value {
    let mut arguments =
        Vec::from_iter(plan.node_addresses(node).map(|it| json!({"name": "node-ip", "value": it})));
    if !node.labels.is_empty() {
        let labels: Vec<String> =
            node.labels.iter().map(|(key, value)| format!("{key}={value}")).collect();
        arguments.push(json!({"name": "node-labels", "value": labels.join(",")}));
    }
    let taint = |Taint { key, value, effect }: &Taint| json!({"key": key, "value": value.as_deref().unwrap_or_default(), "effect": effect});
    json!({
        "name": node.full_name(),
        "criSocket": "unix:///run/containerd/containerd.sock",
        "imagePullPolicy": "Never",
        "kubeletExtraArgs": arguments,
        "taints": node.taints.iter().map(taint).collect::<Vec<_>>(),
    })
}
