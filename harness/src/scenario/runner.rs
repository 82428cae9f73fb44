//! Runs scenarios in turn, keeps the evidence, and clears up.

use std::{path::PathBuf, pin::Pin, sync::Arc, time::Instant};

use anyhow::{Result, anyhow};
use nodekiln_bootstrap::{Assignments, Contents, Plan};
use nodekiln_images::Progress;
use nodekiln_profiles::{ClusterFile, cluster::ByPool};

use super::{
    Scenario, Snapshots,
    file::{self, Step},
    snapshot::Mismatch,
    steps::{self, Story},
};
use crate::{
    Accelerator, Blueprint, Home, UpgradeTarget, files,
    report::{self, Failure, Outcome, Report, ScenarioReport, StepReport},
};

/// The fixed inputs of a run.
pub struct Runner {
    pub home: Home,
    pub blueprint: Blueprint,
    /// Without one, scenarios that upgrade are skipped.
    pub upgrade_to: Option<UpgradeTarget>,
    pub accelerator: Accelerator,
    pub snapshots: Snapshots,
    pub evidence: PathBuf,
    /// Leaves the cluster running if the run fails.
    pub keep: bool,
    pub progress: Arc<dyn Progress>,
}

/// The cluster as it is when `scenarios` have grown it, to size the host by.
pub fn largest_plan(
    file: &ClusterFile,
    images: &ByPool<Contents>,
    scenarios: &[Scenario],
) -> Result<Plan> {
    let expand = |file: &ClusterFile| {
        Plan::new(file, images, &Default::default(), &mut Assignments::default())
    };
    let mut file = file.clone();
    let mut plan = expand(&file)?;
    for step in scenarios.iter().flat_map(|scenario| &scenario.steps) {
        if let Some((name, count)) = steps::grown_pool(&plan, step) {
            if let Some(pool) = file.spec.pools.get_mut(&name) {
                pool.get_mut().count = Some(count);
            }
            plan = expand(&file)?;
        }
    }
    Ok(plan)
}

impl Runner {
    /// When `interrupt` resolves, the step under way fails and the run ends as after any failure.
    pub async fn run(
        &self,
        scenarios: Vec<Scenario>,
        mut interrupt: Pin<&mut dyn Future<Output = ()>>,
    ) -> Result<Report> {
        let mut report = Report {
            profile: self.blueprint.images.cluster.profile.clone(),
            upgrade_to: self.upgrade_to.as_ref().map(|target| target.profile.clone()),
            accelerator: self.accelerator,
            evidence: self.evidence.clone(),
            scenarios: Vec::new(),
            kept: None,
        };
        let mut story = Story::default();
        let mut broken_by = None;
        let runnable = |scenario: &Scenario| self.obstacle(scenario).is_none();
        for scenario in file::keep_needed(scenarios, runnable) {
            let suffix = if scenario.requested { "" } else { " (set-up)" };
            let name = format!("{}{suffix}", scenario.name);
            let skipped = match &broken_by {
                Some(failed) => Some(format!("{failed} failed")),
                None => self.obstacle(&scenario),
            };
            let mut steps = Vec::new();
            for step in scenario.steps.iter().filter(|_| skipped.is_none()) {
                if matches!(step, Step::Snapshot { .. }) && !scenario.requested {
                    continue;
                }
                self.progress.activity(&format!("{name}: {step}"));
                let (done, can_go_on) = self.step(&mut story, step, interrupt.as_mut()).await;
                self.progress.note(&format!("{name}: {done}"));
                steps.push(done);
                if !can_go_on {
                    broken_by = Some(name.clone());
                    break;
                }
            }
            report.scenarios.push(ScenarioReport { name, skipped, steps });
            self.save(&report)?;
        }

        if let Some(cluster) = story.cluster {
            if broken_by.is_none() {
                cluster.collect_evidence().await?;
            }
            if self.keep && !report.passed() {
                cluster.detach().await?;
                report.kept = Some(cluster.plan().name.clone());
            } else {
                cluster.destroy().await?;
            }
        }
        self.save(&report)?;
        Ok(report)
    }

    /// Why the scenario cannot run with these images.
    fn obstacle(&self, scenario: &Scenario) -> Option<String> {
        let images = &self.blueprint.images;
        let profile = &images.cluster.profile;
        if scenario.needs_gpu() && images.iter().all(|image| image.software.gpu.is_none()) {
            return Some(format!(
                "{profile} has no GPU driver; name a profile that has with --profile"
            ));
        }
        match images.pools.keys().next() {
            _ if !scenario.upgrades() => None,
            Some(pool) => Some(format!("the pool `{pool}` has an image of its own")),
            None if self.upgrade_to.is_some() => None,
            None => {
                Some(format!("no built-in profile follows {profile}; name one with --upgrade-to"))
            }
        }
    }

    /// Also says whether the cluster is still fit for the next step.
    async fn step(
        &self,
        story: &mut Story,
        step: &Step,
        interrupt: Pin<&mut dyn Future<Output = ()>>,
    ) -> (StepReport, bool) {
        let started = Instant::now();
        let (result, interrupted) = tokio::select! {
            result = story.perform(self, step) => (result, false),
            () = interrupt => (Err(anyhow!("interrupted")), true),
        };
        let time = started.elapsed();
        let (outcome, can_go_on) = match result {
            Ok(outcome) => (outcome, true),
            Err(error) => match error.downcast::<Mismatch>() {
                Ok(mismatch) => (Outcome::Failed(mismatch.into()), true),
                Err(error) => match story.cluster.as_ref().filter(|_| !interrupted) {
                    Some(cluster) => (Outcome::Failed(cluster.explain(&error).await), false),
                    None => (Outcome::Failed(Failure::bare(&error)), false),
                },
            },
        };
        (StepReport { name: step.to_string(), time, outcome }, can_go_on)
    }

    fn save(&self, report: &Report) -> Result<()> {
        files::save_json(&self.evidence.join("report.json"), report::FORMAT, report)?;
        files::write(&self.evidence.join("report.txt"), format!("{report}\n"))?;
        files::write(&self.evidence.join("junit.xml"), report.junit()?)
    }
}
