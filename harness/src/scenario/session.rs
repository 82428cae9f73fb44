//! Runs scenarios in turn, gives each the cluster that it starts from, and clears up.

use std::{collections::BTreeSet, pin::Pin, rc::Rc, sync::Arc};

use anyhow::{Result, anyhow};
use nodekiln_host::files;
use nodekiln_profiles::Name;

use super::{
    Runner, Scenario, cache,
    snapshot::Mismatch,
    steps::{Memory, Story},
};
use crate::{
    ClusterFolder, LocalCluster,
    report::{Failure, Matrix, Outcome, Report, ScenarioReport, StepReport, Timeline},
};

pub(super) struct Session<'a> {
    run: &'a Runner,
    timeline: Arc<Timeline>,
    interrupt: Pin<&'a mut dyn Future<Output = ()>>,
    report: Report,
    story: Story,
    /// The scenario that the live cluster has just come through whole.
    at: Option<Name>,
    /// The scenarios whose checkpoints this run has saved.
    saved: BTreeSet<Name>,
    /// Those that stopped at a failed step, so that none can start from them.
    broken: BTreeSet<Name>,
    /// Why nothing more is to be run.
    ended_by: Option<String>,
}

impl<'a> Session<'a> {
    pub(super) fn new<'b: 'a>(
        run: &'a Runner,
        timeline: Arc<Timeline>,
        interrupt: Pin<&'b mut dyn Future<Output = ()>>,
    ) -> Result<Self> {
        let image = &run.blueprint.images.cluster;
        let report = Report {
            profile: image.profile.clone(),
            image: image.baked()?.sha256,
            upgrade_to: run.upgrade_to.as_ref().map(|target| target.profile.clone()),
            driver: run.driver.kind(),
            accelerator: run.driver.accelerator(),
            not_proven: run.driver.not_proven(),
            aids: BTreeSet::new(),
            replay: run.replay.clone(),
            evidence: run.evidence.clone(),
            scenarios: Vec::new(),
            kept: None,
            interrupted: false,
            events: Vec::new(),
            nodes: BTreeSet::new(),
            excerpts: Vec::new(),
        };
        let (story, at, saved, broken, ended_by) = Default::default();
        Ok(Self { run, timeline, interrupt, report, story, at, saved, broken, ended_by })
    }

    pub(super) async fn run(mut self, scenarios: &[Rc<Scenario>]) -> Result<Report> {
        for scenario in scenarios {
            // Each round of `--repeat` tries its set-up again.
            if Rc::ptr_eq(scenario, &scenarios[0]) {
                self.broken.clear();
            }
            let mut steps = Vec::new();
            if self.skipped(scenario).is_none() {
                self.prepare(scenario, &mut steps).await?;
            }
            match self.skipped(scenario) {
                None => self.play(scenario, scenario.name.to_string(), steps).await,
                skipped => {
                    let name = scenario.name.to_string();
                    self.report.scenarios.push(ScenarioReport { name, skipped, steps });
                }
            }
            self.save()?;
        }
        match self.story.cluster.as_ref().filter(|_| self.run.keep && !self.report.passed()) {
            Some(cluster) => {
                if self.at.is_some() {
                    cluster.collect_evidence().await?;
                }
                cluster.detach().await?;
                self.story.excerpts.extend(cluster.excerpts());
                self.report.kept = Some(cluster.plan().name.clone());
            }
            None => self.end_cluster().await?,
        }
        self.save()?;
        Ok(self.report)
    }

    fn skipped(&self, scenario: &Scenario) -> Option<String> {
        let broken = scenario.lineage().skip(1).find(|it| self.broken.contains(&it.name));
        (self.ended_by.clone())
            .or(broken.map(|it| format!("{} failed", it.name)))
            .or_else(|| self.run.obstacle(scenario))
    }

    /// Brings the live cluster to where `scenario` starts. A restore is reported among `steps`.
    async fn prepare(&mut self, scenario: &Scenario, steps: &mut Vec<StepReport>) -> Result<()> {
        if self.at.is_some() && scenario.after.is_some() && scenario.starts_by_destroying() {
            return Ok(());
        }
        let (mut set_up, mut has_cluster) = (Vec::new(), false);
        for earlier in scenario.lineage().skip(1) {
            has_cluster =
                self.at.as_ref() == Some(&earlier.name) || self.restore(earlier, steps).await?;
            if has_cluster {
                break;
            }
            set_up.push(earlier);
        }
        if !has_cluster {
            self.end_cluster().await?;
        }
        for earlier in set_up.into_iter().rev() {
            if self.skipped(earlier).is_none() {
                self.play(earlier, format!("{} (set-up)", earlier.name), std::mem::take(steps))
                    .await;
            }
        }
        Ok(())
    }

