//! Hosts that are reached by SSH, as the place where a cluster runs.

mod access;
mod keeper;
mod machines;
mod vms;

use std::{
    cell::{Cell, RefCell},
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
    rc::Rc,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result};
use futures_util::future::join_all;
use nodekiln_bootstrap::{Node, Plan};
use nodekiln_cluster::{Power, Record};
use nodekiln_host::Progress;
use nodekiln_images::Prerequisites;
use nodekiln_profiles::{ClusterFile, Name, Sha256Digest, cluster::ByPool};
use tempfile::TempDir;
use tokio::sync::{Mutex, Semaphore};

pub(crate) use self::vms::Vms;
use super::{
    Login,
    ledger::Head,
    link::{Link, Silence},
    lock::Lock,
    survey::{self, Facts},
};

const CONNECT: Duration = Duration::from_secs(20);
const SURVEY: Duration = Duration::from_secs(60);
/// How many hosts are logged in to at once. A jump host's sshd drops some of any more than ten.
const AT_ONCE: [usize; 2] = [128, 8];

pub(crate) struct Hosts {
    pub(crate) all: BTreeMap<Name, Host>,
    pub(crate) needs: ByPool<Prerequisites>,
    /// Those that are nodes of the cluster.
    pub(crate) machines: RefCell<BTreeMap<Name, Power>>,
    /// As it was last saved.
    pub(crate) record: RefCell<Rc<Record>>,
    pub(crate) head: RefCell<Head>,
    /// What new nodes are installed from.
    pub(crate) bundles: RefCell<Option<ByPool<PathBuf>>>,
    /// If a platform makes the hosts.
    pub(crate) vms: Option<Vms>,
    file: ClusterFile,
    logs: PathBuf,
    progress: Arc<dyn Progress>,
    can_ask: bool,
    sockets: TempDir,
    connections: Cell<usize>,
    /// Names this run to others, and the servers on which it has the lock.
    holder: RefCell<String>,
    locks: RefCell<BTreeMap<Name, Lock>>,
    /// The hosts that this run has uninstalled, and that may still have a ledger or a bundle.
    cleaned: RefCell<BTreeSet<Name>>,
    digests: RefCell<BTreeMap<PathBuf, Sha256Digest>>,
    copies: Semaphore,
    /// Of the bytes that are being copied: those that are, and all.
    copied: Cell<(u64, u64)>,
}

pub(crate) struct Host {
    pub(crate) node: Node,
    /// The one that has the node: the file's, or else the one that was last applied.
    plan: Rc<Plan>,
    is_filed: bool,
    pub(crate) login: Login,
    /// An error says why it cannot be reached.
    pub(crate) facts: Result<Facts, String>,
    /// Whether it has anything of this cluster's node on it.
    is_ours: Cell<bool>,
    link: Mutex<Option<Rc<Link>>>,
    client: RefCell<Option<(u16, kube::Client)>>,
    /// The bundle that it is known to have.
    bundle: Cell<Option<Sha256Digest>>,
}

impl Hosts {
    /// `record` stands in until the servers' own has been found.
    pub(crate) fn new(
        file: &ClusterFile,
        record: &Record,
        needs: ByPool<Prerequisites>,
        logs: PathBuf,
        progress: Arc<dyn Progress>,
        can_ask: bool,
    ) -> Result<Self> {
        let head =
            Head { cluster: record.keys.secrets.id.clone(), revision: 0, serial: 0, begun: None };
        let (all, machines, bundles, connections, holder, locks, cleaned, digests, copied) =
            Default::default();
        Ok(Self {
            all,
            needs,
            machines,
            bundles,
            logs,
            progress,
            can_ask,
            connections,
            holder,
            locks,
            cleaned,
            digests,
            copied,
            record: RefCell::new(record.clone().into()),
            head: head.into(),
            vms: None,
            file: file.clone(),
            sockets: super::sockets()?,
            copies: Semaphore::new(8),
        })
    }

