//! Starts and stops nodes' machines, and parts them from the network.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use jiff::Timestamp;
use nodekiln_bootstrap::{API_PORT, Node, SshKey, payload::Payload, seed_disk, text::quote};
use nodekiln_cluster::{
    Machines, Power, Record, Shell,
    fault::{Fault, Log},
};
use nodekiln_host::files;
use nodekiln_images::Image;
use nodekiln_profiles::Name;

use super::Qemu;
use crate::{
    qemu::{self, Aid, CONTROL_ADDRESS, CONTROL_MAC, Machine, Ports, Qmp, Start},
    supervisor::Process,
};

const QEMU_DEADLINE: Duration = Duration::from_secs(30);
/// Machines that start within this time of each other are not asked for the time: they may not
/// have booted yet.
const SAME_BATCH: Duration = Duration::from_secs(20);

/// A node's overlay, seed and data disk. The last need not exist.
pub(super) fn disks(folder: &Path, node: &Name) -> [PathBuf; 3] {
    ["qcow2", "seed.img", "data.img"].map(|kind| folder.join(format!("{node}.{kind}")))
}

impl Machines for Qemu {
    async fn list(&self) -> Result<BTreeMap<Name, Power>> {
        let processes = self.supervisor.status().await?.map(|it| it.nodes).unwrap_or_default();
        let power = |node: &Name| match processes.get(node) {
            Some(Process::Running { .. }) if self.is_on(node) => (node.clone(), Power::On),
            _ => (node.clone(), Power::Off),
        };
        Ok(self.saved().rig.ports.keys().map(power).collect())
    }

    async fn create(&self, node: &Node, record: &Record) -> Result<()> {
        self.create_from(node, record.image(node)?, &record.payload(node)?).await
    }

    async fn power_on(&self, node: &Node) -> Result<()> {
        // A QEMU that has ended would fail every wait.
        for (name, _) in self.list().await?.iter().filter(|(_, power)| **power == Power::Off) {
            self.cut_power(name).await?;
        }
        self.start(node, Start::Boot(self.clock().await?)).await
    }

    async fn delete(&self, node: &Name) -> Result<()> {
        self.cut_power(node).await?;
        self.update(|saved| {
            saved.rig.dark.remove(node);
            saved.rig.ports.remove(node);
        })?;
        disks(&self.folder.path, node)[..2].iter().try_for_each(|it| files::remove_if_there(it))
    }

    async fn check(&self) -> Result<()> {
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
            if let Some(line) = dead_end(&files::read_log(&self.log(node, Log::Console))) {
                return Err(Fault::fatal(
                    node,
                    Log::Console,
                    format!("{node} has stopped: {line}"),
                ));
            }
        }
        Ok(())
    }

    fn on_host(&self, guest_time: Duration) -> Duration {
        self.saved().rig.accelerator.on_host(guest_time)
    }
}

impl Qemu {
    pub(super) async fn create_from(
        &self,
        node: &Node,
        image: &Image,
        payload: &Payload,
    ) -> Result<()> {
        // An interrupted run may have started this machine and not recorded it.
        self.supervisor.stop(&node.name).await?;
        self.make_disks(node, image).await?;
        let [_, seed, _] = disks(&self.folder.path, &node.name);
        files::write_private(&seed, seed_of(payload, &self.saved().identity)?)?;
        self.start(node, Start::Boot(self.clock().await?)).await
    }

    /// Leaves AppArmor on in the nodes that start from now on, even under emulation.
    pub(crate) fn confine(&self) -> Result<()> {
        self.update(|saved| saved.rig.confined = true)
    }

    /// Ends the machine at once. Its disks stay as they were at that instant.
    pub(crate) async fn cut_power(&self, node: &Name) -> Result<()> {
        self.supervisor.stop(node).await?;
        self.sessions.borrow_mut().remove(node);
        self.update(|saved| saved.rig.dark.extend([node.clone()]))
    }

    /// Keeps these nodes from the rest. With none, the network is whole again.
    pub(crate) async fn partition(&self, cut_off: Vec<Name>) -> Result<()> {
        self.supervisor.partition(cut_off).await
    }

