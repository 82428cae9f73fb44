//! The Kubernetes software in a node's image.

use nodekiln_profiles::{
    Cni, Distribution, Kubernetes, KubernetesVersion, OciReference, VersionRequest, gpu::GpuSetup,
    release::AssetRole,
};
use serde::{Deserialize, Serialize};

use crate::recipe::Versions;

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
    /// Whether it is known to enforce SELinux without Calico's policy.
    pub(crate) lacks_calico_policy: bool,
    pub(crate) software: Option<Software>,
}

impl Software {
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
            lacks_calico_policy: false,
            software: Some(self.clone()),
        }
    }
}

impl Contents {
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