    /// Logs in to those of the plan's nodes that are not known yet, and surveys them, side by side.
    /// The file's plan comes first.
    pub(crate) async fn meet(&mut self, plan: &Plan, thorough: bool) -> Result<()> {
        let new = self.unmet(plan)?;
        self.progress.activity(&format!("looking at {} hosts", new.len()));
        let turns = Semaphore::new(AT_ONCE[usize::from(new.iter().any(|it| it.login.has_jump()))]);
        let look = async |host: &Host| {
            self.vms.iter().try_for_each(|it| it.must_run(&host.node.name))?;
            let turn = turns.acquire().await?;
            let link = self.link_to(host).await?;
            drop(turn);
            self.survey(host, &link, thorough).await
        };
        let surveys = join_all(new.iter().map(look)).await;
        for (mut host, mut facts) in new.into_iter().zip(surveys) {
            // One at a time, since OpenSSH may ask about its key.
            if self.can_ask
                && self.vms.is_none()
                && host.link.get_mut().is_none()
                && facts.as_ref().is_err_and(|it| !it.is::<Silence>())
            {
                self.progress.give_way(true);
                facts = async {
                    let link = Rc::new(Link::open(&host.login, &self.socket(), None).await?);
                    *host.link.lock().await = Some(link.clone());
                    self.survey(&host, &link, thorough).await
                }
                .await;
                self.progress.give_way(false);
            }
            self.admit(host, facts);
        }
        Ok(())
    }

    /// The hosts of those of the plan's nodes that are not known yet.
    pub(crate) fn unmet(&self, plan: &Plan) -> Result<Vec<Host>> {
        let (plan, is_filed) = (Rc::new(plan.clone()), self.all.is_empty());
        let host = |node: &Node| {
            let (login, facts) = (self.login(&plan, node)?, Err(String::new()));
            let (is_ours, link, client, bundle) = Default::default();
            let (node, plan) = (node.clone(), plan.clone());
            Ok(Host { node, plan, is_filed, login, facts, is_ours, link, client, bundle })
        };
        plan.nodes().iter().filter(|it| !self.all.contains_key(&it.name)).map(host).collect()
    }

    /// Keeps `host`, with the outcome of its survey.
    pub(crate) fn admit(&mut self, mut host: Host, facts: Result<Facts>) {
        host.facts = facts.map_err(|error| format!("{error:#}"));
        let mark = self.record().keys.secrets.instance_id(host.node.name.as_str());
        host.is_ours.set(self.vms.is_none() && host.facts.as_ref().is_ok_and(|it| it.is(&mark)));
        self.all.insert(host.node.name.clone(), host);
    }

    pub(crate) fn record(&self) -> Rc<Record> {
        self.record.borrow().clone()
    }

    /// Those that have answered.
    pub(crate) fn surveyed(&self) -> impl Iterator<Item = (&Host, &Facts)> {
        self.all.values().filter_map(|host| Some((host, host.facts.as_ref().ok()?)))
    }

    pub(crate) fn host(&self, node: &Name) -> Result<&Host> {
        self.all.get(node).with_context(|| format!("the cluster has no node `{node}`"))
    }

    pub(crate) fn is_on(&self, node: &Name) -> bool {
        self.machines.borrow().get(node) == Some(&Power::On)
    }

    async fn survey(&self, host: &Host, link: &Link, thorough: bool) -> Result<Facts> {
        let script =
            survey::script(&host.plan, &host.node, self.needs.of(&host.node.pool), thorough)?;
        let output = tokio::time::timeout(self.patience(SURVEY), link.run(&script)).await;
        Facts::read(&output.context("its survey did not end")??.text)
    }

    async fn link(&self, node: &Name) -> Result<Rc<Link>> {
        self.link_to(self.host(node)?).await
    }

    async fn link_to(&self, host: &Host) -> Result<Rc<Link>> {
        let mut kept = host.link.lock().await;
        if let Some(link) = kept.as_ref().filter(|it| it.is_open()) {
            return Ok(link.clone());
        }
        // A VM that was made just now may have another address than was foreseen.
        let record = self.record();
        let node = record
            .plan
            .node(&host.node.name)
            .ok()
            .filter(|_| self.vms.is_some() && self.all.contains_key(&host.node.name));
        let login = node.map_or(Ok(host.login.clone()), |it| self.login(&record.plan, it))?;
        let link = Link::open(&login, &self.socket(), Some(self.patience(CONNECT))).await?;
        Ok(kept.insert(link.into()).clone())
    }

    fn login(&self, plan: &Plan, node: &Node) -> Result<Login> {
        Login::new(&self.file, plan, node, || Ok(self.record().keys.secrets.clone()))
    }

    fn socket(&self) -> PathBuf {
        self.connections.update(|count| count + 1);
        self.sockets.path().join(self.connections.get().to_string())
    }

    fn patience(&self, time: Duration) -> Duration {
        time * self.file.spec.patience()
    }
}

impl Host {
    pub(crate) fn is_ours(&self) -> bool {
        self.is_ours.get()
    }
}
