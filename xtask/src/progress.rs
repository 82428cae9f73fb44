//! Progress for stderr: a live line or a bar on a terminal, and heartbeat lines anywhere else.

use std::{
    io::IsTerminal,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    thread,
    time::{Duration, Instant},
};

use indicatif::{
    HumanBytes, ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle, WeakProgressBar,
};
use nodekiln_host::Progress;

/// Well inside the silence after which CI systems end a job.
const HEARTBEAT: Duration = Duration::from_secs(30);

const SPINNER: &str = "[{elapsed_precise}] {spinner} {wide_msg}";
const BAR: &str = "[{elapsed_precise}] {msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec}";

static LIVE: Mutex<Option<WeakProgressBar>> = Mutex::new(None);

struct Reporter {
    started: Instant,
    bar: Option<ProgressBar>,
    latest: Mutex<Latest>,
}

struct Latest {
    activity: String,
    printed: Instant,
}

pub(crate) fn start() -> Arc<dyn Progress> {
    let started = Instant::now();
    let live = std::io::stderr().is_terminal()
        && !crate::settings().in_ci()
        && crate::settings().text("TERM").is_some_and(|term| term != "dumb");
    let latest = Mutex::new(Latest { activity: String::new(), printed: started });
    let reporter = Arc::new(Reporter { started, bar: live.then(spinner), latest });
    if !live {
        let weak = Arc::downgrade(&reporter);
        thread::spawn(move || {
            while weak.upgrade().map(|reporter| reporter.beat()).is_some() {
                thread::sleep(Duration::from_secs(1));
            }
        });
    }
    reporter
}

/// Keeps the live line, which would wipe a question out, off the terminal during `work`.
pub(crate) fn suspend<T>(work: impl FnOnce() -> T) -> T {
    let live = LIVE.lock().unwrap_or_else(PoisonError::into_inner).clone();
    match live.and_then(|bar| bar.upgrade()) {
        Some(bar) => bar.suspend(work),
        None => work(),
    }
}

fn style(template: &str) -> ProgressStyle {
    ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_spinner())
}

fn spinner() -> ProgressBar {
    let bar = ProgressBar::new_spinner().with_style(style(SPINNER));
    let bar = bar.with_finish(ProgressFinish::AndClear);
    bar.enable_steady_tick(Duration::from_millis(200));
    *LIVE.lock().unwrap_or_else(PoisonError::into_inner) = Some(bar.downgrade());
    bar
}

impl Reporter {
    fn beat(&self) {
        let latest = self.latest();
        if latest.printed.elapsed() >= HEARTBEAT && !latest.activity.is_empty() {
            let line = format!("… {}", latest.activity);
            drop(latest);
            self.note(&line);
        }
    }

    fn latest(&self) -> MutexGuard<'_, Latest> {
        self.latest.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Progress for Reporter {
    fn note(&self, line: &str) {
        let seconds = self.started.elapsed().as_secs();
        let line =
            format!("[{:02}:{:02}:{:02}] {line}", seconds / 3600, seconds / 60 % 60, seconds % 60);
        self.latest().printed = Instant::now();
        match &self.bar {
            Some(bar) => bar.println(line),
            None => say!("{line}"),
        }
    }

    fn activity(&self, what: &str) {
        let what = what.lines().next().unwrap_or_default().to_owned();
        match &self.bar {
            Some(bar) => {
                if bar.length().is_some() {
                    bar.set_style(style(SPINNER));
                    bar.unset_length();
                }
                bar.set_message(what);
            }
            None => self.latest().activity = what,
        }
    }

    fn give_way(&self, to_another: bool) {
        let Some(bar) = &self.bar else { return };
        bar.set_draw_target(if to_another {
            ProgressDrawTarget::hidden()
        } else {
            ProgressDrawTarget::stderr()
        });
    }

    fn transfer(&self, what: &str, done: u64, total: u64) {
        let Some(bar) = &self.bar else {
            return self.activity(&format!(
                "{what} ({} of {})",
                HumanBytes(done),
                HumanBytes(total)
            ));
        };
        bar.set_position(done);
        if bar.length() != Some(total) {
            bar.set_length(total);
            bar.reset_eta();
            bar.set_style(style(BAR));
        }
        bar.set_message(what.to_owned());
    }
}
