//! Upgrades a cluster by replacing each node with one that boots the new image.
//!
//! A pool gains a spare node, its own nodes leave and return one by one, and the spare leaves. So
//! it never has fewer nodes than it should, and they keep their names, addresses and data disks.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use nodekiln_bootstrap::{Node, operations};
use nodekiln_profiles::{Name, Role};

use super::{Cluster, UpgradeTarget, state::Upgrading};

impl Cluster {
    /// Replaces the servers, and unless `last` says to stop there, the agents. A later call goes on
    /// from wherever this one ended.
    pub async fn upgrade_by_replacing(&mut self, target: &UpgradeTarget, last: Role) -> Result<()> {
        let image = target.image.clone().context("the new image has not been baked")?;
        let steps = operations::replacement(&self.plan, &self.state.software, &target.software)?;
        let mut sizes = BTreeMap::new();
        for node in self.plan.nodes() {
            *sizes.entry(node.pool.clone()).or_default() += 1;
        }
        let upgrading = self.begin(target, Some(sizes)).await?;
        self.advance(target, &upgrading, &steps.before).await?;
        self.state.images.cluster = image;

        let Upgrading { replacing, .. } = upgrading;
        let nodes = self.plan.nodes().to_vec();
        for pool in nodes.chunk_by(|a, b| a.pool == b.pool).filter(|pool| pool[0].role <= last) {
            let size = replacing.as_ref().and_then(|sizes| sizes.get(&pool[0].pool));
            self.replace_pool(pool, *size.context("a pool was added during the upgrade")?).await?;
        }
        if last == Role::Server {
            return Ok(());
        }
        for step in &steps.after {
            self.perform(step, target.software.kubernetes).await?;
        }
        self.arrive_at(target)
    }

    async fn replace_pool(&mut self, nodes: &[Node], size: u16) -> Result<()> {
        self.await_joins().await?;
        let (pool, new) = (&nodes[0].pool, self.state.images.cluster.image.sha256);
        let is_old =
            |node: &&Node| self.state.booted.get(&node.name).is_none_or(|it| it.sha256 != new);
        let old = Vec::from_iter(nodes.iter().take(size.into()).filter(is_old));
        if !old.is_empty() && nodes.len() == usize::from(size) {
            self.set_size(pool, size.saturating_add(1)).await?;
        }
        for node in old {
            self.leave(node).await?;
            self.boot().await?;
            self.await_health().await?;
        }
        self.set_size(pool, size).await
    }

    async fn set_size(&mut self, pool: &Name, size: u16) -> Result<()> {
        let mut resized = self.state.clone();
        resized.counts.insert(pool.clone(), size);
        // Otherwise `up` would take it for a `scale`.
        let mut as_filed = self.state.clone();
        as_filed.counts.remove(pool);
        let plan = as_filed.plan(&self.keys.inputs)?;
        if plan.nodes().iter().filter(|node| node.pool == *pool).count() == usize::from(size) {
            resized.counts.remove(pool);
        }
        self.take_over(resized).await?;
        self.await_health().await
    }
}
