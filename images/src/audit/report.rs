//! An audit as text and as SARIF, and two of them as part of release notes.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    path::Path,
};

use anyhow::Result;
use serde::Serialize;
use serde_json::{Value, json};

use super::{Audit, Dated, Finding, Search, Severity, osv};
use crate::Locked;

/// Displays as Markdown.
#[derive(Debug, Serialize)]
pub(crate) struct Progression {
    database: Dated,
    fixed: Vec<Finding>,
    /// In the newer side alone, and in both.
    new: Vec<Finding>,
    open: Vec<Finding>,
    /// The packages of either side whose source is not known.
    unmatched: BTreeSet<String>,
}

impl Progression {
    pub(crate) fn between(sides: [&Locked; 2], database: &Path) -> Result<Self> {
        let mut searches = sides.map(|it| Search::new(it.profile().os, &it.pins().os.packages));
        osv::read(database, &mut |advisory| searches.iter_mut().for_each(|it| it.take(&advisory)))?;
        let [old, new] = searches.map(|it| it.finish(database));
        Ok(Self::of(old?, new?))
    }

    pub(super) fn of(old: Audit, new: Audit) -> Self {
        let key = |it: &Finding| (it.id.clone(), it.source.clone());
        let [before, after] =
            [&old, &new].map(|it| BTreeSet::from_iter(it.findings.iter().map(key)));
        let (open, fresh) = new.findings.into_iter().partition(|it| before.contains(&key(it)));
        // What could not be looked up again is not known to be fixed.
        let is_fixed =
            |it: &Finding| !after.contains(&key(it)) && it.packages.is_disjoint(&new.unmatched);
        let fixed = old.findings.into_iter().filter(is_fixed).collect();
        Self {
            database: new.database,
            fixed,
            new: fresh,
            open,
            unmatched: &old.unmatched | &new.unmatched,
        }
    }
}

impl Audit {
    /// Each result points at `lock`, a path from the repository's root.
    pub fn sarif(&self, lock: &str, threshold: Severity) -> Value {
        let all = || self.findings.iter().chain(&self.ignored);
        let rule = |it: &Finding| {
            let title = if it.summary.is_empty() { &it.id } else { &it.summary };
            json!({"id": it.id, "shortDescription": {"text": title}, "helpUri": format!("https://osv.dev/{}", it.id)})
        };
        let scheme = if lock.starts_with('/') { "file://" } else { "" };
        let uri = format!("{scheme}{}", percent_encoding::utf8_percent_encode(lock, URI));
        let result = |it: &Finding| {
            let excuses =
                it.reason.iter().map(|reason| json!({"kind": "external", "justification": reason}));
            json!({
                "ruleId": it.id,
                "level": if it.severity >= threshold { "error" } else { "warning" },
                "message": {"text": it.to_string()},
                "locations": [{"physicalLocation": {"artifactLocation": {"uri": uri}}}],
                "partialFingerprints": {"advisory": format!("{} {}", it.id, it.source)},
                "suppressions": Vec::from_iter(excuses),
            })
        };
        let notes = [self.database.to_string()]
            .into_iter()
            .chain(self.notes.clone())
            .chain(gap(&self.unmatched));
        let rules = BTreeMap::from_iter(all().map(|it| (&it.id, rule(it))));
        json!({
            "$schema": "https://json.schemastore.org/sarif-2.1.0.json",
            "version": "2.1.0",
            "runs": [{
                "tool": {"driver": {"name": "nodekiln audit", "version": env!("CARGO_PKG_VERSION"), "rules": Vec::from_iter(rules.values())}},
                "invocations": [{
                    "executionSuccessful": self.unmatched.is_empty(),
                    "toolExecutionNotifications": Vec::from_iter(notes.map(|it| json!({"level": "note", "message": {"text": it}}))),
                }],
                "results": Vec::from_iter(all().map(result)),
            }],
        })
    }
}

/// What a path escapes.
const URI: &percent_encoding::AsciiSet =
    &percent_encoding::NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'-').remove(b'_');

fn gap(unmatched: &BTreeSet<String>) -> Option<String> {
    (!unmatched.is_empty()).then(|| {
        format!(
            "The lock names no source for {} packages, so only their own names were looked up, and advisories may be missing: {}",
            unmatched.len(),
            Vec::from_iter(unmatched.iter().map(String::as_str)).join(", ")
        )
    })
}

impl fmt::Display for Dated {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { ecosystem, advisories, date } = self;
        write!(
            f,
            "The database has {advisories} advisories for {ecosystem}, and is of {}.",
            date.strftime("%F")
        )
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { id, severity, source, version, .. } = self;
        let others =
            Vec::from_iter(self.aliases.iter().map(String::as_str).filter(|it| !id.ends_with(it)));
        let others =
            if others.is_empty() { String::new() } else { format!(" ({})", others.join(", ")) };
        let fix = self.fixed_in.as_ref().map_or("no fix yet".into(), |it| format!("fixed in {it}"));
        write!(f, "{id}{others}: {severity}, in {source} {version}, {fix}")
    }
}

impl fmt::Display for Audit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.findings.iter().try_for_each(|it| writeln!(f, "{it}"))?;
        for (finding, reason) in
            self.ignored.iter().filter_map(|it| Some((it, it.reason.as_ref()?)))
        {
            writeln!(f, "ignored ({reason}): {finding}")?;
        }
        self.notes.iter().try_for_each(|it| writeln!(f, "note: {it}"))?;
        gap(&self.unmatched)
            .iter()
            .try_for_each(|it| writeln!(f, "{it}\nhint: `nodekiln lock --update` names them"))?;
        writeln!(
            f,
            "Findings: {} in {} packages. {}",
            self.findings.len(),
            self.packages,
            self.database
        )
    }
}

impl fmt::Display for Progression {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "## Vulnerabilities\n\n{}", self.database)?;
        gap(&self.unmatched).iter().try_for_each(|it| writeln!(f, "{it}"))?;
        for (title, findings) in
            [("Fixed", &self.fixed), ("New", &self.new), ("Still open", &self.open)]
        {
            writeln!(
                f,
                "\n### {title}: {}{}",
                findings.len(),
                if findings.is_empty() { "" } else { "\n" }
            )?;
            findings.iter().try_for_each(|it| writeln!(f, "- {it}"))?;
        }
        Ok(())
    }
}
