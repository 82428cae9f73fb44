//! The Kubernetes software in a node's image.

use anyhow::Result;
use nodekiln_profiles::{
    Cni, Distribution, Kubernetes, KubernetesVersion, OciReference, Profile, VersionRequest,
};
use serde::{Deserialize, Serialize};

use crate::{distribution, recipe::Versions};

/// All that planning needs to know of a locked profile.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Software {
    pub distribution: Distribution,
    pub kubernetes: KubernetesVersion,
    pub(crate) cni: Option<Cni>,
    pub(crate) cis: bool,
    pub(crate) versions: Versions,
}

/// What is known of an image from its profile, with or without a lock.
#[derive(Debug, Clone)]
pub struct Contents {
    pub(crate) cni: Option<Cni>,
    pub(crate) cis: bool,
    pub(crate) images: Vec<OciReference>,
    pub(crate) software: Option<Software>,
}

impl Software {
    pub fn new(asked: &Kubernetes, versions: Versions) -> Result<Self> {
        let Kubernetes { distribution, cni, cis, .. } = *asked;
        let kubernetes = distribution::of(distribution).kubernetes_version(&versions)?;
        Ok(Self { distribution, kubernetes, cni, cis, versions })
    }

    /// What a profile would say to get exactly this.
    pub fn as_request(&self) -> Kubernetes {
        let Self { distribution, kubernetes, cni, cis, .. } = *self;
        Kubernetes { distribution, version: VersionRequest::Exact(kubernetes), cni, cis }
    }

    pub fn contents(&self) -> Contents {
        let images = self.versions.images.clone();
        Contents { cni: self.cni, cis: self.cis, images, software: Some(self.clone()) }
    }
}

impl Contents {
    /// Whether [`Self::of_profile`] is too little to make payloads from.
    pub fn needs_lock(profile: &Profile) -> bool {
        distribution::of(profile.kubernetes.distribution).payloads_name_versions()
    }

    pub fn of_profile(profile: &Profile) -> Self {
        let Kubernetes { cni, cis, .. } = profile.kubernetes;
        Self { cni, cis, images: profile.images.iter().cloned().collect(), software: None }
    }
}
