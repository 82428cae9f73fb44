//! The unit that founds or joins the cluster, apart from cloud-init so that it may take its time.

use crate::{Node, Plan, payload::WriteFile};

pub(crate) const NAME: &str = "nodekiln-join.service";
pub(crate) const START: [&str; 4] = ["systemctl", "start", "--no-block", NAME];

/// The unit and its script, which stops at the first of `commands` that fails.
pub(crate) fn files(node: &Node, requires: &str, commands: &str) -> [WriteFile; 2] {
    let mounts = node
        .data_disk
        .iter()
        .map(|disk| format!("RequiresMountsFor={}\n", disk.mount.replace('%', "%%")));
    let unit = format!(
        include_str!("nodekiln-join.service"),
        requires = requires,
        mounts = mounts.collect::<String>()
    );
    [
        WriteFile::script(
            "/usr/local/sbin/nodekiln-join",
            format!("#!/bin/sh\nset -eu\n{commands}"),
        ),
        WriteFile::public(format!("/etc/systemd/system/{NAME}"), unit),
    ]
}

/// etcd admits one member at a time, so each server waits for the one before it.
pub(crate) fn previous_server<'a>(plan: &'a Plan, node: &Node) -> Option<&'a Node> {
    let mut pairs = plan.servers().zip(plan.servers().skip(1));
    pairs.find(|(_, server)| server.name == node.name).map(|(previous, _)| previous)
}
