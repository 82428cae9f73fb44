//! Says what state a cluster is in, however damaged, and shows its logs.

use std::{collections::BTreeMap, path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use jiff::Timestamp;
use kube::ResourceExt;
use nodekiln_cluster::{api, fault::Log};
use nodekiln_host::{Progress, files};
use nodekiln_profiles::{Name, Role, keyword_enum};
use serde::Serialize;
use tokio::time::timeout;

use super::{ClusterFolder, LocalCluster};
use crate::{Driver, DriverKind, supervisor::Process};

/// A status must come promptly even from a cluster that does not answer.
const PATIENCE: Duration = Duration::from_secs(15);

#[derive(Debug, Serialize)]
pub struct Status {
    pub name: Name,
    pub running: bool,
    pub profile: Option<String>,
    pub driver: Option<DriverKind>,
    /// The operation that is changing it now.
    pub held_by: Option<String>,
    pub nodes: Vec<NodeStatus>,
    pub checkpoints: BTreeMap<Name, Timestamp>,
    pub logs: Option<PathBuf>,
    /// What is wrong, each with what to do about it.
    pub problems: Vec<String>,
}

#[derive(Debug, Serialize)]
pub struct NodeStatus {
    pub name: Name,
    pub role: Role,
    /// `running`, `off`, or another of QEMU's words for a VM's state.
    pub machine: String,
    pub ready: Option<bool>,
    pub kubelet: Option<String>,
}

keyword_enum! {
    pub enum NodeLog {
        Journal = "journal",
        Console = "console",
        Containers = "containers",
    }
}

impl ClusterFolder {
    pub async fn status(&self, progress: Arc<dyn Progress>) -> Result<Status> {
        let taken = |name: Name| Some((name.clone(), self.checkpoint(&name).taken().ok()?));
        let mut status = Status {
            name: self.name.clone(),
            running: self.is_running().await?,
            profile: None,
            driver: None,
            held_by: self.holder(),
            nodes: Vec::new(),
            checkpoints: self.checkpoints()?.into_iter().filter_map(taken).collect(),
            logs: None,
            problems: Vec::new(),
        };
        let name = &self.name;
        match LocalCluster::as_it_is(self.clone(), progress) {
            Ok(cluster) => cluster.describe(&mut status).await?,
            Err(error) if status.held_by.is_none() => status.problems.push(format!(
                "it was never made whole ({error:#}): `nodekiln destroy {name}` clears it"
            )),
            Err(_) => {}
        }
        Ok(status)
    }

    /// A node's log, with no secret in it. The console can be read after the cluster has stopped.
    pub async fn log(
        &self,
        node: Option<&Name>,
        log: NodeLog,
        progress: Arc<dyn Progress>,
    ) -> Result<String> {
        let cluster = LocalCluster::as_it_is(self.clone(), progress)?;
        let node = node.unwrap_or(&cluster.plan().first_server().name);
        cluster.site().ports(node)?;
        let script = match log {
            NodeLog::Console => {
                return Ok(cluster
                    .record()
                    .redact(&files::read_log(&cluster.site().log(node, Log::Console))));
            }
            NodeLog::Journal => Log::JOURNAL,
            NodeLog::Containers => Log::CONTAINERS,
        };
        let output = timeout(8 * PATIENCE, cluster.try_run(node, script)).await;
        let output = output.with_context(|| format!("{node} does not answer")).flatten();
        Ok(output.map_err(|error| anyhow::anyhow!("{error:#}\nhint: try `--log console`"))?.text)
    }
}

impl LocalCluster {
    async fn describe(&self, status: &mut Status) -> Result<()> {
        let name = &self.plan().name;
        (status.profile, status.logs) = (Some(self.profile().into()), Some(self.site().logs()));
        status.driver = Some(self.site().driver().kind());
        let mut problems = Vec::new();
        let (mut processes, mut registered) = Default::default();
        match self.site().supervisor.status().await? {
            Some(supervisor) => {
                processes = supervisor.nodes;
                let ask = timeout(PATIENCE, async { api::nodes(&self.api().await?).await }).await;
                match ask.map_err(anyhow::Error::from).flatten() {
                    Ok(nodes) => registered = nodes,
                    Err(error) => problems.push(format!("the API does not answer: {error}")),
                }
            }
            None => problems.push(match self.folder().is_lasting() {
                true => "its machines have ended, as they do when the host restarts: `nodekiln up` boots them again".to_owned(),
                false => format!("its machines have ended: `nodekiln destroy {name}` clears it"),
            }),
        }
        for node in self.plan().nodes() {
            let ask = async { self.site().monitor(&node.name).await?.run_state().await };
            let machine = match processes.get(&node.name) {
                Some(Process::Running { .. }) if self.site().driver() == Driver::Container => {
                    "running".to_owned()
                }
                Some(Process::Running { .. }) => {
                    timeout(PATIENCE, ask).await.ok().and_then(Result::ok).unwrap_or("busy".into())
                }
                _ => "off".to_owned(),
            };
            let cause = match (processes.get(&node.name), machine.as_str()) {
                (Some(Process::Ended { how }), _) => Some(format!("its machine ended with {how}")),
                (_, "io-error") => Some("it is paused, most likely by a full disk".to_owned()),
                (_, "running" | "busy") => None,
                _ => {
                    (status.running && status.held_by.is_none()).then(|| format!("it is {machine}"))
                }
            };
            problems
                .extend(cause.map(|it| format!("{}: {it}: `nodekiln up` starts it", node.name)));
            let found = registered.iter().find(|it| it.name_any() == node.name.as_str());
            status.nodes.push(NodeStatus {
                name: node.name.clone(),
                role: node.role,
                machine,
                ready: found.and_then(api::ready_condition).map(|ready| ready.status == "True"),
                kubelet: found.map(|found| api::kubelet_version(found).to_owned()),
            });
        }
        if let Some(upgrading) =
            self.record().state.upgrading.as_ref().filter(|_| status.held_by.is_none())
        {
            let flags = upgrading.flags();
            problems
                .push(format!("an upgrade stopped: `nodekiln upgrade {name} {flags}` resumes it"));
        }
        status.problems = problems;
        Ok(())
    }
}
