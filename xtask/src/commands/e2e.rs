//! `e2e`: the main job.

mod choice;

use std::{
    path::{Path, PathBuf},
    pin::pin,
    process::ExitCode,
};

use anyhow::{Result, ensure};
use choice::Choice;
use nodekiln_bootstrap::{lifecycle, text::quote};
use nodekiln_harness::{
    Accelerator, Home, NodeImage, UpgradeTarget, files,
    host::Resources,
    scenario::{self, Runner, Snapshots},
};
use nodekiln_images::Locked;
use nodekiln_profiles::{ClusterFile, ProfileSource, read::Text};
use tokio::signal::unix::{SignalKind, signal};

use super::init;
use crate::{
    fleet::{EnvArgs, Fleet, NeedsSecrets},
    host_packages,
    output::Output,
    profile::{self, LockArgs, Workshop},
};

#[derive(clap::Args)]
#[command(after_help = "Example: nodekiln e2e deploy scale --junit junit.xml")]
pub(crate) struct Args {
    #[command(flatten)]
    choice: Choice,
    /// The profile to boot [default: the cluster file's]
    #[arg(long, value_name = "P")]
    profile: Option<String>,
    /// The profile to upgrade to [default: the next built-in minor]
    #[arg(long, value_name = "Q")]
    upgrade_to: Option<String>,
    /// The cluster file [default: a project's cluster.toml, else one server and one agent on
    /// debian13-kubeadm-1.31]
    #[arg(long, value_name = "FILE")]
    cluster: Option<PathBuf>,
    #[command(flatten)]
    env: EnvArgs,
    /// Also write the result to this file as JUnit XML
    #[arg(long, value_name = "FILE")]
    junit: Option<PathBuf>,
    /// The folder for logs and reports [default: a new one under the state folder]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Leave the cluster running if the run fails
    #[arg(long)]
    keep: bool,
    /// Boot every cluster for real, and neither save nor restore a checkpoint
    #[arg(long)]
    cold: bool,
    /// Fail if a scenario could not be run
    #[arg(long)]
    strict: bool,
    /// Accept what the cluster shows as the new snapshots
    #[arg(long)]
    update_snapshots: bool,
    #[command(flatten)]
    lock: LockArgs,
    #[command(flatten)]
    output: Output,
}

pub(crate) async fn run(args: Args) -> Result<ExitCode> {
    // Everything that can be wrong with the request is found before anything slow starts.
    let is_project = args.cluster.is_none() && choice::is_project();
    let (catalogue, scenarios) = args.choice.resolve(is_project)?;
    if args.choice.list {
        return choice::list(&catalogue, &scenarios, &args.output).map(|()| ExitCode::SUCCESS);
    }
    if scenarios.is_empty() {
        eprintln!("this shard has no scenario");
        return Ok(ExitCode::SUCCESS);
    }
    let cluster_file =
        match args.cluster.as_deref().or(is_project.then_some(Path::new(init::CLUSTER))) {
            Some(path) => ClusterFile::load(path, args.env.env.as_deref())?,
            None if args.profile.is_none() && scenarios.iter().any(|it| it.needs_gpu()) => {
                embedded(nodekiln_tests::GPU_CLUSTER)?
            }
            None => builtin_cluster()?,
        };
    let profile = args.profile.as_deref().map(profile::find).transpose()?;
    let fleet = Fleet::new(cluster_file, profile, NeedsSecrets::Yes)?;
    fleet.must_run_sealed()?;
    let (from, profile) = (&fleet.profile, fleet.profile.load()?);
    let to = match &args.upgrade_to {
        Some(reference) => Some(profile::find(reference)?),
        None => ProfileSource::next_builtin(&profile),
    };
    let to = to.filter(|_| scenarios.iter().any(|it| it.upgrades()));
    ensure!(
        !(args.update_snapshots && crate::progress::in_ci()),
        "CI never accepts a snapshot\nhint: run with --update-snapshots by hand, and read the result"
    );
    let home = Home::from_env()?;
    let needed =
        Resources::needed(&scenario::largest_plan(&fleet.file, &fleet.contents, &scenarios)?);
    Resources::free(&home)?.must_cover(needed)?;
    let (accelerator, explanation) = Accelerator::choose()?;
    args.lock.ensure_installed(&host_packages::for_e2e())?;

    let evidence = std::path::absolute(args.out.unwrap_or_else(|| home.new_run()))?;
    let workshop = Workshop::open(&home, args.lock)?;
    let (image, upgrade_to) = bake(&workshop, from, to.as_ref(), &evidence)?;
    Resources::free(&home)?.must_cover(needed)?;
    let snapshots = snapshots(&fleet.file, args.update_snapshots);
    let blueprint = fleet.blueprint(image, &workshop)?;
    let progress = workshop.progress;
    progress.note(&format!("running on {explanation}"));
    progress.note(&format!("evidence goes to {}", evidence.display()));

    let starts = catalogue.all().iter().filter_map(|it| Some(it.after.as_ref()?.name.clone()));
    let runner = Runner {
        home,
        blueprint,
        upgrade_to,
        accelerator,
        snapshots,
        evidence,
        keep: args.keep,
        cold: args.cold,
        starts: starts.collect(),
        replay: replay(accelerator)?,
        progress,
    };
    let report = runner.run(&scenarios, pin!(interruption()?)).await?;
    args.output.print(&report, &report)?;
    if let Some(path) = &args.junit {
        files::write(path, report.junit()?)?;
    }
    Ok(super::exit_code(report.passed() && !(args.strict && report.skipped_any())))
}

