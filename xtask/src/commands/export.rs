//! `export`: writes a lock and all that it pins as one file.

use std::path::PathBuf;

use anyhow::Result;
use nodekiln_project::{addons, workshop};
use serde_json::json;

use crate::{
    inputs::{EnvArgs, LockArgs},
    output::Output,
};

#[derive(clap::Args)]
#[command(after_help = "Example: nodekiln export debian13-kubeadm-1.32 --out node.tar")]
pub(crate) struct Args {
    /// A built-in profile's name, or the path of a profile or of a cluster file with add-ons
    #[arg(value_name = "P")]
    profile: String,
    /// The archive to write
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    #[command(flatten)]
    lock: LockArgs,
    #[command(flatten)]
    env: EnvArgs,
    #[command(flatten)]
    output: Output,
}

pub(crate) fn run(args: Args) -> Result<()> {
    let source = workshop::find(&args.profile)?;
    let workshop = args.lock.workshop()?;
    let done = match args.env.with_addons(&source, "export")? {
        Some(project) => addons::export(
            &project.plan,
            &project.file,
            &workshop.store,
            workshop.mode,
            &*workshop.progress,
            &args.out,
        )?,
        None => nodekiln_images::export(
            &workshop.locked(&source)?,
            &workshop.store,
            &args.out,
            &*workshop.progress,
        )?,
    };
    drop(workshop);
    let size = indicatif::HumanBytes(done.bytes);
    args.output.print(
        format!("{}: {} files, {size}", args.out.display(), done.files),
        &json!({"path": args.out, "files": done.files, "bytes": done.bytes}),
    )
}
