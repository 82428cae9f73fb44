//! `verify`: shows that a lock gives the same bytes again.

use std::{fmt::Write, path::PathBuf, process::ExitCode};

use anyhow::Result;
use nodekiln_images::DiskFormat;
use serde_json::json;

use crate::{inputs::LockArgs, output::Output};

#[derive(clap::Args)]
#[command(
    after_help = "Example: nodekiln verify release/worker.toml --against release/worker.qcow2"
)]
pub(crate) struct Args {
    /// A built-in profile's name, or a profile's path
    #[arg(value_name = "P")]
    profile: String,
    /// The disk format: qcow2, raw, raw.zst, vmdk, or tar for the root file system alone [default: as --against ends, else qcow2]
    #[arg(long)]
    format: Option<DiskFormat>,
    /// Compare with this image, not with the one in the store
    #[arg(long, value_name = "FILE")]
    against: Option<PathBuf>,
    #[command(flatten)]
    lock: LockArgs,
    #[command(flatten)]
    output: Output,
}

pub(crate) fn run(args: Args) -> Result<ExitCode> {
    let (workshop, locked) = args.lock.for_baking(&args.profile)?;
    let against = args.against.as_deref();
    let name = against.map(|path| path.display().to_string()).unwrap_or_default();
    let by_name = name.match_indices('.').find_map(|(at, _)| name[at + 1..].parse().ok());
    let format = args.format.or(by_name).unwrap_or(DiskFormat::Qcow2);
    let verdict =
        nodekiln_images::verify(&locked, &workshop.store, format, against, &*workshop.progress)?;
    drop(workshop);

    let mut text = format!(
        "{}  {}\n{}  a fresh bake\n",
        verdict.sha256,
        verdict.path.display(),
        verdict.rebuilt_sha256
    );
    text += match (verdict.is_identical(), verdict.differing_files.is_empty()) {
        (true, _) => "identical",
        (false, true) => {
            "they differ outside the files' contents: in attributes, boot code or layout"
        }
        (false, false) => "these files differ:",
    };
    verdict.differing_files.iter().try_for_each(|path| write!(text, "\n  {path}"))?;
    verdict.other_nodekiln.iter().try_for_each(|other| write!(text, "\n{other}"))?;
    let mut data = json!(verdict);
    data["identical"] = verdict.is_identical().into();
    args.output.print(text, &data)?;
    Ok(super::exit_code(verdict.is_identical()))
}
