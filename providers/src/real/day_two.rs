//! Backs a real cluster up, recovers it, renews its certificates and its token, and ends it.

use std::{collections::BTreeSet, path::Path};

use anyhow::{Result, ensure};
use nodekiln_bootstrap::step::Rotation;
use nodekiln_cluster::Backup;
use nodekiln_profiles::Name;

use super::RealCluster;

impl RealCluster<'_> {
    /// Says whether the file is encrypted.
    pub async fn back_up(&self, out: &Path) -> Result<bool> {
        self.must_exist()?;
        // An old clone may have an old token, without which the snapshot is of no use.
        self.must_be_current()?;
        self.dossier.must_be_possible(true)?;
        self.cluster.back_up(&self.blueprint.file, out).await
    }

    /// The hosts that [`Self::recover`] would wipe, and those that it cannot reach to.
    pub async fn wiped_by(&self, backup: &Backup) -> Result<(BTreeSet<Name>, BTreeSet<Name>)> {
        self.must_be_current()?;
        self.dossier.must_be_possible(false)?;
        self.check_hosts(true)?;
        let nodes = self.cluster.wiped_by(backup, Some(&self.blueprint)).await?;
        Ok(nodes.into_iter().partition(|it| {
            self.hosts().vms.is_some() || self.hosts().host(it).is_ok_and(|host| host.facts.is_ok())
        }))
    }

    pub async fn recover(&mut self, backup: &Backup) -> Result<()> {
        self.bake_bundles()?;
        self.begin().await?;
        self.provide(&[])?;
        let (wiped, machines) = (
            self.cluster.wiped_by(backup, Some(&self.blueprint)).await?,
            self.hosts().machines.borrow().clone(),
        );
        let arriving = self
            .project()
            .plan
            .nodes()
            .iter()
            .filter(|it| wiped.contains(&it.name) || !machines.contains_key(&it.name));
        self.hosts().stock_all(arriving).await?;
        self.cluster.recover(backup, Some(&self.blueprint)).await?;
        self.cluster.apply(&self.blueprint, &[]).await?;
        self.finish().await
    }

    /// A token that the file supplies must have been changed at its source.
    pub async fn rotate(&mut self, what: Rotation) -> Result<()> {
        self.must_exist()?;
        let is_resumed = self.record().state.rotating.is_some();
        self.must_be_current()?;
        self.check_hosts(false)?;
        self.dossier.must_be_possible(what != Rotation::Token && !is_resumed)?;
        ensure!(
            self.cluster.changes(&self.blueprint).await?.is_empty(),
            "the cluster differs from its file\nhint: `apply` it first"
        );
        ensure!(
            what != Rotation::Token
                || is_resumed
                || self.blueprint.file.spec.token.is_none()
                || self.dossier.must_be_possible(true).is_err(),
            "the file's `token` still gives the old one\nhint: change it at its source, and run this again"
        );
        self.cluster.check_rotation(what)?;
        // The record names a supplied token only once the servers know of the rotation.
        self.hosts().lock(&self.options.who).await?;
        self.cluster.begin_rotation(what).await?;
        self.note_goal()?;
        self.cluster.finish_rotation().await?;
        self.finish().await
    }

    /// Returns the hosts that did not answer, and so are as they were.
    pub async fn destroy(&mut self, with_data: bool) -> Result<Vec<Name>> {
        let silent =
            self.hosts().all.values().filter(|it| it.facts.is_err() && self.hosts().vms.is_none());
        let silent = Vec::from_iter(silent.map(|it| it.node.name.clone()));
        let has_anything = self.is_known || self.hosts().all.values().any(|it| it.is_ours());
        if !has_anything && (self.dossier.is_new() || !silent.is_empty()) {
            self.must_exist()?;
        }
        self.begin().await?;
        match &self.hosts().vms {
            Some(vms) => {
                let kept = vms.platform.end(with_data)?;
                let notes = kept.iter().map(|it| format!("kept a data disk: {it}"));
                notes
                    .chain(self.ipam.release(None)?)
                    .for_each(|line| self.workshop.progress.note(&line));
            }
            // A host that exists still has its address.
            None => self.hosts().uninstall_all(with_data).await?,
        }
        let serial = self.serial() + 1;
        self.keep_secrets(|dossier| dossier.end(serial))?;
        Ok(silent)
    }
}
