//! `status`: says what state clusters are in.

use std::process::ExitCode;

use anyhow::Result;
use nodekiln_harness::{ClusterFolder, Status};
use nodekiln_host::Home;
use nodekiln_profiles::Name;
use serde_json::json;

use crate::output::{self, Output};

#[derive(clap::Args)]
#[command(
    after_help = "Exits 1 if it finds a problem.\n\nExample: nodekiln status edge --output json"
)]
pub(crate) struct Args {
    /// The cluster [default: all of them]
    name: Option<Name>,
    #[command(flatten)]
    output: Output,
}

pub(crate) async fn run(args: Args) -> Result<ExitCode> {
    let home = Home::of(crate::settings())?;
    let folders = match &args.name {
        Some(name) => vec![ClusterFolder::existing(&home, name)?],
        None => ClusterFolder::all(&home)?,
    };
    let mut clusters = Vec::new();
    for folder in folders {
        clusters.push(folder.status(crate::progress::start()).await?);
    }
    let shown = match clusters.is_empty() {
        true => "there is no cluster".to_owned(),
        false => Vec::from_iter(clusters.iter().map(text)).join("\n"),
    };
    args.output.print(shown, &json!({"clusters": clusters}))?;
    Ok(super::exit_code(clusters.iter().all(|status| status.problems.is_empty())))
}

fn text(status: &Status) -> String {
    let state = if status.running { "running" } else { "stopped" };
    let mut text = format!("{} is {state}\n", status.name);
    text.extend(status.profile.iter().map(|profile| format!("profile: {profile}\n")));
    text.extend(status.held_by.iter().map(|holder| format!("in use by: {holder}\n")));
    text.extend(status.logs.iter().map(|logs| format!("logs: {}\n", logs.display())));
    for (name, taken) in &status.checkpoints {
        text += &format!("checkpoint: {name}, from {taken:.0}\n");
    }
    if !status.nodes.is_empty() {
        let header = ["NODE", "ROLE", "MACHINE", "READY", "KUBELET"].map(String::from);
        text += &output::table(std::iter::once(header).chain(status.nodes.iter().map(|node| {
            [
                node.name.to_string(),
                node.role.to_string(),
                node.machine.clone(),
                node.ready.map_or("-", |ready| if ready { "yes" } else { "no" }).to_owned(),
                node.kubelet.as_deref().unwrap_or("-").to_owned(),
            ]
        })));
    }
    text.extend(status.problems.iter().map(|problem| format!("problem: {problem}\n")));
    text
}
