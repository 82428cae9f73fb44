//! The Kubernetes software in a node's image.

use anyhow::Result;
use nodekiln_profiles::{
    Cni, Distribution, Kubernetes, KubernetesVersion, OciReference, Profile, VersionRequest,
    gpu::GpuSetup, release::AssetRole,
};
use serde::{Deserialize, Serialize};

use crate::{
    distribution,
    recipe::{self, Versions},
};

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
    /// Whether it has the images of the ingress that RKE2's core archive lacks.
    pub(crate) has_ingress_archive: bool,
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
            has_ingress_archive: (self.versions.release.iter())
                .any(|release| release.assets.contains_key(&AssetRole::IngressImages)),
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
        let release = recipe::requirements(profile).ok().and_then(|needs| needs.release);
        Self {
            kubernetes: profile.kubernetes,
            gpu: profile.gpu.as_ref().map(|gpu| gpu.setup()),
            images: profile.baked_images().into_iter().collect(),
            has_ingress_archive: release
                .is_some_and(|release| release.assets.contains_key(&AssetRole::IngressImages)),
            software: None,
        }
    }

    /// The same, now that the exact release is known.
    pub fn at(mut self, release: KubernetesVersion) -> Self {
        self.kubernetes.version = VersionRequest::Exact(release);
        self
    }

    /// A baked image whose name ends in this part, from whichever registry.
    pub(crate) fn image_called(&self, name: &str) -> Option<&OciReference> {
        self.images.iter().find(|image| image.name().rsplit('/').next() == Some(name))
    }
}
