//! `upgrade`: upgrades a running cluster, or writes the Plans by which another one does.

use std::path::Path;

use anyhow::{Result, anyhow, ensure};
use nodekiln_bootstrap::{Software, operations, step::Reach};
use nodekiln_harness::Cluster;
use nodekiln_host::Home;
use nodekiln_profiles::{ClusterFile, ClusterSpec, Minor, Name, ProfileSource, Role};

use crate::{
    fleet::EnvArgs,
    output::{self, Output},
    profile::{self, LockArgs, Workshop},
    prompt,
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
    /// Replace each node with one that boots the new image, which updates the OS too
    #[arg(long, requires = "to", conflicts_with = "emit_plans")]
    replace: bool,
    /// Take an unfinished upgrade back to the backup that it began with
    #[arg(long, conflicts_with = "to")]
    rollback: bool,
    /// Don't ask before a rollback
    #[arg(long, short, requires = "rollback")]
    yes: bool,
    /// Touch no cluster, and print Plans for system-upgrade-controller
    #[arg(long, requires = "to")]
    emit_plans: bool,
    #[command(flatten)]
    env: EnvArgs,
    #[command(flatten)]
    lock: LockArgs,
    #[command(flatten)]
    output: Output,
}

pub(crate) async fn run(args: Args) -> Result<()> {
    let Some(to) = &args.to else {
        let name = args.name.unwrap_or_default().parse()?;
        return match args.rollback {
            true => roll_back(&name, args.yes, &args.output).await,
            false => list_targets(&super::inspect(&name).await?, &args.output),
        };
    };
    let to = profile::find(to)?;
    let workshop = Workshop::open(&Home::from_env()?, args.lock)?;
    let locked = workshop.locked(&to)?;
    let software = profile::software(&locked)?;
    if args.emit_plans {
        // The controller itself would try a downgrade or skip a minor.
        let check = |spec: &ClusterSpec, from: &Software| {
            operations::check_upgrade(from, &software)?;
            operations::check_target(spec, from, &software, Reach::Registries)
        };
        match args.name.as_deref() {
            Some(path) if Path::new(path).is_file() => {
                let file = ClusterFile::load(Path::new(path), args.env.env.as_deref())?;
                check(&file.spec, &profile::software(&workshop.locked(&file.profile()?)?)?)?;
            }
            Some(name) => {
                let cluster = super::inspect(&name.parse()?).await?;
                check(cluster.plan().spec(), cluster.software())?;
            }
            None => eprintln!(
                "warning: with no cluster named, nothing checks that this is its next minor"
            ),
        }
        return output::line(&operations::upgrade_plans(&software)?);
    }

    let name: Name = args.name.unwrap_or_default().parse()?;
    let mut cluster = super::open(&name, workshop.progress.clone()).await?;
    operations::check_one_image(cluster.plan())?;
    let mut hops = Vec::new();
    for stop in stops(cluster.software().kubernetes.minor, &to)? {
        hops.push((workshop.locked(&stop)?, stop));
    }
    hops.push((locked, to));
    let mut from = cluster.software().clone();
    for (locked, _) in &hops {
        let next = profile::software(locked)?;
        operations::check_upgrade(&std::mem::replace(&mut from, next.clone()), &next)?;
        cluster.check_target(&next)?;
    }
    args.lock.ensure_installed(&nodekiln_images::host_needs())?;
    for (locked, to) in hops {
        let (_, target) = workshop.upgrade_target(&to, locked, true)?;
        let upgraded = match args.replace {
            true => cluster.upgrade_by_replacing(&target, Role::Agent).await,
            false => cluster.upgrade(&target).await,
        };
        super::check(&cluster, upgraded).await?;
    }
    super::settle(&cluster, Ok(()), &args.output).await
}

async fn roll_back(name: &Name, yes: bool, output: &Output) -> Result<()> {
    let question = format!("Lose all that was written to `{name}`'s API since its upgrade began?");
    ensure!(
        yes || prompt::confirm(&question)?,
        "cluster `{name}` was left as it is\nhint: --yes rolls it back without asking"
    );
    let mut cluster = super::open(name, crate::progress::start()).await?;
    let rolled_back = cluster.roll_back().await;
    super::settle(&cluster, rolled_back, output).await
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

fn list_targets(cluster: &Cluster, output: &Output) -> Result<()> {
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
    let names = Vec::from_iter(targets.iter().map(ToString::to_string));
    output.print(names.join("\n"), &serde_json::json!({"targets": names}))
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
