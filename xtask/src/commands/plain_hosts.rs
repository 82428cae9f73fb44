//! `plain-hosts`: boots sealed guests for `ci/providers` to use as existing hosts.

use std::path::PathBuf;

use anyhow::Result;
use nodekiln_harness::LocalCluster;
use nodekiln_host::Home;
use nodekiln_profiles::Name;
use nodekiln_project::NeedsSecrets;

use crate::{
    host_packages,
    inputs::{DriverArgs, FileArgs, LockArgs},
};

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    file: FileArgs,
    #[command(flatten)]
    driver: DriverArgs,
    /// The public key of the user `ops`
    #[arg(long)]
    key: PathBuf,
    /// Those to boot from blank disks. Any that runs loses its own
    #[arg(required = true)]
    nodes: Vec<Name>,
}

/// Prints each one's name, its SSH port on loopback and its host key. `destroy` ends them.
pub(crate) async fn run(Args { file, driver, key, nodes }: Args) -> Result<()> {
    let (project, home) = (file.load(NeedsSecrets::Yes)?, Home::of(crate::settings())?);
    let kind = driver.kind()?;
    host_packages::ensure_installed(&host_packages::for_e2e(kind))?;
    let (workshop, name) = (LockArgs::default().workshop_for(kind)?, &project.plan.name);
    let cluster = if nodekiln_harness::ClusterFolder::new(&home, name).is_running().await? {
        super::open(name, workshop.progress.clone()).await?
    } else {
        let (driver, _) = kind.on_this_host(crate::settings())?;
        let blueprint = project.real_blueprint(&workshop, true)?;
        LocalCluster::create(
            &home,
            blueprint,
            None,
            driver,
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
