//! A cluster's folder: its versioned state, its secrets, its disks and its lock.

use std::{
    collections::BTreeMap,
    fs::{DirBuilder, File, TryLockError},
    io::{ErrorKind, Write},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use nodekiln_bootstrap::{Assignments, Plan, Secrets, Software, SshKey, addons::Addon};
use nodekiln_images::Image;
use nodekiln_profiles::{
    ClusterFile, Name,
    cluster::{ByPool, Inputs},
    read::Text,
};
use serde::{Deserialize, Serialize};

use crate::{Accelerator, Home, files, supervisor::Supervisor};

const FORMAT: u32 = 1;

/// Socket paths are limited to about 100 bytes, so they stay out of the home folder.
const SOCKETS_PARENT: &str = "/tmp";
const SOCKETS_PREFIX: &str = "nodekiln-";

#[derive(Debug, Clone)]
pub struct ClusterFolder {
    pub(super) name: Name,
    pub(crate) path: PathBuf,
}

/// A built image, with what planning needs to know of it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct NodeImage {
    pub profile: String,
    pub software: Software,
    pub image: Image,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct State {
    /// The text of the cluster file that the cluster was made from.
    pub(super) cluster_file: String,
    pub(super) environment: Option<String>,
    /// The pools that have been scaled since.
    pub(super) counts: BTreeMap<Name, u16>,
    pub(super) assignments: Assignments,
    /// What new nodes boot.
    pub(super) images: ByPool<NodeImage>,
    /// What the nodes run, which an in-place upgrade moves ahead of the image.
    pub(super) profile: String,
    pub(super) software: Software,
    pub(super) accelerator: Accelerator,
    pub(super) sockets: PathBuf,
    pub(super) logs: PathBuf,
    /// The nodes that have been powered on.
    pub(super) ports: BTreeMap<Name, Ports>,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(super) struct Ports {
    pub(super) ssh: u16,
    pub(super) api: u16,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Keys {
    pub(super) secrets: Secrets,
    /// What the harness logs in with.
    pub(super) identity: SshKey,
    pub(super) inputs: Inputs,
    /// Their values may be secret.
    pub(super) addons: Vec<Addon>,
}

/// The right to change a cluster, held until it is dropped or the process ends.
pub(super) struct Lock {
    _file: File,
}

impl State {
    pub(super) fn file(&self) -> Result<ClusterFile> {
        let text = Text::new("the saved cluster file", &self.cluster_file);
        Ok(ClusterFile::parse(text, self.environment.as_deref())?)
    }

    pub(super) fn plan(&mut self, inputs: &Inputs) -> Result<Plan> {
        let mut file = self.file()?;
        for (name, pool) in &mut file.spec.pools {
            if let Some(count) = self.counts.get(name) {
                pool.get_mut().count = Some(*count);
            }
        }
        let images = ByPool {
            cluster: self.software.contents(),
            ..self.images.map(|it| it.software.contents())
        };
        Ok(Plan::new(&file, &images, inputs, &mut self.assignments)?)
    }
}

impl ClusterFolder {
    pub fn new(home: &Home, name: &Name) -> Self {
        Self { name: name.clone(), path: home.clusters().join(name.as_str()) }
    }

    /// Fails, naming the clusters that there are, if this is not one of them.
    pub fn existing(home: &Home, name: &Name) -> Result<Self> {
        let folder = Self::new(home, name);
        if folder.path.is_dir() {
            return Ok(folder);
        }
        let entries = std::fs::read_dir(home.clusters()).into_iter().flatten().flatten();
        let mut names: Vec<String> =
            entries.map(|entry| entry.file_name().display().to_string()).collect();
        names.sort();
        match names.as_slice() {
            [] => bail!("there is no cluster `{name}`\nhint: `nodekiln up FILE` makes one"),
            _ => bail!("there is no cluster `{name}`\nhint: these exist: {}", names.join(", ")),
        }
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
        // The link is read rather than the state, so that a damaged cluster can be destroyed too.
        if let Some(sockets) = self.sockets() {
            Supervisor::at(&sockets).shut_down().await?;
            remove_folder(&sockets)?;
        }
        remove_folder(&self.path)
    }

    /// Makes the folder and the one for its sockets, clearing away a dead cluster of this name.
    pub(super) async fn create(&self) -> Result<(Lock, PathBuf)> {
        if self.path.exists() {
            let _lock = self.lock()?;
            ensure!(
                !self.is_running().await?,
                "a cluster `{0}` is already running\nhint: end it with `nodekiln destroy {0}`",
                self.name
            );
            self.destroy_locked().await?;
        }
        (DirBuilder::new().recursive(true).mode(0o700).create(&self.path))
            .with_context(|| format!("cannot create {}", self.path.display()))?;
        let lock = self.lock()?;
        let sockets = (tempfile::Builder::new().prefix(SOCKETS_PREFIX))
            .permissions(std::os::unix::fs::PermissionsExt::from_mode(0o700))
            .tempdir_in(SOCKETS_PARENT)?
            .keep();
        fs_err::os::unix::fs::symlink(&sockets, self.path.join("sockets"))?;
        Ok((lock, sockets))
    }

    pub(super) fn lock(&self) -> Result<Lock> {
        let path = self.path.join("lock");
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

    pub(super) fn save(&self, state: &State, keys: &Keys) -> Result<()> {
        files::save_json(&self.path.join("secrets.json"), FORMAT, keys)?;
        files::save_json(&self.path.join("state.json"), FORMAT, state)
    }

    pub(super) fn load(&self) -> Result<(State, Keys)> {
        Ok((
            files::load_json(&self.path.join("state.json"), FORMAT)?,
            files::load_json(&self.path.join("secrets.json"), FORMAT)?,
        ))
    }

    /// The folder of sockets, provided that it is one such as [`Self::create`] makes.
    fn sockets(&self) -> Option<PathBuf> {
        let sockets = std::fs::read_link(self.path.join("sockets")).ok()?;
        let name = sockets.strip_prefix(SOCKETS_PARENT).ok()?.to_str()?;
        (name.starts_with(SOCKETS_PREFIX) && !name.contains('/')).then_some(sockets)
    }
}

fn remove_folder(path: &Path) -> Result<()> {
    match fs_err::remove_dir_all(path) {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(error.into()),
        _ => Ok(()),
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
    async fn destroy_does_not_follow_a_link_to_a_folder_that_is_not_its_own() {
        let (home, other) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let folder = folder(&home);
        std::fs::create_dir_all(&folder.path).unwrap();
        std::os::unix::fs::symlink(other.path(), folder.path.join("sockets")).unwrap();
        folder.destroy().await.unwrap();
        assert!(other.path().exists() && !folder.path.exists());
    }
}
