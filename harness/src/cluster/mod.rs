//! A running cluster.

mod boot;
mod drain;
mod evidence;
mod health;
mod holdings;
mod scale;
mod state;
mod steps;
mod upgrade;
mod wait;

use std::{
    cell::RefCell,
    collections::BTreeMap,
    path::{Path, PathBuf},
    process::Command,
    rc::Rc,
    sync::Arc,
    time::SystemTime,
};

use anyhow::{Context, Result, ensure};
pub use holdings::held_files;
use nodekiln_bootstrap::{Assignments, Node, Plan, Secrets, Software, SshKey, addons::Addon};
use nodekiln_images::{Image, Progress};
use nodekiln_profiles::{
    ClusterFile, Name,
    cluster::{ByPool, Inputs},
};
pub use state::{ClusterFolder, NodeImage};
use state::{Keys, Lock, Ports, State};
pub(crate) use upgrade::GateRefusal;
pub use upgrade::UpgradeTarget;

use crate::{
    Accelerator, Home, api,
    fault::{Fault, Log},
    files,
    qemu::Qmp,
    ssh::{Output, Ssh},
    supervisor::Supervisor,
};

/// Unlike the path that this program was started by, it survives a recompile during a long run.
const THIS_PROGRAM: &str = "/proc/self/exe";

/// All that a cluster is made from.
#[derive(Clone)]
pub struct Blueprint {
    pub file: ClusterFile,
    pub inputs: Inputs,
    pub addons: Vec<Addon>,
    /// The addresses that the cluster's nodes have elsewhere, if any.
    pub assignments: Assignments,
    pub images: ByPool<NodeImage>,
}

pub struct Cluster {
    folder: ClusterFolder,
    state: State,
    keys: Keys,
    plan: Plan,
    supervisor: Supervisor,
    progress: Arc<dyn Progress>,
    sessions: RefCell<BTreeMap<Name, Rc<Ssh>>>,
    client: tokio::sync::OnceCell<kube::Client>,
    /// `None` for a cluster that was opened only to be looked at.
    _lock: Option<Lock>,
}

impl Cluster {
    /// Makes a cluster with a new identity and no node powered on. It ends with this process,
    /// unless it is detached.
    pub async fn create(
        home: &Home,
        blueprint: Blueprint,
        accelerator: Accelerator,
        logs: PathBuf,
        progress: Arc<dyn Progress>,
    ) -> Result<Self> {
        let Blueprint { file, inputs, addons, mut assignments, images } = blueprint;
        assignments.founded = false;
        let folder = ClusterFolder::new(home, &file.spec.name);
        let (lock, sockets) = folder.create().await?;
        let supervisor = Supervisor::spawn(Path::new(THIS_PROGRAM), &folder.path, &sockets).await?;
        let state = State {
            cluster_file: file.text.as_str().to_owned(),
            counts: BTreeMap::new(),
            environment: file.environment,
            assignments,
            profile: images.cluster.profile.clone(),
            software: images.cluster.software.clone(),
            images,
            accelerator,
            sockets,
            logs,
            ports: BTreeMap::new(),
        };
        let keys = Keys {
            secrets: Secrets::generate(SystemTime::now())?,
            identity: SshKey::generate()?,
            inputs,
            addons,
        };
        Self::assemble(folder, state, keys, supervisor, progress, Some(lock))
    }

    /// Opens a running cluster in order to change it.
    pub async fn open(folder: ClusterFolder, progress: Arc<dyn Progress>) -> Result<Self> {
        let lock = folder.lock()?;
        Ok(Self { _lock: Some(lock), ..Self::inspect(folder, progress).await? })
    }

    /// Opens a running cluster without taking its lock, so that it can be looked at mid-run.
    pub async fn inspect(folder: ClusterFolder, progress: Arc<dyn Progress>) -> Result<Self> {
        let (state, keys) = folder.load()?;
        let supervisor = Supervisor::at(&state.sockets);
        ensure!(
            folder.is_running().await?,
            "cluster `{0}` is no longer running\nhint: clear it away with `nodekiln destroy {0}`",
            folder.name
        );
        Self::assemble(folder, state, keys, supervisor, progress, None)
    }

    fn assemble(
        folder: ClusterFolder,
        mut state: State,
        keys: Keys,
        supervisor: Supervisor,
        progress: Arc<dyn Progress>,
        lock: Option<Lock>,
    ) -> Result<Self> {
        let plan = state.plan(&keys.inputs)?;
        let (sessions, client) = Default::default();
        Ok(Self { folder, state, keys, plan, supervisor, progress, sessions, client, _lock: lock })
    }

    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    pub fn profile(&self) -> &str {
        &self.state.profile
    }

    pub fn software(&self) -> &Software {
        &self.state.software
    }

    /// What `node` was booted from.
    pub(crate) fn image(&self, node: &Node) -> &Image {
        &self.state.images.of(&node.pool).image
    }

