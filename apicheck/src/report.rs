//! Everything one run found, and what that means for an upgrade.

use std::fmt;

use serde::Serialize;

use crate::{Finding, Minor, Table};

#[derive(Debug, Clone, Serialize)]
pub struct Report {
    pub target: Minor,
    pub findings: Vec<Finding>,
    /// Obstacles to the upgrade that are not APIs.
    pub hazards: Vec<Hazard>,
    /// What could not be checked. A report with any of these is never clean.
    pub errors: Vec<Unchecked>,
    /// Findings that the ignore file excuses.
    pub ignored: Vec<Ignored>,
    /// How the run went about its work, and what limits it.
    pub notes: Vec<String>,
    pub scanned: Scanned,
    /// The files whose patches may name an object by its version.
    #[serde(skip)]
    pub kustomizations: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Hazard {
    pub check: Check,
    pub subject: String,
    pub message: String,
    pub blocks: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, serde::Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Check {
    VersionSkew,
    ComponentFlag,
    FeatureGate,
    DisruptionBudget,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Unchecked {
    pub file: Option<String>,
    pub line: Option<usize>,
    pub message: String,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Ignored {
    #[serde(flatten)]
    pub finding: Finding,
    pub reason: String,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
pub struct Scanned {
    pub files: usize,
    pub objects: usize,
}

/// The worst thing in a report, mildest first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Outcome {
    /// Nothing but warnings, at most.
    Clean,
    Incomplete,
    Blocked,
}

impl Report {
    pub fn new(table: &Table, target: Minor) -> Self {
        let newest = table.newest();
        let beyond = (target > newest).then(|| {
            format!(
                "warning: the API table ends at Kubernetes {newest}; for {target} it knows only \
                 planned removals, so update nodekiln before you rely on this"
            )
        });
        let provisional = (target == newest && table.is_provisional)
            .then(|| format!("the API table's dates for {newest} are provisional: they are from source that came before that release"));
        Self {
            target,
            findings: Vec::new(),
            hazards: Vec::new(),
            errors: Vec::new(),
            ignored: Vec::new(),
            notes: beyond.into_iter().chain(provisional).collect(),
            kustomizations: Vec::new(),
            scanned: Scanned::default(),
        }
    }

    pub fn outcome(&self) -> Outcome {
        if self.findings.iter().any(Finding::blocks) || self.hazards.iter().any(|it| it.blocks) {
            Outcome::Blocked
        } else if !self.errors.is_empty() {
            Outcome::Incomplete
        } else {
            Outcome::Clean
        }
    }

    /// Whether an upgrade must not go ahead: something would break, or could not be checked.
    pub fn blocks(&self) -> bool {
        self.outcome() >= Outcome::Incomplete
    }

    /// The value of `result`; or else records that `what` was not checked, and why.
    pub(crate) fn attempt<T>(&mut self, what: &str, result: anyhow::Result<T>) -> Option<T> {
        let unchecked =
            |error| Unchecked { file: None, line: None, message: format!("{what}: {error:#}") };
        result.map_err(|error| self.errors.push(unchecked(error))).ok()
    }
}

impl fmt::Display for Check {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::VersionSkew => "version-skew",
            Self::ComponentFlag => "component-flag",
            Self::FeatureGate => "feature-gate",
            Self::DisruptionBudget => "disruption-budget",
        })
    }
}

impl fmt::Display for Unchecked {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match place(self.file.as_deref(), self.line) {
            Some(place) => write!(f, "{place}: {}", self.message),
            None => f.write_str(&self.message),
        }
    }
}

/// `file:line`, or as much of it as is known.
pub(crate) fn place(file: Option<&str>, line: Option<usize>) -> Option<String> {
    file.map(|file| line.map_or_else(|| file.to_owned(), |line| format!("{file}:{line}")))
}
