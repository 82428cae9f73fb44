//! Which scenarios, on which profiles, a run of `e2e` takes.

use std::{num::NonZeroU16, path::Path, rc::Rc};

use anyhow::Result;
use nodekiln_harness::scenario::{Catalogue, Scenario, Shard};
use nodekiln_host::files;
use serde_json::json;

use crate::{
    commands::init::{CLUSTER, SCENARIOS},
    output::{self, Output},
};

#[derive(clap::Args)]
pub(super) struct Choice {
    /// Names, or paths of scenario files [default: a project's own, else deploy scale upgrade rebuild]
    #[arg(value_name = "SCENARIO")]
    scenarios: Vec<String>,
    /// The profile or release folder to boot. Several make a matrix [default: the cluster file's]
    #[arg(long = "profile", value_name = "P")]
    pub(super) profiles: Vec<String>,
    /// Run nothing, and list the scenarios and what would run
    #[arg(long)]
    pub(super) list: bool,
    /// Take only the Ith of N parts of the matrix
    #[arg(long, value_name = "I/N")]
    shard: Option<Shard>,
    /// Run the scenarios this many times, and give each one's rate of failure
    #[arg(long, value_name = "N", default_value = "1")]
    repeat: NonZeroU16,
}

/// The scenarios to run in turn on one profile, which is the cluster file's if none is named.
pub(super) struct Row {
    pub(super) profile: Option<String>,
    pub(super) scenarios: Vec<Rc<Scenario>>,
}

/// Whether the working folder is laid out as `init` does it.
pub(super) fn is_project() -> bool {
    Path::new(CLUSTER).is_file() && Path::new(SCENARIOS).is_dir()
}

impl Choice {
    /// Every known scenario, and what to run.
    pub(super) fn resolve(&self, is_project: bool) -> Result<(Catalogue, Vec<Row>)> {
        let mut catalogue = Catalogue::parse(nodekiln_tests::SCENARIOS)?;
        let mut own = Vec::new();
        let paths = if is_project { files::list(Path::new(SCENARIOS))? } else { Vec::new() };
        for path in paths.iter().filter(|path| path.extension().is_some_and(|it| it == "toml")) {
            own.push(catalogue.load(path)?.to_string());
        }
        let chosen = match [&self.scenarios, &own].into_iter().find(|names| !names.is_empty()) {
            Some(names) => catalogue.select(names)?,
            None => catalogue.select(nodekiln_tests::DEFAULT_SCENARIOS)?,
        };
        let mut profiles = Vec::from_iter(self.profiles.iter().cloned().map(Some));
        profiles.resize(profiles.len().max(1), None);
        let cells = profiles.iter().flat_map(|profile| chosen.iter().map(move |it| (profile, it)));
        let cells = Vec::from_iter(cells);
        let cells = self.shard.map_or(&cells[..], |shard| shard.of(&cells));
        let row = |cells: &[(&Option<String>, &Rc<Scenario>)]| {
            let once = Vec::from_iter(cells.iter().map(|(_, scenario)| Rc::clone(scenario)));
            Row {
                profile: cells[0].0.clone(),
                scenarios: vec![once; self.repeat.get().into()].concat(),
            }
        };
        let rows = cells.chunk_by(|a, b| a.0 == b.0).map(row).collect();
        Ok((catalogue, rows))
    }
}

pub(super) fn list(catalogue: &Catalogue, rows: &[Row], output: &Output) -> Result<()> {
    let describe = |it: &Rc<Scenario>| {
        let after = it.after.as_ref().map(|after| after.name.to_string());
        let rows = rows.iter().filter(|row| row.scenarios.iter().any(|one| one.name == it.name));
        let profiles =
            Vec::from_iter(rows.map(|row| row.profile.as_deref().unwrap_or("the default")));
        let data = json!({"name": it.name, "after": after, "path": it.path});
        ([it.name.to_string(), after.unwrap_or_default(), profiles.join(" ")], data)
    };
    let (lines, known): (Vec<_>, Vec<_>) = catalogue.all().iter().map(describe).unzip();
    let cells = rows.iter().flat_map(|row| {
        row.scenarios.iter().map(|it| json!({"profile": row.profile, "scenario": it.name}))
    });
    let header = ["SCENARIO", "AFTER", "WOULD RUN ON"].map(String::from);
    let data = json!({"scenarios": known, "matrix": Vec::from_iter(cells)});
    output.print(output::table([header].into_iter().chain(lines)), &data)
}
