//! Brings a running cluster into line with its file.

use anyhow::Result;
use nodekiln_bootstrap::{Contents, Node, Plan};
use nodekiln_profiles::{
    ClusterFile, Name,
    cluster::{ByPool, Inputs},
};

use super::{Blueprint, Cluster, Founding, State};

/// What `up` would do to a running cluster.
#[derive(Debug)]
pub struct Change {
    pub differences: Vec<String>,
    /// False if more differs than which nodes there are.
    pub in_place: bool,
    /// Whether it would take back a `scale`.
    pub undoes_scale: bool,
}

impl Cluster {
    pub fn change_to(&self, blueprint: &Blueprint) -> Result<Change> {
        let plan = self.state_for(blueprint).plan(&blueprint.inputs)?;
        let mut differences = plan.differences_from(&self.plan);
        let (now, wanted) = (&self.state, &blueprint.images);
        let keeps_image = |node: &Node| {
            now.images.of(&node.pool).image.sha256 == wanted.of(&node.pool).image.sha256
        };
        let mut staying = self.plan.nodes().iter().filter(|node| plan.has(&node.name));
        if now.software != wanted.cluster.software || !staying.all(keeps_image) {
            differences.push(format!("~ image: {} to {}", now.profile, wanted.cluster.profile));
        }
        let others = [
            ("add-ons' content", self.keys.addons != blueprint.addons),
            ("secrets or certificates", self.keys.inputs != blueprint.inputs),
            ("servers: none would stay", !self.plan.servers().any(|it| plan.has(&it.name))),
        ];
        differences.extend(others.iter().filter(|it| it.1).map(|(what, _)| format!("~ {what}")));
        let size = |pool: &Name| plan.nodes().iter().filter(|node| node.pool == *pool).count();
        Ok(Change {
            in_place: differences.iter().all(|line| !line.starts_with('~')),
            undoes_scale: now.counts.iter().any(|(pool, count)| size(pool) != usize::from(*count)),
            differences,
        })
    }

    /// The nodes and settings that `file` would change, with the addresses that nodes have now.
    pub fn differences_from_file(
        &self,
        file: &ClusterFile,
        images: &ByPool<Contents>,
        inputs: &Inputs,
    ) -> Result<Vec<String>> {
        let plan = Plan::new(file, images, inputs, &mut self.state.assignments.clone())?;
        Ok(plan.differences_from(&self.plan))
    }

    /// Carries out a [`Change`] that can be made in place. A node that has stopped boots again.
    pub async fn converge(&mut self, blueprint: Blueprint) -> Result<()> {
        for node in self.plan.nodes().to_vec() {
            if self.state.ports.contains_key(&node.name) && self.monitor(&node.name).await.is_err()
            {
                self.cut_power(&node.name).await?;
            }
        }
        for node in self.plan.nodes().to_vec() {
            if self.state.dark.contains(&node.name) {
                self.restore_power(&node).await?;
            }
        }
        let state = self.state_for(&blueprint);
        (self.keys.inputs, self.keys.addons) = (blueprint.inputs, blueprint.addons);
        self.resize(state).await
    }

    fn state_for(&self, blueprint: &Blueprint) -> State {
        let State { cluster_file, environment, counts, images, .. } =
            blueprint.state(self.state.accelerator);
        State {
            cluster_file,
            environment,
            counts,
            images,
            servers_only: None,
            ..self.state.clone()
        }
    }
}