    /// The overlay, and the data disk unless the node has one from an earlier life.
    pub(super) async fn make_disks(&self, node: &Node, image: &Image) -> Result<()> {
        let [overlay, _, data] = disks(&self.folder.path, &node.name);
        if let Some(disk) = node.data_disk.as_ref().filter(|_| !data.exists()) {
            fs_err::File::create(&data)?.set_len(disk.size.as_mib() << 20)?;
        }
        qemu::create_overlay(image, node.disk, &overlay).await
    }

    /// Runs QEMU on the node's disks. It keeps the ports that it had, where they are free.
    pub(super) async fn start(&self, node: &Node, start: Start) -> Result<()> {
        let (name, saved) = (&node.name, self.saved());
        node.vfio.iter().try_for_each(qemu::check_vfio)?;
        let [overlay, seed, data] = disks(&self.folder.path, name);
        let console = self.log(name, Log::Console);
        if console.exists() {
            fs_err::rename(&console, console.with_extension("earlier.log"))?;
        }
        let image = saved.record.image(node)?;
        let machine = Machine {
            node,
            image,
            accelerator: saved.rig.accelerator,
            aids: &self.aids_of(image),
            start,
            ports: self.ports(name).unwrap_or_default().where_free(),
            overlay: &overlay,
            seed: &seed,
            data: node.data_disk.as_ref().map(|_| data.as_path()),
            console: &console,
            monitor: &self.socket(name, "qmp"),
        };
        let mut qmp = self.run_qemu(name, machine.command()?).await?;
        let ports =
            Ports { ssh: qmp.forwarded_port(22).await?, api: qmp.forwarded_port(API_PORT).await? };
        self.update(|saved| {
            saved.rig.ports.insert(name.clone(), ports);
            saved.rig.dark.remove(name);
        })
    }

    /// Has the supervisor run `command`, and returns that QEMU's monitor.
    pub(super) async fn run_qemu(&self, name: &Name, command: Vec<String>) -> Result<Qmp> {
        fs_err::create_dir_all(self.logs().join(name.as_str()))?;
        self.supervisor.start(name, command, self.log(name, Log::Qemu)).await?;
        let connect = async {
            loop {
                match self.monitor(name).await {
                    Ok(qmp) => return Ok(qmp),
                    Err(_) => tokio::time::sleep(Duration::from_millis(20)).await,
                }
            }
        };
        self.waiter().within(&format!("{name}'s QEMU"), QEMU_DEADLINE, connect).await
    }

    pub(super) fn aids_of(&self, image: &Image) -> BTreeSet<Aid> {
        let rig = &self.saved().rig;
        Aid::of_node(image, rig.accelerator, rig.confined)
    }

    /// Slowed guests fall behind the host, so a node starts at the cluster's time.
    async fn clock(&self) -> Result<Timestamp> {
        let saved = self.saved();
        let running = saved.record.plan.nodes().iter().find(|node| self.is_on(&node.name));
        let time = match (self.clock.get().filter(|it| it.1.elapsed() < SAME_BATCH), running) {
            (Some((time, _)), Some(_)) => time,
            (_, None) => Timestamp::now(),
            (None, Some(node)) => {
                let ask =
                    async || Ok(self.run(&node.name, "date +%s").await?.text.trim().parse()?);
                let seconds =
                    self.waiter().until("the cluster's time", 8 * QEMU_DEADLINE, ask).await?;
                Timestamp::from_second(seconds)?
            }
        };
        self.clock.set(Some((time, Instant::now())));
        Ok(time)
    }
}

/// The disk from which cloud-init sets a node up.
pub(super) fn seed_of(payload: &Payload, identity: &SshKey) -> Result<Vec<u8>> {
    let vendor_data = vendor_data(&identity.public)?;
    seed_disk(&[&payload.files()[..], &[("vendor-data", &vendor_data)]].concat())
}

/// Gives a node two of the harness's aids: an address on the control NIC, and its key for root.
fn vendor_data(public_key: &str) -> Result<String> {
    Ok(format!(
        include_str!("vendor-data.sh"),
        mac = CONTROL_MAC,
        address = CONTROL_ADDRESS,
        key = quote(public_key)?,
    ))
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
