//! Reads advisories in the OSV format, one at a time.

use std::{
    cmp::Ordering,
    io::{BufReader, Read},
    path::Path,
};

use anyhow::{Context, Result, anyhow, ensure};
use fs_err as fs;
use jiff::Timestamp;
use nodekiln_host::MIB;
use serde::Deserialize;
use serde_json::Value;

use super::Severity;
use crate::os::Family;

const LARGEST: u64 = 256 * MIB;
const HEADLINE: usize = 160;

#[derive(Deserialize)]
pub(super) struct Advisory {
    pub(super) id: String,
    pub(super) modified: Timestamp,
    pub(super) withdrawn: Option<Timestamp>,
    #[serde(default, deserialize_with = "or_empty")]
    pub(super) aliases: Vec<String>,
    #[serde(default, deserialize_with = "or_empty")]
    pub(super) upstream: Vec<String>,
    summary: Option<String>,
    details: Option<String>,
    #[serde(default, deserialize_with = "or_empty")]
    severity: Vec<Rating>,
    #[serde(default, deserialize_with = "or_empty")]
    pub(super) affected: Vec<Affected>,
    #[serde(default, deserialize_with = "or_empty")]
    database_specific: Words,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Affected {
    pub(super) package: Named,
    ranges: Vec<Range>,
    versions: Vec<String>,
    #[serde(deserialize_with = "or_empty")]
    severity: Vec<Rating>,
    ecosystem_specific: Words,
}

#[derive(Default, Deserialize)]
pub(super) struct Named {
    pub(super) ecosystem: String,
    pub(super) name: String,
}

#[derive(Deserialize)]
struct Range {
    #[serde(rename = "type")]
    kind: String,
    events: Vec<Event>,
}

/// In the order that they take effect at one version.
#[derive(Deserialize, PartialEq, Eq, PartialOrd, Ord)]
#[serde(rename_all = "snake_case")]
enum Event {
    Fixed(String),
    Limit(String),
    Introduced(String),
    LastAffected(String),
}

#[derive(Deserialize)]
struct Rating {
    score: String,
}

/// Where vendors put their own rating.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Words {
    urgency: Value,
    severity: Value,
}

/// The schema lets a list be null.
fn or_empty<'de, D: serde::Deserializer<'de>, T: Deserialize<'de> + Default>(
    input: D,
) -> Result<T, D::Error> {
    Ok(Option::deserialize(input)?.unwrap_or_default())
}

pub(super) fn read(database: &Path, take: &mut dyn FnMut(Advisory)) -> Result<()> {
    let mut parse = |name: String, file: &mut dyn Read| {
        let (mut bytes, hint) = (Vec::new(), "hint: download the export again");
        file.take(LARGEST + 1)
            .read_to_end(&mut bytes)
            .map_err(|error| anyhow!("cannot read {name}: {error}\n{hint}"))?;
        ensure!(
            bytes.len() as u64 <= LARGEST,
            "{name} is larger than {} MiB\n{hint}",
            LARGEST / MIB
        );
        let advisory =
            serde_json::from_slice(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes));
        take(advisory.map_err(|error| anyhow!("{name} is no OSV advisory: {error}\n{hint}"))?);
        Ok(())
    };
    let ends = |name: &str, ending| name.to_lowercase().ends_with(ending);
    for entry in walkdir::WalkDir::new(database).follow_links(true).sort_by_file_name() {
        let entry =
            entry.map_err(|error| anyhow!("{error}\nhint: give --database an export of OSV"))?;
        let (path, name) = (entry.path(), entry.path().display().to_string());
        if entry.file_type().is_dir() {
            continue;
        } else if ends(&name, ".json") {
            parse(name, &mut fs::File::open(path)?)?;
        } else if ends(&name, ".zip") || entry.depth() == 0 {
            let damaged = |error| {
                anyhow!("{name} is no whole zip archive: {error}\nhint: download the export again")
            };
            let mut zip =
                zip::ZipArchive::new(BufReader::new(fs::File::open(path)?)).map_err(damaged)?;
            for index in 0..zip.len() {
                let mut member = zip.by_index(index).map_err(damaged)?;
                let name = format!("{name}: {}", member.name());
                ends(&name, ".json")
                    .then(|| parse(name, &mut member))
                    .transpose()
                    .context("the database is damaged")?;
            }
        }
    }
    Ok(())
}

