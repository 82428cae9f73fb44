//! `plain-hosts`: boots sealed guests for `ci/providers` to use as existing hosts.

use std::path::PathBuf;

use anyhow::Result;
use nodekiln_harness::{Accelerator, LocalCluster};
use nodekiln_host::Home;
use nodekiln_profiles::Name;
use nodekiln_project::NeedsSecrets;

use crate::{
    host_packages,
    inputs::{FileArgs, LockArgs},
};

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    file: FileArgs,
    /// The public key of the user `ops`
    #[arg(long)]
    key: PathBuf,
    /// Those to boot from blank disks. Any that runs loses its own
    #[arg(required = true)]
    nodes: Vec<Name>,
}

/// Prints each one's name, its SSH port on loopback and its host key. `destroy` ends them.
pub(crate) async fn run(Args { file, key, nodes }: Args) -> Result<()> {
    let (project, home) = (file.load(NeedsSecrets::Yes)?, Home::of(crate::settings())?);
    host_packages::ensure_installed(&host_packages::for_e2e())?;
    let (workshop, name) = (LockArgs::default().workshop()?, &project.plan.name);
    let cluster = if nodekiln_harness::ClusterFolder::new(&home, name).is_running().await? {
        super::open(name, workshop.progress.clone()).await?
    } else {
        let (blueprint, accelerator) =
            (project.real_blueprint(&workshop, true)?, Accelerator::choose(crate::settings())?.0);
        LocalCluster::create(
            &home,
            blueprint,
            None,
            accelerator,
            home.new_run(),
            workshop.progress.clone(),
        )
        .await?
    };
    cluster.detach().await?;
    let nodes = nodes.iter().map(|it| cluster.plan().node(it)).collect::<Result<Vec<_>>>()?;
    let hosts = cluster.boot_plain(&nodes, &fs_err::read_to_string(key)?).await?;
    hosts
        .iter()
        .try_for_each(|(name, (port, key))| crate::output::line(&format!("{name} {port} {key}")))
}
