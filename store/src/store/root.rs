//! Root records: the profiles and locks that the store was used with, and the stages of each.

use std::{
    collections::BTreeSet,
    fmt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use fs_err as fs;
use nodekiln_profiles::{ProfileSource, Sha256Digest};
use serde::{Deserialize, Serialize};

use super::Store;

/// What a record lives as long as.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Owner {
    Builtin(String),
    Profile(PathBuf),
    /// A lock on its own: that of a cluster's add-ons, or one that was imported.
    Lock(PathBuf),
}

/// Whom a store is being used for.
#[derive(Debug)]
pub(super) struct Root {
    owner: Owner,
    lock: Option<Sha256Digest>,
    request: Sha256Digest,
}

/// Downloads are not listed, since the owner's lock names them.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Record {
    pub(crate) owner: Owner,
    /// The lock that the stages came from. `None` where they serve whatever the lock becomes.
    pub(crate) lock: Option<Sha256Digest>,
    request: Sha256Digest,
    /// Every stage used with this lock and request.
    stages: BTreeSet<String>,
    /// Those from before the last change. A change that makes no stage run was of no consequence,
    /// and its build sees only the last stage, so these go only once a stage is made.
    earlier: BTreeSet<String>,
}

impl Owner {
    pub fn of(source: &ProfileSource) -> Result<Self> {
        Ok(match source {
            ProfileSource::Builtin(builtin) => Self::Builtin(builtin.name.to_owned()),
            ProfileSource::File(path) => Self::Profile(settled(path)?),
        })
    }

    pub fn lock(path: &Path) -> Result<Self> {
        settled(path).map(Self::Lock)
    }

    fn id(&self) -> String {
        format!("{:.32}", Sha256Digest::of(self.to_string()))
    }
}

impl fmt::Display for Owner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Builtin(name) => f.write_str(name),
            Self::Profile(path) | Self::Lock(path) => path.display().fmt(f),
        }
    }
}

impl Record {
    pub(crate) fn stages(&self) -> impl Iterator<Item = &String> {
        self.stages.iter().chain(&self.earlier)
    }
}

impl Store {
    /// `request` is whatever else decides which stages the owner needs.
    pub fn for_owner(
        &self,
        owner: Result<Owner>,
        lock: Option<Sha256Digest>,
        request: &impl fmt::Debug,
    ) -> Self {
        let request = Sha256Digest::of(format!("{} {request:?}", env!("CARGO_PKG_VERSION")));
        let mut store = self.clone();
        store.user = self.tolerate(owner).map(|owner| Root { owner, lock, request }.into());
        store.record(|_| {});
        store
    }

    /// Each record's file, with its content.
    pub(crate) fn records(&self) -> Result<Vec<(PathBuf, Record)>> {
        let mut records = Vec::new();
        for file in fs::read_dir(self.root.join("roots"))? {
            let path = file?.path();
            if path.extension().is_some_and(|extension| extension == "json") {
                let record = serde_json::from_slice(&fs::read(&path)?).ok().with_context(|| {
                    format!(
                        "the root {} is damaged, so nothing was deleted\n\
                         hint: build or plan from each profile and cluster file that you keep, which \
                         writes its root again, and delete that file if it is still damaged",
                        path.display()
                    )
                })?;
                records.push((path, record));
            }
        }
        Ok(records)
    }

    pub(super) fn record_use(&self, stage: &str) {
        self.record(|record| {
            record.stages.insert(stage.to_owned());
        });
    }

    pub(super) fn record_making(&self) {
        self.record(|record| record.earlier.clear());
    }

    fn record(&self, change: impl FnOnce(&mut Record)) {
        let Some(Root { owner, lock, request }) = self.user.as_deref() else { return };
        let update = || -> Result<()> {
            let guard = self.guard(&format!("root-{}", owner.id()))?;
            guard.lock()?;
            let path = self.root.join("roots").join(format!("{}.json", owner.id()));
            let old: Option<Record> =
                fs::read(&path).ok().and_then(|bytes| serde_json::from_slice(&bytes).ok());
            let mut new = match &old {
                Some(old) if (&old.lock, &old.request) == (lock, request) => old.clone(),
                _ => Record {
                    owner: owner.clone(),
                    lock: *lock,
                    request: *request,
                    stages: BTreeSet::new(),
                    earlier: old.iter().flat_map(Record::stages).cloned().collect(),
                },
            };
            change(&mut new);
            if old.as_ref() != Some(&new) {
                nodekiln_host::files::write_durably(&path, &serde_json::to_vec_pretty(&new)?)?;
            }
            Ok(())
        };
        self.tolerate(update());
    }
}

/// One spelling for a file, which may be a link or not exist yet.
fn settled(path: &Path) -> Result<PathBuf> {
    let path = std::path::absolute(path)?;
    let (folder, name) = (path.parent().zip(path.file_name()))
        .with_context(|| format!("{} is not a file", path.display()))?;
    Ok(fs::canonicalize(folder)?.join(name))
}
