//! The reports of one run, which has one for each profile.

use std::{fmt, path::Path};

use anyhow::Result;
use serde::{Serialize, Serializer};

use super::{FORMAT, Report, html::Page};
use crate::files;

/// In every form, a matrix of one profile reads just as that profile's report does.
#[derive(Debug, Default)]
pub struct Matrix(pub Vec<Report>);

impl Matrix {
    /// Under `strict`, a scenario that was skipped counts as failed.
    pub fn passed(&self, strict: bool) -> bool {
        self.0.iter().all(|report| report.passed() && !(strict && report.skipped_any()))
    }

    pub fn junit(&self) -> Result<String> {
        if let [report] = &self.0[..] {
            return report.junit();
        }
        let mut junit = quick_junit::Report::new("nodekiln e2e");
        Ok(junit.add_test_suites(self.0.iter().flat_map(Report::suites)).to_string()?)
    }

    pub fn save(&self, folder: &Path) -> Result<()> {
        files::save_json(&folder.join("report.json"), FORMAT, self)?;
        files::write(&folder.join("report.txt"), format!("{self}\n"))?;
        files::write(&folder.join("report.html"), Page(&self.0).to_string())?;
        files::write(&folder.join("junit.xml"), self.junit()?)
    }
}

impl Serialize for Matrix {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        match &self.0[..] {
            [report] => report.serialize(out),
            reports => out.collect_map([("runs", reports)]),
        }
    }
}

impl fmt::Display for Matrix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0[..] {
            [report] => report.fmt(f),
            reports => reports.iter().try_for_each(|it| writeln!(f, "== {}\n{it}\n", it.profile)),
        }
    }
}
