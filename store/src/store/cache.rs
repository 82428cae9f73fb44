//! Keeps the cache within its size limit, by dropping the entries that were used longest ago.
//!
//! The cache is everything that can be made again: the baked stages, and each other [`Kind`] that
//! the caller names. Downloads are no part of it, since a mirror may have dropped the file.

mod choice;

use std::{
    collections::BTreeMap,
    fmt,
    path::{Path, PathBuf},
    time::SystemTime,
};

use anyhow::{Result, anyhow};
use fs_err as fs;
use nodekiln_host::{MIB, Settings, files};
use nodekiln_profiles::ByteSize;

pub use self::choice::Room;
use self::choice::{Candidate, choose};
use super::{
    Store, seal_path, sweep,
    usage::{Standstill, Usage},
};

const LIMIT_SETTING: &str = "NODEKILN_CACHE_LIMIT";
const DEFAULT_LIMIT: ByteSize = ByteSize::gib(20);

/// The kind of stage that holds part of a git commit. It is a download, and so is never dropped.
pub const GIT_STAGE: &str = "git";

/// One kind of cache entry: where its entries are, and how one is deleted.
///
/// The methods run while no process can start to use an entry. A method that looked for a stage or
/// took a [`Lease`] would therefore wait forever.
pub trait Kind {
    /// What messages call one entry. Its plural adds an `s`.
    fn noun(&self) -> &'static str;
    fn entries(&self) -> Result<Vec<CacheEntry>>;
    /// Deletes an entry, so that a part that is left never passes for the whole.
    fn delete(&self, path: &Path) -> Result<()>;
}

#[derive(Debug)]
pub struct CacheEntry {
    pub path: PathBuf,
    /// The name under which a process keeps the entry: a stage's name, or that of a [`Lease`].
    pub lease: String,
    /// Whether a process keeps the entry in some other way.
    pub is_locked: bool,
    pub last_used: SystemTime,
    pub room: Room,
}

/// Keeps the entries with one name in the cache, until it is dropped or its process ends.
#[derive(Debug)]
pub struct Lease {
    _usage: Usage,
}

/// What [`Store::trim_cache`] dropped.
#[derive(Debug, PartialEq, Eq)]
pub struct Trimmed {
    /// The number of entries, by their kind's noun.
    counts: BTreeMap<&'static str, usize>,
    freed_bytes: u64,
    limit: ByteSize,
}

pub fn limit(settings: &Settings) -> Result<ByteSize> {
    let Some(text) = settings.text(LIMIT_SETTING) else { return Ok(DEFAULT_LIMIT) };
    text.parse().map_err(|error| {
        anyhow!(
            "{LIMIT_SETTING}: {error}\n\
             hint: give a whole number and a unit, or unset it for the default of {DEFAULT_LIMIT}"
        )
    })
}

/// Sets the modification time of a file or folder to now.
pub fn mark_used(path: &Path) {
    // A failure only makes the entry look older, which is no reason to stop using it.
    let _ = std::fs::File::open(path).and_then(|file| file.set_modified(SystemTime::now()));
}

/// The time that [`mark_used`] set. A missing path counts as the oldest.
pub fn last_used(path: &Path) -> SystemTime {
    path.metadata().and_then(|stats| stats.modified()).unwrap_or(SystemTime::UNIX_EPOCH)
}

impl Store {
    /// Take the lease before looking for the entry, which is then either kept or already gone.
    pub fn lease(&self, name: &str) -> Result<Lease> {
        let mut usage = Usage::default();
        usage.add(&self.root, name)?;
        Ok(Lease { _usage: usage })
    }

    /// Drops stages and entries of `other_kinds` until the cache fits its limit. It keeps what
    /// running processes use, and each entry with a file that `held` lists.
    pub fn trim_cache(
        &self,
        other_kinds: &[&dyn Kind],
        held: impl FnOnce() -> Result<Vec<PathBuf>>,
    ) -> Result<Option<Trimmed>> {
        let limit = limit(&self.settings)?;
        let standstill = Standstill::begin(&self.root)?;
        let held = Vec::from_iter(held()?.iter().map(|path| resolved(path)));
        let stages = Stages(self);
        let mut entries = Vec::new();
        for kind in other_kinds.iter().copied().chain([&stages as &dyn Kind]) {
            entries.extend(kind.entries()?.into_iter().map(|entry| (kind, entry)));
        }
        let candidates = Vec::from_iter(entries.iter().map(|(_, entry)| {
            let folder = resolved(&entry.path);
            let is_held = held.iter().any(|file| file.starts_with(&folder));
            let is_in_use = is_held || entry.is_locked || standstill.in_use.contains(&entry.lease);
            Candidate { last_used: entry.last_used, is_in_use, room: &entry.room }
        }));
        let choice = choose(&candidates, limit.as_mib() * MIB);
        let mut counts = BTreeMap::new();
        for index in choice.dropped {
            let (kind, entry) = &entries[index];
            kind.delete(&entry.path)?;
            *counts.entry(kind.noun()).or_default() += 1;
        }
        let freed_bytes = choice.freed_bytes;
        Ok((!counts.is_empty()).then_some(Trimmed { counts, freed_bytes, limit }))
    }
}

