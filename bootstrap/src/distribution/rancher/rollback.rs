//! The backup that an upgrade begins with, and the way back to it.

#[cfg(test)]
mod tests;

use anyhow::{Result, ensure};
use nodekiln_profiles::Role;

use super::{Rancher, ingress, settings::Settings};
use crate::{
    Node, Plan, Software, distribution::backup, plan::ranges::is_v6, step::Step, text::quote,
};

/// With this on, the path to restore is taken for the name of an object in the bucket.
pub(super) const S3: &str = "etcd-s3";
/// Some releases cannot restore a compressed snapshot by its full path.
pub(super) const COMPRESS: &str = "etcd-snapshot-compress";

/// It begins with the reasons to refuse the upgrade that only a node can see.
pub(super) fn back_up(
    rancher: Rancher,
    plan: &Plan,
    from: &Software,
    to: &Software,
) -> Result<Step> {
    let programs = format!(
        include_str!("files/check-templates.sh"),
        templates = rancher.data_path("agent/etc/containerd"),
    ) + &backup::keep_programs();
    let ingress = match rancher {
        Rancher::K3s => String::new(),
        Rancher::Rke2 => ingress::check_inherited(plan, from, to)?,
    };
    let files = |node: &Node| match node.role {
        Role::Server => {
            format!("{ingress}{programs}{}", backup::keep_manifests(&manifests(rancher)))
        }
        Role::Agent => programs.clone(),
    };
    let (name, off) = (rancher.name(), turn_off(plan, &[S3, COMPRESS]));
    let datastore = if Settings::of_node(plan, plan.first_server()).runs_etcd() {
        format!("{name} etcd-snapshot save --name {}{off}\n", snapshot(to))
    } else {
        String::new()
    };
    Ok(backup::step(plan, files, &datastore))
}

/// The first server becomes etcd's only member, and the others join it anew.
pub(super) fn steps(rancher: Rancher, plan: &Plan, to: &Software) -> Result<Vec<Step>> {
    let (name, first, db) = (rancher.name(), plan.first_server(), rancher.data_path("server/db"));
    ensure!(
        Settings::of_node(plan, first).runs_etcd(),
        "the cluster's datastore is outside it, so the upgrade has no snapshot to go back to\n\
         hint: finish the upgrade"
    );
    let folder = snapshots(rancher, plan, first)?;
    let find = format!("snapshot=$(ls -t {folder}/{}* | sed -n 1p)\n", snapshot(to));
    let start = |node: &Node| format!("systemctl start {}\n", rancher.unit(node.role));
    let reset = format!(
        "{find}{name} server --server '' --cluster-reset --cluster-reset-restore-path \"$snapshot\"{}\n{}",
        turn_off(plan, &[S3]),
        start(first)
    );
    let mut steps = vec![
        Step::Ask { what: "find the backup", node: first.name.clone(), script: find },
        Step::on_each("restore the programs", plan.nodes(), |node| restore(rancher, plan, node)),
        Step::run("restore the datastore", first, reset),
    ];
    // The others join through it, and a server that finds nobody there fails to start.
    steps.extend(floating_address(plan, "show").map(|show| {
        let script = format!("until [ -n \"$({show})\" ]; do sleep 2; done\n");
        Step::run("take the API address", first, script)
    }));
    // A second run must not take the datastore from a server that has joined.
    let once =
        format!("[ -e {0}/rejoining ] || rm -rf {db}\ntouch {0}/rejoining\n", backup::FOLDER);
    let rejoin = |server| Step::run("join anew", server, format!("{once}{}", start(server)));
    steps.extend(plan.servers().skip(1).map(rejoin));
    steps.push(Step::on_each("start", plan.agents(), start));
    Ok(steps)
}

/// Ends all that the newer release runs on `node`, and puts the older one's files back.
fn restore(rancher: Rancher, plan: &Plan, node: &Node) -> String {
    let unit = rancher.unit(node.role);
    let mut script = format!("systemctl stop {unit}\n");
    // Pods outlive the unit. K3s has a script for this only where its installer has run.
    script += &match rancher {
        // Nothing is deleted, so a mount that stays loses no data.
        Rancher::K3s => format!(
            "{}kill_pods \"^(/run/k3s/|/run/netns/cni-|/var/lib/kubelet/(pods|plugins)/)\" {unit}\n",
            crate::distribution::KILL_PODS
        ),
        Rancher::Rke2 => "rke2-killall.sh\n".to_owned(),
    };
    if node.role == Role::Server {
        // A killed kube-vip leaves the address behind, and this server would try to join itself.
        script.extend(floating_address(plan, "flush").map(|it| it + "\n"));
        // A start rewrites its own release's manifests, and applies those of a newer one too.
        script += &backup::put_back_manifests(&manifests(rancher));
    }
    script + &backup::put_back() + "systemctl daemon-reload\n"
}

/// The folder that `server` saves them in, as a shell's word.
pub(super) fn snapshots(rancher: Rancher, plan: &Plan, server: &Node) -> Result<String> {
    let folder = Settings::of_node(plan, server).text("etcd-snapshot-dir");
    folder.map_or(Ok(rancher.data_path("server/db/snapshots")), quote)
}

/// The `ip` command that does `verb` to the address that kube-vip moves between the servers.
pub(super) fn floating_address(plan: &Plan, verb: &str) -> Option<String> {
    let network = plan.kube_vip_network().filter(|_| plan.kube_vip)?;
    let (address, bits) = (plan.api_address.as_ref()?, network.cidr.max_prefix_len());
    let family = if is_v6(network.cidr) { "-6" } else { "-4" };
    let interface = plan.interface(plan.first_server(), network);
    Some(format!("ip {family} address {verb} dev {interface} to {address}/{bits}"))
}

/// Flags that overrule those of `keys` that the first server's `config.yaml` has.
pub(super) fn turn_off(plan: &Plan, keys: &[&str]) -> String {
    let settings = Settings::of_node(plan, plan.first_server());
    keys.iter()
        .filter(|key| settings.get(key).is_some())
        .map(|key| format!(" --{key}=false"))
        .collect()
}

pub(super) fn manifests(rancher: Rancher) -> String {
    rancher.data_path("server/manifests")
}

fn snapshot(to: &Software) -> String {
    format!("before-{}", to.kubernetes.minor)
}
