//! The names that running processes use, so that collecting garbage spares them.
//!
//! A process lists a name before it looks for it. It does so under a shared lock, which a
//! collection holds alone, so the entry is either spared or already gone when the process looks.

use std::{
    collections::BTreeSet,
    fs::{File, TryLockError},
    io::{ErrorKind, Write},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use fs_err as fs;
use tempfile::NamedTempFile;

/// One process's list: a file in `users/`, locked for as long as the process needs its entries.
#[derive(Debug, Default)]
pub(super) struct Usage {
    names: BTreeSet<String>,
    list: Option<NamedTempFile>,
}

/// No process can start to use an entry until this is dropped.
pub(super) struct Standstill {
    _gate: File,
    pub(super) in_use: BTreeSet<String>,
}

impl Usage {
    pub(super) fn add(&mut self, root: &Path, name: &str) -> Result<()> {
        if self.names.contains(name) {
            return Ok(());
        }
        let gate = gate(root)?;
        gate.lock_shared()?;
        let list = match &mut self.list {
            Some(list) => list,
            None => {
                let list = NamedTempFile::new_in(users(root))?;
                list.as_file().lock()?;
                self.list.insert(list)
            }
        };
        // The line end comes first, so that a write cut short does not spoil the next name.
        list.write_all(format!("\n{name}").as_bytes())?;
        self.names.insert(name.to_owned());
        Ok(())
    }
}

impl Standstill {
    /// Also clears away the lists of processes that were killed.
    pub(super) fn begin(root: &Path) -> Result<Self> {
        let gate = gate(root)?;
        gate.lock().with_context(|| format!("cannot lock {}", root.display()))?;
        let mut in_use = BTreeSet::new();
        for list in fs::read_dir(users(root))? {
            let path = list?.path();
            let read = || match fs::File::open(&path)?.file().try_lock() {
                Ok(()) => fs::remove_file(&path).map(|()| String::new()),
                Err(TryLockError::WouldBlock) => fs::read_to_string(&path),
                Err(TryLockError::Error(error)) => Err(error),
            };
            match read() {
                // Its process has just ended.
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                names => in_use.extend(names?.lines().map(str::to_owned)),
            }
        }
        Ok(Self { _gate: gate, in_use })
    }
}

fn users(root: &Path) -> PathBuf {
    root.join("users")
}

/// The folder itself, so that a full disk cannot stop a collection from taking the lock.
fn gate(root: &Path) -> Result<File> {
    Ok(fs::File::open(users(root))?.into_file())
}
