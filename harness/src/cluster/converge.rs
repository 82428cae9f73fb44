//! Brings a running cluster into line with its file.

use anyhow::Result;
use nodekiln_bootstrap::Node;
use nodekiln_profiles::Name;

use super::{Blueprint, Cluster, State};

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
        let size = |pool: &Name| plan.nodes().iter().filter(|node| node.pool == *pool).count();
        Ok(Change {
            in_place: differences.iter().all(|line| !line.starts_with('~')),
            undoes_scale: now.counts.iter().any(|(pool, count)| size(pool) != usize::from(*count)),
            differences,
        })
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
