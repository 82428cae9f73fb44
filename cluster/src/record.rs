//! What is saved of a cluster, whichever machines it runs on.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail};
use nodekiln_bootstrap::{
    Assignments, Node, Plan, Secrets, Software,
    addons::Addon,
    payload::{Payload, Payloads},
    step::Leaving,
};
use nodekiln_images::Image;
use nodekiln_profiles::{
    ClusterFile, Name,
    cluster::{ByPool, Inputs},
    read::Text,
};
use nodekiln_project::{Blueprint, NodeImage};
use serde::{Deserialize, Serialize};

#[derive(Clone)]
pub struct Record {
    pub state: State,
    pub keys: Keys,
    /// Follows from the other two.
    pub plan: Plan,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct State {
    /// The text of the cluster file that the cluster was made from.
    pub(crate) cluster_file: String,
    /// Those of the files that it extends, nearest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) extended: Vec<String>,
    pub(crate) environment: Option<String>,
    /// If the cluster was made of this many servers, in place of that file's pools.
    #[serde(default)]
    pub(crate) servers_only: Option<u16>,
    /// The pools that have been scaled since.
    pub(crate) counts: BTreeMap<Name, u16>,
    pub(crate) assignments: Assignments,
    /// What new nodes boot.
    pub(crate) images: ByPool<NodeImage>,
    /// What the nodes run, which an in-place upgrade moves ahead of the image.
    pub(crate) profile: String,
    pub(crate) software: Software,
    /// The image beneath each machine's disk, which an upgrade in place leaves as it is.
    #[serde(default)]
    pub(crate) booted: BTreeMap<Name, Image>,
    /// The nodes that have yet to be seen to join.
    #[serde(default)]
    pub(crate) joining: BTreeSet<Name>,
    #[serde(default)]
    pub(crate) leaving: Option<Leaving>,
    #[serde(default)]
    pub upgrading: Option<Upgrading>,
    /// That of the next job.
    #[serde(default)]
    pub(crate) serial: u64,
}

/// An upgrade that has begun and not ended.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Upgrading {
    pub(crate) profile: String,
    pub(crate) software: Software,
    pub(crate) steps_done: usize,
    /// If nodes are being replaced: the size of each pool without its spare node.
    #[serde(default)]
    pub(crate) replacing: Option<BTreeMap<Name, u16>>,
    /// The steps that a rollback has done, once it may have changed anything.
    #[serde(default)]
    pub(crate) rolling_back: Option<usize>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Keys {
    pub secrets: Secrets,
    pub(crate) inputs: Inputs,
    /// Their values may be secret.
    pub(crate) addons: Vec<Addon>,
}

impl Record {
    /// Of a cluster that has yet to be founded. `servers_only` is as for
    /// [`ClusterFile::with_servers_only`].
    pub fn new(blueprint: Blueprint, servers_only: Option<u16>, secrets: Secrets) -> Result<Self> {
        let Blueprint { file, inputs, addons, mut assignments, images } = blueprint;
        assignments.founded = false;
        let state = State {
            cluster_file: file.text.as_str().to_owned(),
            extended: extended(&file),
            environment: file.environment,
            servers_only,
            counts: BTreeMap::new(),
            assignments,
            profile: images.cluster.profile.clone(),
            software: images.cluster.software.clone(),
            images,
            booted: BTreeMap::new(),
            joining: BTreeSet::new(),
            leaving: None,
            upgrading: None,
            serial: 0,
        };
        let mut record = Self::of(state, Keys { secrets, inputs, addons })?;
        record.keys.secrets.cover(&record.plan, &record.keys.inputs)?;
        Ok(record)
    }

    pub fn of(mut state: State, keys: Keys) -> Result<Self> {
        Ok(Self { plan: state.plan(&keys.inputs)?, state, keys })
    }

    pub fn profile(&self) -> &str {
        &self.state.profile
    }

    /// What `node` was booted from, or would be.
    pub fn image(&self, node: &Node) -> &Image {
        self.state.booted.get(&node.name).unwrap_or(&self.state.images.of(&node.pool).image)
    }

    pub fn payload(&self, node: &Node) -> Result<Payload> {
        let Keys { secrets, inputs, addons } = &self.keys;
        let contents = &self.state.images.of(&node.pool).software.contents();
        Payloads { plan: &self.plan, contents, secrets, inputs, addons }.of(node)
    }

    /// Whether the node is neither on its way in nor on its way out.
    pub fn is_settled(&self, node: &Name) -> bool {
        let State { joining, leaving, .. } = &self.state;
        !joining.contains(node) && leaving.as_ref().is_none_or(|it| it.node != *node)
    }

    pub fn redact(&self, text: &str) -> String {
        self.keys.secrets.redact(&self.keys.inputs, text)
    }
}

pub(crate) fn extended(file: &ClusterFile) -> Vec<String> {
    file.text.layers().skip(1).map(|text| text.as_str().to_owned()).collect()
}

impl State {
    pub fn must_not_be_upgrading(&self) -> Result<()> {
        let Some(upgrading) = &self.upgrading else { return Ok(()) };
        bail!(
            "the cluster is midway through an upgrade to {}\nhint: finish it with `upgrade {}`",
            upgrading.profile,
            upgrading.flags()
        )
    }

    pub(crate) fn file(&self) -> Result<ClusterFile> {
        let over = |base, text: &String| Text::new("the saved cluster file", text).over(base);
        let base = self.extended.iter().rfold(None, |base, text| Some(over(base, text)));
        let file = ClusterFile::parse(over(base, &self.cluster_file), self.environment.as_deref())?;
        Ok(ClusterFile { is_saved: true, ..file }.with_servers_only(self.servers_only))
    }

    pub(crate) fn plan(&mut self, inputs: &Inputs) -> Result<Plan> {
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

impl Upgrading {
    /// Those of the `upgrade` command that goes on with it.
    pub fn flags(&self) -> String {
        match self {
            Self { rolling_back: Some(_), .. } => "--rollback".to_owned(),
            Self { profile, replacing: Some(_), .. } => format!("--to {profile} --replace"),
            Self { profile, .. } => format!("--to {profile}"),
        }
    }
}
