//! The scenario file, and the order in which scenarios run.

use std::{fmt, num::NonZeroU16};

use anyhow::{Result, bail, ensure};
use nodekiln_profiles::{
    Name, keyword_enum,
    read::{self, Text},
};
use serde::{Deserialize, Serialize};

const FORMAT: u32 = 1;

#[derive(Debug, Clone)]
pub struct Scenario {
    pub name: Name,
    /// The scenario whose cluster this one starts from.
    after: Option<Name>,
    pub(super) steps: Vec<Step>,
    /// False for one that runs only to prepare the cluster for another.
    pub(super) requested: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    #[serde(rename = "format")]
    _format: Option<u32>,
    after: Option<Name>,
    steps: Vec<Step>,
}

/// `docs/scenarios.md` says what each step does. The empty braces make serde refuse stray keys.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "do", rename_all = "kebab-case", deny_unknown_fields)]
pub(super) enum Step {
    Up {},
    Health {
        expect_failure: Option<String>,
    },
    StartWorkload {},
    Probe {
        from: NodeChoice,
    },
    WriteMarkers {},
    CheckMarkers {},
    CheckNoMarkers {},
    RecordIdentity {},
    CheckSameIdentity {},
    CheckNewIdentity {},
    StartPolling {},
    CheckPolling {},
    Scale {
        add: NonZeroU16,
    },
    JoinGpu {},
    CheckGpu {},
    Replace {
        node: NodeChoice,
    },
    PlantApi {},
    ExpectRefusal {},
    MigrateApi {},
    Upgrade {},
    CheckApiGone {},
    StopKubelet {
        node: NodeChoice,
    },
    StartKubelet {
        node: NodeChoice,
    },
    Destroy {},
    Snapshot {
        name: Name,
        /// Makes the step not applicable where the upgrade removes no API.
        #[serde(default)]
        needs_planted_api: bool,
    },
}

keyword_enum! {
    /// A node by its place in the cluster, so that one scenario serves any cluster file.
    pub(super) enum NodeChoice {
        Server = "server",
        Agent = "agent",
        /// The node that the last `scale` added.
        Newest = "newest",
    }
}

/// The known scenarios, in an order in which they can share a cluster.
#[derive(Debug)]
pub struct Catalogue(Vec<Scenario>);

impl Catalogue {
    /// Takes each scenario's name and text. One must come after the one that it starts from.
    pub fn parse(sources: &[(&str, &str)]) -> Result<Self> {
        let mut scenarios: Vec<Scenario> = Vec::new();
        for (name, text) in sources {
            let text = Text::new(format!("{name}.toml"), text);
            let File { after, steps, .. } = read::parse(&text, FORMAT)?;
            if let Some(after) = &after {
                ensure!(
                    scenarios.iter().any(|earlier| earlier.name == *after),
                    text.error(format!(
                        "`after` names `{after}`, which is not an earlier scenario"
                    ))
                );
            }
            scenarios.push(Scenario { name: name.parse()?, after, steps, requested: false });
        }
        Ok(Self(scenarios))
    }

    /// The named scenarios and those that they start from, in running order.
    pub fn select(&self, names: &[impl AsRef<str>]) -> Result<Vec<Scenario>> {
        let mut scenarios = self.0.clone();
        for name in names.iter().map(AsRef::as_ref) {
            match scenarios.iter_mut().find(|scenario| scenario.name.as_str() == name) {
                Some(scenario) => scenario.requested = true,
                None => {
                    let known: Vec<&str> = self.0.iter().map(|known| known.name.as_str()).collect();
                    match read::closest(name, known.iter().copied()) {
                        Some(known) => {
                            bail!("unknown scenario `{name}`\nhint: did you mean `{known}`?")
                        }
                        None => bail!(
                            "unknown scenario `{name}`\nhint: use one of: {}",
                            known.join(", ")
                        ),
                    }
                }
            }
        }
        Ok(keep_needed(scenarios, |_| true))
    }
}

/// Keeps the requested scenarios, and the set-up of those that are `runnable`.
pub(super) fn keep_needed(
    scenarios: Vec<Scenario>,
    runnable: impl Fn(&Scenario) -> bool,
) -> Vec<Scenario> {
    let mut kept: Vec<Scenario> = Vec::new();
    for scenario in scenarios.into_iter().rev() {
        let needs_it =
            |later: &Scenario| runnable(later) && later.after.as_ref() == Some(&scenario.name);
        if scenario.requested || kept.iter().any(needs_it) {
            kept.insert(0, scenario);
        }
    }
    kept
}

impl Scenario {
    pub fn needs_gpu(&self) -> bool {
        self.steps.iter().any(|step| matches!(step, Step::JoinGpu {} | Step::CheckGpu {}))
    }

    pub fn upgrades(&self) -> bool {
        self.steps.iter().any(|step| matches!(step, Step::Upgrade {} | Step::PlantApi {}))
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let table = serde_json::to_value(self).map_err(|_| fmt::Error)?;
        f.write_str(table["do"].as_str().ok_or(fmt::Error)?)?;
        match self {
            Self::Snapshot { name, .. } => write!(f, " {name}"),
            Self::Probe { from } => write!(f, " from {from}"),
            Self::Health { expect_failure: Some(_) } => f.write_str(" must fail"),
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn select(names: &[&str]) -> Result<String> {
        let catalogue = Catalogue::parse(&[
            ("deploy", "steps = []"),
            ("scale", "after = 'deploy'\nsteps = []"),
            ("upgrade", "after = 'scale'\nsteps = []"),
            ("rebuild", "after = 'deploy'\nsteps = []"),
        ])?;
        let show = |one: &Scenario| format!("{}{}", one.name, if one.requested { "!" } else { "" });
        Ok(catalogue.select(names)?.iter().map(show).collect::<Vec<_>>().join(" "))
    }

    #[test]
    fn a_scenario_alone_brings_what_it_starts_from() {
        assert_eq!(select(&["upgrade"]).unwrap(), "deploy scale upgrade!");
        assert_eq!(select(&["rebuild"]).unwrap(), "deploy rebuild!");
        assert_eq!(select(&["rebuild", "scale", "scale"]).unwrap(), "deploy scale! rebuild!");
    }

    #[test]
    fn misspellings_get_a_suggestion() {
        let parse = |text| Catalogue::parse(&[("x", text)]).unwrap_err().to_string();
        let errors = [
            select(&["deplyo"]).unwrap_err().to_string(),
            parse("\n[[steps]]\ndo = 'helth'"),
            parse("\n\n[[steps]]\ndo = 'up'\nwait = 1"),
        ];
        insta::assert_snapshot!(errors.join("\n"), @r"
        unknown scenario `deplyo`
        hint: did you mean `deploy`?
        x.toml:3: unknown value `helth`
        hint: did you mean `health`?
        x.toml:3: unknown key `wait`
        hint: remove it
        ");
    }
}
