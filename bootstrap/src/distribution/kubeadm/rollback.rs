//! The backup that an upgrade begins with, and the way back to it.

use anyhow::{Result, ensure};

use super::{image, upgrade::RESTART_KUBELET};
use crate::{
    Plan, Software,
    distribution::backup::{self, FOLDER},
    step::Step,
};

/// What kubeadm rewrites, in place, so that a link would not keep it.
const SETTINGS: &str =
    "/etc/kubernetes /var/lib/kubelet/config.yaml /var/lib/kubelet/kubeadm-flags.env";

/// Clients have seen later revisions than the snapshot's, and would wait for those in silence.
pub(super) const FORCE_RELIST: &str = "--bump-revision 1000000000 --mark-compacted";

pub(super) fn back_up(plan: &Plan, from: &Software) -> Result<Step> {
    let files = format!(
        "{}find {SETTINGS} -path /etc/kubernetes/tmp -prune -o -type f \
         -exec cp -p --parents -t {FOLDER}/files {{}} +\n",
        backup::keep_programs()
    );
    let datastore = format!("{} snapshot save {FOLDER}/etcd.db\n", etcd_client(from)?);
    Ok(backup::step(plan, |_| files.clone(), &datastore))
}

pub(super) fn steps(plan: &Plan, from: &Software) -> Result<Vec<Step>> {
    ensure!(
        plan.servers().count() == 1,
        "a kubeadm cluster with several servers cannot be rolled back\n\
         hint: finish the upgrade, or restore etcd by hand from {FOLDER}/etcd.db on {}",
        plan.first_server().name
    );
    let server = plan.first_server();
    let datastore = format!(
        include_str!("files/restore-etcd.sh"),
        restore =
            format_args!("{} snapshot restore {FOLDER}/etcd.db {FORCE_RELIST}", etcdctl(from)?),
        name = server.full_name(),
        peer = format_args!("https://{}:2380", server.address),
        control_plane = containers(&image::CONTROL_PLANE),
    );
    let files = backup::put_back() + RESTART_KUBELET;
    // No kubelet may be newer than its API server.
    Ok(vec![
        Step::on_each("restore the programs", plan.agents(), |_| files.clone()),
        Step::run("restore the backup", plan.first_server(), datastore + &files),
    ])
}

/// The words by which `ctr` selects these containers of the control plane.
pub(super) fn containers(names: &[&str]) -> String {
    let label = "labels.\"io.kubernetes";
    let filter =
        |name| format!("'{label}.pod.namespace\"==kube-system,{label}.container.name\"=={name}'");
    Vec::from_iter(names.iter().map(filter)).join(" ")
}

/// As [`etcdctl`], logged in to the server's own member.
pub(super) fn etcd_client(software: &Software) -> Result<String> {
    let pki = "/etc/kubernetes/pki/etcd";
    Ok(format!(
        "{} --cacert {pki}/ca.crt --cert {pki}/healthcheck-client.crt --key {pki}/healthcheck-client.key",
        etcdctl(software)?
    ))
}

/// Only etcd's image has it.
pub(super) fn etcdctl(software: &Software) -> Result<String> {
    let mount = |path| format!("--mount type=bind,src={path},dst={path},options=rbind");
    Ok(format!(
        "ctr -n k8s.io run --rm --net-host {} {} {} nodekiln-etcdctl-$$ /usr/bin/etcdctl",
        mount("/etc/kubernetes/pki/etcd"),
        mount("/var/lib"),
        image::etcd_reference(&software.versions)?,
    ))
}
