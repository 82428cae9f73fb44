//! The store: downloads and stage outputs, each named by a hash.
//!
//! An entry is made in a work folder, under a file lock, and renamed into place. So it is whole
//! or absent, two processes never make the same one, and what a killed process left behind is
//! known by its free lock. Everything belongs to the user: other owners exist only inside archives.

pub mod cache;
mod entry;
mod root;
mod seal;
mod sweep;
mod usage;
mod work;

use std::{
    collections::BTreeSet,
    io::{self, ErrorKind},
    path::{Path, PathBuf},
    sync::{Arc, Mutex, MutexGuard, PoisonError, Weak},
};

use anyhow::{Context, Result, anyhow, ensure};
use fs_err as fs;
use nodekiln_host::{MIB, Progress, Settings};
use nodekiln_profiles::Sha256Digest;

pub use self::{
    entry::{Entry, Inputs},
    root::Owner,
    sweep::{Garbage, Sweep},
    work::Work,
};
use self::{root::Root, seal::Seal, usage::Usage};
use crate::digest::sha256_of_file;

/// The folder that holds this layout. Another layout takes another folder.
const LAYOUT: &str = "v1";
const FOLDERS: [&str; 10] =
    ["files", "guards", "imports", "locks", "logs", "partial", "roots", "stages", "users", "work"];

const ROOM_HINT: &str = "hint: free some space, perhaps with `nodekiln gc`, or set NODEKILN_HOME \
                         to a folder on a larger disk";

#[derive(Debug, Clone)]
pub struct Store {
    root: PathBuf,
    settings: Settings,
    is_offline: bool,
    notes: Option<Weak<dyn Progress>>,
    user: Option<Arc<Root>>,
    memory: Arc<Mutex<Memory>>,
}

/// What a store and its clones have learnt.
#[derive(Debug, Default)]
struct Memory {
    usage: Usage,
    /// The entries that were made or checked, so that none is checked twice.
    sound: BTreeSet<PathBuf>,
    said: BTreeSet<String>,
    has_baked: bool,
}

impl Store {
    /// Makes the store if need be, and clears away the work of processes that were killed.
    pub fn open(dir: impl AsRef<Path>) -> Result<Self> {
        let root = dir.as_ref().join(LAYOUT);
        for folder in FOLDERS {
            fs::create_dir_all(root.join(folder)).context("cannot open the store")?;
        }
        let store = Self {
            root: fs::canonicalize(root)?,
            settings: Settings::default(),
            is_offline: false,
            notes: None,
            user: None,
            memory: Arc::default(),
        };
        for work in fs::read_dir(store.root.join("work"))? {
            drop(store.try_work(&work?.file_name().to_string_lossy())?);
        }
        Ok(store)
    }

    /// Makes a store in `folder` that has this one's downloads, and none of its stages.
    pub fn share_downloads(&self, folder: &Path) -> Result<Self> {
        let root = folder.join(LAYOUT);
        fs::create_dir_all(&root)?;
        for shared in ["files", "logs", "users"] {
            fs::os::unix::fs::symlink(self.root.join(shared), root.join(shared))?;
        }
        let scratch = Self::open(folder)?.offline(self.is_offline);
        Ok(Self { notes: self.notes.clone(), settings: self.settings.clone(), ..scratch })
    }

