//! A running cluster.

mod boot;
mod checkpoint;
mod converge;
mod drain;
mod evidence;
mod health;
mod holdings;
mod power;
mod replace;
mod scale;
mod state;
mod status;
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
pub use checkpoint::Checkpoint;
pub use converge::Change;
pub use holdings::held_files;
use nodekiln_bootstrap::{Assignments, Node, Plan, Secrets, Software, SshKey, addons::Addon};
use nodekiln_images::{Image, Progress};
use nodekiln_profiles::{
    ClusterFile, Name, Role,
    cluster::{ByPool, Inputs},
};
pub use state::{ClusterFolder, NodeImage};
use state::{Keys, Lock, State};
pub use status::{NodeLog, Status};
pub(crate) use upgrade::GateRefusal;
pub use upgrade::UpgradeTarget;

use crate::{
    Accelerator, Home, api,
    fault::{Fault, Log},
    files,
    qemu::{Ports, Qmp},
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

impl Blueprint {
    /// Of a cluster that has yet to be founded, and has no place for sockets or logs.
    fn state(&self, accelerator: Accelerator) -> State {
        let mut assignments = self.assignments.clone();
        assignments.founded = false;
        State {
            cluster_file: self.file.text.as_str().to_owned(),
            servers_only: None,
            counts: BTreeMap::new(),
            environment: self.file.environment.clone(),
            assignments,
            profile: self.images.cluster.profile.clone(),
            software: self.images.cluster.software.clone(),
            images: self.images.clone(),
            accelerator,
            sockets: PathBuf::new(),
            logs: PathBuf::new(),
            ports: BTreeMap::new(),
            booted: BTreeMap::new(),
            dark: Default::default(),
            upgrading: None,
        }
    }
}

impl Cluster {
    /// Makes a cluster with a new identity and no node powered on. It ends with this process,
    /// unless it is detached. `servers_only` is as for [`ClusterFile::with_servers_only`].
    pub async fn create(
        home: &Home,
        blueprint: Blueprint,
        servers_only: Option<u16>,
        accelerator: Accelerator,
        logs: PathBuf,
        progress: Arc<dyn Progress>,
    ) -> Result<Self> {
        let folder = ClusterFolder::new(home, &blueprint.file.spec.name);
        let (lock, sockets) = folder.create().await?;
        let supervisor = Supervisor::spawn(Path::new(THIS_PROGRAM), &folder.path, &sockets).await?;
        let state = State { sockets, logs, servers_only, ..blueprint.state(accelerator) };
        let keys = Keys {
            secrets: Secrets::generate(SystemTime::now())?,
            identity: SshKey::generate()?,
            inputs: blueprint.inputs,
            addons: blueprint.addons,
        };
        Self::assemble(folder, state, keys, supervisor, progress, Some(lock))
    }

    /// Opens a running cluster in order to change it.
    pub async fn open(folder: ClusterFolder, progress: Arc<dyn Progress>) -> Result<Self> {
        let lock = folder.lock()?;
        let cluster = Self { _lock: Some(lock), ..Self::inspect(folder, progress).await? };
        // An interrupted checkpoint leaves the nodes paused, and so does a full disk.
        cluster.resume().await?;
        Ok(cluster)
    }

    /// Opens a running cluster without taking its lock, so that it can be looked at mid-run.
    pub async fn inspect(folder: ClusterFolder, progress: Arc<dyn Progress>) -> Result<Self> {
        let (state, keys) = state::load(&folder.path)?;
        let supervisor = Supervisor::at(&state.sockets);
        ensure!(
            folder.is_running().await?,
            "cluster `{0}` is no longer running\nhint: `nodekiln status {0}` says what is left of it",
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
        self.state.booted.get(&node.name).unwrap_or(&self.state.images.of(&node.pool).image)
    }

    /// Lets the cluster outlive this process.
    pub async fn detach(&self) -> Result<()> {
        self.supervisor.detach().await
    }

    pub(crate) fn folder(&self) -> &ClusterFolder {
        &self.folder
    }

    pub async fn destroy(self) -> Result<()> {
        self.folder.destroy_locked().await
    }

    /// The cluster's processes, and the folders that hold its sockets, disks and secrets.
    pub(crate) async fn footprint(&self) -> Result<(Vec<u32>, [PathBuf; 2])> {
        let pids = self.supervisor.status().await?.map(|status| status.pids()).unwrap_or_default();
        Ok((pids, [self.folder.path.clone(), self.state.sockets.clone()]))
    }

    pub fn kubeconfig(&self) -> Result<String> {
        let port = self.ports(&self.api_server().name)?.api;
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
    pub(crate) async fn try_run(&self, node: &Name, script: &str) -> Result<Output> {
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

    pub(crate) fn redact(&self, text: &str) -> String {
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

    pub(crate) fn powered_on(&self) -> impl Iterator<Item = &Node> {
        let State { ports, dark, .. } = &self.state;
        let is_on = |node: &&Node| ports.contains_key(&node.name) && !dark.contains(&node.name);
        self.plan.nodes().iter().filter(is_on)
    }

    /// The server through which this host reaches the API.
    fn api_server(&self) -> &Node {
        let server = self.powered_on().find(|node| node.role == Role::Server);
        server.unwrap_or(self.plan.first_server())
    }

    pub(crate) fn logs(&self) -> &Path {
        &self.state.logs
    }

    pub(crate) fn log(&self, node: &Name, log: Log) -> PathBuf {
        self.state.logs.join(node.as_str()).join(log.file_name())
    }

    fn save(&self) -> Result<()> {
        state::save(&self.folder.path, &self.state, &self.keys)
    }
}
