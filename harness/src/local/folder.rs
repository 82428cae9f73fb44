//! A cluster's folder, its lock, and the folder of its sockets.

use std::{
    fs::{DirBuilder, File, TryLockError},
    io::Write,
    os::unix::fs::DirBuilderExt,
    path::PathBuf,
};

use anyhow::{Context, Result, bail, ensure};
use nodekiln_host::{
    Home,
    files::{self, remove_if_there},
};
use nodekiln_profiles::Name;

use super::{Checkpoint, Saved, state::STATE};
use crate::{DriverKind, container, supervisor::Supervisor};

const LOCK: &str = "lock";
/// Marks a cluster that was to end with the process that made it.
const TRANSIENT: &str = "transient";
const CHECKPOINTS: &str = "checkpoints";

/// Socket paths are limited to about 100 bytes, so they stay out of the home folder.
const SOCKETS_PARENT: &str = "/tmp";
const SOCKETS_PREFIX: &str = "nodekiln-";

#[derive(Debug, Clone)]
pub struct ClusterFolder {
    pub(super) name: Name,
    pub(crate) path: PathBuf,
    /// The cache of root file systems, for container nodes.
    pub(super) roots: PathBuf,
}

/// The right to change a cluster, held until it is dropped or the process ends.
pub(super) struct Lock {
    _file: File,
}

impl ClusterFolder {
    pub fn new(home: &Home, name: &Name) -> Self {
        Self { name: name.clone(), path: home.clusters().join(name.as_str()), roots: home.roots() }
    }

    /// Fails, naming the clusters that there are, if this is not one of them.
    pub fn existing(home: &Home, name: &Name) -> Result<Self> {
        let folder = Self::new(home, name);
        if folder.path.is_dir() {
            return Ok(folder);
        }
        let names = Vec::from_iter(Self::all(home)?.iter().map(|it| it.name.to_string()));
        match names.as_slice() {
            [] => bail!("there is no cluster `{name}`\nhint: `nodekiln up FILE` makes one"),
            _ => bail!("there is no cluster `{name}`\nhint: these exist: {}", names.join(", ")),
        }
    }

    pub fn all(home: &Home) -> Result<Vec<Self>> {
        Ok(files::names_in(&home.clusters())?.iter().map(|name| Self::new(home, name)).collect())
    }

    pub fn name(&self) -> &Name {
        &self.name
    }

    /// The driver that the cluster was made with.
    pub fn driver(&self) -> Result<DriverKind> {
        Ok(Saved::load(&self.path)?.rig.driver.kind())
    }

    pub async fn is_running(&self) -> Result<bool> {
        let Some(sockets) = self.sockets() else { return Ok(false) };
        Ok(Supervisor::at(&sockets).status().await?.is_some())
    }

    /// Ends the cluster's processes, and deletes its sockets, disks and secrets. Logs that were
    /// sent elsewhere stay.
    pub async fn destroy(&self) -> Result<()> {
        let _lock = self.lock()?;
        self.destroy_locked().await
    }

    pub(super) async fn destroy_locked(&self) -> Result<()> {
        self.end_processes().await?;
        container::delete_all(&self.path)?;
        remove_if_there(&self.path)
    }

    async fn end_processes(&self) -> Result<()> {
        // The link is read rather than the state, so that a damaged cluster can be destroyed too.
        let Some(sockets) = self.sockets() else { return Ok(()) };
        Supervisor::at(&sockets).shut_down().await?;
        remove_if_there(&sockets)
    }

    /// Makes the folder and the one for its sockets, clearing away a dead cluster of this name.
    pub(super) async fn create(&self) -> Result<(Lock, PathBuf)> {
        (DirBuilder::new().recursive(true).mode(0o700).create(&self.path))
            .with_context(|| format!("cannot create {}", self.path.display()))?;
        let lock = self.lock()?;
        self.must_be_free().await?;
        let sockets = self.clear().await?;
        files::write(&self.path.join(TRANSIENT), "")?;
        Ok((lock, sockets))
    }

    pub(super) fn mark_lasting(&self) -> Result<()> {
        remove_if_there(&self.path.join(TRANSIENT))
    }

    /// Whether it holds a cluster that somebody meant to keep, running or not.
    pub fn is_lasting(&self) -> bool {
        self.path.join(STATE).exists() && !self.path.join(TRANSIENT).exists()
    }

    pub(crate) async fn must_be_free(&self) -> Result<()> {
        let name = &self.name;
        ensure!(
            !self.is_running().await?,
            "a cluster `{name}` is already running\nhint: end it with `nodekiln destroy {name}`"
        );
        ensure!(
            self.checkpoints()?.is_empty(),
            "the stopped cluster `{name}` has checkpoints\n\
             hint: bring it back with `nodekiln restore {name}`, or end it with `nodekiln destroy {name}`"
        );
        ensure!(
            !self.is_lasting(),
            "the stopped cluster `{name}` still has its disks\n\
             hint: boot it with `nodekiln up`, or end it with `nodekiln destroy {name}`"
        );
        Ok(())
    }