    /// They name the mirrors, and how to reach them.
    pub fn with_settings(self, settings: &Settings) -> Self {
        Self { settings: settings.clone(), is_offline: settings.is_offline(), ..self }
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// Offline, nothing is fetched or looked up for this store.
    pub fn offline(self, is_offline: bool) -> Self {
        Self { is_offline, ..self }
    }

    /// Says where to tell of damaged entries.
    pub fn reporting_to(self, progress: &Arc<dyn Progress>) -> Self {
        Self { notes: Some(Arc::downgrade(progress)), ..self }
    }

    pub fn is_offline(&self) -> bool {
        self.is_offline
    }

    /// To be called before fetching `what`, which the store lacks.
    pub fn require_network(&self, what: impl std::fmt::Display) -> Result<()> {
        ensure!(
            !self.is_offline,
            "nodekiln is offline, and the store lacks {what}\n\
             hint: run once without --offline and NODEKILN_OFFLINE, or `nodekiln import` an \
             export of this lock"
        );
        Ok(())
    }

    /// Where the download with this digest is, or will be.
    pub fn file(&self, sha256: Sha256Digest) -> PathBuf {
        self.hold(&sha256.to_string());
        self.peek(sha256)
    }

    /// As [`Self::file`], but a collection may delete it.
    pub fn peek(&self, sha256: Sha256Digest) -> PathBuf {
        self.root.join("files").join(sha256.to_string())
    }

    /// Whether the download is there and still has its digest.
    pub fn has_file(&self, sha256: Sha256Digest) -> bool {
        self.is_sound(&self.file(sha256), |path| match sha256_of_file(path) {
            Ok(found) => (found != sha256).then(|| format!("it has SHA-256 {found}")),
            Err(error) => Some(format!("{error:#}")),
        })
    }

    pub fn imported_lock(&self, name: &str) -> PathBuf {
        self.root.join("imports").join(format!("{name}.lock"))
    }

    pub fn builtin_lock(&self, name: &str) -> PathBuf {
        self.root.join("locks").join(format!("{name}.lock"))
    }

    /// A log outlives its stage, whether that failed or not.
    pub fn log(&self, entry: &Entry) -> PathBuf {
        self.hold(&entry.name());
        self.root.join("logs").join(format!("{}.log", entry.name()))
    }

    /// The entry's folder, if it is there and as it was sealed.
    pub fn find(&self, entry: &Entry) -> Option<PathBuf> {
        self.hold(&entry.name());
        self.record_use(&entry.name());
        let damage = |path: &Path| Seal::damage(path, &seal_path(path));
        Some(self.stage_path(entry))
            .filter(|path| self.is_sound(path, damage))
            .inspect(|path| cache::mark_used(&seal_path(path)))
    }

    /// Whether this store, or a clone of it, has made a stage.
    pub fn has_baked(&self) -> bool {
        self.memory().has_baked
    }

    /// The entry's folder. If it is missing or damaged, `make` fills [`Work::out`] to become it.
    pub fn stage(&self, entry: &Entry, make: impl FnOnce(&Work) -> Result<()>) -> Result<PathBuf> {
        let path = self.stage_path(entry);
        let is_there = || self.find(entry).is_some();
        self.once(&entry.name(), &path, is_there, |work| {
            fs::create_dir(work.out())?;
            make(work)?;
            set_aside(&path, work)?;
            Seal::apply(&work.out(), &seal_path(&path))?;
            fs::rename(work.out(), &path)?;
            self.record_making();
            self.memory().has_baked = true;
            Ok(())
        })
    }

    /// The download's path. If it is missing or damaged, `make` writes the file it is given and
    /// checks it.
    pub fn add_file(
        &self,
        sha256: Sha256Digest,
        make: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<PathBuf> {
        self.place_file(sha256, |work| make(&work.out()).map(|()| work.out()))
    }

    /// As [`Self::add_file`], but what `make` leaves unfinished is there for the next call, even
    /// in another process.
    pub fn resume_file(
        &self,
        sha256: Sha256Digest,
        make: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<PathBuf> {
        let partial = self.partial(sha256);
        self.place_file(sha256, |_| make(&partial).map(|()| partial.clone()))
    }

    /// How much of an unfinished download has arrived.
    pub fn partial_size(&self, sha256: Sha256Digest) -> u64 {
        self.partial(sha256).metadata().map_or(0, |stats| stats.len())
    }

    pub fn require_space(&self, bytes: u64, purpose: &str) -> Result<()> {
        let root = self.root.display();
        let stats = rustix::fs::statvfs(&self.root)
            .with_context(|| format!("cannot tell how much room {root} has"))?;
        let free = stats.f_bavail.saturating_mul(stats.f_frsize);
        ensure!(
            free >= bytes,
            "{purpose} needs {} MiB in {root}, and {} MiB are free\n{ROOM_HINT}",
            bytes.div_ceil(MIB),
            free / MIB,
        );
        Ok(())
    }

    fn place_file(
        &self,
        sha256: Sha256Digest,
        make: impl FnOnce(&Work) -> Result<PathBuf>,
    ) -> Result<PathBuf> {
        let (path, is_there) = (self.file(sha256), || self.has_file(sha256));
        self.once(&sha256.to_string(), &path, is_there, |work| {
            let made = make(work)?;
            fs::File::open(&made)?.sync_all()?;
            if path.is_dir() {
                set_aside(&path, work)?;
            }
            Ok(fs::rename(made, &path)?)
        })
    }

    fn once(
        &self,
        name: &str,
        path: &Path,
        is_there: impl Fn() -> bool,
        make: impl FnOnce(&Work) -> Result<()>,
    ) -> Result<PathBuf> {
        if !is_there() {
            let work = self.work(name).map_err(explain_full_disk)?;
            // Whoever held the lock before us may have made it.
            if !is_there() {
                make(&work).map_err(explain_full_disk)?;
                self.memory().sound.insert(path.to_owned());
            }
        }
        Ok(path.to_owned())
    }

    fn is_sound(&self, path: &Path, damage: impl FnOnce(&Path) -> Option<String>) -> bool {
        if !path.exists() {
            return false;
        }
        if !self.memory().sound.contains(path) {
            if let Some(damage) = damage(path) {
                self.note(format!("{} is damaged, and must be replaced: {damage}", path.display()));
                return false;
            }
            self.memory().sound.insert(path.to_owned());
        }
        true
    }

    /// Keeps the entry from being collected while this store, or a clone of it, is open.
    fn hold(&self, name: &str) {
        let held = self.memory().usage.add(&self.root, name);
        self.tolerate(held);
    }

    /// A build that needs no room should not fail for want of room to keep its accounts.
    fn tolerate<T>(&self, accounting: Result<T>) -> Option<T> {
        let warn = |error: anyhow::Error| {
            let cause = error.root_cause();
            self.note(format!("warning: `gc` cannot be told what is in use: {cause}"));
        };
        accounting.map_err(warn).ok()
    }

    fn note(&self, line: String) {
        let is_new = self.memory().said.insert(line.clone());
        if let Some(progress) = self.notes.as_ref().and_then(Weak::upgrade).filter(|_| is_new) {
            progress.note(&line);
        }
    }

    fn memory(&self) -> MutexGuard<'_, Memory> {
        self.memory.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn partial(&self, sha256: Sha256Digest) -> PathBuf {
        self.root.join("partial").join(sha256.to_string())
    }

    fn stage_path(&self, entry: &Entry) -> PathBuf {
        self.root.join("stages").join(entry.name())
    }
}

/// Adds the fix to an error that a full disk caused.
pub(crate) fn explain_full_disk(error: anyhow::Error) -> anyhow::Error {
    let mut causes = error.chain().filter_map(|cause| cause.downcast_ref::<io::Error>());
    let is_full =
        causes.any(|it| matches!(it.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded));
    if is_full { anyhow!("{error:#}\n{ROOM_HINT}") } else { error }
}

fn seal_path(stage: &Path) -> PathBuf {
    stage.with_added_extension("seal")
}

/// Moves a damaged entry into `work`, to be deleted with it.
fn set_aside(path: &Path, work: &Work) -> io::Result<()> {
    match fs::rename(path, work.path().join("damaged")) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        moved => moved,
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{
        Barrier,
        atomic::{AtomicU32, Ordering},
    };

    use crate::testing::{registry::Notes, store, store_contents};

    use super::*;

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
        nodekiln_host::parallel::map(&[(); 8], 8, |()| {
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
    fn a_damaged_stage_is_made_again_with_a_note() {
        let (folder, entry) = (tempfile::tempdir().unwrap(), Entry::new("test", &1).unwrap());
        let notes_of_run = || {
            let notes = Arc::new(Notes::default());
            let progress: Arc<dyn Progress> = notes.clone();
            let store = Store::open(folder.path()).unwrap().reporting_to(&progress);
            let made = store.stage(&entry, |work| {
                fs::create_dir(work.out().join("in"))?;
                Ok(fs::write(work.out().join("in/file"), "whole")?)
            });
            let file = made.unwrap().join("in/file");
            assert_eq!(fs::read_to_string(&file).unwrap(), "whole");
            let notes = notes.0.lock().unwrap();
            (
                file,
                Vec::from_iter(notes.iter().map(|it| it.rsplit(": ").next().unwrap().to_owned())),
            )
        };
        let (file, _) = notes_of_run();
        fs::hard_link(&file, folder.path().join("link")).unwrap();
        assert_eq!(notes_of_run().1, [""; 0]);
        fs::write(&file, "WHOLE").unwrap();
        std::fs::File::open(&file).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
        assert_eq!(notes_of_run().1, ["in/file has changed"]);
        fs::remove_file(&file).unwrap();
        assert_eq!(notes_of_run().1, ["in/file is gone"]);
        fs::write(file.with_extension("new"), "").unwrap();
        assert_eq!(notes_of_run().1, ["in/file.new was added"]);
        assert_eq!(notes_of_run().1, [""; 0]);
    }

    #[test]
    fn a_full_disk_is_explained_and_leaves_nothing() {
        let ((folder, store), entry) = (store(), Entry::new("test", &1).unwrap());
        let error = store.stage(&entry, |_| Ok(fs::write("/dev/full", "more")?)).unwrap_err();
        assert!(error.to_string().ends_with(ROOM_HINT), "{error}");
        assert_eq!(store_contents(&folder), [""; 0]);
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
