//! Upgrades: offline and in place from the target's bundle, or through system-upgrade-controller.

use anyhow::Result;
use nodekiln_profiles::Role;
use serde_json::{Value, json};

use super::{Rancher, config, image::image_prefix, selinux::RELABEL};
use crate::{
    Node, Plan, Software, backup,
    distribution::Bootstrap,
    lifecycle::{BUNDLE_VARIABLE, Step},
    text::{quote, yaml_documents},
};

/// Makes the backup, and gives every node the images of the add-ons, which the first new server
/// updates everywhere.
pub(super) fn prepare(rancher: Rancher, plan: &Plan, to: &Software) -> [Step; 2] {
    let files = format!(
        include_str!("files/check-templates.sh"),
        templates = rancher.data_path("agent/etc/containerd"),
    ) + &backup::keep_programs();
    let datastore = format!("{} etcd-snapshot save --name {}\n", rancher.name(), snapshot(to));
    let prefix = image_prefix(rancher);
    let load = format!(
        "rm -f {prefix}*\n{} {}\n\
         for archive in {prefix}*; do zstd -dcf \"$archive\" | {} -n k8s.io images import -; done\n",
        extract(),
        archives(rancher),
        rancher.ctr()
    );
    [
        backup::step(plan, &files, &datastore),
        Step::on_each("load images", plan.nodes(), |_| load.clone()),
    ]
}

pub(super) fn steps(rancher: Rancher, plan: &Plan, to: &Software) -> Vec<Step> {
    let (extract, images) = (extract(), archives(rancher));
    let mut steps = Vec::from(prepare(rancher, plan, to));
    let upgrade = |node: &Node| {
        let unit = rancher.unit(node.role);
        let script = format!(
            "{extract} --exclude {images} files\n{RELABEL}\n\
             systemctl daemon-reload\nsystemctl restart {unit}\n"
        );
        [Step::run("upgrade", node, script), Step::AwaitKubelet(node.name.clone())]
    };
    for server in plan.servers() {
        steps.extend(upgrade(server));
        steps.push(Step::AwaitHealth);
    }
    for agent in plan.agents() {
        steps.push(Step::Drain(agent.name.clone()));
        steps.extend(upgrade(agent));
        steps.extend([Step::Uncordon(agent.name.clone()), Step::AwaitHealth]);
    }
    steps
}

/// The first server becomes etcd's only member, and the others join it anew.
pub(super) fn rollback(rancher: Rancher, plan: &Plan, to: &Software) -> Result<Vec<Step>> {
    let (name, first, db) = (rancher.name(), plan.first_server(), rancher.data_path("server/db"));
    let folder = config::passed_through(plan, "etcd-snapshot-dir");
    let folder = folder.map_or(Ok(format!("{db}/snapshots")), quote)?;
    let find = format!("snapshot=$(ls -t {folder}/{}* | sed -n 1p)\n", snapshot(to));
    let stop = |node: &Node| {
        // RKE2's control plane is made of pods, which outlive its unit.
        let pods = if (rancher, node.role) == (Rancher::Rke2, Role::Server) {
            "rke2-killall.sh\n"
        } else {
            ""
        };
        let unit = rancher.unit(node.role);
        format!("systemctl stop {unit}\n{pods}{}systemctl daemon-reload\n", backup::put_back())
    };
    let start = |node: &Node| format!("systemctl start {}\n", rancher.unit(node.role));
    let reset = format!(
        "{find}{name} server --server '' --cluster-reset --cluster-reset-restore-path \"$snapshot\"\n{}",
        start(first)
    );
    let mut steps = vec![
        Step::run("find the backup", first, find),
        Step::on_each("restore the programs", plan.nodes(), stop),
        Step::run("restore the datastore", first, reset),
    ];
    let rejoin = |server| Step::run("join anew", server, format!("rm -rf {db}\n{}", start(server)));
    steps.extend(plan.servers().skip(1).map(rejoin));
    steps.push(Step::on_each("start", plan.agents(), start));
    Ok(steps)
}

fn snapshot(to: &Software) -> String {
    format!("before-{}", to.kubernetes.minor)
}

fn extract() -> String {
    format!("tar -xf \"${BUNDLE_VARIABLE}\" -C / --touch --strip-components=1")
}

/// The folder of air-gap archives, within the bundle.
fn archives(rancher: Rancher) -> String {
    format!("files{}", rancher.data_path("agent/images"))
}

pub(super) fn controller_plans(rancher: Rancher, to: &Software) -> Result<String> {
    let image = format!("rancher/{}-upgrade", rancher.name());
    let plan = |role: &str, mut selector: Value, mut spec: Value| {
        selector["key"] = json!("node-role.kubernetes.io/control-plane");
        spec["nodeSelector"] = json!({"matchExpressions": [selector]});
        spec["concurrency"] = json!(1);
        spec["serviceAccountName"] = json!("system-upgrade");
        spec["tolerations"] = json!([{"operator": "Exists"}]);
        spec["upgrade"] = json!({"image": image});
        spec["version"] = json!(to.kubernetes);
        json!({
            "apiVersion": "upgrade.cattle.io/v1",
            "kind": "Plan",
            "metadata": {"name": format!("{}-{role}", rancher.name()), "namespace": "system-upgrade"},
            "spec": spec,
        })
    };
    let after_servers =
        json!({"image": image, "args": ["prepare", format!("{}-server", rancher.name())]});
    yaml_documents(&[
        plan("server", json!({"operator": "In", "values": ["true"]}), json!({"cordon": true})),
        plan(
            "agent",
            json!({"operator": "DoesNotExist"}),
            json!({"prepare": after_servers, "drain": {"force": true}}),
        ),
    ])
}
