//! `diff`: release notes for the step from one profile or release to another.

use std::path::{Path, PathBuf};

use anyhow::Result;
use nodekiln_images::Manifest;
use nodekiln_project::workshop;

use crate::{inputs::LockArgs, output::Output};

#[derive(clap::Args)]
#[command(after_help = "Example: nodekiln diff releases/2026-11 worker.toml")]
pub(crate) struct Args {
    /// The older side: a built-in profile's name, a profile's path, or a release folder
    a: String,
    /// The newer side
    b: String,
    /// An export of OSV, as `audit` takes it, to list what was fixed and what is still open
    #[arg(long, value_name = "PATH")]
    database: Option<PathBuf>,
    #[command(flatten)]
    lock: LockArgs,
    #[command(flatten)]
    output: Output,
}

pub(crate) fn run(args: Args) -> Result<()> {
    let workshop = args.lock.workshop()?;
    let side = |reference: &str| {
        let release = Manifest::read(Path::new(reference))?;
        anyhow::Ok((workshop.locked(&workshop::find(reference)?)?, release))
    };
    let sides = [side(&args.a)?, side(&args.b)?];
    drop(workshop);
    let notes = nodekiln_images::notes(
        sides.each_ref().map(|(locked, release)| (locked, release.as_ref())),
        args.database.as_deref(),
    )?;
    args.output.print(&notes, &notes)
}
