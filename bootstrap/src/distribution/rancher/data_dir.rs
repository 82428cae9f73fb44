//! Keeps a node's data in a folder of the user's choice.
//!
//! That folder is mounted on the usual one, where the image has put its archives, and where
//! SELinux's policy, upgrades and backups look.

use std::path::Path;

use anyhow::Result;

use super::Rancher;
use crate::{Node, Plan, plan::Check, text::quote};

/// Lines for the join script.
pub(super) fn script(rancher: Rancher, plan: &Plan, node: &Node) -> Result<String> {
    let Some(folder) = plan.spec.data_dir_of(&node.pool) else { return Ok(String::new()) };
    let usual = rancher.data_path("");
    Ok(format!(
        include_str!("files/data-dir.sh"),
        folder = quote(folder)?,
        usual = usual.trim_end_matches('/')
    ))
}

pub(super) fn check(check: &mut Check, plan: &Plan) {
    for (name, pool) in &plan.spec.pools {
        let Some(stated) = plan.spec.data_dir_of(name) else { continue };
        let folder = Path::new(stated.get_ref().as_str());
        let mount = pool.get_ref().data_disk.as_ref().map(|disk| disk.get_ref().mount.as_str());
        let holds = |other: &str| Path::new(other).starts_with(folder);
        if stated.get_ref().as_str().contains(|c: char| c.is_whitespace() || ",\\#".contains(c)) {
            check.fail(
                stated.span(),
                "fstab cannot hold this path",
                "use one without spaces or commas",
            );
        } else if folder.iter().count() < 3
            || mount.into_iter().chain(["/var/lib/rancher", "/usr/local", "/var/log"]).any(holds)
            || ["/etc", "/var/lib/rancher/k3s", "/var/lib/rancher/rke2"]
                .iter()
                .any(|it| folder.starts_with(it))
        {
            let hint = "give a folder of its own within a disk, such as /data/kubernetes";
            check.fail(stated.span(), format!("{stated} cannot be the data folder"), hint);
        }
    }
}
