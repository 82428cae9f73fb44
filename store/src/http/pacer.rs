//! Holds back every connection to a server that has asked one of them to wait.

use std::{
    collections::BTreeMap,
    sync::{Mutex, MutexGuard, PoisonError},
    thread,
    time::{Duration, Instant},
};

use nodekiln_host::Progress;

use crate::url::Url;

pub(super) trait Clock: Sync {
    fn now(&self) -> Instant;
    fn sleep_until(&self, time: Instant);
}

pub(super) struct SystemClock;

impl Clock for SystemClock {
    fn now(&self) -> Instant {
        Instant::now()
    }

    fn sleep_until(&self, time: Instant) {
        thread::sleep(time.saturating_duration_since(Instant::now()));
    }
}

pub(super) struct Pacer<'a> {
    pub(super) clock: &'a dyn Clock,
    pub(super) progress: Option<&'a dyn Progress>,
    /// When each server takes requests again.
    reopenings: Mutex<BTreeMap<String, Instant>>,
}

impl<'a> Pacer<'a> {
    pub(super) fn new(clock: &'a dyn Clock) -> Self {
        Self { clock, progress: None, reopenings: Mutex::default() }
    }

    /// Pauses this thread alone.
    pub(super) fn pause(&self, pause: Duration) {
        self.clock.sleep_until(self.clock.now() + pause);
    }

    /// Closes `url`'s server for at least `pause`.
    pub(super) fn hold(&self, url: &Url, pause: Duration) {
        let (server, now) = (url.server(), self.clock.now());
        let mut reopenings = self.reopenings();
        let reopening = reopenings.entry(server.clone()).or_insert(now);
        if let Some(progress) = self.progress.filter(|_| *reopening <= now) {
            progress.note(&format!("{server} limits requests; waiting {} s", pause.as_secs()));
        }
        *reopening = (now + pause).max(*reopening);
    }

    /// Returns once `url`'s server is open. Another thread may put that off meanwhile.
    pub(super) fn await_turn(&self, url: &Url) {
        let server = url.server();
        let reopening = || self.reopenings().get(&server).copied();
        while let Some(time) = reopening().filter(|time| *time > self.clock.now()) {
            self.clock.sleep_until(time);
        }
    }

    fn reopenings(&self) -> MutexGuard<'_, BTreeMap<String, Instant>> {
        self.reopenings.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Stands still, and skips to the end of any sleep.
#[cfg(test)]
pub(super) struct SkippingClock(Mutex<Instant>);

#[cfg(test)]
impl SkippingClock {
    /// Takes over from `clock`, for as long as the tests run.
    pub(super) fn after(clock: &dyn Clock) -> &'static Self {
        Box::leak(Box::new(Self(Mutex::new(clock.now()))))
    }
}

#[cfg(test)]
impl Clock for SkippingClock {
    fn now(&self) -> Instant {
        *self.0.lock().unwrap()
    }

    fn sleep_until(&self, time: Instant) {
        let mut now = self.0.lock().unwrap();
        *now = time.max(*now);
    }
}
