//! `lock`: pins every file that a profile needs.

use anyhow::{Context, Result, ensure};
use nodekiln_harness::Home;
use nodekiln_images::Store;
use nodekiln_profiles::{ClusterFile, read::Text};
use serde_json::json;

use crate::{
    fleet::{EnvArgs, FileArgs, NeedsSecrets},
    host_packages,
    output::Output,
    profile, progress,
};

#[derive(clap::Args)]
#[command(after_help = "Example: nodekiln lock worker.toml --update")]
pub(crate) struct Args {
    /// A built-in profile's name, or the path of a profile or of a cluster file with add-ons
    #[arg(value_name = "P")]
    profile: String,
    /// Move every pin to the newest version, even if the lock is not stale
    #[arg(long)]
    update: bool,
    #[command(flatten)]
    env: EnvArgs,
    #[command(flatten)]
    output: Output,
}

pub(crate) fn run(args: Args) -> Result<()> {
    let source = profile::find(&args.profile)?;
    let (store, progress) = (Store::open(Home::from_env()?.store())?, progress::start());
    let path = match source.path() {
        Some(file) if ClusterFile::is_one(&Text::load(file)?) => {
            let fleet = FileArgs { file: file.to_owned(), env: args.env }.load(NeedsSecrets::No)?;
            let (wanted, context) = (fleet.plan.addons(), fleet.plan.addon_context());
            ensure!(
                !wanted.is_empty(),
                "{source} has no add-ons to lock\nhint: for its image, run `nodekiln lock {}`",
                fleet.profile
            );
            let path = fleet.file.companion("lock").context("the cluster file has no path")?;
            nodekiln_images::addons::lock(
                &wanted,
                &context,
                file,
                &path,
                &store,
                args.update,
                &*progress,
            )?;
            path
        }
        _ => {
            host_packages::ensure_installed(&nodekiln_images::host_needs())?;
            nodekiln_images::lock(&source, &store, args.update, &*progress)?.1
        }
    };
    drop(progress);
    args.output.print(path.display(), &json!({"lock": path}))
}
