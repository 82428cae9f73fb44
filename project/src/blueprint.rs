//! What a cluster is made from, and upgraded to.

use std::path::PathBuf;

use nodekiln_bootstrap::{Assignments, Software, addons::Addon};
use nodekiln_images::Image;
use nodekiln_profiles::{
    ClusterFile,
    cluster::{ByPool, Inputs},
};
use serde::{Deserialize, Serialize};

/// All that a cluster is made from.
#[derive(Clone)]
pub struct Blueprint {
    pub file: ClusterFile,
    pub inputs: Inputs,
    pub addons: Vec<Addon>,
    /// The addresses that the cluster's nodes have elsewhere, if any.
    pub assignments: Assignments,
    pub images: ByPool<NodeImage>,
}

/// A built image, with what planning needs to know of it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct NodeImage {
    pub profile: String,
    pub software: Software,
    pub image: Image,
}

/// What an in-place upgrade needs of the profile that it leads to.
#[derive(Debug, Clone)]
pub struct UpgradeTarget {
    pub profile: String,
    pub software: Software,
    /// The profile's programs and OCI images, as a tar archive.
    pub bundle: PathBuf,
    /// Its components, which the gate asks about the cluster's flags and feature gates.
    pub programs: Option<PathBuf>,
    /// For the nodes that are added afterwards. Without it, none can be.
    pub image: Option<NodeImage>,
}
