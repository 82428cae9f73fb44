//! What a run on a real cluster leaves behind: a log, and a report.

use std::{
    path::{Path, PathBuf},
    sync::{Arc, Mutex, PoisonError},
    time::Instant,
};

use anyhow::Result;
use nodekiln_bootstrap::record::Change;
use nodekiln_host::{Progress, Task, files};
use serde::Serialize;
use serde_json::json;

const FORMAT: u32 = 1;

/// Passes progress on, and writes each line of it to `run.log` at once.
pub struct RunLog {
    folder: PathBuf,
    shown: Arc<dyn Progress>,
    started: Instant,
    events: Mutex<Vec<Event>>,
}

#[derive(Clone, Serialize)]
struct Event {
    seconds: f64,
    text: String,
}

impl RunLog {
    pub fn new(folder: PathBuf, shown: Arc<dyn Progress>) -> Arc<Self> {
        Arc::new(Self { folder, shown, started: Instant::now(), events: Mutex::default() })
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Writes `report.json`, and passes `outcome` on.
    pub fn close<T>(&self, command: &str, changes: &[Change], outcome: Result<T>) -> Result<T> {
        let failure = outcome.as_ref().err().map(|error| format!("{error:#}"));
        self.write(&failure.as_ref().map_or("done".to_owned(), |it| format!("failed: {it}")));
        let events = self.events.lock().unwrap_or_else(PoisonError::into_inner).clone();
        let seconds = self.started.elapsed().as_secs_f64();
        let report = json!({"command": command, "seconds": seconds, "changes": changes, "events": events, "failure": failure});
        let saved = files::save_json(&self.folder.join("report.json"), FORMAT, &report);
        self.shown.note(&format!("the log and the report are in {}", self.folder.display()));
        outcome.and_then(|value| saved.map(|()| value))
    }

    fn record(&self, line: &str) {
        let event = Event { seconds: self.started.elapsed().as_secs_f64(), text: line.to_owned() };
        self.events.lock().unwrap_or_else(PoisonError::into_inner).push(event);
        self.write(line);
    }

    /// A log that cannot be written stops no change to a cluster.
    fn write(&self, line: &str) {
        files::append(
            &self.folder.join("run.log"),
            &format!("{:.0} {line}\n", jiff::Timestamp::now()),
        )
        .ok();
    }
}

impl Progress for RunLog {
    fn note(&self, line: &str) {
        self.record(line);
        self.shown.note(line);
    }

    fn node(&self, node: &str, task: Option<&Task>) {
        task.inspect(|task| self.record(&format!("{node}: {}", task.doing)));
        self.shown.node(node, task);
    }

    fn activity(&self, what: &str) {
        self.shown.activity(what);
    }

    fn give_way(&self, to_another: bool) {
        self.shown.give_way(to_another);
    }

    fn transfer(&self, what: &str, done: u64, total: u64) {
        self.shown.transfer(what, done, total);
    }
}
