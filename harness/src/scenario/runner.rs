//! Runs scenarios in turn, keeps the evidence, and clears up.

use std::{path::PathBuf, pin::Pin, sync::Arc, time::Instant};

use anyhow::{Result, anyhow};
use nodekiln_bootstrap::{Assignments, Plan};
use nodekiln_images::Progress;
use nodekiln_profiles::ClusterFile;

use super::{
    Scenario, Snapshots,
    file::{self, Step},
    snapshot::Mismatch,
    steps::{self, Story},
};
use crate::{
    Accelerator, Home, NodeImage, UpgradeTarget,
    fault::Fault,
    files,
    report::{self, Failure, Outcome, Report, ScenarioReport, StepReport},
};

const TAIL_LINES: usize = 15;

/// The fixed inputs of a run.
pub struct Runner {
    pub home: Home,
    pub cluster_file: ClusterFile,
    pub image: NodeImage,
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
pub fn largest_plan(file: &ClusterFile, scenarios: &[Scenario]) -> Result<Plan> {
    let mut file = file.clone();
    let mut plan = Plan::new(&file, &mut Assignments::default())?;
    for step in scenarios.iter().flat_map(|scenario| &scenario.steps) {
        if let Step::Scale { add } = step {
            let (name, count) = steps::grown_pool(&plan, *add);
            if let Some(pool) = file.spec.pools.get_mut(&name) {
                pool.get_mut().count = count;
            }
            plan = Plan::new(&file, &mut Assignments::default())?;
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
            profile: self.image.profile.clone(),
            upgrade_to: self.upgrade_to.as_ref().map(|target| target.profile.clone()),
            accelerator: self.accelerator,
            evidence: self.evidence.clone(),
            scenarios: Vec::new(),
            kept: None,
        };
        let mut story = Story::default();
        let mut broken_by = None;
        let runnable = |scenario: &Scenario| self.upgrade_to.is_some() || !scenario.upgrades();
        for scenario in file::keep_needed(scenarios, runnable) {
            let suffix = if scenario.requested { "" } else { " (set-up)" };
            let name = format!("{}{suffix}", scenario.name);
            let skipped = match &broken_by {
                Some(failed) => Some(format!("{failed} failed")),
                None if runnable(&scenario) => None,
                None => Some(format!(
                    "no built-in profile follows {}; name one with --upgrade-to",
                    self.image.profile
                )),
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
                Err(error) => {
                    (Outcome::Failed(self.explain(story, &error, interrupted).await), false)
                }
            },
        };
        (StepReport { name: step.to_string(), time, outcome }, can_go_on)
    }

    /// Gathers the evidence, and points at the part of it that bears on `error`.
    async fn explain(&self, story: &Story, error: &anyhow::Error, in_a_hurry: bool) -> Failure {
        let mut failure =
            Failure { cause: format!("{error:#}"), node: None, log: None, log_tail: String::new() };
        let Some(cluster) = story.cluster.as_ref().filter(|_| !in_a_hurry) else { return failure };
        if let Err(error) = cluster.collect_evidence().await {
            self.progress.note(&format!("some evidence was lost: {error:#}"));
        }
        let fault = error.downcast_ref::<Fault>();
        let log = match fault {
            Some(fault) => cluster.log(&fault.node, fault.log),
            None => cluster.logs().join("events.log"),
        };
        failure.node = fault.map(|fault| fault.node.clone());
        failure.log_tail = files::tail(&files::read_log(&log), TAIL_LINES);
        failure.log = Some(log);
        failure
    }

    fn save(&self, report: &Report) -> Result<()> {
        files::save_json(&self.evidence.join("report.json"), report::FORMAT, report)?;
        files::write(&self.evidence.join("report.txt"), format!("{report}\n"))?;
        files::write(&self.evidence.join("junit.xml"), report.junit()?)
    }
}
