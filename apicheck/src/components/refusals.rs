//! A record of what real binaries have refused, for when the target's own are not at hand.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    path::PathBuf,
    str::FromStr,
};

use anyhow::{Context, Result, bail, ensure};

use super::{Binary, Component, Setting};
use crate::Minor;

const FORMAT_LINE: &str = "# format: 1";
const ASKED_PREFIX: &str = "# releases asked:";
const HEADER: &str = "component\ttype\tsetting\trefused from";

#[derive(Debug, Default)]
pub struct Refusals {
    asked: BTreeSet<Minor>,
    refused_from: BTreeMap<(Component, Setting), Minor>,
}

impl Refusals {
    pub(crate) fn builtin() -> Result<Self> {
        let record = include_str!("../../data/refusals.tsv").parse();
        record.context("the built-in record of component settings is damaged")
    }

    /// Asks the binaries in each folder about every setting that an earlier release listed.
    pub fn collect(folders: &[PathBuf]) -> Result<Self> {
        let mut record = Self::default();
        for component in Component::ALL {
            let binaries = folders.iter().map(|folder| Binary::open(folder, component));
            let mut binaries = binaries.collect::<Result<Vec<_>>>()?;
            binaries.sort_by_key(|binary| binary.release);
            let mut known = BTreeSet::new();
            for binary in binaries {
                record.asked.insert(binary.release);
                // A name can come back, and must not then be held against later releases.
                record
                    .refused_from
                    .retain(|(of, it), _| *of != component || !binary.listed.contains(it));
                for setting in &known {
                    let key = (component, Setting::clone(setting));
                    if !record.refused_from.contains_key(&key) && binary.refuses(setting)? {
                        record.refused_from.insert(key, binary.release);
                    }
                }
                known.extend(
                    binary.listed.into_iter().filter(|it| it.witness(component) == component),
                );
            }
        }
        Ok(record)
    }

    /// Those of `arguments` with which `component` of `release` would not start, each in words.
    pub fn among(component: &str, arguments: &[String], release: Minor) -> Result<Vec<String>> {
        let component = Component::named(component).context("unknown component")?;
        let record = Self::builtin()?;
        let settings = Setting::in_arguments(arguments.iter().map(String::as_str)).into_iter();
        let refused = settings.filter(|setting| record.refuses(component, setting, release));
        Ok(Vec::from_iter(refused.map(|setting| match setting {
            Setting::Flag(name) => format!("the flag `{name}`"),
            Setting::Gate(name, value) => format!("the feature gate `{name}={value}`"),
            Setting::AdmissionPlugin(name) => format!("the admission plugin `{name}`"),
        })))
    }

    pub(crate) fn has_asked(&self, release: Minor) -> bool {
        self.asked.contains(&release)
    }

    pub(crate) fn refuses(&self, component: Component, setting: &Setting, target: Minor) -> bool {
        let key = (setting.witness(component), setting.clone());
        self.refused_from.get(&key).is_some_and(|&release| release <= target)
    }
}

impl FromStr for Refusals {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut lines = text.lines();
        ensure!(lines.next() == Some(FORMAT_LINE), "line 1: expected `{FORMAT_LINE}`");
        let asked = lines.next().and_then(|line| line.strip_prefix(ASKED_PREFIX));
        let asked = asked.with_context(|| format!("line 2: expected `{ASKED_PREFIX}`"))?;
        ensure!(lines.next() == Some(HEADER), "line 3: expected the columns `{HEADER}`");
        let rows = (4..)
            .zip(lines)
            .map(|(at, line)| parse_row(line).with_context(|| format!("line {at}")));
        Ok(Self {
            asked: asked.split_whitespace().map(str::parse).collect::<Result<_, _>>()?,
            refused_from: rows.collect::<Result<_>>()?,
        })
    }
}

fn parse_row(line: &str) -> Result<((Component, Setting), Minor)> {
    let [component, kind, name, release] = line.split('\t').collect::<Vec<_>>()[..] else {
        bail!("expected 4 columns");
    };
    let setting = match (kind, name.split_once('=')) {
        ("flag", None) => Setting::Flag(name.to_owned()),
        ("plugin", None) => Setting::AdmissionPlugin(name.to_owned()),
        ("gate", Some((name, value))) => Setting::Gate(name.to_owned(), value.parse()?),
        _ => bail!("`{name}` is no {kind}"),
    };
    Ok(((Component::named(component).context("unknown component")?, setting), release.parse()?))
}

/// Writes the record in the form it is read from.
impl fmt::Display for Refusals {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let asked: String = self.asked.iter().map(|release| format!(" {release}")).collect();
        writeln!(f, "{FORMAT_LINE}\n{ASKED_PREFIX}{asked}\n{HEADER}")?;
        self.refused_from.iter().try_for_each(|((component, setting), release)| match setting {
            Setting::Flag(name) => writeln!(f, "{component}\tflag\t{name}\t{release}"),
            Setting::Gate(name, value) => {
                writeln!(f, "{component}\tgate\t{name}={value}\t{release}")
            }
            Setting::AdmissionPlugin(name) => writeln!(f, "{component}\tplugin\t{name}\t{release}"),
        })
    }
}
