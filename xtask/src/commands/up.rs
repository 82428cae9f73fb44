//! `up`: boots a local cluster and leaves it running, or brings one into line with its file.

use anyhow::{Result, ensure};
use nodekiln_cluster::Change;
use nodekiln_harness::{ClusterFolder, DriverKind, LocalCluster, host::Resources};
use nodekiln_host::Home;
use nodekiln_profiles::Name;
use nodekiln_project::NeedsSecrets;

use crate::{
    host_packages,
    inputs::{DriverArgs, FileArgs, ForceArgs, LockArgs},
    output::Output,
    prompt,
};

#[derive(clap::Args)]
#[command(after_help = "Example: nodekiln up edge.toml")]
pub(crate) struct Args {
    #[command(flatten)]
    file: FileArgs,
    #[command(flatten)]
    driver: DriverArgs,
    #[command(flatten)]
    lock: LockArgs,
    /// Don't ask before undoing a `scale`, or making a cluster anew
    #[arg(long, short)]
    yes: bool,
    #[command(flatten)]
    force: ForceArgs,
    #[command(flatten)]
    output: Output,
}

pub(crate) async fn run(args: Args) -> Result<()> {
    let (project, home) = (args.file.load(NeedsSecrets::Yes)?, Home::of(crate::settings())?);
    project.must_run_sealed()?;
    let folder = ClusterFolder::new(&home, &project.plan.name);
    let is_running = folder.is_running().await?;
    let exists = is_running || folder.is_lasting();
    let kind = if exists { driver_of(&folder, args.driver)? } else { args.driver.kind()? };
    let needed = Resources::needed(&project.plan, kind);
    if !is_running {
        Resources::free(&home)?.must_cover(needed)?;
    }
    args.lock.ensure_installed(&host_packages::for_e2e(kind))?;
    let (driver, explanation) = kind.on_this_host(crate::settings())?;

    let workshop = args.lock.workshop_for(kind)?;
    let image = workshop.image(&project.profile, true)?;
    let blueprint = project.blueprint(image, &workshop)?;
    if exists {
        let progress = || workshop.progress.clone();
        let mut cluster = match is_running {
            true => LocalCluster::open(folder.clone(), progress()).await?,
            false => LocalCluster::as_it_is(folder.clone(), progress())?,
        };
        let change = cluster.change_to(&blueprint)?;
        change.differences.iter().for_each(|it| workshop.progress.note(&it.to_string()));
        let allowed = must_be_allowed(&change, &blueprint.file.spec.name, args.yes);
        if !is_running {
            cluster = LocalCluster::revive(folder, driver, progress()).await?;
            // Nothing else boots it, and a newer nodekiln alone may bake another image.
            if allowed.is_err() {
                let booted = cluster.power_on(|_| true).await;
                super::check(&cluster, booted).await?;
                workshop.progress.note("the stopped cluster runs again, as it was");
            }
        }
        allowed?;
        if change.is_in_place() {
            cluster.allow(args.force.allowances());
            let changed = cluster.converge(blueprint).await;
            return super::settle(&cluster, changed, &args.output).await;
        }
        let (free, held) = (Resources::free(&home)?, Resources::needed(cluster.plan(), kind));
        Resources { memory: free.memory + held.memory, disk: free.disk + held.disk }
            .must_cover(needed)?;
        cluster.destroy().await?;
    }
    workshop.progress.note(&format!("running on {explanation}"));
    let mut cluster =
        LocalCluster::create(&home, blueprint, None, driver, home.new_run(), workshop.progress)
            .await?;
    cluster.detach().await?;
    let booted = cluster.boot().await;
    super::settle(&cluster, booted, &args.output).await
}

/// A cluster keeps the driver that it was made with.
fn driver_of(folder: &ClusterFolder, args: DriverArgs) -> Result<DriverKind> {
    let own = folder.driver()?;
    let name = folder.name();
    ensure!(
        args.asked_for()?.is_none_or(|asked| asked == own),
        "cluster `{name}` was made with the driver `{own}`, which cannot be changed\n\
         hint: use `--driver {own}`, or first end the cluster with `nodekiln destroy {name}`"
    );
    Ok(own)
}

fn must_be_allowed(change: &Change, name: &Name, yes: bool) -> Result<()> {
    let harm = match change {
        _ if !change.is_in_place() => "delete it, with its data and checkpoints, and boot it anew",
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
