//! The supervisor's own side.

use std::{collections::BTreeMap, os::fd::OwnedFd, path::Path, time::Duration};

use anyhow::{Context, Result, ensure};
use nodekiln_profiles::Name;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::{UnixListener, UnixStream},
    process::{Child, Command},
    signal::unix::{SignalKind, signal},
    sync::oneshot,
};

use super::{Process, Request, SOCKET, Status, switch::Switch};

/// A client that connects and then says nothing must not hold up the others.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

struct Server {
    switch: Switch,
    nodes: BTreeMap<Name, Child>,
    switch_ports: BTreeMap<Name, usize>,
    detached: bool,
    shutting_down: bool,
}

/// Supervises the cluster whose state is in `folder` and whose sockets are in `sockets`.
///
/// It must run on the main thread: a parent-death signal fires when the spawning thread ends.
pub async fn serve(folder: &Path, sockets: &Path) -> Result<()> {
    // A session of its own keeps the terminal's Ctrl-C and hang-up away from the cluster.
    rustix::process::setsid().context("cannot leave the parent's session")?;
    let socket = sockets.join(SOCKET);
    let listener = UnixListener::bind(&socket)
        .with_context(|| format!("cannot listen on {}", socket.display()))?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut parent_gone = watch_parent();
    let mut server = Server {
        switch: Switch::default(),
        nodes: BTreeMap::new(),
        switch_ports: BTreeMap::new(),
        detached: false,
        shutting_down: false,
    };
    while !server.shutting_down {
        tokio::select! {
            _ = &mut parent_gone, if !server.detached => break,
            _ = terminate.recv() => break,
            connection = listener.accept() => {
                let answer = async { server.answer(connection?.0).await };
                match tokio::time::timeout(REQUEST_TIMEOUT, answer).await {
                    Ok(Ok(())) => {}
                    Ok(Err(error)) => eprintln!("a request failed: {error:#}"),
                    Err(_) => eprintln!("a request timed out"),
                }
            }
        }
    }
    for node in server.nodes.values_mut() {
        node.kill().await.context("cannot end a QEMU")?;
    }
    // After a shutdown request, the folders are for whoever made it to clear.
    if !server.shutting_down && !server.detached {
        fs_err::remove_dir_all(sockets)?;
        fs_err::remove_dir_all(folder)?;
    }
    Ok(())
}

/// Resolves when standard input closes. A plain thread reads it, as the runtime would wait for a
/// blocked read of its own at exit.
fn watch_parent() -> oneshot::Receiver<std::io::Result<u64>> {
    let (closed, receiver) = oneshot::channel();
    std::thread::spawn(|| closed.send(std::io::copy(&mut std::io::stdin(), &mut std::io::sink())));
    receiver
}

impl Server {
    async fn answer(&mut self, connection: UnixStream) -> Result<()> {
        let mut connection = BufReader::new(connection);
        let mut line = String::new();
        connection.read_line(&mut line).await?;
        let reply =
            self.handle(serde_json::from_str(&line)?).await.map_err(|error| format!("{error:#}"));
        Ok(connection.write_all(&serde_json::to_vec(&reply)?).await?)
    }

    async fn handle(&mut self, request: Request) -> Result<Status> {
        match request {
            Request::Status => {}
            Request::Start { node, command, log } => self.start(node, &command, &log)?,
            Request::Stop { node } => {
                if let Some(mut child) = self.nodes.remove(&node) {
                    child.kill().await?;
                }
            }
            Request::Partition { cut_off } => {
                let ports = cut_off.iter().filter_map(|node| self.switch_ports.get(node));
                self.switch.partition(ports.copied().collect());
            }
            Request::Detach => self.detached = true,
            Request::Shutdown => self.shutting_down = true,
        }
        let nodes = self.nodes.iter_mut().map(|(name, child)| Ok((name.clone(), process(child)?)));
        Ok(Status { pid: std::process::id(), nodes: nodes.collect::<Result<_>>()? })
    }

    fn start(&mut self, node: Name, command: &[String], log: &Path) -> Result<()> {
        if let Some(child) = self.nodes.get_mut(&node) {
            ensure!(child.try_wait()?.is_some(), "{node} is already running");
        }
        let (port, cable) = std::os::unix::net::UnixStream::pair()?;
        let log = fs_err::File::options().create(true).append(true).open(log)?.into_file();
        let child = Command::new("setpriv")
            .args(["--pdeathsig", "KILL", "--"])
            .args(command)
            .stdin(OwnedFd::from(cable))
            .stdout(log.try_clone()?)
            .stderr(log)
            .spawn()
            .context("cannot run setpriv")?;
        port.set_nonblocking(true)?;
        self.switch_ports.insert(node.clone(), self.switch.plug(UnixStream::from_std(port)?));
        self.nodes.insert(node, child);
        Ok(())
    }
}

fn process(child: &mut Child) -> Result<Process> {
    Ok(match child.try_wait()? {
        Some(status) => Process::Ended { how: status.to_string() },
        None => Process::Running { pid: child.id().context("a running QEMU has no process id")? },
    })
}
