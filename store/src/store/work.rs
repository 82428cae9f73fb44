//! The folders in which entries are made, each held by a file lock.

use std::{
    fs::{File, TryLockError},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use fs_err as fs;

use super::{Store, sweep};

/// A folder on the store's file system that is ours alone until it is dropped.
#[derive(Debug)]
pub struct Work {
    path: PathBuf,
    _guard: File,
}

impl Store {
    /// An empty folder. Waits for any other holder of the same name.
    pub fn work(&self, name: &str) -> Result<Work> {
        if let Some(work) = self.try_work(name)? {
            return Ok(work);
        }
        if let Some(progress) = self.notes.as_ref().and_then(std::sync::Weak::upgrade) {
            progress.activity(&format!("waiting for {name}, which is being made elsewhere"));
        }
        let guard = self.guard(name)?;
        guard.lock().with_context(|| format!("cannot lock {name} in {}", self.root.display()))?;
        self.claim(name, guard)
    }

    pub(super) fn try_work(&self, name: &str) -> Result<Option<Work>> {
        let guard = self.guard(name)?;
        match guard.try_lock() {
            Ok(()) => self.claim(name, guard).map(Some),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => {
                Err(error).with_context(|| format!("cannot lock {name} in {}", self.root.display()))
            }
        }
    }

    pub(super) fn guard(&self, name: &str) -> Result<File> {
        Ok(fs::File::create(self.root.join("guards").join(name))?.into_file())
    }

    fn claim(&self, name: &str, guard: File) -> Result<Work> {
        let path = self.root.join("work").join(name);
        sweep::remove(&path)?;
        fs::create_dir(&path)?;
        Ok(Work { path, _guard: guard })
    }
}

impl Work {
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// What becomes the entry.
    pub fn out(&self) -> PathBuf {
        self.path.join("out")
    }
}

impl Drop for Work {
    fn drop(&mut self) {
        // If this fails, the next `Store::open` tries again and reports why.
        let _ = sweep::remove(&self.path);
    }
}
