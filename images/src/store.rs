//! The store: downloads and stage outputs, each named by a hash.
//!
//! An entry is made in a work folder, under a file lock, and renamed into place. So it is whole
//! or absent, two processes never make the same one, and what a killed process left behind is
//! known by its free lock. Everything belongs to the user: other owners exist only inside archives.

use std::{
    fs::{File, TryLockError},
    io::ErrorKind,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use fs_err as fs;
use nodekiln_profiles::Sha256Digest;
use serde::Serialize;

use crate::MIB;

/// The folder that holds this layout. Another layout takes another folder.
const LAYOUT: &str = "v1";

#[derive(Debug, Clone)]
pub struct Store {
    root: PathBuf,
}

/// The name of a stage's output: what it is, and a hash of all that goes into it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub(crate) struct Entry {
    kind: String,
    key: Sha256Digest,
    #[serde(skip)]
    inputs: Inputs,
}

/// The hash of each thing that goes into a stage, under a name that users can follow.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, serde::Deserialize)]
pub(crate) struct Inputs(pub(crate) std::collections::BTreeMap<String, Sha256Digest>);

/// A folder on the store's file system that is ours alone until it is dropped.
#[derive(Debug)]
pub(crate) struct Work {
    path: PathBuf,
    _guard: File,
}

impl Store {
    /// Makes the store if need be, and clears away the work of processes that were killed.
    pub fn open(dir: impl AsRef<Path>) -> Result<Self> {
        let root = dir.as_ref().join(LAYOUT);
        for folder in ["files", "guards", "locks", "logs", "stages", "work"] {
            fs::create_dir_all(root.join(folder)).context("cannot open the store")?;
        }
        let store = Self { root: fs::canonicalize(root)? };
        for work in fs::read_dir(store.root.join("work"))? {
            drop(store.try_work(&work?.file_name().to_string_lossy())?);
        }
        Ok(store)
    }

    /// A store in `work` that shares this one's downloads, and has none of its stages.
    pub(crate) fn without_stages(&self, work: &Work) -> Result<Self> {
        let root = work.path().join(LAYOUT);
        fs::create_dir(&root)?;
        for shared in ["files", "logs"] {
            fs::os::unix::fs::symlink(self.root.join(shared), root.join(shared))?;
        }
        Self::open(work.path())
    }

    /// Where the download with this digest is, or will be.
    pub(crate) fn file(&self, sha256: Sha256Digest) -> PathBuf {
        self.root.join("files").join(sha256.to_string())
    }

    pub(crate) fn builtin_lock(&self, name: &str) -> PathBuf {
        self.root.join("locks").join(format!("{name}.lock"))
    }

    /// A log outlives its stage, whether that failed or not.
    pub(crate) fn log(&self, entry: &Entry) -> PathBuf {
        self.root.join("logs").join(format!("{}.log", entry.name()))
    }

    pub(crate) fn find(&self, entry: &Entry) -> Option<PathBuf> {
        Some(self.stage_path(entry)).filter(|path| path.is_dir())
    }

    /// The entry's folder. If it is missing, `make` fills [`Work::out`] to become it.
    pub(crate) fn stage(
        &self,
        entry: &Entry,
        make: impl FnOnce(&Work) -> Result<()>,
    ) -> Result<PathBuf> {
        self.once(&entry.name(), self.stage_path(entry), |work| {
            fs::create_dir(work.out())?;
            make(work)
        })
    }

    /// The download's path. If it is missing, `make` writes the file it is given and checks it.
    pub(crate) fn add_file(
        &self,
        sha256: Sha256Digest,
        make: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<PathBuf> {
        self.once(&sha256.to_string(), self.file(sha256), |work| make(&work.out()))
    }

    /// An empty folder. Waits for any other holder of the same name.
    pub(crate) fn work(&self, name: &str) -> Result<Work> {
        let guard = self.guard(name)?;
        guard.lock().with_context(|| format!("cannot lock {name} in {}", self.root.display()))?;
        self.claim(name, guard)
    }

    pub(crate) fn require_space(&self, bytes: u64, purpose: &str) -> Result<()> {
        let root = self.root.display();
        let stats = rustix::fs::statvfs(&self.root)
            .with_context(|| format!("cannot tell how much room {root} has"))?;
        let free = stats.f_bavail.saturating_mul(stats.f_frsize);
        ensure!(
            free >= bytes,
            "{purpose} needs {} MiB in {root}, and {} MiB are free\n\
             hint: free some space, or set NODEKILN_HOME to a folder on a larger disk",
            bytes.div_ceil(MIB),
            free / MIB,
        );
        Ok(())
    }

    fn once(
        &self,
        name: &str,
        path: PathBuf,
        make: impl FnOnce(&Work) -> Result<()>,
    ) -> Result<PathBuf> {
        if !path.exists() {
            let work = self.work(name)?;
            // Whoever held the lock before us may have made it.
            if !path.exists() {
                make(&work)?;
                fs::rename(work.out(), &path)?;
            }
        }
        Ok(path)
    }

    fn try_work(&self, name: &str) -> Result<Option<Work>> {
        let guard = self.guard(name)?;
        match guard.try_lock() {
            Ok(()) => self.claim(name, guard).map(Some),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => {
                Err(error).with_context(|| format!("cannot lock {name} in {}", self.root.display()))
            }
        }
    }

    fn guard(&self, name: &str) -> Result<File> {
        Ok(fs::File::create(self.root.join("guards").join(name))?.into_file())
    }

    fn claim(&self, name: &str, guard: File) -> Result<Work> {
        let path = self.root.join("work").join(name);
        match fs::remove_dir_all(&path) {
            Err(error) if error.kind() != ErrorKind::NotFound => return Err(error.into()),
            _ => fs::create_dir(&path)?,
        }
        Ok(Work { path, _guard: guard })
    }

    fn stage_path(&self, entry: &Entry) -> PathBuf {
        self.root.join("stages").join(entry.name())
    }
}

impl Entry {
    pub(crate) fn new(kind: &str, inputs: &impl Serialize) -> Result<Self> {
        let key = Sha256Digest::of(serde_json::to_vec(inputs)?);
        Ok(Self { kind: kind.to_owned(), key, inputs: Inputs::default() })
    }

