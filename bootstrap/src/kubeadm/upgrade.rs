//! An offline, in-place upgrade from the target profile's bundle.

use anyhow::Result;
use nodekiln_profiles::Role;

use super::{KUBECTL, coredns, image};
use crate::{
    Node, Plan, Software,
    lifecycle::{BUNDLE_VARIABLE, UpgradeStep},
    recipe::OciImage,
    text::quote,
};

const RESTART_KUBELET: &str = "systemctl daemon-reload\nsystemctl restart kubelet.service\n";

pub(super) fn steps(plan: &Plan, from: &Software, to: &Software) -> Result<Vec<UpgradeStep>> {
    let run = |what, node: &Node, script: String| UpgradeStep::Run {
        what,
        scripts: vec![(node.name.clone(), script)],
    };
    let first = plan.first_server();

    // The first server's upgrade rolls kube-proxy everywhere, so every node needs its images first.
    let images = image::recipe(&to.versions)?.oci_images;
    let loads = plan.nodes().iter().map(|node| Ok((node.name.clone(), load(&images, node.role)?)));
    let mut steps =
        vec![UpgradeStep::Run { what: "load images", scripts: loads.collect::<Result<_>>()? }];

    let (old_etcd, new_etcd) = (image::etcd_tag(&from.versions)?, image::etcd_tag(&to.versions)?);
    if old_etcd != new_etcd {
        steps.push(run("pin the new etcd", first, repin_etcd(&old_etcd, &new_etcd)?));
    }

    // A running kubelet keeps its old program until it is restarted, after the control plane.
    let install =
        format!("tar -xf \"${BUNDLE_VARIABLE}\" -C / --touch --strip-components=1 files\n");
    for server in plan.servers() {
        let upgrade = if server == first {
            format!("kubeadm upgrade apply {} --yes\n", to.kubernetes)
        } else {
            "kubeadm upgrade node\n".to_owned()
        };
        steps.extend([
            run(
                "upgrade the control plane",
                server,
                format!("{install}{upgrade}{RESTART_KUBELET}"),
            ),
            UpgradeStep::AwaitKubelet(server.name.clone()),
            UpgradeStep::AwaitHealth,
        ]);
    }

    let dns = coredns::manifest(plan, to)?;
    if dns != coredns::manifest(plan, from)? {
        let apply = format!("{KUBECTL} apply --server-side -f - <<'MANIFEST'\n{dns}MANIFEST\n");
        steps.push(run("upgrade CoreDNS", first, apply));
    }

    for agent in plan.agents() {
        steps.extend([
            UpgradeStep::Drain(agent.name.clone()),
            run("upgrade", agent, format!("{install}kubeadm upgrade node\n{RESTART_KUBELET}")),
            UpgradeStep::AwaitKubelet(agent.name.clone()),
            UpgradeStep::Uncordon(agent.name.clone()),
            UpgradeStep::AwaitHealth,
        ]);
    }
    Ok(steps)
}

/// Imports the images that `role` runs, pinned so that the kubelet never collects them.
fn load(images: &[OciImage], role: Role) -> Result<String> {
    let needed =
        |image: &&OciImage| role == Role::Server || !image::CONTROL_PLANE.contains(&image.id);
    let import = |image: &OciImage| {
        Ok(format!(
            "tar -xOf \"${BUNDLE_VARIABLE}\" images/{}.tar | ctr -n k8s.io images import -\n\
             ctr -n k8s.io images label {} io.cri-containerd.pinned=pinned\n",
            image.id,
            quote(&image.reference)?,
        ))
    };
    images.iter().filter(needed).map(import).collect()
}

/// kubeadm takes the etcd version to upgrade to from the configuration stored in the cluster.
fn repin_etcd(old: &str, new: &str) -> Result<String> {
    let edit = quote(format!("s/imageTag: {old}$/imageTag: {new}/"))?;
    Ok(format!(
        "{KUBECTL} -n kube-system get configmap kubeadm-config -o yaml | sed {edit} | \
         {KUBECTL} replace -f -\n"
    ))
}
