//! The two files that a local cluster is saved in.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use anyhow::Result;
use nodekiln_bootstrap::SshKey;
use nodekiln_cluster::Record;
use nodekiln_host::files;
use nodekiln_profiles::Name;
use serde::{Deserialize, Serialize};

use crate::{Accelerator, qemu::Ports};

const FORMAT: u32 = 1;
pub(super) const STATE: &str = "state.json";
const SECRETS: &str = "secrets.json";

/// What only QEMU needs to know of a cluster.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Rig {
    pub(super) accelerator: Accelerator,
    /// Whether nodes keep AppArmor under emulation.
    #[serde(default)]
    pub(super) confined: bool,
    pub(super) sockets: PathBuf,
    pub(super) logs: PathBuf,
    /// The nodes that have a machine.
    pub(super) ports: BTreeMap<Name, Ports>,
    /// Those whose power has been cut.
    #[serde(default)]
    pub(super) dark: BTreeSet<Name>,
}

#[derive(Clone)]
pub(super) struct Saved {
    pub(super) record: Record,
    pub(super) rig: Rig,
    /// What the harness logs in with.
    pub(super) identity: SshKey,
}

#[derive(Serialize, Deserialize)]
struct StateFile<S, R> {
    #[serde(flatten)]
    state: S,
    #[serde(flatten)]
    rig: R,
}

#[derive(Serialize, Deserialize)]
struct SecretsFile<K, I> {
    #[serde(flatten)]
    keys: K,
    identity: I,
}

impl Saved {
    pub(super) fn load(folder: &Path) -> Result<Self> {
        let StateFile { state, rig } = files::load_json(&folder.join(STATE), FORMAT)?;
        let SecretsFile { keys, identity } = files::load_json(&folder.join(SECRETS), FORMAT)?;
        Ok(Self { record: Record::of(state, keys)?, rig, identity })
    }

    pub(super) fn save(&self, folder: &Path) -> Result<()> {
        let Self { record: Record { state, keys, .. }, rig, identity } = self;
        files::save_json(&folder.join(SECRETS), FORMAT, &SecretsFile { keys, identity })?;
        files::save_json(&folder.join(STATE), FORMAT, &StateFile { state, rig })
    }
}
