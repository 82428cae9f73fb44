//! `kubeconfig`: prints an administrator's kubeconfig.

use anyhow::Result;
use nodekiln_profiles::Name;

#[derive(clap::Args)]
#[command(after_help = "Example: nodekiln kubeconfig e2e > e2e.kubeconfig")]
pub(crate) struct Args {
    /// The cluster
    name: Name,
}

pub(crate) async fn run(args: Args) -> Result<()> {
    let kubeconfig = super::inspect(&args.name).await?.kubeconfig()?;
    crate::output::line(&kubeconfig)
}
