//! What a profile's distribution makes of it.

use anyhow::{Result, ensure};
use nodekiln_profiles::{Kubernetes, Profile, release::AssetRole};

use crate::{
    Contents, Software, distribution, gpu,
    recipe::{Recipe, Requirements, Versions},
};

/// Fails for a Kubernetes version that the distribution's module does not support.
pub fn requirements(profile: &Profile) -> Result<Requirements> {
    check_cni(profile)?;
    distribution::of(profile.kubernetes.distribution).requirements(profile)
}

pub fn recipe(profile: &Profile, versions: &Versions) -> Result<Recipe> {
    let software = Software::new(profile, versions.clone())?;
    let distribution = distribution::of(software.distribution);
    let mut recipe = distribution.recipe(&software)?;
    if let Some(setup) = &software.gpu {
        gpu::extend_recipe(&mut recipe, setup);
    }
    if profile.selinux {
        recipe.files.extend(distribution.selinux_files());
        // The policies of those that import at boot give no label to the files in a store.
        recipe.unpacked.take_if(|_| recipe.image_prefix.is_some());
    }
    Ok(recipe)
}

fn check_cni(profile: &Profile) -> Result<()> {
    let distribution = profile.kubernetes.distribution;
    let cnis = distribution::of(distribution).cnis();
    let Some(cni) = profile.kubernetes.cni else { return Ok(()) };
    ensure!(
        cnis.contains(&cni),
        "profile {}: {distribution} has no CNI `{cni}`\nhint: use one of: {}",
        profile.name,
        cnis.iter().map(ToString::to_string).collect::<Vec<_>>().join(", "),
    );
    Ok(())
}

fn has_calico_policy(profile: &Profile) -> bool {
    let mut packages = profile.packages.named.keys().chain(profile.packages.files.keys());
    packages.any(|name| name.starts_with("calico-selinux"))
}

impl Software {
    pub fn new(profile: &Profile, versions: Versions) -> Result<Self> {
        let Kubernetes { distribution, cni, cis, .. } = profile.kubernetes;
        let kubernetes = distribution::of(distribution).kubernetes_version(&versions)?;
        let gpu = profile.gpu.as_ref().map(|gpu| gpu.setup());
        Ok(Self { distribution, kubernetes, gpu, cni, cis, versions })
    }
}

impl Contents {
    /// Whether [`Self::of_profile`] is too little to make payloads from.
    pub fn needs_lock(profile: &Profile) -> bool {
        distribution::of(profile.kubernetes.distribution).payloads_name_versions()
    }

    pub fn of_profile(profile: &Profile) -> Self {
        let release = requirements(profile).ok().and_then(|needs| needs.release);
        Self {
            kubernetes: profile.kubernetes,
            gpu: profile.gpu.as_ref().map(|gpu| gpu.setup()),
            images: profile.baked_images().into_iter().collect(),
            has_ingress_archive: release
                .is_some_and(|release| release.assets.contains_key(&AssetRole::IngressImages)),
            lacks_calico_policy: profile.selinux && !has_calico_policy(profile),
            software: None,
        }
    }
}
