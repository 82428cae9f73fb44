//! Machines that join as soon as they boot, if the cluster lets them.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Context, Result, ensure};
use nodekiln_bootstrap::Node;
use nodekiln_profiles::{Distribution, Name, Role};

use super::{Memory, World, world::Machine};
use crate::{
    Machines, Power, Record,
    fault::{Fault, Log},
};

impl Machines for Memory {
    async fn list(&self) -> Result<BTreeMap<Name, Power>> {
        let power = |it: &Machine| if it.has_power { Power::On } else { Power::Off };
        self.read(|world| {
            Ok(world.parts.machines.iter().map(|(name, it)| (name.clone(), power(it))).collect())
        })
        .await
    }

    /// An image's command line is its version.
    async fn create(&self, node: &Node, record: &Record) -> Result<()> {
        self.change(|world| {
            if let Some(machine) = world
                .parts
                .machines
                .get_mut(&node.name)
                .filter(|_| record.state.foreign.contains(&node.name))
            {
                machine.settings = settings(record, node);
                return world.restart(&node.name);
            }
            ensure!(!world.parts.machines.contains_key(&node.name), "{} exists already", node.name);
            let version = record.image(node)?.cmdline.parse()?;
            let machine = Machine {
                role: node.role,
                image: version,
                cpus: node.cpus,
                version,
                backup: None,
                bundle: None,
                has_power: true,
                has_joined: false,
                is_stopped: false,
                settings: settings(record, node),
                has_new_certificates: false,
                awaits_snapshot: record.plan.restores && node == record.plan.first_server(),
            };
            world.parts.machines.insert(node.name.clone(), machine);
            world.try_to_join(&node.name);
            Ok(())
        })
        .await
    }

    async fn power_on(&self, node: &Node) -> Result<()> {
        self.change(|world| {
            let machine = world.parts.machines.get_mut(&node.name).context("no such machine")?;
            ensure!(!machine.has_power, "{} has power already", node.name);
            (machine.has_power, world.dead) = (true, None);
            Ok(())
        })
        .await
    }

    async fn delete(&self, node: &Name) -> Result<()> {
        self.change(|world| {
            if world.is_doomed {
                world.parts.etcd.remove(node);
            } else if world.parts.machines.get(node).is_some_and(|it| it.has_power) {
                let is_cordoned = world.parts.nodes.get(node).is_none_or(|it| *it);
                let is_empty = world.pods.values().all(|(on, _)| on != node);
                assert!(is_cordoned && is_empty, "{node} was deleted before it was drained");
                assert!(!world.parts.etcd.contains(node), "{node} was deleted as a member of etcd");
            }
            world.parts.machines.remove(node);
            world.dead.take_if(|dead| dead == node);
            Ok(())
        })
        .await
    }

    /// Not counted as a call, since its number follows the clock.
    async fn check(&self) -> Result<()> {
        let mut world = self.world();
        world.is_death_fresh = false;
        world
            .dead
            .iter()
            .try_for_each(|it| Err(Fault::fatal(it, Log::Console, format!("{it} has died"))))
    }

    fn replaces(&self) -> bool {
        self.world().replaces
    }

    fn is_outdated(&self, node: &Node, record: &Record) -> bool {
        let (world, image) = (self.world(), &record.next_image(&node.pool).unwrap().cmdline);
        world.replaces
            && world
                .parts
                .machines
                .get(&node.name)
                .is_some_and(|it| it.cpus != node.cpus || it.image != image.parse().unwrap())
    }

    async fn sleep(&self, time: Duration) {
        self.pause(time).await;
    }
}

/// All that the tests change.
pub(super) fn settings(record: &Record, node: &Node) -> bool {
    record.plan.spec().files_of(&node.pool).into_iter().next().is_some()
}

impl World {
    /// Returns the state of the unit that joins.
    pub(super) fn try_to_join(&mut self, node: &Name) -> &'static str {
        let plan = &self.record().plan;
        let founds = !plan.founded && plan.first_server().name == *node;
        let secret = (plan.distribution != Distribution::Kubeadm)
            .then(|| format!("{node}.node-password.{}", plan.distribution));
        let machine = &self.parts.machines[node];
        if machine.has_joined {
            return "active";
        }
        if machine.awaits_snapshot {
            return "activating";
        }
        if self.parts.etcd.contains(node)
            || secret.as_ref().is_some_and(|it| self.parts.secrets.contains(it))
        {
            return "failed";
        }
        assert!(!founds || self.parts.etcd.is_empty(), "{node} founded a second cluster");
        if !founds && !self.has_quorum() {
            return "activating";
        }
        self.parts.etcd.extend((machine.role == Role::Server).then(|| node.clone()));
        self.parts.secrets.extend(secret);
        self.parts.nodes.entry(node.clone()).or_default();
        self.parts.machines.get_mut(node).unwrap().has_joined = true;
        "active"
    }
}
