//! The Kubernetes software in a node's image.

use anyhow::Result;
use nodekiln_profiles::{Distribution, KubernetesVersion};
use serde::{Deserialize, Serialize};

use crate::{distribution, recipe::Versions};

/// All that planning needs to know of a locked profile.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Software {
    pub distribution: Distribution,
    pub kubernetes: KubernetesVersion,
    pub(crate) versions: Versions,
}

impl Software {
    pub fn new(distribution: Distribution, versions: Versions) -> Result<Self> {
        let kubernetes = distribution::of(distribution).kubernetes_version(&versions)?;
        Ok(Self { distribution, kubernetes, versions })
    }
}