impl fmt::Display for Trimmed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let counts = Vec::from_iter(self.counts.iter().map(|(noun, count)| {
            let plural = if *count == 1 { "" } else { "s" };
            format!("{count} {noun}{plural}")
        }));
        write!(
            f,
            "the cache was over {} ({LIMIT_SETTING}): dropped {}, which freed {}",
            self.limit,
            counts.join(" and "),
            ByteSize::mib(self.freed_bytes.div_ceil(MIB)),
        )
    }
}

/// The baked stages. A stage's time of use is that of its seal file, which the seal does not cover.
struct Stages<'a>(&'a Store);

impl Kind for Stages<'_> {
    fn noun(&self) -> &'static str {
        "stage"
    }

    fn entries(&self) -> Result<Vec<CacheEntry>> {
        let paths = files::list(&self.0.root.join("stages"))?;
        let entries = paths.into_iter().filter(|path| path.is_dir()).filter_map(|path| {
            let name = self.0.entry_at(&path)?;
            let (kind, _key) = name.rsplit_once('-')?;
            (kind != GIT_STAGE).then(|| CacheEntry {
                lease: name,
                is_locked: false,
                last_used: last_used(&seal_path(&path)),
                room: Room::of(&path),
                path,
            })
        });
        Ok(entries.collect())
    }

    fn delete(&self, path: &Path) -> Result<()> {
        sweep::discard(path)?;
        Ok(sweep::remove(&seal_path(path))?)
    }
}

fn resolved(path: &Path) -> PathBuf {
    fs::canonicalize(path).unwrap_or_else(|_| path.to_owned())
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use nodekiln_profiles::Sha256Digest;
    use tempfile::TempDir;

    use super::*;
    use crate::Entry;

    fn open(folder: &TempDir, limit: &str) -> Store {
        Store::open(folder.path()).unwrap().with_settings(&Settings::new([(LIMIT_SETTING, limit)]))
    }

    /// Makes a stage of 1 MiB that was last used `second` seconds after the epoch.
    fn bake(folder: &TempDir, kind: &str, second: u64) -> PathBuf {
        let fill = |work: &crate::Work| Ok(fs::write(work.out().join("file"), vec![1; 1 << 20])?);
        let stage = open(folder, "").stage(&Entry::new(kind, &1).unwrap(), fill).unwrap();
        let seal = std::fs::File::open(seal_path(&stage)).unwrap();
        seal.set_modified(SystemTime::UNIX_EPOCH + Duration::from_secs(second)).unwrap();
        stage
    }

    #[test]
    fn finding_a_stage_makes_it_the_last_to_go_and_keeps_its_seal() {
        let folder = TempDir::new().unwrap();
        let found = bake(&folder, "found", 1);
        let idle = bake(&folder, "idle", 2);
        let entry = Entry::new("found", &1).unwrap();
        let reader = open(&folder, "");
        assert!(reader.find(&entry).is_some() && !reader.has_baked());
        drop(reader);

        let trim = |limit| open(&folder, limit).trim_cache(&[], || Ok(Vec::new())).unwrap();
        assert_eq!(trim("3MiB"), None);
        let line = trim("2MiB").unwrap().to_string();
        let start = "the cache was over 2MiB (NODEKILN_CACHE_LIMIT): dropped 1 stage, which freed";
        assert!(line.starts_with(start), "{line}");
        assert!(!idle.exists() && !seal_path(&idle).exists());
        assert_eq!(open(&folder, "").find(&entry), Some(found));
    }

    #[test]
    fn downloads_and_what_processes_and_clusters_use_are_never_dropped() {
        let folder = TempDir::new().unwrap();
        let stages = ["booted", "running", GIT_STAGE, "idle"].map(|kind| bake(&folder, kind, 1));
        let write = |path: &Path| Ok(fs::write(path, "package")?);
        let download = open(&folder, "").add_file(Sha256Digest::of("package"), write).unwrap();
        let running = open(&folder, "");
        running.find(&Entry::new("running", &1).unwrap()).unwrap();

        open(&folder, "0MiB").trim_cache(&[], || Ok(vec![stages[0].join("file")])).unwrap();
        assert_eq!(stages.map(|stage| stage.exists()), [true, true, true, false]);
        assert!(download.exists());
    }

    #[test]
    fn the_limit_has_a_default_and_a_bad_one_is_explained() {
        assert_eq!(limit(&Settings::default()).unwrap(), ByteSize::gib(20));
        let error = limit(&Settings::new([(LIMIT_SETTING, "20")])).unwrap_err().to_string();
        assert!(error.starts_with(LIMIT_SETTING) && error.contains("\nhint: "), "{error}");
    }
}
