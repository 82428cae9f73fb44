//! Where nodekiln keeps things.

use std::{
    env,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};

use crate::Settings;

/// `$NODEKILN_HOME`, or else the XDG cache and state folders.
#[derive(Debug, Clone)]
pub struct Home {
    cache: PathBuf,
    state: PathBuf,
}

impl Home {
    pub fn of(settings: &Settings) -> Result<Self> {
        let variable = |name| settings.path(name);
        if let Some(home) = variable("NODEKILN_HOME") {
            return Ok(Self::at(std::path::absolute(home)?));
        }
        let xdg = |name, default| {
            (variable(name).filter(|path| path.is_absolute()))
                .or_else(|| Some(variable("HOME").or_else(env::home_dir)?.join(default)))
                .map(|path| path.join("nodekiln"))
                .context("there is no home folder\nhint: set NODEKILN_HOME")
        };
        Ok(Self {
            cache: xdg("XDG_CACHE_HOME", ".cache")?,
            state: xdg("XDG_STATE_HOME", ".local/state")?,
        })
    }

    pub fn at(folder: PathBuf) -> Self {
        Self { cache: folder.clone(), state: folder }
    }

    pub fn cache(&self) -> &Path {
        &self.cache
    }

    pub fn store(&self) -> PathBuf {
        self.cache.join("store")
    }

    /// The checkpoints that scenarios start from.
    pub fn checkpoints(&self) -> PathBuf {
        self.cache.join("checkpoints")
    }

    /// The images' root file systems, unpacked for container nodes to share.
    pub fn roots(&self) -> PathBuf {
        self.cache.join("roots")
    }

    pub fn clusters(&self) -> PathBuf {
        self.state.join("clusters")
    }

    /// A folder, not yet made, for the logs of a run that starts now.
    pub fn new_run(&self) -> PathBuf {
        let stamp = jiff::Timestamp::now().strftime("%Y%m%dT%H%M%SZ");
        self.state.join("runs").join(format!("{stamp}-{}", std::process::id()))
    }

    /// The secrets of clusters that run elsewhere, from payloads emitted here.
    pub fn secrets(&self) -> PathBuf {
        self.state.join("secrets")
    }
}
