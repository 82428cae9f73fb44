//! `ssh`: hands over to OpenSSH, logged in to a node.

use std::{os::unix::process::CommandExt, process::ExitCode};

use anyhow::{Context, Result};
use nodekiln_profiles::Name;

use crate::{
    inputs::EnvArgs,
    prompt,
    real::{self, Target},
};

#[derive(clap::Args)]
#[command(after_help = "Example: nodekiln ssh e2e e2e-work-1 -- journalctl -u kubelet")]
pub(crate) struct Args {
    /// The name of a local cluster, or the file of a real one
    name: Target,
    /// The node [default: the first server]
    node: Option<Name>,
    #[command(flatten)]
    env: EnvArgs,
    /// What to run instead of a shell, as `ssh` takes it
    #[arg(last = true)]
    command: Vec<String>,
}

pub(crate) async fn run(args: Args) -> Result<ExitCode> {
    let mut ssh = match args.name {
        Target::Real(file) => real::login(file, args.env, args.node.as_ref())?
            .1
            .shell(&args.command, prompt::can_ask())?,
        Target::Local(name) => {
            let cluster = super::inspect(&name).await?;
            let node = args.node.as_ref().unwrap_or(&cluster.plan().first_server().name);
            let mut ssh = cluster.site().ssh_command(node)?;
            ssh.arg("--").args(args.command);
            ssh
        }
    };
    Err(ssh.exec()).context("cannot run ssh")
}
