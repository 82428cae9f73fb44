//! A line for each change, and one now and then to show that the run is alive.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    thread,
    time::{Duration, Instant},
};

use indicatif::HumanBytes;
use nodekiln_host::{Progress, Task};

use super::{describe, first_line, stamped};

/// Well inside the silence after which CI systems end a job.
const HEARTBEAT: Duration = Duration::from_secs(60);
/// An activity that is over sooner is not worth a line.
const NOTABLE: Duration = Duration::from_secs(10);
const NODES_SHOWN: usize = 3;

struct Log {
    started: Instant,
    state: Mutex<State>,
}

/// Its times count from the start.
#[derive(Default)]
struct State {
    activity: String,
    since: Duration,
    is_told: bool,
    /// What each is doing, and since when.
    nodes: BTreeMap<String, (String, Duration)>,
    printed: Duration,
}

pub(super) fn start() -> Arc<dyn Progress> {
    let log = Arc::new(Log { started: Instant::now(), state: Mutex::default() });
    let weak = Arc::downgrade(&log);
    let beat = |log: Arc<Log>| {
        let due = log.state().due(log.started.elapsed());
        due.inspect(|line| log.note(line));
    };
    thread::spawn(move || {
        while weak.upgrade().map(beat).is_some() {
            thread::sleep(Duration::from_secs(1));
        }
    });
    log
}

impl State {
    /// The line to print at `now`, if any. Busy nodes say more than the activity does.
    fn due(&mut self, now: Duration) -> Option<String> {
        let lasting =
            |what: &str, since| format!("{what}, for {} s", (now.saturating_sub(since)).as_secs());
        let is_silent = now >= self.printed + HEARTBEAT;
        if !self.nodes.is_empty() {
            let shown = self.nodes.iter().take(NODES_SHOWN);
            let mut parts =
                Vec::from_iter(shown.map(|(node, it)| lasting(&format!("{node}: {}", it.0), it.1)));
            let more = self.nodes.len() - parts.len();
            parts.extend((more > 0).then(|| format!("and {more} more")));
            return is_silent.then(|| format!("… {}", parts.join("; ")));
        }
        let is_new = !self.is_told && now >= self.since + NOTABLE;
        self.is_told |= is_new;
        ((is_new || is_silent) && !self.activity.is_empty())
            .then(|| format!("… {}", lasting(&self.activity, self.since)))
    }
}

impl Log {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Progress for Log {
    fn note(&self, line: &str) {
        self.state().printed = self.started.elapsed();
        say!("{}", stamped(self.started.elapsed(), line));
    }

    fn activity(&self, what: &str) {
        let (what, mut state) = (first_line(what), self.state());
        if state.activity != what {
            (state.activity, state.since, state.is_told) = (what, self.started.elapsed(), false);
        }
    }

    fn node(&self, node: &str, task: Option<&Task>) {
        let Some(task) = task else {
            let mut state = self.state();
            state.activity.clear();
            return drop(state.nodes.remove(node));
        };
        self.state().nodes.insert(node.to_owned(), (task.doing.clone(), self.started.elapsed()));
        self.note(&describe(node, task));
    }

    /// Its figures never stand still, so they are no change.
    fn transfer(&self, what: &str, done: u64, total: u64) {
        let mut state = self.state();
        if !state.activity.starts_with(what) {
            (state.since, state.is_told) = (self.started.elapsed(), false);
        }
        state.activity = format!("{what} ({} of {})", HumanBytes(done), HumanBytes(total));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lasting_activity_is_told_once_and_silence_is_broken_by_the_nodes() {
        let mut state = State { activity: "waiting for x".into(), ..State::default() };
        let at = Duration::from_secs;
        assert_eq!(
            [9, 10, 11].map(|it| state.due(at(it))),
            [None, Some("… waiting for x, for 10 s".into()), None]
        );
        state.nodes.extend(["a", "b", "c", "d"].map(|it| (it.into(), ("booting".into(), at(20)))));
        assert_eq!(state.due(at(59)), None);
        assert_eq!(
            state.due(at(60)).unwrap(),
            "… a: booting, for 40 s; b: booting, for 40 s; c: booting, for 40 s; and 1 more"
        );
    }
}
