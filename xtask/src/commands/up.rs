//! `up`: boots a cluster in QEMU, and leaves it running.

use anyhow::Result;
use nodekiln_harness::{Accelerator, Cluster, Home, host::Resources};

use crate::{
    fleet::{FileArgs, NeedsSecrets},
    host_packages,
    profile::{LockArgs, Workshop},
};

#[derive(clap::Args)]
#[command(after_help = "Example: nodekiln up edge.toml")]
pub(crate) struct Args {
    #[command(flatten)]
    file: FileArgs,
    #[command(flatten)]
    lock: LockArgs,
}

pub(crate) async fn run(args: Args) -> Result<()> {
    let (fleet, home) = (args.file.load(NeedsSecrets::Yes)?, Home::from_env()?);
    fleet.must_run_sealed()?;
    Resources::free(&home)?.must_cover(Resources::needed(&fleet.plan))?;
    let (accelerator, explanation) = Accelerator::choose()?;
    args.lock.ensure_installed(&host_packages::for_e2e())?;

    let workshop = Workshop::open(&home, args.lock)?;
    let (_, image) = workshop.node_image(&fleet.profile, workshop.locked(&fleet.profile)?)?;
    let blueprint = fleet.blueprint(image, &workshop)?;
    workshop.progress.note(&format!("running on {explanation}"));
    let mut cluster =
        Cluster::create(&home, blueprint, accelerator, home.new_run(), workshop.progress).await?;
    cluster.detach().await?;
    let booted = cluster.boot().await;
    super::settle(&cluster, booted).await
}