    /// Lets the cluster outlive this process.
    pub async fn detach(&self) -> Result<()> {
        self.supervisor.detach().await
    }

    pub(crate) async fn destroy(self) -> Result<()> {
        self.folder.destroy_locked().await
    }

    /// The cluster's processes, and the folders that hold its sockets, disks and secrets.
    pub(crate) async fn footprint(&self) -> Result<(Vec<u32>, [PathBuf; 2])> {
        let pids = self.supervisor.status().await?.map(|status| status.pids()).unwrap_or_default();
        Ok((pids, [self.folder.path.clone(), self.state.sockets.clone()]))
    }

    pub fn kubeconfig(&self) -> Result<String> {
        let port = self.ports(&self.plan.first_server().name)?.api;
        self.keys.secrets.kubeconfig(&self.plan, &format!("127.0.0.1:{port}"))
    }

    /// OpenSSH's client, set to log in to `node` as root and to accept only that node's host key.
    pub fn ssh_command(&self, node: &Name) -> Result<Command> {
        let port = self.ports(node)?.ssh;
        let known_hosts = format!("{node}.known_hosts");
        let host_key = &self.keys.secrets.host_key(node)?.public;
        files::write(&self.state.sockets.join(&known_hosts), format!("{node} {host_key}\n"))?;
        files::write_private(
            &self.state.sockets.join("identity"),
            self.keys.identity.private.expose(),
        )?;
        let mut ssh = Command::new("ssh");
        ssh.args(["-F", "none", "-p", &port.to_string(), "-i"])
            .arg(self.state.sockets.join("identity"));
        for option in [
            format!("UserKnownHostsFile={}", self.state.sockets.join(known_hosts).display()),
            format!("HostKeyAlias={node}"),
            "StrictHostKeyChecking=yes".to_owned(),
            "IdentitiesOnly=yes".to_owned(),
        ] {
            ssh.args(["-o", &option]);
        }
        ssh.arg("root@127.0.0.1");
        Ok(ssh)
    }

    pub(crate) async fn api(&self) -> Result<&kube::Client> {
        self.client.get_or_try_init(async || api::connect(&self.kubeconfig()?).await).await
    }

    /// Runs a script as root and returns its output. A failing script is a fatal fault.
    pub(crate) async fn run(&self, node: &Name, script: &str) -> Result<String> {
        let output = self.try_run(node, script).await?;
        if !output.succeeded {
            let cause = format!("`{script}` failed on {node}: {}", files::tail(&output.text, 5));
            return Err(Fault::fatal(node, Log::Journal, cause));
        }
        Ok(output.text)
    }

    /// Fails only if the node cannot be reached. The output has no secret in it.
    async fn try_run(&self, node: &Name, script: &str) -> Result<Output> {
        let output =
            async { self.session(node).await?.run(script).await }.await.map_err(|error| {
                Fault::pending(
                    node,
                    Log::Console,
                    format!("{node} does not answer on SSH: {error:#}"),
                )
            })?;
        Ok(Output { text: self.redact(&output.text), ..output })
    }

    fn redact(&self, text: &str) -> String {
        self.keys.secrets.redact(&self.keys.inputs, text)
    }

    /// Logging in is costly under emulation, so each node's connection is kept.
    async fn session(&self, node: &Name) -> Result<Rc<Ssh>> {
        if let Some(session) = self.sessions.borrow().get(node).filter(|ssh| !ssh.is_closed()) {
            return Ok(session.clone());
        }
        let host_key = self.keys.secrets.host_key(node)?;
        let session =
            Rc::new(Ssh::connect(self.ports(node)?.ssh, host_key, &self.keys.identity).await?);
        self.sessions.borrow_mut().insert(node.clone(), session.clone());
        Ok(session)
    }

    async fn monitor(&self, node: &Name) -> Result<Qmp> {
        Qmp::connect(&self.monitor_socket(node)).await
    }

    fn monitor_socket(&self, node: &Name) -> PathBuf {
        self.state.sockets.join(format!("{node}.qmp"))
    }

    fn ports(&self, node: &Name) -> Result<Ports> {
        self.state.ports.get(node).copied().with_context(|| {
            let names: Vec<&str> = self.state.ports.keys().map(Name::as_str).collect();
            format!("there is no running node `{node}`\nhint: these exist: {}", names.join(", "))
        })
    }

    fn powered_on(&self) -> impl Iterator<Item = &Node> {
        self.plan.nodes().iter().filter(|node| self.state.ports.contains_key(&node.name))
    }

    fn logs(&self) -> &Path {
        &self.state.logs
    }

    pub(crate) fn log(&self, node: &Name, log: Log) -> PathBuf {
        self.state.logs.join(node.as_str()).join(log.file_name())
    }

    fn save(&self) -> Result<()> {
        self.folder.save(&self.state, &self.keys)
    }
}
