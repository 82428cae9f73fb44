//! Which scenarios a run of `e2e` takes.

use std::{num::NonZeroU16, path::Path, rc::Rc};

use anyhow::Result;
use nodekiln_harness::{
    files,
    scenario::{Catalogue, Scenario, Shard},
};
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
    /// Run nothing, and list the scenarios with those that would run marked
    #[arg(long)]
    pub(super) list: bool,
    /// Take only the Ith of N parts of the scenarios
    #[arg(long, value_name = "I/N")]
    shard: Option<Shard>,
    /// Run the scenarios this many times, and give each one's rate of failure
    #[arg(long, value_name = "N", default_value = "1")]
    repeat: NonZeroU16,
}

/// Whether the working folder is laid out as `init` does it.
pub(super) fn is_project() -> bool {
    Path::new(CLUSTER).is_file() && Path::new(SCENARIOS).is_dir()
}

impl Choice {
    /// Every known scenario, and those to run in turn.
    pub(super) fn resolve(&self, is_project: bool) -> Result<(Catalogue, Vec<Rc<Scenario>>)> {
        let mut catalogue = Catalogue::parse(nodekiln_tests::SCENARIOS)?;
        let mut own = Vec::new();
        let paths = if is_project { files::list(Path::new(SCENARIOS))? } else { Vec::new() };
        for path in paths.iter().filter(|path| path.extension().is_some_and(|it| it == "toml")) {
            own.push(catalogue.load(path)?.to_string());
        }
        let mut chosen = match [&self.scenarios, &own].into_iter().find(|names| !names.is_empty()) {
            Some(names) => catalogue.select(names)?,
            None => catalogue.select(nodekiln_tests::DEFAULT_SCENARIOS)?,
        };
        if let Some(shard) = self.shard {
            chosen = shard.of(chosen);
        }
        Ok((catalogue, vec![chosen; self.repeat.get().into()].concat()))
    }
}

pub(super) fn list(catalogue: &Catalogue, chosen: &[Rc<Scenario>], output: &Output) -> Result<()> {
    let describe = |it: &Rc<Scenario>| {
        let after = it.after.as_ref().map(|after| after.name.to_string());
        let is_chosen = chosen.iter().any(|chosen| chosen.name == it.name);
        let data = json!({"name": it.name, "after": after, "path": it.path, "selected": is_chosen});
        let mark = if is_chosen { "yes" } else { "" };
        ([it.name.to_string(), after.unwrap_or_default(), mark.to_owned()], data)
    };
    let (rows, data): (Vec<_>, Vec<_>) = catalogue.all().iter().map(describe).unzip();
    let header = ["SCENARIO", "AFTER", "SELECTED"].map(String::from);
    output.print(output::table([header].into_iter().chain(rows)), &json!({"scenarios": data}))
}
