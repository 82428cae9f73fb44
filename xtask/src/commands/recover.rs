//! `recover`: founds a cluster anew on a backup.

use std::{collections::BTreeSet, path::PathBuf};

use anyhow::{Result, ensure};
use nodekiln_cluster::Backup;
use nodekiln_profiles::Name;
use serde_json::json;

use crate::{
    host_packages,
    inputs::{EnvArgs, FileArgs},
    output::Output,
    prompt,
    real::{CatchUpArgs, Run, Target},
};

#[derive(clap::Args)]
#[command(after_help = "Example: nodekiln recover edge.toml --env prod --from edge.backup")]
pub(crate) struct Args {
    /// The file of a real cluster, or the name of a local one
    cluster: Target,
    #[command(flatten)]
    env: EnvArgs,
    /// What `backup` wrote
    #[arg(long, value_name = "F")]
    from: PathBuf,
    /// Don't ask first
    #[arg(long, short)]
    yes: bool,
    #[command(flatten)]
    catch_up: CatchUpArgs,
    #[command(flatten)]
    output: Output,
}

pub(crate) async fn run(Args { cluster, env, from, yes, catch_up, output }: Args) -> Result<()> {
    let backup = Backup::open(&from, crate::settings())?;
    let must_agree = |wiped: &BTreeSet<Name>| {
        let nodes = if wiped.is_empty() {
            String::new()
        } else {
            format!(", and make {} anew", words(wiped))
        };
        let harm = format!("lose all that was written to the API since {:.0}{nodes}", backup.taken);
        ensure!(
            yes || prompt::confirm(&format!("Go on, and {harm}?"))?,
            "the cluster was left as it is, since a recovery would {harm}\nhint: --yes goes on without asking"
        );
        Ok(())
    };
    let file = match cluster {
        Target::Real(file) => FileArgs { file, env },
        Target::Local(name) => {
            let mut cluster = super::open(&name, crate::progress::start()).await?;
            must_agree(&cluster.wiped_by(&backup, None).await?)?;
            let recovered = cluster.recover(&backup, None).await;
            return super::settle(&cluster, recovered, &output).await;
        }
    };
    let mut run = Run::start("recover", catch_up)?;
    run.makes_machines = true;
    let mut cluster = run.open(&file, Some(&backup)).await?;
    let outcome = async {
        let (wiped, silent) = cluster.wiped_by(&backup).await?;
        if !silent.is_empty() {
            say!(
                "warning: no answer from {}, which must never run the old cluster again",
                words(&silent)
            );
        }
        must_agree(&wiped)?;
        host_packages::ensure_installed(&nodekiln_images::host_needs())?;
        cluster.recover(&backup).await
    };
    let outcome = outcome.await;
    run.close(&cluster, &[], outcome).await?;
    let name = &cluster.record().plan.name;
    output.print(
        format!("{name} is back as it was at {:.0}", backup.taken),
        &json!({"name": name, "taken": backup.taken}),
    )
}

fn words(nodes: &BTreeSet<Name>) -> String {
    Vec::from_iter(nodes.iter().map(Name::as_str)).join(", ")
}
