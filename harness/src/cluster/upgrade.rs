//! Upgrades a cluster in place, once the deprecated-API gate lets it, and takes that back.

use std::{collections::BTreeMap, path::PathBuf};

use anyhow::{Context, Result, ensure};
use futures_util::future::try_join_all;
use nodekiln_apicheck::{GateOptions, Report, Table};
use nodekiln_bootstrap::{
    Software, operations,
    step::{Reach, Step},
};
use nodekiln_profiles::{Minor, Name};

use super::{Cluster, UpgradeTarget, state::Upgrading, steps::SHORT_DEADLINE};

#[derive(Debug, thiserror::Error)]
#[error("the upgrade to {target} was refused, and no node was touched:\n{report}")]
pub(crate) struct GateRefusal {
    target: Minor,
    pub(crate) report: Report,
}

impl Cluster {
    /// One that was interrupted goes on from the step that it had reached.
    pub async fn upgrade(&mut self, target: &UpgradeTarget) -> Result<()> {
        let steps = operations::upgrade(&self.plan, &self.state.software, &target.software)?;
        let upgrading = self.begin(target, None).await?;
        self.advance(target, &upgrading, &steps).await?;
        self.arrive_at(target)
    }

    /// Takes an unfinished upgrade back to the backup that it began with.
    pub async fn roll_back(&mut self) -> Result<()> {
        let upgrading = self.state.upgrading.as_ref().context(
            "no upgrade is under way, and one that has finished cannot be rolled back\n\
             hint: `nodekiln restore` goes back to a checkpoint",
        )?;
        ensure!(
            upgrading.replacing.is_none(),
            "nodes are being replaced, which cannot be rolled back\nhint: run that upgrade again"
        );
        for step in operations::rollback(&self.plan, &self.state.software, &upgrading.software)? {
            self.perform(&step, self.state.software.kubernetes).await?;
        }
        self.state.upgrading = None;
        self.client.take();
        self.save()
    }

    /// Refuses software that cannot run what this cluster has. An upgrade under way may always go on.
    pub fn check_target(&self, to: &Software) -> Result<()> {
        if self.state.upgrading.is_some() {
            return Ok(());
        }
        operations::check_target(self.plan.spec(), &self.state.software, to, Reach::Sealed)
    }

    /// The upgrade that is under way, or else, if the gate lets it, a new one.
    pub(super) async fn begin(
        &self,
        target: &UpgradeTarget,
        replacing: Option<BTreeMap<Name, u16>>,
    ) -> Result<Upgrading> {
        let Some(begun) = self.state.upgrading.clone() else {
            self.check_target(&target.software)?;
            self.pass_gate(target).await?;
            let (profile, software) = (target.profile.clone(), target.software.clone());
            return Ok(Upgrading { profile, software, steps_done: 0, replacing });
        };
        ensure!(
            begun.software == target.software && begun.replacing.is_some() == replacing.is_some(),
            "an upgrade to {0} is under way\nhint: finish it with `--to {0}{1}`",
            begun.profile,
            if begun.replacing.is_some() { " --replace" } else { "" },
        );
        self.progress.note(&format!("going on with the upgrade to {}", begun.profile));
        Ok(begun)
    }

    /// Performs those of `steps` that are left, with the bundle in reach, and records each.
    pub(super) async fn advance(
        &mut self,
        target: &UpgradeTarget,
        upgrading: &Upgrading,
        steps: &[Step],
    ) -> Result<()> {
        if upgrading.steps_done >= steps.len() {
            return Ok(());
        }
        let nodes: Vec<Name> = self.plan.nodes().iter().map(|node| node.name.clone()).collect();
        try_join_all(nodes.iter().map(|node| self.plug_bundle(node, &target.bundle))).await?;
        let performed = async {
            for (index, step) in steps.iter().enumerate().skip(upgrading.steps_done) {
                self.perform(step, target.software.kubernetes).await?;
                self.state.upgrading =
                    Some(Upgrading { steps_done: index + 1, ..upgrading.clone() });
                self.save()?;
            }
            Ok(())
        };
        let performed = performed.await;
        performed
            .and(try_join_all(nodes.iter().map(|node| self.unplug_bundle(node))).await.map(drop))
    }

    pub(super) fn arrive_at(&mut self, target: &UpgradeTarget) -> Result<()> {
        self.state.upgrading = None;
        (self.state.profile, self.state.software) =
            (target.profile.clone(), target.software.clone());
        if let Some(image) = &target.image {
            self.state.images.cluster = image.clone();
        }
        self.save()
    }

    async fn pass_gate(&self, target: &UpgradeTarget) -> Result<()> {
        let minor = target.software.kubernetes.minor;
        let report = self.gate(minor, target.programs.clone()).await?;
        if report.blocks() {
            return Err(GateRefusal { target: minor, report }.into());
        }
        self.progress.note(&format!("nothing blocks {minor}"));
        Ok(())
    }

    /// What stands between this cluster and `target`.
    pub(crate) async fn gate(
        &self,
        target: Minor,
        target_binaries: Option<PathBuf>,
    ) -> Result<Report> {
        let (table, options) = (Table::builtin()?, GateOptions { target_binaries });
        let scan = nodekiln_apicheck::gate(self.api().await?, &table, target, &options);
        self.within("the scan for deprecated APIs", SHORT_DEADLINE, scan).await
    }
}
