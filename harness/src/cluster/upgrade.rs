//! Upgrades a cluster in place, once the deprecated-API gate lets it.

use std::path::{Path, PathBuf};

use anyhow::Result;
use futures_util::future::try_join_all;
use nodekiln_apicheck::{GateOptions, Report, Table};
use nodekiln_bootstrap::{Software, lifecycle};
use nodekiln_profiles::{Minor, Name};

use super::{Cluster, NodeImage, steps::SHORT_DEADLINE};

/// The id of the disk on which a node sees the bundle.
const BUNDLE_DISK: &str = "nodekiln-bundle";

/// What an in-place upgrade needs of the profile that it leads to.
#[derive(Debug, Clone)]
pub struct UpgradeTarget {
    pub profile: String,
    pub software: Software,
    /// The profile's programs and OCI images, as a tar archive.
    pub bundle: PathBuf,
    /// Its components, which the gate asks about the cluster's flags and feature gates.
    pub programs: Option<PathBuf>,
    /// For the nodes that are added afterwards. Without it, none can be.
    pub image: Option<NodeImage>,
}

#[derive(Debug, thiserror::Error)]
#[error("the upgrade to {target} was refused, and no node was touched:\n{report}")]
pub(crate) struct GateRefusal {
    target: Minor,
    pub(crate) report: Report,
}

impl Cluster {
    pub async fn upgrade(&mut self, target: &UpgradeTarget) -> Result<()> {
        let steps = lifecycle::upgrade(&self.plan, &self.state.software, &target.software)?;
        let minor = target.software.kubernetes.minor;
        let report = self.gate(minor, target.programs.clone()).await?;
        if report.blocks() {
            return Err(GateRefusal { target: minor, report }.into());
        }
        self.progress.note(&format!("nothing blocks {minor}"));

        let nodes: Vec<Name> = self.plan.nodes().iter().map(|node| node.name.clone()).collect();
        try_join_all(nodes.iter().map(|node| self.plug_bundle(node, &target.bundle))).await?;
        self.perform(&steps, target.software.kubernetes).await?;
        try_join_all(nodes.iter().map(|node| self.unplug_bundle(node))).await?;
        (self.state.profile, self.state.software) =
            (target.profile.clone(), target.software.clone());
        if let Some(image) = &target.image {
            self.state.images.cluster = image.clone();
        }
        self.save()
    }

    /// What stands between this cluster and `target`.
    pub(crate) async fn gate(
        &self,
        target: Minor,
        target_binaries: Option<PathBuf>,
    ) -> Result<Report> {
        let (table, options) = (Table::builtin()?, GateOptions { target_binaries });
        let target = nodekiln_apicheck::Minor::new(target.major.into(), target.minor.into());
        let scan = nodekiln_apicheck::gate(self.api().await?, &table, target, &options);
        self.within("the scan for deprecated APIs", SHORT_DEADLINE, scan).await
    }

    /// A disk moves the bundle without the cost of emulating SSH's cryptography.
    async fn plug_bundle(&self, node: &Name, bundle: &Path) -> Result<()> {
        self.within(&format!("{node} to see the upgrade's disk"), SHORT_DEADLINE, async {
            self.monitor(node).await?.plug_disk(BUNDLE_DISK, bundle).await?;
            let script = format!("until [ -e {} ]; do sleep 0.2; done", bundle_device());
            self.run(node, &script).await.map(drop)
        })
        .await
    }

    async fn unplug_bundle(&self, node: &Name) -> Result<()> {
        let what = format!("{node} to release the upgrade's disk");
        let ask = async { self.monitor(node).await?.unplug_disk(BUNDLE_DISK).await };
        self.within(&what, SHORT_DEADLINE, ask).await?;
        self.until(&what, SHORT_DEADLINE, async || {
            self.monitor(node).await?.forget_disk(BUNDLE_DISK).await
        })
        .await
    }
}

pub(super) fn bundle_device() -> String {
    format!("/dev/disk/by-id/virtio-{BUNDLE_DISK}")
}
