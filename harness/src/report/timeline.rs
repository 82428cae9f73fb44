//! Records when each note of a run was made.

use std::{
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use nodekiln_host::{Progress, Task};
use serde::Serialize;

#[derive(Debug, Clone, Serialize)]
pub struct Event {
    /// Since the run began.
    #[serde(serialize_with = "super::seconds")]
    pub at: Duration,
    pub text: String,
}

pub(crate) struct Timeline {
    started: Instant,
    events: Mutex<Vec<Event>>,
    shown: Arc<dyn Progress>,
}

impl Timeline {
    pub(crate) fn around(shown: Arc<dyn Progress>) -> Self {
        Self { started: Instant::now(), events: Mutex::default(), shown }
    }

    pub(crate) fn now(&self) -> Duration {
        self.started.elapsed()
    }

    pub(crate) fn events(&self) -> Vec<Event> {
        self.lock().clone()
    }

    fn lock(&self) -> MutexGuard<'_, Vec<Event>> {
        self.events.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Progress for Timeline {
    fn note(&self, line: &str) {
        self.lock().push(Event { at: self.now(), text: line.to_owned() });
        self.shown.note(line);
    }

    fn node(&self, node: &str, task: Option<&Task>) {
        let text = task.map(|task| format!("{node}: {}", task.doing));
        self.lock().extend(text.map(|text| Event { at: self.now(), text }));
        self.shown.node(node, task);
    }

    fn activity(&self, what: &str) {
        self.shown.activity(what);
    }
}
