//! Carries out the steps that a distribution gives for an upgrade or for a node's leaving.

use std::{io::Write, time::Duration};

use anyhow::Result;
use futures_util::future::try_join_all;
use k8s_openapi::api::core::v1::{Node, Pod, Secret};
use kube::{Api, ResourceExt, api::DeleteParams};
use nodekiln_bootstrap::step::{BUNDLE_VARIABLE, Step};
use nodekiln_host::files;
use nodekiln_profiles::{KubernetesVersion, Name};

use super::{Cluster, bundle, health::check_node};
use crate::{
    api::{self, PodExt, SYSTEM_NAMESPACE},
    fault::{Fault, Log},
};

pub(super) const SHORT_DEADLINE: Duration = Duration::from_secs(120);
/// kubeadm allows each of four static pods five minutes, and takes a fraction of that.
const SCRIPT_DEADLINE: Duration = Duration::from_secs(900);

impl Cluster {
    /// `version` is what kubelets are to run once all the steps are done.
    pub(super) async fn perform(&mut self, step: &Step, version: KubernetesVersion) -> Result<()> {
        match step {
            Step::Run { what, scripts } => {
                try_join_all(
                    scripts.iter().map(|(node, script)| self.run_script(what, node, script)),
                )
                .await?;
            }
            Step::Drain(node) => {
                self.drain(node).await?;
                self.progress.note(&format!("{node} is drained"));
            }
            Step::Uncordon(node) => self.set_schedulable(node, true).await?,
            Step::AwaitHealth => self.await_health().await?,
            Step::AwaitKubelet(node) => self.await_version(node, version).await?,
            Step::PowerOff(node) => self.power_off(node).await?,
            Step::Forget { node, secret } => self.forget(node, secret.as_deref()).await?,
        }
        Ok(())
    }

    pub(super) async fn run_script(&self, what: &str, node: &Name, script: &str) -> Result<()> {
        let script = format!("{BUNDLE_VARIABLE}={}\n{script}", bundle::device());
        let run = self.try_run(node, &script);
        let output = self.within(&format!("{node} to {what}"), SCRIPT_DEADLINE, run).await;
        let output = output.map_err(|error| Fault::blame(node, Log::Journal, error))?;
        let mut log =
            fs_err::File::options().create(true).append(true).open(self.log(node, Log::Scripts))?;
        write!(log, "== {what}\n{}", output.text)?;
        if !output.succeeded {
            let cause = format!("{node} failed to {what}: {}", files::tail(&output.text, 1));
            return Err(Fault::fatal(node, Log::Scripts, cause));
        }
        self.progress.note(&format!("{node}: {what}: done"));
        Ok(())
    }

    async fn await_version(&self, name: &Name, version: KubernetesVersion) -> Result<()> {
        let is_server = self.plan.servers().any(|server| server.name == *name);
        self.until(&format!("{name} to run {version}"), 2 * SHORT_DEADLINE, async || {
            let mut api_server = None;
            if is_server {
                let own = api::connect(&self.kubeconfig_of(name)?).await?;
                api_server = Some(own.apiserver_version().await?.git_version);
            }
            let nodes = api::nodes(self.api().await?).await?;
            check_versions(name, &nodes, api_server.as_deref(), version)
        })
        .await
    }

    async fn forget(&self, node: &Name, secret: Option<&str>) -> Result<()> {
        let gone = |result: kube::Result<()>| match result {
            Err(kube::Error::Api(status)) if status.code == 404 => Ok(()),
            other => other,
        };
        self.until(&format!("the cluster to forget {node}"), SHORT_DEADLINE, async || {
            let (client, now) = (self.api().await?, DeleteParams::default().grace_period(0));
            gone(Api::<Node>::all(client.clone()).delete(node.as_str(), &now).await.map(drop))?;
            // A new machine of this name would inherit them, with the old one's images and status.
            for pod in
                api::pods(client).await?.iter().filter(|pod| pod.node() == Some(node.as_str()))
            {
                let pods =
                    Api::<Pod>::namespaced(client.clone(), &pod.namespace().unwrap_or_default());
                gone(pods.delete(&pod.name_any(), &now).await.map(drop))?;
            }
            if let Some(secret) = secret {
                let secrets = Api::<Secret>::namespaced(client.clone(), SYSTEM_NAMESPACE);
                gone(secrets.delete(secret, &now).await.map(drop))?;
            }
            Ok(())
        })
        .await?;
        self.progress.note(&format!("{node} has left"));
        Ok(())
    }
}

/// RKE2's new kubelet may report to the old API server before it replaces that pod. Going on then
/// would restart the next server's etcd while this one's is down.
fn check_versions(
    name: &Name,
    nodes: &[Node],
    api_server: Option<&str>,
    wanted: KubernetesVersion,
) -> Result<()> {
    let kubelet = api::kubelet_version(check_node(name, nodes)?);
    let parts = [("kubelet", kubelet)].into_iter().chain(api_server.map(|it| ("API server", it)));
    for (part, reported) in parts {
        if reported != wanted.to_string() {
            let cause = format!("its {part} reports {reported}");
            return Err(Fault::pending(name, Log::Journal, cause));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::{NodeCondition, NodeStatus, NodeSystemInfo};

    use super::*;

    #[test]
    fn a_server_is_upgraded_only_once_its_own_api_server_is() {
        let (old, new) = ("v1.36.4+rke2r1", "v1.36.4+rke2r2");
        let check = |kubelet: &str, api_server| {
            let ready = NodeCondition {
                type_: "Ready".into(),
                status: "True".into(),
                ..Default::default()
            };
            let info = NodeSystemInfo { kubelet_version: kubelet.into(), ..Default::default() };
            let mut node = Node::default();
            node.metadata.name = Some("a".into());
            node.status = Some(NodeStatus {
                conditions: Some(vec![ready]),
                node_info: Some(info),
                ..Default::default()
            });
            check_versions(&"a".parse().unwrap(), &[node], api_server, new.parse().unwrap())
                .map_err(|error| error.to_string())
        };
        assert_eq!(check(old, None), Err(format!("its kubelet reports {old}")));
        assert_eq!(check(new, Some(old)), Err(format!("its API server reports {old}")));
        assert_eq!([check(new, Some(new)), check(new, None)], [Ok(()), Ok(())]);
    }
}
