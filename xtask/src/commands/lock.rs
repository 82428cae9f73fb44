//! `lock`: pins every file that a profile needs.

use anyhow::{Context, Result, ensure};
use nodekiln_images::{LockMode, Update};
use nodekiln_profiles::{ClusterFile, read::Text};
use nodekiln_project::{NeedsSecrets, addons, workshop};
use serde_json::json;

use crate::{
    host_packages,
    inputs::{EnvArgs, FileArgs},
    output::Output,
    progress,
};

#[derive(clap::Args)]
#[command(after_help = "Example: nodekiln lock worker.toml --update openssl")]
pub(crate) struct Args {
    /// A built-in profile's name, or the path of a profile or of a cluster file with add-ons
    #[arg(value_name = "P")]
    profile: String,
    /// Move every pin to its newest version; or only these packages, images or `kubernetes`
    #[arg(long, value_name = "NAME", num_args = 0..=1, value_delimiter = ',')]
    update: Option<Vec<String>>,
    /// Write nothing, and fail if the lock is missing or stale
    #[arg(long, conflicts_with = "update")]
    check: bool,
    #[command(flatten)]
    env: EnvArgs,
    #[command(flatten)]
    output: Output,
}

pub(crate) fn run(args: Args) -> Result<()> {
    let source = workshop::find(&args.profile)?;
    let progress = progress::start();
    let store = crate::inputs::store(&progress)?;
    let update = match args.update {
        None => Update::Nothing,
        Some(names) if names.is_empty() => Update::Everything,
        Some(names) => Update::Only(names.iter().map(|name| name.trim().to_owned()).collect()),
    };
    let path = match source.path() {
        Some(file) if ClusterFile::is_one(&Text::load(file)?) => {
            let project =
                FileArgs { file: file.to_owned(), env: args.env }.load(NeedsSecrets::No)?;
            ensure!(
                !project.plan.addons().is_empty(),
                "{source} has no add-ons to lock\nhint: for its image, run `nodekiln lock {}`",
                project.profile
            );
            let path = project.file.companion("lock").context("the cluster file has no path")?;
            ensure!(
                !matches!(update, Update::Only(_)),
                "add-ons cannot be updated by name\nhint: change that one's version in {source}, or leave the name out"
            );
            if args.check {
                addons::open(&project.plan, &project.file, &store, LockMode::Locked, &*progress)?;
            } else {
                addons::lock(
                    &project.plan,
                    &project.file,
                    &store,
                    update == Update::Everything,
                    &*progress,
                )?;
            }
            path
        }
        _ if args.check => {
            let locked = nodekiln_images::open(&source, &store, LockMode::Locked, &*progress)?;
            locked.must_be_whole()?;
            workshop::remind(&locked, &*progress)?;
            drop(progress);
            return args.output.print(
                format!("the lock of {source} is fresh"),
                &json!({"fresh": true, "update": locked.pending()?}),
            );
        }
        _ => {
            host_packages::ensure_installed(&nodekiln_images::host_needs())?;
            let (locked, path) = nodekiln_images::lock(&source, &store, &update, &*progress)?;
            workshop::remind(&locked, &*progress)?;
            path
        }
    };
    drop(progress);
    args.output.print(path.display(), &json!({"lock": path}))
}
