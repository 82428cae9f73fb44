//! Starts a supervisor, and talks to one.

use std::{
    io::ErrorKind,
    path::{Path, PathBuf},
    process::Stdio,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail};
use nodekiln_host::files::read_log;
use nodekiln_profiles::Name;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::UnixStream,
    process::{Child, Command},
    time::{sleep, timeout},
};

use super::{COMMAND, Launch, Request, SOCKET, Status, is_running};

/// The supervisor does nothing slow, but shares a host that the guests keep busy.
const PATIENCE: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_millis(20);

pub struct Supervisor {
    socket: PathBuf,
    /// Holds the pipe whose closing ends a supervisor that was started here.
    _child: Option<Child>,
}

impl Supervisor {
    /// Runs `nodekiln`, the path of this program, as the supervisor of the cluster in `folder`.
    pub async fn spawn(nodekiln: &Path, folder: &Path, sockets: &Path) -> Result<Self> {
        let log = folder.join("supervisor.log");
        let mut child = Command::new(nodekiln)
            .arg0("nodekiln")
            .arg(COMMAND)
            .args([folder, sockets])
            .current_dir("/")
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(fs_err::File::create(&log)?.into_file())
            .spawn()
            .with_context(|| format!("cannot run {}", nodekiln.display()))?;
        let supervisor = Self::at(sockets);
        let started = async {
            while supervisor.status().await?.is_none() {
                if let Some(status) = child.try_wait()? {
                    bail!("the supervisor ended with {status}: {}", read_log(&log).trim());
                }
                sleep(POLL).await;
            }
            Ok(())
        };
        timeout(PATIENCE, started).await.context("the supervisor did not start")??;
        Ok(Self { _child: Some(child), ..supervisor })
    }

    /// The supervisor with its socket in `sockets`, which may or may not be running.
    pub fn at(sockets: &Path) -> Self {
        Self { socket: sockets.join(SOCKET), _child: None }
    }

    /// `None` if the supervisor is not running.
    pub async fn status(&self) -> Result<Option<Status>> {
        self.send(&Request::Status).await
    }

    pub async fn start(&self, node: &Name, launch: Launch) -> Result<()> {
        self.order(&Request::Start { node: node.clone(), launch }).await
    }

    /// Cuts the node's power, and returns once its machine has ended.
    pub async fn stop(&self, node: &Name) -> Result<()> {
        self.order(&Request::Stop { node: node.clone() }).await
    }

    /// Keeps these nodes apart from the rest on the cluster's networks. With none, all are joined.
    pub async fn partition(&self, cut_off: Vec<Name>) -> Result<()> {
        self.order(&Request::Partition { cut_off }).await
    }

    /// Lets the cluster outlive this process.
    pub async fn detach(&self) -> Result<()> {
        self.order(&Request::Detach).await
    }

    /// Returns once the supervisor and all its nodes have ended.
    pub async fn shut_down(&self) -> Result<()> {
        let Some(status) = self.send(&Request::Shutdown).await? else { return Ok(()) };
        let ended = async {
            while status.pids().into_iter().any(is_running) {
                sleep(POLL).await;
            }
        };
        let stuck = || format!("the supervisor, process {}, did not end", status.pid);
        timeout(PATIENCE, ended).await.with_context(stuck)
    }

    async fn order(&self, request: &Request) -> Result<()> {
        self.send(request).await?.map(drop).context("the cluster's supervisor is not running")
    }

    async fn send(&self, request: &Request) -> Result<Option<Status>> {
        let mut connection = match UnixStream::connect(&self.socket).await {
            Err(error)
                if [ErrorKind::NotFound, ErrorKind::ConnectionRefused].contains(&error.kind()) =>
            {
                return Ok(None);
            }
            connection => connection.context("cannot reach the cluster's supervisor")?,
        };
        let mut reply = Vec::new();
        let exchange = async {
            connection.write_all((serde_json::to_string(request)? + "\n").as_bytes()).await?;
            connection.read_to_end(&mut reply).await
        };
        let silent = "the cluster's supervisor does not answer";
        timeout(PATIENCE, exchange).await.context(silent)?.context(silent)?;
        let reply: Result<Status, String> = serde_json::from_slice(&reply).context(silent)?;
        reply.map(Some).map_err(|error| anyhow!(error))
    }
}
