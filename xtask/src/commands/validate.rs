//! `validate`: checks a profile, a cluster file or a scenario, and changes nothing.

use std::path::PathBuf;

use anyhow::Result;
use nodekiln_harness::scenario::{Catalogue, Scenario};
use nodekiln_profiles::{ClusterFile, ProfileSource, read::Text};
use nodekiln_project::NeedsSecrets;

use crate::{
    inputs::{EnvArgs, FileArgs},
    output::Output,
};

#[derive(clap::Args)]
#[command(after_help = "Example: nodekiln validate edge.toml --env prod")]
pub(crate) struct Args {
    /// A profile, a cluster file or a scenario
    file: PathBuf,
    #[command(flatten)]
    env: EnvArgs,
    #[command(flatten)]
    output: Output,
}

pub(crate) fn run(Args { file, env, output }: Args) -> Result<()> {
    let name = file.display().to_string();
    let text = Text::load(&file)?;
    let kind = if Scenario::is_one(&text) {
        Catalogue::parse(nodekiln_tests::SCENARIOS)?.load(&file)?;
        "scenario"
    } else if ClusterFile::is_one(&text) {
        FileArgs { file, env }.load(NeedsSecrets::No)?;
        "cluster file"
    } else {
        let profile = ProfileSource::File(file).load()?;
        nodekiln_images::check_profile(&profile)?;
        nodekiln_images::caveat(&profile).iter().for_each(|caveat| eprintln!("note: {caveat}"));
        "profile"
    };
    output.print(
        format!("{name} is a valid {kind}"),
        &serde_json::json!({"file": name, "kind": kind}),
    )
}
