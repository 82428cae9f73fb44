//! The reports of one run, which has one for each profile.

use std::{fmt, path::Path};

use anyhow::Result;
use nodekiln_host::files;
use serde::{Serialize, Serializer};

use super::{FORMAT, Report, html::Page};

#[derive(Debug, Default)]
pub struct Matrix {
    pub reports: Vec<Report>,
    /// Whether several profiles were asked for, however few have run. If not, the matrix reads in
    /// every form just as its one report does.
    pub is_wide: bool,
}

impl Matrix {
    pub(crate) fn of(report: Report) -> Self {
        Self { reports: vec![report], is_wide: false }
    }

    fn only(&self) -> Option<&Report> {
        self.reports.first().filter(|_| !self.is_wide)
    }

    /// Under `strict`, a scenario that was skipped counts as failed.
    pub fn passed(&self, strict: bool) -> bool {
        !self.skipped_all()
            && self
                .reports
                .iter()
                .all(|report| report.passed() && !(strict && report.skipped_any()))
    }

    /// Whether there were scenarios, and none could be run.
    pub fn skipped_all(&self) -> bool {
        let mut scenarios = self.reports.iter().flat_map(|report| &report.scenarios).peekable();
        scenarios.peek().is_some() && scenarios.all(|scenario| scenario.skipped.is_some())
    }

    pub fn junit(&self) -> Result<String> {
        let profile = self.only().map(|it| format!(" {}", it.profile)).unwrap_or_default();
        let mut junit = quick_junit::Report::new(format!("nodekiln e2e{profile}"));
        Ok(junit.add_test_suites(self.reports.iter().flat_map(Report::suites)).to_string()?)
    }

    pub fn save(&self, folder: &Path) -> Result<()> {
        files::save_json(&folder.join("report.json"), FORMAT, self)?;
        files::write(&folder.join("report.txt"), format!("{self}\n"))?;
        files::write(&folder.join("report.html"), Page(&self.reports).to_string())?;
        files::write(&folder.join("junit.xml"), self.junit()?)
    }
}

impl Serialize for Matrix {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        match self.only() {
            Some(report) => report.serialize(out),
            None => out.collect_map([("runs", &self.reports)]),
        }
    }
}

impl fmt::Display for Matrix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.only() {
            Some(report) => report.fmt(f),
            None => self.reports.iter().try_for_each(|it| writeln!(f, "== {}\n{it}\n", it.profile)),
        }
    }
}
