//! `checkpoint`: saves the memory and disks of a whole cluster.

use anyhow::Result;
use nodekiln_harness::{ClusterFolder, LocalCluster};
use nodekiln_host::Home;
use nodekiln_profiles::Name;

#[derive(clap::Args)]
#[command(after_help = "Example: nodekiln checkpoint edge before-upgrade")]
pub(crate) struct Args {
    /// The cluster
    name: Name,
    /// What to call the checkpoint. It replaces an earlier one of this name
    #[arg(default_value = "latest")]
    checkpoint: Name,
}

pub(crate) async fn run(Args { name, checkpoint }: Args) -> Result<()> {
    let folder = ClusterFolder::existing(&Home::of(crate::settings())?, &name)?;
    let place = folder.checkpoint(&checkpoint);
    LocalCluster::open(folder, crate::progress::start()).await?.checkpoint(&place).await?;
    crate::output::line(&format!("saved; `nodekiln restore {name} {checkpoint}` goes back to it"))
}
