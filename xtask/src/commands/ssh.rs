//! `ssh`: hands over to OpenSSH, logged in to a node.

use std::{os::unix::process::CommandExt, process::ExitCode};

use anyhow::{Context, Result};
use nodekiln_profiles::Name;

#[derive(clap::Args)]
#[command(after_help = "Example: nodekiln ssh e2e e2e-work-1 -- journalctl -u kubelet")]
pub(crate) struct Args {
    /// The cluster
    name: Name,
    /// The node [default: the first server]
    node: Option<Name>,
    /// What to run instead of a shell, as `ssh` takes it
    #[arg(last = true)]
    command: Vec<String>,
}

pub(crate) async fn run(args: Args) -> Result<ExitCode> {
    let cluster = super::inspect(&args.name).await?;
    let mut ssh = cluster
        .site()
        .ssh_command(args.node.as_ref().unwrap_or(&cluster.plan().first_server().name))?;
    drop(cluster);
    Err(ssh.arg("--").args(args.command).exec()).context("cannot run ssh")
}
