//! Reboots and losses of power: those that a scenario asks for, and those that fail it.

use std::{path::PathBuf, time::Duration};

use anyhow::{Result, ensure};
use nodekiln_bootstrap::{Node, payload::first_boot};
use nodekiln_cluster::{
    Machines, Shell,
    fault::{Fault, Log},
};
use nodekiln_host::files;
use nodekiln_profiles::Name;

use super::{LocalCluster, LocalSite};

/// systemd gives a unit 90 seconds to stop, and pods go after the kubelet.
const SHUTDOWN_DEADLINE: Duration = Duration::from_secs(240);

/// A first boot loses power this long after it began, and each later attempt gets more time.
const FIRST_CUT: Duration = Duration::from_millis(500);
const GROWTH: f64 = 1.4;
/// A node that has not joined in this time is left to the usual wait, which says why.
const LAST_CUT: Duration = Duration::from_secs(240);

impl LocalSite {
    /// The file that gets a line, with the reason, whenever the node's machine is reset.
    pub(super) fn resets(&self, node: &Name) -> PathBuf {
        self.folder.path.join(format!("{node}.resets"))
    }

    /// Forgets the resets so far, such as a user's own reboot between two commands.
    pub(super) fn forget_resets(&self) -> Result<()> {
        self.saved()
            .rig
            .ports
            .keys()
            .try_for_each(|node| files::remove_if_there(&self.resets(node)))
    }

    pub(super) fn check_resets(&self, node: &Name) -> Result<()> {
        let resets = files::read_log(&self.resets(node));
        let is_expected = self.rebooting.borrow().contains(node);
        let Some(reason) = resets.lines().next().filter(|_| !is_expected) else { return Ok(()) };
        let cause = format!(
            "{node} was reset unexpectedly: {reason}\n\
             hint: a scenario that means to reboot a node does so with the step `reboot`"
        );
        Err(Fault::fatal(node, Log::Console, cause))
    }

    /// From now on each new node loses power again and again, until it gets through its first boot.
    pub(crate) fn interrupt_first_boots(&self) {
        self.first_boot_cuts.set(Some(0));
    }

    /// Ends that, and returns how often power was cut.
    pub(crate) fn stop_interrupting_first_boots(&self) -> usize {
        self.first_boot_cuts.take().unwrap_or_default()
    }

    pub(super) async fn interrupt_first_boot_if_asked(&self, node: &Node) -> Result<()> {
        let name = &node.name;
        let script = format!("while [ -e {} ]; do sleep 0.2; done", first_boot::PENDING);
        let mut delay = FIRST_CUT;
        while let Some(cuts) = self.first_boot_cuts.get().filter(|_| delay < LAST_CUT) {
            let seconds = delay.as_secs_f64();
            let what = format!("{name}'s first boot");
            let waiter = self.waiter();
            tokio::select! {
                ended = waiter.until(&what, 2 * LAST_CUT, async || self.run(name, &script).await) => {
                    return ended.map(drop);
                }
                () = self.sleep(delay) => {}
            }
            self.cut_power(name).await?;
            self.progress.note(&format!("{name} lost power {seconds:.1} s into its first boot"));
            self.first_boot_cuts.set(Some(cuts + 1));
            self.boot(node).await?;
            delay = delay.mul_f64(GROWTH);
        }
        Ok(())
    }
}

impl LocalCluster {
    /// Has the node reboot itself, and returns once it has booted.
    pub(crate) async fn reboot(&self, node: &Name) -> Result<()> {
        let site = self.site();
        site.rebooting.borrow_mut().insert(node.clone());
        let order = "systemd-run --quiet --on-active=100ms --timer-property=AccuracySec=1ms systemctl reboot";
        self.within(&format!("{node} to reboot"), SHUTDOWN_DEADLINE, self.run(node, order)).await?;
        let is_reset = async || {
            ensure!(site.resets(node).exists(), "it is shutting down");
            Ok(())
        };
        self.until(&format!("{node} to reboot"), SHUTDOWN_DEADLINE, is_reset).await?;
        site.sessions.borrow_mut().remove(node);
        self.await_boot(node).await?;
        // A VM's firmware may reset it a second time.
        files::remove_if_there(&site.resets(node))?;
        site.rebooting.borrow_mut().remove(node);
        Ok(())
    }
}
