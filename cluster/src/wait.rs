//! Waits. Each has a deadline, says what it is for, and ends early when a node has died.

use std::{cell::RefCell, convert::Infallible, time::Duration};

use anyhow::{Result, anyhow};
use nodekiln_host::Progress;

use crate::{Machines, fault::Fault};

/// In guest time, as are all deadlines, so that an emulated guest is asked less often.
pub(crate) const POLL: Duration = Duration::from_millis(600);
const WATCH: Duration = Duration::from_secs(1);

pub struct Waiter<'a, M> {
    pub machines: &'a M,
    pub progress: &'a dyn Progress,
}

impl<M: Machines> Waiter<'_, M> {
    /// Calls `probe` until it succeeds or gives a fatal [`Fault`].
    pub async fn until<T>(
        &self,
        what: &str,
        deadline: Duration,
        mut probe: impl AsyncFnMut() -> Result<T>,
    ) -> Result<T> {
        let last = RefCell::new(None);
        let poll = async {
            loop {
                match probe().await {
                    Err(error) if !Fault::is_fatal(&error) => {
                        let gist = Fault::gist(&error);
                        self.progress.activity(&format!("waiting for {what}: {gist}"));
                        last.replace(Some(error));
                    }
                    result => return result,
                }
                self.machines.sleep(POLL).await;
            }
        };
        self.race(what, deadline, poll).await.unwrap_or_else(|timed_out| {
            Err(match last.take() {
                Some(error) => error.context(timed_out),
                None => anyhow!(timed_out),
            })
        })
    }

    /// Awaits `work` once.
    pub async fn within<T>(
        &self,
        what: &str,
        deadline: Duration,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        self.race(what, deadline, work).await.map_err(|timed_out| anyhow!(timed_out))?
    }

    /// The outer error says that the deadline passed.
    async fn race<T>(
        &self,
        what: &str,
        deadline: Duration,
        work: impl Future<Output = Result<T>>,
    ) -> Result<Result<T>, String> {
        self.progress.activity(&format!("waiting for {what}"));
        tokio::select! {
            biased;
            result = work => Ok(result),
            Err(death) = self.watch() => Ok(Err(death)),
            () = self.machines.sleep(deadline) => {
                let seconds = self.machines.on_host(deadline).as_secs();
                Err(format!("gave up waiting for {what} after {seconds} s"))
            }
        }
    }

    async fn watch(&self) -> Result<Infallible> {
        loop {
            self.machines.sleep(WATCH).await;
            self.machines.check().await?;
        }
    }
}
