//! `completions`: prints a shell's completion script.

use anyhow::Result;
use clap::CommandFactory;

#[derive(clap::Args)]
#[command(
    after_help = "Example: nodekiln completions bash > ~/.local/share/bash-completion/completions/nodekiln"
)]
pub(crate) struct Args {
    /// The shell
    shell: clap_complete::Shell,
}

pub(crate) fn run(Args { shell }: Args) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut crate::Cli::command(), "nodekiln", &mut script);
    crate::output::line(&String::from_utf8(script)?)
}
