//! `upgrade`: upgrades a running cluster in place, or writes the Plans by which another one does.

use std::path::Path;

use anyhow::{Result, anyhow};
use nodekiln_bootstrap::lifecycle;
use nodekiln_harness::{Cluster, Home};
use nodekiln_profiles::{ClusterFile, Minor, Name, ProfileSource};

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
    /// The profile to upgrade to. Without it, the built-in ones that can be reached are listed
    #[arg(long, value_name = "P")]
    to: Option<String>,
    /// Touch no cluster, and print Plans for system-upgrade-controller
    #[arg(long, requires = "to")]
    emit_plans: bool,
    #[command(flatten)]
    env: EnvArgs,
    #[command(flatten)]
    lock: LockArgs,
}

pub(crate) async fn run(args: Args) -> Result<()> {
    let Some(to) = &args.to else {
        return list_targets(&super::inspect(&args.name.unwrap_or_default().parse()?).await?);
    };
    let to = profile::find(to)?;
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
    let mut hops = Vec::new();
    for stop in stops(cluster.software().kubernetes.minor, &to)? {
        hops.push((workshop.locked(&stop)?, stop));
    }
    hops.push((locked, to));
    let mut from = cluster.software().clone();
    for (locked, _) in &hops {
        let next = profile::software(locked)?;
        lifecycle::check_upgrade(&std::mem::replace(&mut from, next.clone()), &next)?;
    }
    args.lock.ensure_installed(&nodekiln_images::host_needs())?;
    for (locked, to) in hops {
        let (locked, image) = workshop.node_image(&to, locked)?;
        let (_, mut target) = workshop.upgrade_target(&to, locked)?;
        target.image = Some(image);
        let upgraded = cluster.upgrade(&target).await;
        super::settle(&cluster, upgraded).await?;
    }
    Ok(())
}

/// The built-in profiles of the minors between `from` and `to`. A profile of one's own has none,
/// since they would lack what it adds.
fn stops(from: Minor, to: &ProfileSource) -> Result<Vec<ProfileSource>> {
    let profile = to.load()?;
    let Some(last) = profile.kubernetes.version.minor().filter(|_| to.path().is_none()) else {
        return Ok(Vec::new());
    };
    let minors = std::iter::successors(Some(from.next()), |minor| Some(minor.next()));
    let between = minors.take_while(|minor| *minor < last);
    Ok(between.map_while(|minor| ProfileSource::builtin_at(&profile, minor)).collect())
}

fn list_targets(cluster: &Cluster) -> Result<()> {
    let own = profile::find(cluster.profile()).map_err(|_| {
        anyhow!(
            "the cluster's profile, {}, is not to be found from here\n\
             hint: run this in the folder where `up` ran, or name a target with --to",
            cluster.profile()
        )
    })?;
    let profile = own.load()?;
    let from = cluster.software().kubernetes.minor;
    let minors = std::iter::successors(Some(from.next()), |minor| Some(minor.next()));
    let targets =
        Vec::from_iter(minors.map_while(|minor| ProfileSource::builtin_at(&profile, minor)));
    if targets.is_empty() {
        eprintln!("no built-in profile follows {}; --to also takes a path", cluster.profile());
    }
    targets.iter().try_for_each(|target| output::line(&target.to_string()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_far_target_is_reached_through_each_minor_between() {
        let k3s = |minor| profile::find(&format!("rocky9-k3s-1.{minor}")).unwrap();
        assert_eq!(stops(Minor::new(1, 35), &k3s(36)).unwrap(), []);
        assert_eq!(stops(Minor::new(1, 34), &k3s(37)).unwrap(), [k3s(35), k3s(36)]);
    }
}
