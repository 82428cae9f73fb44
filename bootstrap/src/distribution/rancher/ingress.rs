//! Which ingress an RKE2 cluster runs, and whether a release and an image can run it.

use anyhow::{Result, ensure};
use nodekiln_profiles::{ClusterSpec, Minor, release::Ingress};

use super::{
    Rancher,
    settings::{self, Settings},
};
use crate::{
    Contents, Plan, Software,
    plan::{Check, items},
    text::quote,
};

const KEY: &str = "ingress-controller";

/// From this minor on, Traefik is in the core archive, and is what a new cluster gets. An upgraded
/// one keeps what it has.
const TRAEFIK_FROM: Minor = Minor::new(1, 36);
/// From this minor on, ingress-nginx may run only beside Traefik.
const NO_LONE_NGINX_FROM: Minor = Minor::new(1, 37);

const ADD_TRAEFIK: &str =
    "set `ingress-controller = [\"traefik\", \"ingress-nginx\"]` in `[config]`";

/// The one in the core archive. Without a minor, the release is taken to be a recent one.
pub(super) fn packaged(minor: Option<Minor>) -> Ingress {
    if minor.is_some_and(|minor| minor < TRAEFIK_FROM) { Ingress::Nginx } else { Ingress::Traefik }
}

/// Those of a cluster that is founded from this plan.
pub(super) fn of_plan(plan: &Plan) -> Vec<Ingress> {
    running(&plan.spec, plan.images.cluster.kubernetes.version.minor())
}

/// Whether a cluster that was upgraded to this plan may run ingress-nginx in Traefik's place.
pub(super) fn may_have_kept_nginx(plan: &Plan) -> bool {
    stated(&plan.spec).is_none() && !settings::is_disabled(&plan.spec, "rke2-ingress-nginx")
}

fn running(spec: &ClusterSpec, founded_on: Option<Minor>) -> Vec<Ingress> {
    let mut chosen = stated(spec).unwrap_or_else(|| vec![packaged(founded_on)]);
    chosen.retain(|ingress| !settings::is_disabled(spec, &format!("rke2-{ingress}")));
    chosen
}

fn stated(spec: &ClusterSpec) -> Option<Vec<Ingress>> {
    let lists = items(Settings::of_cluster(spec).get(KEY)?);
    let words = lists.iter().filter_map(toml::Value::as_str).flat_map(|list| list.split(','));
    Some(words.filter_map(|word| word.trim().parse().ok()).collect())
}

pub(super) fn check(check: &mut Check, plan: &Plan) {
    let minor = plan.images.cluster.kubernetes.version.minor();
    if let Some(minor) = minor.filter(|minor| *minor >= NO_LONE_NGINX_FROM)
        && stated(&plan.spec).is_some_and(|chosen| chosen == [Ingress::Nginx])
    {
        let at = Settings::of_cluster(&plan.spec).span(KEY);
        check.fail(at, lone_nginx(minor), ADD_TRAEFIK);
    }
}

/// The archives that the plan's ingresses need, and that one of its images lacks.
pub(super) fn unbaked(plan: &Plan, contents: &Contents) -> impl Iterator<Item = String> {
    let is_lacking = move |ingress: &Ingress| {
        plan.images.pools.values().chain([contents]).any(|image| !bakes(image, *ingress))
    };
    let lacking = of_plan(plan).into_iter().filter(is_lacking);
    lacking
        .map(|ingress| format!("rke2-images-{ingress} ({} in the profile)", how_to_bake(ingress)))
}

pub(super) fn check_release(spec: &ClusterSpec, from: &Software, to: &Software) -> Result<()> {
    let minor = to.kubernetes.minor;
    ensure!(
        minor < NO_LONE_NGINX_FROM
            || running(spec, Some(from.kubernetes.minor)) != [Ingress::Nginx],
        "{}, and this cluster has no other ingress\n\
         hint: go no further than {TRAEFIK_FROM} until it has Traefik: {ADD_TRAEFIK}",
        lone_nginx(minor)
    );
    Ok(())
}

pub(super) fn check_image(spec: &ClusterSpec, from: &Software, to: &Software) -> Result<()> {
    for ingress in running(spec, Some(from.kubernetes.minor)) {
        ensure!(
            bakes(&to.contents(), ingress),
            "{}\nhint: upgrade to a profile of your own, and {} in it",
            lacks(to, ingress),
            how_to_bake(ingress)
        );
    }
    Ok(())
}

/// For a server to run before an upgrade: only it can tell whether the cluster has kept
/// ingress-nginx from a minor before `from`. The manifest of an ingress that is off holds no chart.
pub(super) fn check_inherited(plan: &Plan, from: &Software, to: &Software) -> Result<String> {
    let (minor, nginx) = (to.kubernetes.minor, Ingress::Nginx);
    let refusal = if from.kubernetes.minor < TRAEFIK_FROM || stated(&plan.spec).is_some() {
        return Ok(String::new());
    } else if minor >= NO_LONE_NGINX_FROM {
        format!("{}, and this cluster has no other ingress: {ADD_TRAEFIK}", lone_nginx(minor))
    } else if !bakes(&to.contents(), nginx) {
        format!("{}: {} in that profile", lacks(to, nginx), how_to_bake(nginx))
    } else {
        return Ok(String::new());
    };
    let manifest = Rancher::Rke2.data_path(&format!("server/manifests/rke2-{nginx}.yaml"));
    Ok(format!(
        "if grep -qs '^kind: HelmChart' {manifest}; then\n    echo {}\n    exit 1\nfi\n",
        quote(refusal)?
    ))
}

/// By its archive, or by name in the profile's `images`.
fn bakes(contents: &Contents, ingress: Ingress) -> bool {
    let names: &[_] = match ingress {
        Ingress::Nginx => &["nginx-ingress-controller", "kube-webhook-certgen"],
        Ingress::Traefik => &["hardened-traefik"],
    };
    ingress == packaged(contents.kubernetes.version.minor())
        || contents.has_ingress_archive
        || names.iter().all(|name| contents.image_called(name).is_some())
}

fn lone_nginx(minor: Minor) -> String {
    format!("RKE2 {minor} runs ingress-nginx only beside Traefik")
}

fn lacks(to: &Software, ingress: Ingress) -> String {
    format!("the cluster runs {ingress}, whose images the profile of {} lacks", to.kubernetes)
}

fn how_to_bake(ingress: Ingress) -> String {
    format!("set `kubernetes.ingress_images = \"{ingress}\"`")
}
