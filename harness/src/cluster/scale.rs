//! Adds nodes to a running cluster, and takes them out.

use anyhow::{Result, bail, ensure};
use nodekiln_bootstrap::{Node, lifecycle};
use nodekiln_profiles::{Name, read};

use super::Cluster;

impl Cluster {
    /// Sets a pool's size. Its last nodes leave, or new ones boot and join.
    pub async fn scale(&mut self, pool: &Name, count: u16) -> Result<()> {
        let file = self.state.file()?;
        if !file.spec.pools.contains_key(pool) {
            let known: Vec<&str> = file.spec.pools.keys().map(Name::as_str).collect();
            bail!("there is no pool `{pool}`\nhint: {}", read::suggestion(pool.as_str(), &known));
        }
        let mut resized = self.state.clone();
        resized.counts.insert(pool.clone(), count);
        let plan = resized.plan(&self.keys.inputs)?;

        let stays = |node: &&Node| plan.nodes().iter().any(|planned| planned.name == node.name);
        let leaving: Vec<Node> =
            self.plan.nodes().iter().filter(|node| !stays(node)).cloned().collect();
        if leaving.is_empty() {
            self.must_boot_its_own_version()?;
        }
        for node in leaving.iter().rev() {
            self.leave(node).await?;
        }
        (self.state.counts, self.state.assignments, self.plan) =
            (resized.counts, resized.assignments, plan);
        self.save()?;
        self.boot().await
    }

    /// Takes a node out, and boots a new machine under its name.
    pub(crate) async fn replace(&mut self, node: &Node) -> Result<()> {
        self.must_boot_its_own_version()?;
        self.leave(node).await?;
        self.boot().await
    }

    async fn leave(&mut self, node: &Node) -> Result<()> {
        ensure!(
            node.name != self.plan.first_server().name,
            "{} cannot leave, since this host reaches the API through it",
            node.name
        );
        self.perform(&lifecycle::leave(&self.plan, node)?, self.state.software.kubernetes).await
    }

    fn must_boot_its_own_version(&self) -> Result<()> {
        ensure!(
            self.state.software == self.state.images.cluster.software,
            "the cluster was upgraded in place, so it is newer than the image that new nodes boot"
        );
        Ok(())
    }
}
