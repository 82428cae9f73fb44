//! Runs the steps of any operation, and records how far it has come.

use std::collections::BTreeSet;

use anyhow::{Error, Result, bail};
use futures_util::future::try_join_all;
use nodekiln_bootstrap::{
    operations::Standing,
    step::{Mark, Step},
};
use nodekiln_profiles::Name;
use nodekiln_project::UpgradeTarget;

use super::{Cluster, scripts::Bundle};
use crate::{Record, Site, State, Upgrading, fault::Fault};

/// What an operation's steps refer to.
#[derive(Clone, Copy)]
pub(super) enum Goal<'a> {
    None,
    /// The cluster with another file, other counts or other images.
    Shape(&'a Record),
    Upgrade(&'a UpgradeTarget, &'a Upgrading),
}

/// What one run knows, and the next does without.
#[derive(Default)]
struct Run {
    bundle: Bundle,
    /// The nodes that were changed since the last health check.
    touched: BTreeSet<Name>,
}

impl<S: Site> Cluster<S> {
    pub(super) async fn standing(&self) -> Result<Standing> {
        let State { joining, leaving, .. } = &self.record.state;
        let machines = self.site.list().await?.into_keys().collect();
        Ok(Standing { machines, joining: joining.clone(), leaving: leaving.clone() })
    }

    pub(super) async fn execute(&mut self, steps: &[Step], goal: Goal<'_>) -> Result<()> {
        self.refuse_unmanaged_pods(steps).await?;
        let mut run = Run::default();
        for step in steps {
            if let Err(error) = self.perform(step, goal, &mut run).await {
                // The step's own failure is the one to report.
                self.withdraw(run.bundle.keys()).await.ok();
                return Err(self.with_any_death(error).await);
            }
        }
        Ok(())
    }

    /// A step on one node may fail only because another has died.
    async fn with_any_death(&self, error: Error) -> Error {
        let node = |error: &Error| error.downcast_ref::<Fault>().map(|fault| fault.node.clone());
        match self.site.check().await {
            Err(death) if node(&death) != node(&error) => death.context(format!("{error:#}")),
            _ => error,
        }
    }

    async fn perform(&mut self, step: &Step, goal: Goal<'_>, run: &mut Run) -> Result<()> {
        match step {
            Step::Run { what, scripts } => {
                self.site.check().await?;
                self.run_jobs(what, scripts, &run.bundle).await?;
                run.touched.extend(scripts.iter().map(|(node, _)| node.clone()));
            }
            Step::Ask { what, node, script } => {
                self.run_jobs(what, &[(node.clone(), script.clone())], &run.bundle).await?;
            }
            Step::OfferBundle => {
                let nodes = self.plan().nodes().iter().map(|node| &node.name);
                run.bundle = self.offer(nodes, &goal.target()?.bundle).await?;
            }
            Step::WithdrawBundle => {
                run.bundle.clear();
                self.withdraw(self.plan().nodes().iter().map(|node| &node.name)).await?;
            }
            Step::Create(name) => {
                let (node, record) = (self.node(name)?, &self.record);
                self.site.create(node, record.image(node), &record.payload(node)?).await?;
            }
            Step::PowerOn(name) => self.site.power_on(self.node(name)?).await?,
            Step::PowerOff(name) => {
                self.site.delete(name).await?;
                self.record.state.booted.remove(name);
                self.record.state.joining.remove(name);
            }
            Step::AwaitBoots(nodes) => {
                try_join_all(nodes.iter().map(|node| self.await_boot(node))).await?;
            }
            Step::AwaitJoins(nodes) => {
                try_join_all(nodes.iter().map(|node| self.await_join(node))).await?;
                run.touched.extend(nodes.iter().cloned());
            }
            Step::AwaitServers(servers) => self.await_servers(servers).await?,
            Step::AwaitKubelet(node) => {
                self.await_version(node, goal.target()?.software.kubernetes).await?;
            }
            Step::AwaitHealth => {
                let touched = std::mem::take(&mut run.touched);
                self.await_health_probing(|node| touched.contains(node)).await?;
            }
            Step::Drain(node) => self.drain(node).await?,
            Step::Uncordon(node) => self.set_schedulable(node, true).await?,
            Step::Forget { node, secret } => self.forget(node, secret.as_deref()).await?,
            Step::Record(mark) => {
                self.note(mark, goal)?;
                self.site.save(&self.record).await?;
            }
        }
        Ok(())
    }

    fn note(&mut self, mark: &Mark, goal: Goal<'_>) -> Result<()> {
        let Record { state, keys, plan } = &mut self.record;
        match (mark, goal) {
            (Mark::Joining(name), _) => {
                keys.secrets.cover(plan, &keys.inputs)?;
                let image = state.images.of(&plan.node(name)?.pool);
                state.booted.insert(name.clone(), image.image.clone());
                state.joining.insert(name.clone());
            }
            (Mark::Joined, _) => {
                state.joining.clear();
                (state.assignments.founded, plan.founded) = (true, true);
            }
            (Mark::Leaving(leaving), _) => state.leaving.clone_from(leaving),
            (Mark::Adopted, Goal::Shape(wanted)) => {
                let State {
                    cluster_file,
                    extended,
                    environment,
                    servers_only,
                    counts,
                    assignments,
                    images,
                    ..
                } = wanted.state.clone();
                (state.cluster_file, state.environment) = (cluster_file, environment);
                state.extended = extended;
                (state.servers_only, state.counts) = (servers_only, counts);
                (state.assignments, state.images) = (assignments, images);
                (*keys, *plan) = (wanted.keys.clone(), wanted.plan.clone());
                state.joining.retain(|node| plan.has(node));
                state.booted.retain(|node, _| plan.has(node));
            }
            (Mark::Adopted, _) => {}
            (Mark::Sized { pool, size }, _) => {
                // A count that is the file's own would look like a `scale` to `up`.
                state.counts.remove(pool);
                let as_filed = state.clone().plan(&keys.inputs)?;
                if as_filed.nodes().iter().filter(|it| it.pool == *pool).count()
                    != usize::from(*size)
                {
                    state.counts.insert(pool.clone(), *size);
                }
                *plan = state.plan(&keys.inputs)?;
            }
            (Mark::Upgrading(steps_done), _) => {
                let Goal::Upgrade(_, upgrading) = goal else { bail!(NO_TARGET) };
                state.upgrading = Some(Upgrading { steps_done: *steps_done, ..upgrading.clone() });
            }
            (Mark::NewImage | Mark::Upgraded, _) => {
                let target = goal.target()?;
                if let Some(image) = &target.image {
                    state.images.cluster = image.clone();
                }
                if *mark == Mark::Upgraded {
                    (state.profile, state.software) =
                        (target.profile.clone(), target.software.clone());
                    state.upgrading = None;
                    *plan = state.plan(&keys.inputs)?;
                }
            }
            (Mark::RollingBack(steps_done), _) => {
                state.upgrading.iter_mut().for_each(|it| it.rolling_back = Some(*steps_done));
            }
            (Mark::RolledBack, _) => state.upgrading = None,
        }
        Ok(())
    }
}

const NO_TARGET: &str = "this step belongs to an upgrade";

impl<'a> Goal<'a> {
    fn target(self) -> Result<&'a UpgradeTarget> {
        match self {
            Self::Upgrade(target, _) => Ok(target),
            _ => bail!(NO_TARGET),
        }
    }
}
