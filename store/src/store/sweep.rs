//! Deletes the entries that nothing needs.

use std::{
    collections::BTreeSet,
    io::{self, ErrorKind},
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
};

use anyhow::Result;
use fs_err as fs;
use serde::Serialize;

use super::{Store, usage::Standstill};

/// The folders in which each name, up to its first dot, is an entry's.
const SWEPT: [&str; 4] = ["files", "logs", "partial", "stages"];

/// Marks a stage that is being deleted, so that half of one never passes for the whole.
const DOOMED: &str = "doomed";

#[derive(Debug, Default, Serialize)]
pub struct Sweep {
    pub removed: Vec<Garbage>,
    pub freed_bytes: u64,
    pub kept_bytes: u64,
}

#[derive(Debug, Serialize)]
pub struct Garbage {
    pub path: PathBuf,
    pub bytes: u64,
}

impl Store {
    /// Deletes all but what running processes use, and the entries that `needed` names. That is
    /// called once the former is known, so what a process hands over as it ends is not missed.
    pub fn sweep(
        &self,
        dry_run: bool,
        needed: impl FnOnce() -> Result<BTreeSet<String>>,
    ) -> Result<Sweep> {
        let standstill = Standstill::begin(&self.root)?;
        let needed = &needed()? | &standstill.in_use;
        let (mut sweep, mut garbage, mut counted) = (Sweep::default(), Vec::new(), BTreeSet::new());
        for folder in SWEPT {
            for entry in fs::read_dir(self.root.join(folder))? {
                let path = entry?.path();
                let name = self.entry_at(&path).unwrap_or_default();
                if needed.contains(&name) && path.extension().is_none_or(|it| it != DOOMED) {
                    // A running process may be renaming it.
                    sweep.kept_bytes += room_taken(&path, &mut counted).unwrap_or(0);
                } else {
                    garbage.push(path);
                }
            }
        }
        // Sorted, a stage goes before its seal.
        garbage.sort();
        for path in garbage {
            let bytes = room_taken(&path, &mut counted).unwrap_or(0);
            if !dry_run {
                discard(&path)?;
            }
            sweep.freed_bytes += bytes;
            sweep.removed.push(Garbage { path, bytes });
        }
        Ok(sweep)
    }

    /// The name of the entry that `path` is part of.
    pub fn entry_at(&self, path: &Path) -> Option<String> {
        let name = path.strip_prefix(&self.root).ok()?.iter().nth(1)?.to_str()?;
        name.split('.').next().map(str::to_owned)
    }
}

/// Takes a file or folder from its name at once, then deletes it.
pub(super) fn discard(path: &Path) -> io::Result<()> {
    let doomed = path.with_extension(DOOMED);
    if path.is_dir() && path != doomed {
        remove(&doomed)?;
        fs::rename(path, &doomed)?;
        return remove(&doomed);
    }
    remove(path)
}

/// Deletes whatever is at `path`, read-only folders too.
pub(super) fn remove(path: &Path) -> io::Result<()> {
    let removed = fs::symlink_metadata(path).and_then(|stats| {
        if !stats.is_dir() {
            return fs::remove_file(path);
        }
        fs::remove_dir_all(path).or_else(|_| {
            fs::set_permissions(path, PermissionsExt::from_mode(0o700))?;
            fs::read_dir(path)?.try_for_each(|entry| remove(&entry?.path()))?;
            fs::remove_dir(path)
        })
    });
    match removed {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        removed => removed,
    }
}

/// Counts each file once, however many links it has, and leaves out its holes.
fn room_taken(path: &Path, counted: &mut BTreeSet<u64>) -> io::Result<u64> {
    let stats = fs::symlink_metadata(path)?;
    let mut bytes = if counted.insert(stats.ino()) { stats.blocks() * 512 } else { 0 };
    if stats.is_dir() {
        for entry in fs::read_dir(path)? {
            bytes += room_taken(&entry?.path(), counted)?;
        }
    }
    Ok(bytes)
}
