//! The one connection to a host, which every script, file and API call shares.

use std::{
    cell::{Cell, RefCell},
    io,
    net::{Ipv4Addr, TcpListener},
    path::{Path, PathBuf},
    process::Stdio,
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use nodekiln_bootstrap::{API_PORT, text::quote};
use nodekiln_cluster::{Lines, Output, SHELL};
use nodekiln_host::files;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    process::{Child, Command},
};

use super::{Login, login::ENVIRONMENT};

/// A login script may print other lines.
const GREETING: &str = "nodekiln: uid ";
/// OpenSSH's own, where it has lost the connection.
const LOST: i32 = 255;

/// The connection ends with its standard input, and so with this process.
pub(super) struct Link {
    master: RefCell<Child>,
    socket: PathBuf,
    is_root: bool,
    api_port: Cell<Option<u16>>,
}

/// The host said neither yes nor no.
#[derive(Debug)]
pub(super) struct Silence(Duration);

impl std::fmt::Display for Silence {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "no answer in {} s", self.0.as_secs())
    }
}

impl Link {
    /// Without a `patience`, the person at the terminal may be asked questions.
    pub(super) async fn open(
        login: &Login,
        socket: &Path,
        patience: Option<Duration>,
    ) -> Result<Self> {
        let log = socket.with_extension("log");
        let flags = [
            "-T",
            "-M",
            "-S",
            socket.to_str().context("a path is not UTF-8")?,
            "-oClearAllForwardings=yes",
        ];
        let mut ssh = Command::from(login.command(patience.is_none(), &flags)?);
        ssh.arg(format!("sh -c 'echo \"{GREETING}$(id -u)\"; exec cat'")).kill_on_drop(true);
        ssh.stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(fs_err::File::create(&log)?.into_file());
        let mut master = ssh.spawn().context("cannot run ssh\nhint: install OpenSSH's client")?;
        let mut lines = BufReader::new(master.stdout.take().context("ssh has no output")?).lines();
        let greeting = async {
            while let Some(line) = lines.next_line().await? {
                if let Some(uid) = line.strip_prefix(GREETING) {
                    return Ok(uid == "0");
                }
            }
            bail!("{}", last_words(&files::read_log(&log)))
        };
        let is_root = match patience {
            Some(time) => tokio::time::timeout(time, greeting).await.ok().context(Silence(time))?,
            None => greeting.await,
        }?;
        Ok(Self {
            master: master.into(),
            socket: socket.into(),
            is_root,
            api_port: Cell::default(),
        })
    }

    pub(super) fn is_open(&self) -> bool {
        matches!(self.master.borrow_mut().try_wait(), Ok(None))
    }

    pub(super) async fn run(&self, script: &str) -> Result<Output> {
        self.follow(script, &|_| {}).await
    }

    pub(super) async fn follow(&self, script: &str, seen: &dyn Fn(&str)) -> Result<Output> {
        let mut lines = Lines::new(seen);
        let rest = self.feed(&format!("exec 2>&1\n{script}"), &mut lines).await?;
        Ok(lines.before(rest))
    }

    /// Standard output goes to `out`.
    pub(super) async fn feed(&self, script: &str, out: &mut impl io::Write) -> Result<Output> {
        let mut child = Command::from(self.remote(SHELL)).kill_on_drop(true).spawn()?;
        let mut stdin = child.stdin.take().context("ssh has no input")?;
        // If it reads nothing, what it prints says why.
        let send = async move {
            stdin.write_all(format!("{ENVIRONMENT}\n{script}").as_bytes()).await.ok()
        };
        let mut stdout = BufReader::new(child.stdout.take().context("ssh has no output")?);
        let receive = async {
            while let part @ [_, ..] = stdout.fill_buf().await? {
                let size = out.write(part)?;
                stdout.consume(size);
            }
            anyhow::Ok(())
        };
        let (_, received, output) = tokio::join!(send, receive, child.wait_with_output());
        received.and(outcome(output?))
    }

    /// Gives `script` a file as its standard input, and tells `sent` of each part's size.
    pub(super) async fn send(
        &self,
        script: &str,
        file: &Path,
        sent: impl Fn(u64),
    ) -> Result<Output> {
        let mut child = Command::from(self.session(script)?).kill_on_drop(true).spawn()?;
        let (mut stdin, mut file) = (
            child.stdin.take().context("ssh has no input")?,
            tokio::fs::File::from(fs_err::File::open(file)?.into_file()),
        );
        let copy = async move {
            let mut part = vec![0; 1 << 18];
            loop {
                let size = file.read(&mut part).await?;
                if size == 0 || stdin.write_all(&part[..size]).await.is_err() {
                    return anyhow::Ok(());
                }
                sent(size as u64);
            }
        };
        let (copied, output) = tokio::join!(copy, child.wait_with_output());
        copied.and(outcome(output?))
    }

    /// For a script that holds no secret, and has its standard input to itself.
    pub(super) fn session(&self, script: &str) -> Result<std::process::Command> {
        Ok(self.remote(&format!(
            "bash --norc -euo pipefail -c {}",
            quote(format!("{ENVIRONMENT}\n{script}"))?
        )))
    }

    /// The port on this machine's loopback that leads to the host's API server.
    pub(super) async fn api_port(&self) -> Result<u16> {
        if let Some(port) = self.api_port.get() {
            return Ok(port);
        }
        let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port();
        let forward = format!("-L127.0.0.1:{port}:127.0.0.1:{API_PORT}");
        let output = Command::from(self.client(&["-Oforward", &forward])).output().await?;
        ensure!(
            output.status.success(),
            "cannot forward a port: {}",
            last_words(&String::from_utf8_lossy(&output.stderr))
        );
        self.api_port.set(Some(port));
        Ok(port)
    }

    fn remote(&self, command: &str) -> std::process::Command {
        let mut ssh = self.client(&["-T"]);
        ssh.arg(if self.is_root { command.to_owned() } else { format!("sudo -n -H {command}") });
        ssh
    }

    /// Where the connection has ended, it fails rather than make another.
    fn client(&self, flags: &[&str]) -> std::process::Command {
        let mut ssh = std::process::Command::new("ssh");
        ssh.args(["-Fnone", "-oProxyCommand=false", "-S"])
            .arg(&self.socket)
            .args(flags)
            .arg("host");
        ssh.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        ssh
    }
}

fn outcome(output: std::process::Output) -> Result<Output> {
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    ensure!(output.status.code().is_some_and(|it| it != LOST), "the connection was lost");
    Ok(Output { succeeded: output.status.success(), text })
}

/// OpenSSH ends on its verdict, after the reason for it.
fn last_words(log: &str) -> String {
    let lines = Vec::from_iter(log.lines().map(str::trim).filter(|it| !it.is_empty()));
    match lines[lines.len().saturating_sub(2)..].join(" ") {
        words if words.is_empty() => "ssh ended without a word".to_owned(),
        words => words,
    }
}
