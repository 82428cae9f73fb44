//! What is saved of a cluster: its versioned state, and its secrets.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use anyhow::{Result, bail};
use nodekiln_bootstrap::{Assignments, Plan, Secrets, Software, SshKey, addons::Addon};
use nodekiln_host::files;
use nodekiln_images::Image;
use nodekiln_profiles::{
    ClusterFile, Name,
    cluster::{ByPool, Inputs},
    read::Text,
};
use serde::{Deserialize, Serialize};

use super::NodeImage;
use crate::{Accelerator, qemu::Ports};

const FORMAT: u32 = 1;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct State {
    /// The text of the cluster file that the cluster was made from.
    pub(super) cluster_file: String,
    pub(super) environment: Option<String>,
    /// If the cluster was made of this many servers, in place of that file's pools.
    #[serde(default)]
    pub(super) servers_only: Option<u16>,
    /// The pools that have been scaled since.
    pub(super) counts: BTreeMap<Name, u16>,
    pub(super) assignments: Assignments,
    /// What new nodes boot.
    pub(super) images: ByPool<NodeImage>,
    /// What the nodes run, which an in-place upgrade moves ahead of the image.
    pub(super) profile: String,
    pub(super) software: Software,
    pub(super) accelerator: Accelerator,
    /// Whether nodes keep AppArmor under emulation.
    #[serde(default)]
    pub(super) confined: bool,
    pub(super) sockets: PathBuf,
    pub(super) logs: PathBuf,
    /// The nodes that have been powered on.
    pub(super) ports: BTreeMap<Name, Ports>,
    /// The image beneath each of their disks, which an upgrade in place leaves as it is.
    #[serde(default)]
    pub(super) booted: BTreeMap<Name, Image>,
    /// The nodes among those whose power has been cut since.
    #[serde(default)]
    pub(super) dark: BTreeSet<Name>,
    /// Those that have yet to be seen to join.
    #[serde(default)]
    pub(super) joining: BTreeSet<Name>,
    #[serde(default)]
    pub(super) upgrading: Option<Upgrading>,
}

/// An upgrade that has begun and not ended.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Upgrading {
    pub(super) profile: String,
    pub(super) software: Software,
    pub(super) steps_done: usize,
    /// If nodes are being replaced: the size of each pool without its spare node.
    #[serde(default)]
    pub(super) replacing: Option<BTreeMap<Name, u16>>,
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

impl State {
    pub(super) fn file(&self) -> Result<ClusterFile> {
        let text = Text::new("the saved cluster file", &self.cluster_file);
        Ok(ClusterFile::parse(text, self.environment.as_deref())?
            .with_servers_only(self.servers_only))
    }

    pub(super) fn must_not_be_upgrading(&self) -> Result<()> {
        let Some(Upgrading { profile, .. }) = &self.upgrading else { return Ok(()) };
        bail!("the cluster is midway through an upgrade to {profile}\nhint: run that again first")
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

pub(super) fn save(folder: &Path, state: &State, keys: &Keys) -> Result<()> {
    files::save_json(&folder.join("secrets.json"), FORMAT, keys)?;
    files::save_json(&folder.join("state.json"), FORMAT, state)
}

pub(super) fn load(folder: &Path) -> Result<(State, Keys)> {
    Ok((
        files::load_json(&folder.join("state.json"), FORMAT)?,
        files::load_json(&folder.join("secrets.json"), FORMAT)?,
    ))
}
