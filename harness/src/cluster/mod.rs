//! A running cluster.

mod access;
mod boot;
mod bundle;
mod checkpoint;
mod converge;
mod drain;
mod evidence;
mod first_boot;
mod folder;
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
    rc::Rc,
    sync::Arc,
    time::SystemTime,
};

use anyhow::{Context, Result, ensure};
pub use checkpoint::Checkpoint;
pub use converge::Change;
pub use folder::ClusterFolder;
use folder::Lock;
pub(crate) use health::check_roles;
pub use holdings::held_files;
use nodekiln_bootstrap::{Node, Plan, Secrets, Software, SshKey};
use nodekiln_host::Progress;
use nodekiln_images::Image;
use nodekiln_profiles::{Name, Role};
use nodekiln_project::{Blueprint, NodeImage, UpgradeTarget};
use state::{Keys, State};
pub use status::{NodeLog, Status};
pub(crate) use upgrade::GateRefusal;

use nodekiln_host::Home;

use crate::{
    Accelerator,
    fault::Log,
    qemu::{Ports, Qmp},
    ssh::Ssh,
    supervisor::Supervisor,
};

/// Unlike the path that this program was started by, it survives a recompile during a long run.
const THIS_PROGRAM: &str = "/proc/self/exe";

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

trait Founding {
    fn state(&self, accelerator: Accelerator) -> State;
}

impl Founding for Blueprint {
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
            confined: false,
            sockets: PathBuf::new(),
            logs: PathBuf::new(),
            ports: BTreeMap::new(),
            booted: BTreeMap::new(),
            dark: Default::default(),
            joining: Default::default(),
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