    /// False if there is no checkpoint of the end of `scenario`, or none that loads.
    async fn restore(&mut self, scenario: &Scenario, steps: &mut Vec<StepReport>) -> Result<bool> {
        let run = self.run;
        let found = run.uses_checkpoints().then(|| cache::find(run, scenario)).flatten();
        let Some((checkpoint, memory)) = found else { return Ok(false) };
        self.end_cluster().await?;
        let folder = ClusterFolder::new(&run.home, &run.blueprint.file.spec.name);
        // A cluster of this name that is in the way is no fault of the checkpoint's.
        folder.must_be_free().await?;
        let (logs, started) = (self.story.next_logs(run), self.timeline.now());
        let outcome = match LocalCluster::create_from(
            folder,
            &checkpoint,
            logs,
            run.progress.clone(),
        )
        .await
        {
            Ok(cluster) => {
                let detail = format!("{} nodes, and the API answers", cluster.plan().nodes().len());
                (self.story.cluster, self.story.memory) = (Some(cluster), memory);
                self.at = Some(scenario.name.clone());
                Outcome::Passed { detail }
            }
            Err(error) => {
                files::remove_if_there(&checkpoint.path)?;
                Outcome::NotApplicable { reason: format!("it was discarded: {error:#}") }
            }
        };
        let name = format!("restore the end of {}", scenario.name);
        steps.push(self.finish(name, started, outcome));
        Ok(self.at.is_some())
    }

    /// Runs the scenario's own steps, and reports them as `name`.
    async fn play(&mut self, scenario: &Scenario, name: String, mut steps: Vec<StepReport>) {
        let is_set_up = name != scenario.name.as_str();
        self.at = Some(scenario.name.clone());
        for step in scenario.steps.iter().filter(|step| !(is_set_up && step.is_snapshot())) {
            self.run.progress.activity(&format!("{name}: {step}"));
            let started = self.timeline.now();
            let (result, interrupted) = tokio::select! {
                result = self.story.perform(self.run, step) => (result, false),
                () = self.interrupt.as_mut() => (Err(anyhow!("interrupted")), true),
            };
            let time = self.timeline.now() - started;
            let outcome = match result.map_err(anyhow::Error::downcast::<Mismatch>) {
                Ok(outcome) => outcome,
                Err(Ok(mismatch)) => Outcome::Failed(mismatch.into()),
                Err(Err(error)) => {
                    self.at = None;
                    Outcome::Failed(match self.story.cluster.as_ref().filter(|_| !interrupted) {
                        Some(cluster) => cluster.explain(&error).await,
                        None => Failure::bare(&error),
                    })
                }
            };
            let done = StepReport { name: step.to_string(), started, time, outcome };
            self.run.progress.note(&format!("{name}: {done}"));
            steps.push(done);
            let nodes = self.story.cluster.iter().flat_map(|cluster| cluster.plan().nodes());
            self.report.nodes.extend(nodes.map(|node| node.name.clone()));
            self.report.aids.extend(self.story.cluster.iter().flat_map(LocalCluster::aids));
            if self.at.is_none() {
                self.report.interrupted = interrupted;
                if interrupted || self.run.keep {
                    self.ended_by = Some(format!("{name} failed"));
                }
                break;
            }
        }
        if self.at.is_some() {
            self.broken.remove(&scenario.name);
            steps.extend(self.keep_for_later(scenario).await);
        } else {
            self.broken.insert(scenario.name.clone());
        }
        self.report.scenarios.push(ScenarioReport { name, skipped: None, steps });
    }

    /// Without a checkpoint later runs are only slower, so failing to save one fails nothing.
    async fn keep_for_later(&mut self, scenario: &Scenario) -> Option<StepReport> {
        let is_wanted = self.run.uses_checkpoints() && self.run.starts.contains(&scenario.name);
        let cluster = self.story.cluster.as_ref()?;
        if !is_wanted || !self.saved.insert(scenario.name.clone()) {
            return None;
        }
        let started = self.timeline.now();
        let outcome =
            match cache::save(self.run, scenario, cluster, self.story.memory.clone()).await {
                Ok(()) => Outcome::Passed { detail: String::new() },
                Err(error) => {
                    Outcome::NotApplicable { reason: format!("{error:#}").replace('\n', "; ") }
                }
            };
        Some(self.finish(format!("save the end of {}", scenario.name), started, outcome))
    }

    fn finish(&self, name: String, started: std::time::Duration, outcome: Outcome) -> StepReport {
        let done = StepReport { name, started, time: self.timeline.now() - started, outcome };
        self.run.progress.note(&done.to_string());
        done
    }

    async fn end_cluster(&mut self) -> Result<()> {
        self.story.memory = Memory::default();
        // A failed step has collected its evidence already.
        let is_sound = self.at.take().is_some();
        let Some(cluster) = self.story.cluster.take() else { return Ok(()) };
        if is_sound {
            cluster.collect_evidence().await?;
        }
        self.story.excerpts.extend(cluster.excerpts());
        cluster.destroy().await
    }

    fn save(&mut self) -> Result<()> {
        self.report.events = self.timeline.events();
        self.report.excerpts.append(&mut self.story.excerpts);
        Matrix::of(self.report.clone()).save(&self.run.evidence)
    }
}
