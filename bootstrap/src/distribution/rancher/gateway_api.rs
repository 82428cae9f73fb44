//! The Gateway API's CRDs, as an add-on for a cluster whose release does not bring them.

use anyhow::Result;
use nodekiln_profiles::{Minor, Name, addon::AddonSpec, release::Ingress};

use super::{Rancher, ingress, settings::is_disabled};
use crate::{Plan, addons::Addon};

pub(super) const ADDON: &str = "gateway-api";

const REPOSITORY: &str = "https://github.com/kubernetes-sigs/gateway-api.git";
/// The tag v1.4.1.
const COMMIT: &str = "477d172e6ac5eccb82b65781ddb8f924afec4170";
const FOLDER: &str = "config/crd/standard";

/// From this minor on, the CRDs are a packaged chart. Before it, Traefik's CRD chart has them.
const PACKAGED_FROM: Minor = Minor::new(1, 37);

pub(super) fn addon(rancher: Rancher, plan: &Plan) -> Option<(Name, AddonSpec)> {
    let minor = plan.images.cluster.kubernetes.version.minor();
    let has_traefik = match rancher {
        Rancher::K3s => !is_disabled(&plan.spec, "traefik"),
        Rancher::Rke2 => ingress::of_plan(plan).contains(&Ingress::Traefik),
    };
    let is_packaged = has_traefik || minor.is_none_or(|minor| minor >= PACKAGED_FROM);
    (plan.has_gateway_api() && !is_packaged)
        .then(|| (Name::known(ADDON), AddonSpec::from_git(REPOSITORY, COMMIT, FOLDER)))
}

/// Drops our add-on if one of the user's brings the CRDs.
pub(super) fn yield_to_own_crds(plan: &Plan, addons: &mut Vec<Addon>) -> Result<()> {
    if !plan.has_gateway_api() || plan.spec.addons.contains_key(&Name::known(ADDON)) {
        return Ok(());
    }
    let context = plan.addon_context();
    let mut has_own_crds = false;
    for addon in addons.iter().filter(|addon| addon.name.as_str() != ADDON) {
        let objects = addon.objects(&context)?;
        has_own_crds |= objects
            .iter()
            .any(|object| object["metadata"]["name"] == "gateways.gateway.networking.k8s.io");
    }
    addons.retain(|addon| !has_own_crds || addon.name.as_str() != ADDON);
    Ok(())
}
