//! An offline, in-place upgrade from the target profile's bundle.

use anyhow::Result;
use nodekiln_profiles::Role;

use super::{KUBECTL, coredns, image};
use crate::{
    Plan, Software,
    lifecycle::{BUNDLE_VARIABLE, Step},
    recipe::{OciImage, Recipe, pulled_id},
    text::quote,
};

const RESTART_KUBELET: &str = "systemctl daemon-reload\nsystemctl restart kubelet.service\n";

pub(super) fn steps(plan: &Plan, from: &Software, to: &Software) -> Result<Vec<Step>> {
    let first = plan.first_server();

    // The first server's upgrade rolls kube-proxy everywhere, so every node needs its images first.
    // Those whose version stays are left as they are, since no pod would restart to use them.
    let (old, mut images) = (image::recipe(from)?, image::recipe(to)?);
    images.oci_images.retain(|image| !old.oci_images.contains(image));
    images.pulled_images.retain(|image| !old.pulled_images.contains(image));
    let loads = plan.nodes().iter().map(|node| Ok((node.name.clone(), load(&images, node.role)?)));
    let mut steps = vec![Step::Run { what: "load images", scripts: loads.collect::<Result<_>>()? }];

    let (old_etcd, new_etcd) = (image::etcd_tag(&from.versions)?, image::etcd_tag(&to.versions)?);
    // Left to itself, kubeadm restarts even an etcd that stays the same, and the API with it.
    let etcd = format!("--etcd-upgrade={}", old_etcd != new_etcd);
    if old_etcd != new_etcd {
        steps.push(Step::run("pin the new etcd", first, repin_etcd(&old_etcd, &new_etcd)?));
    }

    // A running kubelet keeps its old program until it is restarted, after the control plane.
    let install =
        format!("tar -xf \"${BUNDLE_VARIABLE}\" -C / --touch --strip-components=1 files\n");
    for server in plan.servers() {
        let upgrade = if server == first {
            format!("kubeadm upgrade apply {} --yes {etcd}\n", to.kubernetes)
        } else {
            format!("kubeadm upgrade node {etcd}\n")
        };
        steps.extend([
            Step::run(
                "upgrade the control plane",
                server,
                format!("{install}{upgrade}{RESTART_KUBELET}"),
            ),
            Step::AwaitKubelet(server.name.clone()),
            Step::AwaitHealth,
        ]);
    }

    let dns = coredns::manifest(plan, to)?;
    if dns != coredns::manifest(plan, from)? {
        let apply = format!("{KUBECTL} apply --server-side -f - <<'MANIFEST'\n{dns}MANIFEST\n");
        steps.push(Step::run("upgrade CoreDNS", first, apply));
    }

    for agent in plan.agents() {
        steps.extend([
            Step::Drain(agent.name.clone()),
            Step::run(
                "upgrade",
                agent,
                format!("{install}kubeadm upgrade node\n{RESTART_KUBELET}"),
            ),
            Step::AwaitKubelet(agent.name.clone()),
            Step::Uncordon(agent.name.clone()),
            Step::AwaitHealth,
        ]);
    }
    Ok(steps)
}

/// Imports the images that `role` runs, pinned so that the kubelet never collects them.
fn load(recipe: &Recipe, role: Role) -> Result<String> {
    let needed =
        |image: &&OciImage| role == Role::Server || !image::CONTROL_PLANE.contains(&image.id);
    let own = recipe
        .oci_images
        .iter()
        .filter(needed)
        .map(|image| (image.id.to_owned(), image.reference.clone()));
    let pulled = recipe.pulled_images.iter().map(|image| (pulled_id(image), image.to_string()));
    let import = |(id, reference): (String, String)| {
        Ok(format!(
            "tar -xOf \"${BUNDLE_VARIABLE}\" images/{id}.tar | ctr -n k8s.io images import -\n\
             ctr -n k8s.io images label {} io.cri-containerd.pinned=pinned\n",
            quote(reference)?,
        ))
    };
    own.chain(pulled).map(import).collect()
}

/// kubeadm takes the etcd version to upgrade to from the configuration stored in the cluster.
fn repin_etcd(old: &str, new: &str) -> Result<String> {
    let edit = quote(format!("s/imageTag: {old}$/imageTag: {new}/"))?;
    Ok(format!(
        "{KUBECTL} -n kube-system get configmap kubeadm-config -o yaml | sed {edit} | \
         {KUBECTL} replace -f -\n"
    ))
}
