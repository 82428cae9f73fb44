//! What `apply` asks of a platform that makes machines.
//!
//! Every call looks before it acts, and so can be made again after any failure.

use std::{collections::BTreeMap, fmt, path::Path};

use anyhow::{Context, Result};
use nodekiln_bootstrap::{ClusterId, Node, Plan, payload::Payloads, record::Fingerprint};
use nodekiln_cluster::Power;
use nodekiln_profiles::{ClusterFile, Name, Sha256Digest};

pub(crate) trait Platform {
    /// The cluster's, less those that are half made or only keep a data disk.
    fn machines(&self) -> Result<BTreeMap<Name, Vm>>;
    /// What would keep these nodes of `plan` from being made, each with its fix. It changes nothing.
    fn problems(&self, plan: &Plan, arriving: &[&Node]) -> Result<Vec<String>>;
    /// Uploads the image unless it is there. The VM gets the data disk of an earlier one of its name.
    fn create(&self, order: &Order) -> Result<()>;
    fn power_on(&self, node: &Name) -> Result<()>;
    /// Its data disk stays.
    fn delete(&self, node: &Name) -> Result<()>;
    /// Makes any rules those of `plan`, and deletes what is half made or no longer used, but for
    /// `images`. Without `acts`, it only says whether it would.
    fn tidy(&self, plan: &Plan, images: &[ImageMark], acts: bool) -> Result<bool>;
    /// Deletes all of the cluster's. Returns the data disks that are left.
    fn end(&self, with_data: bool) -> Result<Vec<String>>;
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Vm {
    pub(crate) power: Power,
    pub(crate) image: ImageMark,
    pub(crate) shape: Fingerprint,
}

pub(crate) struct Order<'a> {
    pub(crate) node: &'a Node,
    pub(crate) payloads: &'a Payloads<'a>,
    /// In qcow2.
    pub(crate) disk: &'a Path,
    pub(crate) sha256: Sha256Digest,
}

nodekiln_profiles::checked_string!(
    /// The start of an image's digest.
    ImageMark,
    "16 hexadecimal digits",
    |text| text.len() == 16 && text.chars().all(|c| c.is_ascii_hexdigit())
);

impl From<Sha256Digest> for ImageMark {
    fn from(digest: Sha256Digest) -> Self {
        Self(hex::encode(&digest.as_bytes()[..8]))
    }
}

/// What the name or a tag of everything that is the cluster's starts with.
pub(crate) struct Owner(pub(crate) ClusterId);

impl Owner {
    /// The rest of a name of ours.
    pub(crate) fn strip<'a>(&self, name: &'a str) -> Option<&'a str> {
        name.strip_prefix("nodekiln-")?.strip_prefix(self.0.as_str())?.strip_prefix('-')
    }
}

impl fmt::Display for Owner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "nodekiln-{}", self.0)
    }
}

/// The problem with another's VM that has a node's name.
pub(crate) fn namesake(id: impl fmt::Display, name: &str) -> String {
    format!(
        "VM {id} is named {name}, and is not this cluster's\n\
         hint: rename or delete it, and see that its address is free"
    )
}

/// A key that `emit` can do without.
pub(crate) fn needed<'a, T>(file: &ClusterFile, value: &'a Option<T>, key: &str) -> Result<&'a T> {
    let table = file.spec.provider.iter().flat_map(|it| {
        [it.proxmox.as_ref().map(|it| it.span()), it.cloudstack.as_ref().map(|it| it.span())]
    });
    let at = table.flatten().next().context("the file names no platform")?;
    Ok(value.as_ref().ok_or_else(|| {
        file.text.error_at(at, format!("the provider has no `{key}`")).with_hint("add it")
    })?)
}
