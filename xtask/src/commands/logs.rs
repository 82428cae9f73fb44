//! `logs`: prints a log of a node.

use anyhow::Result;
use nodekiln_harness::{ClusterFolder, NodeLog};
use nodekiln_host::Home;
use nodekiln_profiles::Name;

#[derive(clap::Args)]
#[command(after_help = "Example: nodekiln logs edge edge-work-1 --log console")]
pub(crate) struct Args {
    /// The cluster
    name: Name,
    /// The node [default: the first server]
    node: Option<Name>,
    /// journal, containers, or console, which can be read even from a node that has stopped
    #[arg(long, default_value = "journal")]
    log: NodeLog,
}

pub(crate) async fn run(Args { name, node, log }: Args) -> Result<()> {
    let folder = ClusterFolder::existing(&Home::of(crate::settings())?, &name)?;
    crate::output::line(&folder.log(node.as_ref(), log, crate::progress::start()).await?)
}
