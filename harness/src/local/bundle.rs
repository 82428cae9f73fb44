//! Hands a VM an archive as a disk, which saves the cost of emulating SSH's cryptography.

use std::{path::Path, time::Duration};

use anyhow::Result;
use nodekiln_cluster::Shell;
use nodekiln_profiles::Name;

use super::LocalSite;

const DISK: &str = "nodekiln-bundle";
const DEADLINE: Duration = Duration::from_secs(120);

impl LocalSite {
    /// Returns the device that the node sees.
    pub(super) async fn plug_bundle(&self, node: &Name, bundle: &Path) -> Result<String> {
        let (what, device) =
            (format!("{node} to see a new disk"), format!("/dev/disk/by-id/virtio-{DISK}"));
        let plugged = self.monitor(node).await?.file_of(DISK).await?;
        // An interrupted run may have left a job that reads it, or have half unplugged it.
        if plugged.as_deref() == Some(bundle) {
            let look = async || self.run(node, &format!("[ -e {device} ]")).await;
            if self.waiter().until(&what, DEADLINE, look).await?.succeeded {
                return Ok(device);
            }
        }
        self.unplug_bundle(node).await?;
        self.monitor(node).await?.plug_disk(DISK, bundle).await?;
        let script = format!("until [ -e {device} ]; do sleep 0.2; done");
        self.waiter().until(&what, DEADLINE, async || self.run(node, &script).await).await?;
        Ok(device)
    }

    pub(super) async fn unplug_bundle(&self, node: &Name) -> Result<()> {
        if self.monitor(node).await?.file_of(DISK).await?.is_none() {
            return Ok(());
        }
        let mut asked = false;
        let release = async || {
            let mut monitor = self.monitor(node).await?;
            // This fails if the guest has let go already. Only the next answer counts.
            asked = asked || monitor.unplug_disk(DISK).await.is_ok();
            monitor.forget_disk(DISK).await
        };
        self.waiter().until(&format!("{node} to release a disk"), DEADLINE, release).await
    }
}
