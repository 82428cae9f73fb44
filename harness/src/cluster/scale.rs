//! Adds nodes to a running cluster, and takes them out.

use anyhow::{Result, bail, ensure};
use nodekiln_bootstrap::{Node, operations, step::Step};
use nodekiln_profiles::{Name, read};

use super::{Cluster, State};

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
        self.resize(resized).await
    }

    /// Takes over the file, counts and images of `resized`, whose plan differs only in its nodes.
    pub(super) async fn resize(&mut self, mut resized: State) -> Result<()> {
        let plan = resized.plan(&self.keys.inputs)?;
        if plan.nodes().iter().any(|node| !self.plan.has(&node.name)) {
            self.must_boot_its_own_version()?;
        }
        // An upgrade knows how far it has come by counting steps, of which each node has some.
        if plan.nodes().len() != self.plan.nodes().len() {
            self.state.must_not_be_upgrading()?;
        }
        self.take_over(resized).await
    }

    /// As [`Self::resize`], whatever version new nodes would run.
    pub(super) async fn take_over(&mut self, mut resized: State) -> Result<()> {
        let plan = resized.plan(&self.keys.inputs)?;
        let leaving: Vec<Node> =
            self.plan.nodes().iter().filter(|node| !plan.has(&node.name)).cloned().collect();
        for node in leaving.iter().rev() {
            self.leave(node).await?;
        }
        let State { cluster_file, environment, counts, assignments, images, .. } = resized;
        self.state =
            State { cluster_file, environment, counts, assignments, images, ..self.state.clone() };
        self.plan = plan;
        self.save()?;
        self.boot().await
    }

    /// Takes a node out, and boots a new machine under its name.
    pub(crate) async fn replace(&mut self, node: &Node) -> Result<()> {
        self.must_boot_its_own_version()?;
        self.leave(node).await?;
        self.boot().await
    }

    pub(super) async fn leave(&mut self, node: &Node) -> Result<()> {
        // A run that was interrupted may have powered it off already.
        let is_off = !self.state.ports.contains_key(&node.name);
        for step in operations::leave(&self.plan, node)? {
            if !is_off || matches!(step, Step::Forget { .. }) {
                self.perform(&step, self.state.software.kubernetes).await?;
            }
        }
        Ok(())
    }

    fn must_boot_its_own_version(&self) -> Result<()> {
        self.state.must_not_be_upgrading()?;
        ensure!(
            self.state.software == self.state.images.cluster.software,
            "the cluster was upgraded in place, so it is newer than the image that new nodes boot"
        );
        Ok(())
    }
}
