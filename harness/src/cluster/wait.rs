//! Waits. Each has a deadline, says what it is for, and ends early when a node has died.

use std::{cell::RefCell, convert::Infallible, time::Duration};

use anyhow::{Context, Result, anyhow};
use nodekiln_host::files::read_log;
use tokio::time::sleep;

use super::Cluster;
use crate::{
    fault::{Fault, Log},
    supervisor::Process,
};

/// In guest time, so that an emulated guest is asked less often.
const POLL: Duration = Duration::from_millis(600);

impl Cluster {
    /// Calls `probe` until it succeeds or gives a fatal [`Fault`]. `deadline` is in guest time.
    pub(crate) async fn until<T>(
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
                        self.progress.activity(&format!("waiting for {what}: {error}"));
                        last.replace(Some(error));
                    }
                    result => return result,
                }
                sleep(self.state.accelerator.on_host(POLL)).await;
            }
        };
        self.race(what, deadline, poll).await.unwrap_or_else(|timed_out| {
            Err(match last.take() {
                Some(error) => error.context(timed_out),
                None => anyhow!(timed_out),
            })
        })
    }

    /// Awaits `work` once. `deadline` is in guest time.
    pub(crate) async fn within<T>(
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
        let deadline = self.state.accelerator.on_host(deadline);
        tokio::select! {
            result = work => Ok(result),
            Err(death) = self.watch_nodes() => Ok(Err(death)),
            () = sleep(deadline) => Err(format!("gave up waiting for {what} after {} s", deadline.as_secs())),
        }
    }

    async fn watch_nodes(&self) -> Result<Infallible> {
        loop {
            sleep(Duration::from_secs(2)).await;
            let status =
                self.supervisor.status().await?.context("the cluster's supervisor has ended")?;
            for (node, process) in &status.nodes {
                if let Process::Ended { how } = process {
                    return Err(Fault::fatal(
                        node,
                        Log::Qemu,
                        format!("{node}'s QEMU ended with {how}"),
                    ));
                }
                if let Some(line) = dead_end(&read_log(&self.log(node, Log::Console))) {
                    return Err(Fault::fatal(
                        node,
                        Log::Console,
                        format!("{node} has stopped: {line}"),
                    ));
                }
            }
        }
    }
}

/// A console line after which a guest makes no more progress.
fn dead_end(console: &str) -> Option<&str> {
    let signs = ["Kernel panic - not syncing", "You are in emergency mode", "Dropping to a shell"];
    let at = signs.iter().find_map(|sign| console.find(sign))?;
    console[at..].lines().next().map(str::trim)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_is_a_dead_end_and_a_failed_unit_is_not() {
        assert_eq!(dead_end("[FAILED] Failed to start x.service\r\n"), None);
        assert_eq!(
            dead_end(
                "[  1.2] Kernel panic - not syncing: VFS: Unable to mount root\r\n[  1.3] CPU"
            ),
            Some("Kernel panic - not syncing: VFS: Unable to mount root")
        );
    }
}
