//! `destroy`: ends a cluster and deletes it.

use anyhow::{Result, ensure};
use nodekiln_harness::ClusterFolder;
use nodekiln_host::Home;
use nodekiln_profiles::Name;

use crate::prompt;

#[derive(clap::Args)]
#[command(after_help = "Example: nodekiln destroy e2e --yes")]
pub(crate) struct Args {
    /// The cluster
    name: Name,
    /// Don't ask first
    #[arg(long, short)]
    yes: bool,
}

pub(crate) async fn run(Args { name, yes }: Args) -> Result<()> {
    let folder = ClusterFolder::existing(&Home::of(crate::settings())?, &name)?;
    ensure!(
        yes || prompt::confirm(&format!("Delete cluster `{name}` with its disks and secrets?"))?,
        "cluster `{name}` was left as it is\nhint: --yes destroys it without asking"
    );
    folder.destroy().await?;
    say!("destroyed {name}");
    Ok(())
}
