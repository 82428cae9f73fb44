//! Upgrades a cluster in place, once the deprecated-API gate lets it.

use std::{
    io::Write,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::Result;
use futures_util::future::try_join_all;
use nodekiln_apicheck::{GateOptions, Report, Table};
use nodekiln_bootstrap::{
    Software,
    lifecycle::{self, BUNDLE_VARIABLE, UpgradeStep},
};
use nodekiln_profiles::{Minor, Name};

use super::{Cluster, health::check_node};
use crate::{
    api,
    fault::{Fault, Log},
    files,
};

/// The id of the disk on which a node sees the bundle.
const BUNDLE_DISK: &str = "nodekiln-bundle";

const SHORT_DEADLINE: Duration = Duration::from_secs(120);
/// kubeadm allows each of four static pods five minutes, and takes a fraction of that.
const SCRIPT_DEADLINE: Duration = Duration::from_secs(900);

/// What an in-place upgrade needs of the profile that it leads to.
#[derive(Debug, Clone)]
pub struct UpgradeTarget {
    pub profile: String,
    pub software: Software,
    /// The profile's programs and OCI images, as a tar archive.
    pub bundle: PathBuf,
}

#[derive(Debug, thiserror::Error)]
#[error("the upgrade to {target} was refused, and no node was touched:\n{report}")]
pub(crate) struct GateRefusal {
    target: Minor,
    pub(crate) report: Report,
}

impl Cluster {
    pub(crate) async fn upgrade(&mut self, target: &UpgradeTarget) -> Result<()> {
        let steps = lifecycle::upgrade(&self.plan, &self.state.software, &target.software)?;
        let minor = target.software.kubernetes.minor;
        let report = self.gate(minor).await?;
        if report.blocks() {
            return Err(GateRefusal { target: minor, report }.into());
        }
        self.progress.note(&format!("nothing blocks {minor}"));

        let nodes = || self.plan.nodes().iter().map(|node| &node.name);
        try_join_all(nodes().map(|node| self.plug_bundle(node, &target.bundle))).await?;
        for step in &steps {
            self.upgrade_step(step, &target.software).await?;
        }
        try_join_all(nodes().map(|node| self.unplug_bundle(node))).await?;
        self.state.software = target.software.clone();
        self.save()
    }

    /// What stands between this cluster and `target`.
    pub(crate) async fn gate(&self, target: Minor) -> Result<Report> {
        let (table, options) = (Table::builtin()?, GateOptions::default());
        let target = nodekiln_apicheck::Minor::new(target.major.into(), target.minor.into());
        let scan = nodekiln_apicheck::gate(self.api().await?, &table, target, &options);
        self.within("the scan for deprecated APIs", SHORT_DEADLINE, scan).await
    }

    async fn upgrade_step(&self, step: &UpgradeStep, target: &Software) -> Result<()> {
        match step {
            UpgradeStep::Run { what, scripts } => {
                let runs = scripts.iter().map(|(node, script)| self.run_script(what, node, script));
                try_join_all(runs).await.map(drop)
            }
            UpgradeStep::Drain(node) => {
                self.drain(node).await?;
                self.progress.note(&format!("{node} is drained"));
                Ok(())
            }
            UpgradeStep::Uncordon(node) => self.set_schedulable(node, true).await,
            UpgradeStep::AwaitHealth => self.await_health().await,
            UpgradeStep::AwaitKubelet(node) => self.await_kubelet(node, target).await,
        }
    }

    async fn run_script(&self, what: &str, node: &Name, script: &str) -> Result<()> {
        let script = format!("{BUNDLE_VARIABLE}={}\n{script}", bundle_device());
        let run = self.try_run(node, &script);
        let output = self.within(&format!("{node} to {what}"), SCRIPT_DEADLINE, run).await?;
        let log = self.log(node, Log::Upgrade);
        let mut log = fs_err::File::options().create(true).append(true).open(log)?;
        write!(log, "== {what}\n{}", output.text)?;
        if !output.succeeded {
            let cause = format!("{node} failed to {what}: {}", files::tail(&output.text, 1));
            return Err(Fault::fatal(node, Log::Upgrade, cause));
        }
        self.progress.note(&format!("{node}: {what}: done"));
        Ok(())
    }

    async fn await_kubelet(&self, name: &Name, target: &Software) -> Result<()> {
        let wanted = target.kubernetes.to_string();
        self.until(&format!("{name} to run {wanted}"), SHORT_DEADLINE, async || {
            let nodes = api::nodes(self.api().await?).await?;
            let reported = api::kubelet_version(check_node(name, &nodes)?);
            if reported == wanted {
                return Ok(());
            }
            Err(Fault::pending(name, Log::Journal, format!("its kubelet reports {reported}")))
        })
        .await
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

fn bundle_device() -> String {
    format!("/dev/disk/by-id/virtio-{BUNDLE_DISK}")
}
