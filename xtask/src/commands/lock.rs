//! `lock`: pins every file that a profile needs.

use anyhow::Result;
use nodekiln_harness::Home;
use nodekiln_images::Store;
use serde_json::json;

use crate::{host_packages, output::Output, profile, progress};

#[derive(clap::Args)]
#[command(after_help = "Example: nodekiln lock worker.toml --update")]
pub(crate) struct Args {
    /// A built-in profile's name, or a profile's path
    #[arg(value_name = "P")]
    profile: String,
    /// Move every pin to the newest version, even if the lock is not stale
    #[arg(long)]
    update: bool,
    #[command(flatten)]
    output: Output,
}

pub(crate) fn run(args: Args) -> Result<()> {
    let source = profile::find(&args.profile)?;
    host_packages::ensure_installed(&nodekiln_images::host_needs())?;
    let store = Store::open(Home::from_env()?.store())?;
    let (_, path) = nodekiln_images::lock(&source, &store, args.update, &*progress::start())?;
    args.output.print(path.display(), &json!({"lock": path}))
}
