//! The [`Api`] of a real cluster.

use anyhow::{Result, anyhow};
use k8s_openapi::api::core::v1::{Node, Pod, Secret};
use kube::{
    Client, ResourceExt,
    api::{DeleteParams, EvictParams, Patch, PatchParams},
};
use nodekiln_apicheck::{GateOptions, Report, Table};
use nodekiln_bootstrap::{expected::Expected, recipe::TOOLBOX_IMAGE};
use nodekiln_profiles::{Minor, Name};
use serde_json::{Value, json};

use crate::{
    Api, System,
    api::{self, SYSTEM_NAMESPACE},
};

const CANARY: &str = "nodekiln-canary";

/// How a site reaches its API servers.
#[expect(async_fn_in_trait, reason = "a cluster is driven from one thread")]
pub trait Endpoint {
    /// For this server's own, or else for one that is fit to serve.
    async fn client(&self, server: Option<&Name>) -> Result<Client>;
    /// As [`nodekiln_bootstrap::Plan::full_name`].
    fn full_name(&self, node: &Name) -> String;
}

impl<T: Endpoint> Api for T {
    async fn ready(&self, server: Option<&Name>) -> Result<()> {
        api::get_text(&self.client(server).await?, "/readyz").await.map(drop).map_err(|error| {
            // The answer lists every check, and marks those that fail.
            let error = error.to_string();
            let failing = error.lines().find_map(|line| line.split_once("[-]"));
            anyhow!("{}", failing.map_or(&*error, |(_, check)| check))
        })
    }

    async fn version(&self, server: &Name) -> Result<String> {
        Ok(self.client(Some(server)).await?.apiserver_version().await?.git_version)
    }

    async fn nodes(&self) -> Result<Vec<Node>> {
        api::nodes(&self.client(None).await?).await
    }

    async fn pods(&self) -> Result<Vec<Pod>> {
        api::pods(&self.client(None).await?).await
    }

    async fn system(&self, expected: &Expected) -> Result<System> {
        System::read(&self.client(None).await?, expected).await
    }

    async fn ask_kubelet(&self, node: &Name) -> Result<()> {
        let path = format!("/api/v1/nodes/{}/proxy/healthz", self.full_name(node));
        api::get_text(&self.client(None).await?, &path).await.map(drop)
    }

    async fn gate(&self, target: Minor, options: &GateOptions) -> Result<Report> {
        nodekiln_apicheck::gate(&self.client(None).await?, &Table::builtin()?, target, options)
            .await
    }

    async fn set_schedulable(&self, node: &Name, schedulable: bool) -> Result<()> {
        let patch = Patch::Merge(json!({"spec": {"unschedulable": !schedulable}}));
        let nodes = kube::Api::<Node>::all(self.client(None).await?);
        unless_gone(nodes.patch(&self.full_name(node), &PatchParams::default(), &patch).await)
    }

    async fn evict(&self, pod: &Pod) -> Result<Option<String>> {
        let pods = beside(pod, self.client(None).await?);
        match pods.evict(&pod.name_any(), &EvictParams::default()).await {
            Err(kube::Error::Api(refusal)) if refusal.code != 404 => {
                let cause = refusal.details.iter().flat_map(|details| &details.causes).next();
                Ok(Some(cause.map_or(&refusal.message, |cause| &cause.message).clone()))
            }
            evicted => unless_gone(evicted).map(|()| None),
        }
    }

    async fn is_canary_noticed(&self) -> Result<bool> {
        let sets = api::endpoint(&self.client(None).await?, &canary())?;
        match sets.get_opt(CANARY).await? {
            Some(set) => Ok(!set.data["status"]["observedGeneration"].is_null()),
            None => api::apply_at(&sets, &canary()).await.map(|()| false),
        }
    }

    async fn delete_canary(&self) -> Result<()> {
        let sets = api::endpoint(&self.client(None).await?, &canary())?;
        unless_gone(sets.delete(CANARY, &DeleteParams::background()).await)
    }

    async fn delete_node(&self, node: &Name) -> Result<()> {
        let nodes = kube::Api::<Node>::all(self.client(None).await?);
        unless_gone(nodes.delete(&self.full_name(node), &at_once()).await)
    }

    async fn delete_pod(&self, pod: &Pod) -> Result<()> {
        unless_gone(beside(pod, self.client(None).await?).delete(&pod.name_any(), &at_once()).await)
    }

    async fn delete_secret(&self, name: &str) -> Result<()> {
        let secrets = kube::Api::<Secret>::namespaced(self.client(None).await?, SYSTEM_NAMESPACE);
        unless_gone(secrets.delete(name, &at_once()).await)
    }
}

fn beside(pod: &Pod, client: Client) -> kube::Api<Pod> {
    kube::Api::namespaced(client, &pod.namespace().unwrap_or_default())
}

fn at_once() -> DeleteParams {
    DeleteParams::default().grace_period(0)
}

fn unless_gone<T>(result: kube::Result<T>) -> Result<()> {
    match result {
        Err(kube::Error::Api(status)) if status.code == 404 => Ok(()),
        other => Ok(other.map(drop)?),
    }
}

fn canary() -> Value {
    let labels = json!({"app": CANARY});
    let pod = json!({"containers": [{"name": "none", "image": TOOLBOX_IMAGE}]});
    json!({
        "apiVersion": "apps/v1",
        "kind": "ReplicaSet",
        "metadata": {"name": CANARY, "namespace": SYSTEM_NAMESPACE},
        "spec": {
            "replicas": 0,
            "selector": {"matchLabels": labels},
            "template": {"metadata": {"labels": labels}, "spec": pod},
        },
    })
}