    /// Ends and deletes all but the checkpoints. Returns a new folder for sockets.
    pub(super) async fn clear(&self) -> Result<PathBuf> {
        self.end_processes().await?;
        container::delete_all(&self.path)?;
        for path in files::list(&self.path)? {
            if !path.ends_with(LOCK) && !path.ends_with(CHECKPOINTS) {
                remove_if_there(&path)?;
            }
        }
        self.renew_sockets().await
    }

    pub(super) async fn renew_sockets(&self) -> Result<PathBuf> {
        self.end_processes().await?;
        remove_if_there(&self.path.join("sockets"))?;
        let sockets = (tempfile::Builder::new().prefix(SOCKETS_PREFIX))
            .permissions(std::os::unix::fs::PermissionsExt::from_mode(0o700))
            .tempdir_in(SOCKETS_PARENT)?
            .keep();
        fs_err::os::unix::fs::symlink(&sockets, self.path.join("sockets"))?;
        Ok(sockets)
    }

    pub(super) fn lock(&self) -> Result<Lock> {
        let path = self.path.join(LOCK);
        let mut file = fs_err::File::options().create(true).append(true).open(&path)?.into_file();
        match file.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => bail!(
                "cluster `{}` is in use by {}\nhint: wait for that to end, or stop it",
                self.name,
                files::read_log(&path).trim()
            ),
            Err(TryLockError::Error(error)) => {
                return Err(error).with_context(|| format!("cannot lock {}", path.display()));
            }
        }
        let command = std::env::args().nth(1).unwrap_or_default();
        // The note is a courtesy. A full disk must not stop `destroy`, which frees it.
        (file.set_len(0))
            .and_then(|()| writeln!(file, "`nodekiln {command}`, process {}", std::process::id()))
            .ok();
        Ok(Lock { _file: file })
    }

    /// The operation that holds the cluster now, if any.
    pub(super) fn holder(&self) -> Option<String> {
        let path = self.path.join(LOCK);
        let is_held = File::open(&path).ok()?.try_lock_shared().is_err();
        is_held.then(|| files::read_log(&path).trim().to_owned())
    }

    /// The names of the checkpoints that belong to this cluster.
    pub fn checkpoints(&self) -> Result<Vec<Name>> {
        files::names_in(&self.path.join(CHECKPOINTS))
    }

    pub fn checkpoint(&self, name: &Name) -> Checkpoint {
        Checkpoint::at(self.path.join(CHECKPOINTS).join(name.as_str()))
    }

    /// The folder of sockets, provided that it is one such as [`Self::create`] makes.
    pub(super) fn sockets(&self) -> Option<PathBuf> {
        let sockets = std::fs::read_link(self.path.join("sockets")).ok()?;
        let name = sockets.strip_prefix(SOCKETS_PARENT).ok()?.to_str()?;
        (name.starts_with(SOCKETS_PREFIX) && !name.contains('/')).then_some(sockets)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn folder(home: &tempfile::TempDir) -> ClusterFolder {
        ClusterFolder::new(&Home::at(home.path().into()), &"edge".parse().unwrap())
    }

    #[tokio::test]
    async fn a_second_operation_is_told_who_holds_the_cluster() {
        let home = tempfile::tempdir().unwrap();
        let (lock, sockets) = folder(&home).create().await.unwrap();
        let error = folder(&home).destroy().await.unwrap_err().to_string();
        assert!(error.contains(&format!("process {}", std::process::id())), "{error}");

        drop(lock);
        folder(&home).destroy().await.unwrap();
        assert!(!sockets.exists() && !folder(&home).path.exists());
    }

    #[tokio::test]
    async fn a_new_cluster_does_not_replace_a_stopped_one_that_has_checkpoints() {
        let home = tempfile::tempdir().unwrap();
        std::fs::create_dir_all(folder(&home).path.join("checkpoints/formed")).unwrap();
        let error = folder(&home).create().await.err().unwrap().to_string();
        assert!(error.contains("nodekiln restore edge"), "{error}");
    }

    #[tokio::test]
    async fn a_new_cluster_replaces_only_a_stopped_one_that_nobody_meant_to_keep() {
        let home = tempfile::tempdir().unwrap();
        let (folder, data) = (folder(&home), folder(&home).path.join("edge-work-1.data.img"));
        let leave_one = async || {
            drop(folder.create().await.unwrap());
            [STATE, "edge-work-1.data.img"]
                .map(|it| files::write(&folder.path.join(it), "").unwrap())
        };
        leave_one().await;
        leave_one().await;
        folder.mark_lasting().unwrap();
        let error = folder.create().await.err().unwrap().to_string();
        assert!(error.contains("still has its disks") && data.exists(), "{error}");
        folder.destroy().await.unwrap();
    }

    #[tokio::test]
    async fn destroy_does_not_follow_a_link_to_a_folder_that_is_not_its_own() {
        let (home, other) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let folder = folder(&home);
        std::fs::create_dir_all(&folder.path).unwrap();
        std::os::unix::fs::symlink(other.path(), folder.path.join("sockets")).unwrap();
        folder.destroy().await.unwrap();
        assert!(other.path().exists() && !folder.path.exists());
    }
}