    pub(crate) fn of(kind: &str, inputs: Inputs) -> Result<Self> {
        let entry = Self::new(kind, &inputs)?;
        Ok(Self { inputs, ..entry })
    }

    pub(crate) fn kind(&self) -> &str {
        &self.kind
    }

    /// Empty unless it was made by [`Self::of`].
    pub(crate) fn inputs(&self) -> &Inputs {
        &self.inputs
    }

    pub(crate) fn key(&self) -> Sha256Digest {
        self.key
    }

    fn name(&self) -> String {
        format!("{}-{:.32}", self.kind, self.key)
    }
}

impl Inputs {
    pub(crate) fn with(mut self, name: impl Into<String>, value: impl Serialize) -> Result<Self> {
        self.0.insert(name.into(), Sha256Digest::of(serde_json::to_vec(&value)?));
        Ok(self)
    }
}

impl Work {
    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    /// What becomes the entry.
    pub(crate) fn out(&self) -> PathBuf {
        self.path.join("out")
    }
}

impl Drop for Work {
    fn drop(&mut self) {
        // If this fails, the next `Store::open` tries again and reports why.
        let _ = fs::remove_dir_all(&self.path);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{
        Barrier,
        atomic::{AtomicU32, Ordering},
    };

    use super::*;
    use crate::testing::{store, store_contents};

    #[test]
    fn a_failed_stage_leaves_nothing_and_a_finished_one_never_runs_again() {
        let ((folder, store), entry) = (store(), Entry::new("test", &1).unwrap());
        let failure = store.stage(&entry, |work| {
            fs::write(work.out().join("half"), "")?;
            anyhow::bail!("out of luck")
        });
        assert_eq!(failure.unwrap_err().to_string(), "out of luck");
        assert_eq!(store_contents(&folder), [""; 0]);

        let made =
            store.stage(&entry, |work| Ok(fs::write(work.out().join("whole"), "")?)).unwrap();
        assert!(made.join("whole").exists() && !made.join("half").exists());
        assert_eq!(store.stage(&entry, |_| panic!("it ran again")).unwrap(), made);
        assert_eq!(store.find(&Entry::new("test", &2).unwrap()), None);
    }

    #[test]
    fn builders_that_race_make_an_entry_once() {
        let (folder, entry) = (tempfile::tempdir().unwrap(), Entry::new("test", &1).unwrap());
        let (runs, start) = (AtomicU32::new(0), Barrier::new(8));
        crate::parallel::map(&[(); 8], 8, |()| {
            start.wait();
            let made = Store::open(folder.path())?.stage(&entry, |work| {
                runs.fetch_add(1, Ordering::Relaxed);
                std::thread::yield_now();
                Ok(fs::write(work.out().join("file"), "whole")?)
            })?;
            assert_eq!(fs::read_to_string(made.join("file"))?, "whole");
            Ok(())
        })
        .unwrap();
        assert_eq!(runs.into_inner(), 1);
    }

    #[test]
    fn opening_clears_abandoned_work_and_spares_live_work() {
        let (folder, store) = store();
        let _live = store.work("live").unwrap();
        fs::create_dir_all(folder.path().join("v1/work/abandoned/out")).unwrap();
        Store::open(folder.path()).unwrap();
        assert_eq!(store_contents(&folder), ["work/live"]);
    }

    #[test]
    fn too_little_room_is_explained() {
        let (_folder, store) = store();
        store.require_space(1, "it").unwrap();
        let error = store.require_space(1 << 60, "it").unwrap_err().to_string();
        assert!(error.starts_with("it needs 1099511627776 MiB in /"), "{error}");
        assert!(error.contains("hint: free some space"), "{error}");
    }
}
