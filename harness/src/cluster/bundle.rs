//! Hands a node an archive as a disk, which saves the cost of emulating SSH's cryptography.

use std::path::Path;

use anyhow::Result;
use futures_util::future::try_join_all;
use nodekiln_bootstrap::{Node, operations};
use nodekiln_profiles::Name;

use super::{Cluster, steps::SHORT_DEADLINE};

const DISK: &str = "nodekiln-bundle";

impl Cluster {
    /// Loads an OCI archive into the container store of every node that is on.
    pub(crate) async fn load_images(&self, archive: &Path) -> Result<()> {
        let script = operations::load_images(&self.state.software);
        let load = async |node: &Node| {
            self.plug_bundle(&node.name, archive).await?;
            let loaded = self.run_script("load an OCI archive", &node.name, &script).await;
            loaded.and(self.unplug_bundle(&node.name).await)
        };
        try_join_all(self.powered_on().map(load)).await.map(drop)
    }

    pub(super) async fn plug_bundle(&self, node: &Name, bundle: &Path) -> Result<()> {
        let what = format!("{node} to see a new disk");
        // An interrupted run may have left another, or half unplugged it.
        let is_taken = async { self.monitor(node).await?.has_disk(DISK).await };
        if self.within(&what, SHORT_DEADLINE, is_taken).await? {
            self.unplug_bundle(node).await?;
        }
        self.within(&what, SHORT_DEADLINE, async {
            self.monitor(node).await?.plug_disk(DISK, bundle).await?;
            let script = format!("until [ -e {} ]; do sleep 0.2; done", device());
            self.run(node, &script).await.map(drop)
        })
        .await
    }

    pub(super) async fn unplug_bundle(&self, node: &Name) -> Result<()> {
        let mut asked = false;
        self.until(&format!("{node} to release a disk"), SHORT_DEADLINE, async || {
            let mut monitor = self.monitor(node).await?;
            // This fails if the guest has let go already. Only the next answer counts.
            asked = asked || monitor.unplug_disk(DISK).await.is_ok();
            monitor.forget_disk(DISK).await
        })
        .await
    }
}

pub(super) fn device() -> String {
    format!("/dev/disk/by-id/virtio-{DISK}")
}
