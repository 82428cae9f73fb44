//! `validate`: checks a profile or a cluster file, and changes nothing.

use std::path::PathBuf;

use anyhow::Result;
use nodekiln_bootstrap::recipe;
use nodekiln_profiles::{ClusterFile, ProfileSource, read::Text};

use crate::{fleet::Fleet, output};

#[derive(clap::Args)]
#[command(after_help = "Example: nodekiln validate edge.toml")]
pub(crate) struct Args {
    /// A profile or a cluster file
    file: PathBuf,
}

pub(crate) fn run(args: Args) -> Result<()> {
    let (kind, source) = if ClusterFile::is_one(&Text::load(&args.file)?) {
        ("cluster file", Fleet::load(&args.file)?.file.profile()?)
    } else {
        ("profile", ProfileSource::File(args.file.clone()))
    };
    recipe::requirements(&source.load()?)?;
    output::line(&format!("{} is a valid {kind}", args.file.display()))
}
