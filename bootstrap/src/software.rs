//! The Kubernetes software in a node's image.

use anyhow::Result;
use nodekiln_profiles::{
    Cni, Distribution, Kubernetes, KubernetesVersion, OciReference, Profile, VersionRequest,
    gpu::GpuSetup,
};
use serde::{Deserialize, Serialize};

use crate::{distribution, recipe::Versions};

/// All that planning needs to know of a locked profile.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Software {
    pub distribution: Distribution,
    pub kubernetes: KubernetesVersion,
    pub gpu: Option<GpuSetup>,
    pub(crate) cni: Option<Cni>,
    pub(crate) cis: bool,
    pub(crate) versions: Versions,
}

/// What is known of an image from its profile, with or without a lock.
#[derive(Debug, Clone)]
pub struct Contents {
    pub(crate) kubernetes: Kubernetes,
    pub(crate) gpu: Option<GpuSetup>,
    pub(crate) images: Vec<OciReference>,
    pub(crate) software: Option<Software>,
}

impl Software {
    pub fn new(profile: &Profile, versions: Versions) -> Result<Self> {
        let Kubernetes { distribution, cni, cis, .. } = profile.kubernetes;
        let kubernetes = distribution::of(distribution).kubernetes_version(&versions)?;
        let gpu = profile.gpu.as_ref().map(|gpu| gpu.setup());
        Ok(Self { distribution, kubernetes, gpu, cni, cis, versions })
    }

    pub fn contents(&self) -> Contents {
        let Self { distribution, kubernetes, cni, cis, .. } = *self;
        Contents {
            kubernetes: Kubernetes {
                distribution,
                version: VersionRequest::Exact(kubernetes),
                cni,
                cis,
            },
            gpu: self.gpu.clone(),
            images: self.versions.images.clone(),
            software: Some(self.clone()),
        }
    }
}

impl Contents {
    /// Whether [`Self::of_profile`] is too little to make payloads from.
    pub fn needs_lock(profile: &Profile) -> bool {
        distribution::of(profile.kubernetes.distribution).payloads_name_versions()
    }

    pub fn of_profile(profile: &Profile) -> Self {
        Self {
            kubernetes: profile.kubernetes,
            gpu: profile.gpu.as_ref().map(|gpu| gpu.setup()),
            images: profile.baked_images().into_iter().collect(),
            software: None,
        }
    }
}