/// This run's command line, with the accelerator that it found.
fn replay(accelerator: Accelerator) -> Result<String> {
    let settings = match accelerator {
        Accelerator::Kvm => "NODEKILN_ACCEL=kvm".to_owned(),
        Accelerator::Tcg { clock_factor, .. } => {
            format!("NODEKILN_ACCEL=tcg NODEKILN_CLOCK_FACTOR={clock_factor}")
        }
    };
    let program = if super::checkout().is_some() { "cargo xtask" } else { "nodekiln" };
    let words = std::env::args_os().skip(1).map(|word| quote(word.display()));
    Ok(format!("{settings} {program} {}", words.collect::<Result<Vec<_>>>()?.join(" ")))
}

/// Bakes the image to boot and the bundle to upgrade with, and files their locks as evidence.
fn bake(
    workshop: &Workshop,
    from: &ProfileSource,
    to: Option<&ProfileSource>,
    evidence: &Path,
) -> Result<(NodeImage, Option<UpgradeTarget>)> {
    let from_lock = workshop.locked(from)?;
    let to_lock = to.map(|to| workshop.locked(to)).transpose()?;
    if let Some(to_lock) = &to_lock {
        lifecycle::check_upgrade(&profile::software(&from_lock)?, &profile::software(to_lock)?)?;
    }
    let file_lock =
        |name: &str, locked: &Locked| files::write(&evidence.join(name), locked.lock_text());

    let (locked, image) = workshop.node_image(from, from_lock)?;
    file_lock("from.lock", &locked)?;
    let Some((to, to_lock)) = to.zip(to_lock) else { return Ok((image, None)) };
    let (locked, target) = workshop.upgrade_target(to, to_lock)?;
    file_lock("to.lock", &locked)?;
    Ok((image, Some(target)))
}

pub(super) fn builtin_cluster() -> Result<ClusterFile> {
    embedded(nodekiln_tests::CLUSTER)
}

fn embedded(text: &str) -> Result<ClusterFile> {
    Ok(ClusterFile::parse(Text::new("the built-in cluster file", text), None)?)
}

/// A cluster file of one's own has other nodes, so it keeps its own snapshots beside it.
fn snapshots(cluster_file: &ClusterFile, update: bool) -> Snapshots {
    if let Some(folder) = cluster_file.companion("snapshots") {
        return Snapshots { folder, embedded: &[], update };
    }
    let folder = super::checkout().map_or("snapshots".into(), |root| root.join("tests/snapshots"));
    Snapshots { folder, embedded: nodekiln_tests::SNAPSHOTS, update }
}

/// Resolves at Ctrl-C or SIGTERM, neither of which ends the process from here on.
fn interruption() -> Result<impl Future<Output = ()>> {
    let (mut interrupt, mut terminate) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}
