//! `upgrade`: upgrades a running cluster in place, or writes the Plans by which another one does.

use std::path::Path;

use anyhow::Result;
use nodekiln_bootstrap::lifecycle;
use nodekiln_harness::Home;
use nodekiln_profiles::{ClusterFile, Name};

use crate::{
    fleet::EnvArgs,
    output,
    profile::{self, LockArgs, Workshop},
};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  nodekiln upgrade edge --to debian13-k3s-1.37
  nodekiln upgrade edge.toml --to debian13-k3s-1.37 --emit-plans > plans.yaml")]
pub(crate) struct Args {
    /// The cluster. With --emit-plans, a cluster file will do as well
    #[arg(required_unless_present = "emit_plans")]
    name: Option<String>,
    /// The profile to upgrade to
    #[arg(long, value_name = "P")]
    to: String,
    /// Touch no cluster, and print Plans for system-upgrade-controller
    #[arg(long)]
    emit_plans: bool,
    #[command(flatten)]
    env: EnvArgs,
    #[command(flatten)]
    lock: LockArgs,
}

pub(crate) async fn run(args: Args) -> Result<()> {
    let to = profile::find(&args.to)?;
    let workshop = Workshop::open(&Home::from_env()?, args.lock)?;
    let locked = workshop.locked(&to)?;
    let software = profile::software(&locked)?;
    if args.emit_plans {
        // The controller itself would try a downgrade or skip a minor.
        match args.name.as_deref() {
            Some(path) if Path::new(path).is_file() => {
                let from =
                    ClusterFile::load(Path::new(path), args.env.env.as_deref())?.profile()?;
                lifecycle::check_upgrade(&profile::software(&workshop.locked(&from)?)?, &software)?;
            }
            Some(name) => lifecycle::check_upgrade(
                super::inspect(&name.parse()?).await?.software(),
                &software,
            )?,
            None => eprintln!(
                "warning: with no cluster named, nothing checks that this is its next minor"
            ),
        }
        return output::line(&lifecycle::upgrade_plans(&software)?);
    }

    let name: Name = args.name.unwrap_or_default().parse()?;
    let mut cluster = super::open(&name, workshop.progress.clone()).await?;
    lifecycle::check_upgrade(cluster.software(), &software)?;
    args.lock.ensure_installed(&nodekiln_images::host_needs())?;
    let (locked, image) = workshop.node_image(&to, locked)?;
    let (_, mut target) = workshop.upgrade_target(&to, locked)?;
    target.image = Some(image);
    let upgraded = cluster.upgrade(&target).await;
    super::settle(&cluster, upgraded).await
}
