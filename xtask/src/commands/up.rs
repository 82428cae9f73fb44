//! `up`: boots a cluster in QEMU and leaves it running, or brings one into line with its file.

use anyhow::{Result, ensure};
use nodekiln_harness::{Accelerator, Change, Cluster, ClusterFolder, host::Resources};
use nodekiln_host::Home;
use nodekiln_profiles::Name;
use nodekiln_project::{NeedsSecrets, Workshop};

use crate::{
    host_packages,
    inputs::{FileArgs, LockArgs},
    output::Output,
    prompt,
};

#[derive(clap::Args)]
#[command(after_help = "Example: nodekiln up edge.toml")]
pub(crate) struct Args {
    #[command(flatten)]
    file: FileArgs,
    #[command(flatten)]
    lock: LockArgs,
    /// Don't ask before undoing a `scale`, or making a running cluster anew
    #[arg(long, short)]
    yes: bool,
    #[command(flatten)]
    output: Output,
}

pub(crate) async fn run(args: Args) -> Result<()> {
    let (project, home) = (args.file.load(NeedsSecrets::Yes)?, Home::of(crate::settings())?);
    project.must_run_sealed()?;
    let (folder, needed) =
        (ClusterFolder::new(&home, &project.plan.name), Resources::needed(&project.plan));
    let is_running = folder.is_running().await?;
    if !is_running {
        Resources::free(&home)?.must_cover(needed)?;
    }
    let (accelerator, explanation) = Accelerator::choose(crate::settings())?;
    args.lock.ensure_installed(&host_packages::for_e2e())?;

    let workshop = args.lock.workshop()?;
    let (_, image) = workshop.node_image(&project.profile, workshop.locked(&project.profile)?)?;
    let blueprint = project.blueprint(image, &workshop)?;
    if is_running {
        let mut cluster = Cluster::open(folder, workshop.progress.clone()).await?;
        let change = cluster.change_to(&blueprint)?;
        change.differences.iter().for_each(|line| workshop.progress.note(line));
        must_be_allowed(&change, &blueprint.file.spec.name, args.yes)?;
        if change.in_place {
            let changed = cluster.converge(blueprint).await;
            return super::settle(&cluster, changed, &args.output).await;
        }
        let (free, held) = (Resources::free(&home)?, Resources::needed(cluster.plan()));
        Resources { memory: free.memory + held.memory, disk: free.disk + held.disk }
            .must_cover(needed)?;
        cluster.destroy().await?;
    }
    workshop.progress.note(&format!("running on {explanation}"));
    let mut cluster =
        Cluster::create(&home, blueprint, None, accelerator, home.new_run(), workshop.progress)
            .await?;
    cluster.detach().await?;
    let booted = cluster.boot().await;
    super::settle(&cluster, booted, &args.output).await
}

fn must_be_allowed(change: &Change, name: &Name, yes: bool) -> Result<()> {
    let harm = match change {
        Change { in_place: false, .. } => {
            "delete it, with its data and checkpoints, and boot it anew"
        }
        Change { undoes_scale: true, .. } => "undo a `scale`",
        _ => return Ok(()),
    };
    ensure!(
        yes || prompt::confirm(&format!(
            "Cluster `{name}` differs from its file. Go on, and {harm}?"
        ))?,
        "cluster `{name}` was left as it is, since matching its file would {harm}\n\
         hint: --yes does that without asking"
    );
    Ok(())
}