impl Advisory {
    /// The vendor's word, which knows its own build, comes before any CVSS score.
    pub(super) fn severity_of(&self, affected: &Affected) -> Severity {
        let scores = || affected.severity.iter().chain(&self.severity).map(|it| it.score.as_str());
        let words = [&affected.ecosystem_specific, &self.database_specific]
            .map(|it| [&it.urgency, &it.severity]);
        let title = self.summary.iter().filter_map(|it| Some(it.split_once(':')?.0));
        let words =
            words.as_flattened().iter().filter_map(|it| it.as_str()).chain(scores()).chain(title);
        let word = |word: &str| match &*word.trim_end_matches('*').to_lowercase() {
            "unimportant" | "none" => Some(Severity::Negligible),
            "moderate" => Some(Severity::Medium),
            "important" => Some(Severity::High),
            word => word.parse().ok(),
        };
        let cvss = |vector: &str| {
            word(&polycvss::Severity::from(vector.parse::<polycvss::Vector>().ok()?).to_string())
        };
        { words }
            .find_map(word)
            .or_else(|| scores().filter_map(cvss).max())
            .unwrap_or(Severity::Unrated)
    }

    pub(super) fn headline(&self) -> String {
        let text = self.summary.as_deref().or(self.details.as_deref()).unwrap_or_default();
        let words = Vec::from_iter(
            text.split(|c: char| c.is_whitespace() || c.is_control()).filter(|it| !it.is_empty()),
        );
        words.join(" ").chars().take(HEADLINE).collect()
    }
}

impl Affected {
    /// `None` if `version` is not affected. Else the version that fixes it, if there is one.
    pub(super) fn covers(&self, version: &str, family: &dyn Family) -> Option<Option<&str>> {
        // `0` is before every version, `0~1` too. No package manager takes other than ASCII.
        let order = |a: &str, b: &str| match (a, b) {
            ("0", "0") => Ordering::Equal,
            ("0", _) => Ordering::Less,
            (_, "0") => Ordering::Greater,
            _ if !a.is_ascii() || !b.is_ascii() => a.cmp(b),
            _ => family.compare(a, b),
        };
        let within = |range: &'_ Range| {
            let mut events = Vec::from_iter(range.events.iter().enumerate());
            events.sort_by(|(_, a), (_, b)| order(a.version(), b.version()).then(a.cmp(b)));
            let is_past = |event: &Event| match event {
                Event::LastAffected(it) => order(it, version).is_lt(),
                Event::Limit(it) if it == "*" => false,
                event => order(event.version(), version).is_le(),
            };
            let (past, ahead): (Vec<_>, Vec<_>) =
                events.into_iter().partition(|(_, it)| is_past(it));
            let fix = ahead.iter().find(|(_, it)| matches!(it, Event::Fixed(_))).map(|it| it.0);
            matches!(past.last(), Some((_, Event::Introduced(_)))).then_some(fix)
        };
        let mut ranges = self.ranges.iter().filter(|it| it.kind == "ECOSYSTEM");
        let found =
            ranges.find_map(|range| Some(within(range)?.map(|at| range.events[at].version())));
        found.or_else(|| self.versions.iter().any(|it| it == version).then_some(None))
    }
}

impl Event {
    fn version(&self) -> &str {
        let (Self::Fixed(it) | Self::Limit(it) | Self::Introduced(it) | Self::LastAffected(it)) =
            self;
        it
    }
}
