//! Starts and stops nodes' machines, and parts them from the network.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use nodekiln_bootstrap::{API_PORT, Node};
use nodekiln_profiles::Name;

use super::Cluster;
use crate::{
    fault::Log,
    qemu::{self, Aid, Machine, Ports, Qmp, Start},
};

pub(super) const QEMU_DEADLINE: Duration = Duration::from_secs(30);

/// A node's overlay, seed and data disk. The last need not exist.
pub(super) fn disks(folder: &Path, node: &Name) -> [PathBuf; 3] {
    ["qcow2", "seed.img", "data.img"].map(|kind| folder.join(format!("{node}.{kind}")))
}

impl Cluster {
    /// Runs QEMU on the node's disks. It keeps the ports that it had, where they are free.
    pub(super) async fn start(&mut self, node: &Node, start: Start) -> Result<()> {
        let name = &node.name;
        node.vfio.iter().try_for_each(qemu::check_vfio)?;
        let [overlay, seed, data] = disks(&self.folder.path, name);
        let console = self.log(name, Log::Console);
        if console.exists() {
            fs_err::rename(&console, console.with_extension("earlier.log"))?;
        }
        let machine = Machine {
            node,
            image: self.image(node),
            accelerator: self.state.accelerator,
            aids: &self.aids_of(node),
            start,
            ports: self.ports(name).unwrap_or_default().where_free(),
            overlay: &overlay,
            seed: &seed,
            data: node.data_disk.as_ref().map(|_| data.as_path()),
            console: &console,
            monitor: &self.monitor_socket(name),
        };
        let mut qmp = self.run_qemu(name, machine.command()?).await?;
        let ask = async {
            Ok(Ports {
                ssh: qmp.forwarded_port(22).await?,
                api: qmp.forwarded_port(API_PORT).await?,
            })
        };
        let ports = self.within(&format!("{name}'s QEMU"), QEMU_DEADLINE, ask).await?;
        self.state.ports.insert(name.clone(), ports);
        self.state.dark.remove(name);
        self.client.take();
        self.save()
    }

    /// Has the supervisor run `command`, and returns that QEMU's monitor.
    pub(super) async fn run_qemu(&self, name: &Name, command: Vec<String>) -> Result<Qmp> {
        fs_err::create_dir_all(self.state.logs.join(name.as_str()))?;
        self.supervisor.start(name, command, self.log(name, Log::Qemu)).await?;
        let connect = async {
            loop {
                match self.monitor(name).await {
                    Ok(qmp) => return Ok(qmp),
                    Err(_) => tokio::time::sleep(Duration::from_millis(20)).await,
                }
            }
        };
        self.within(&format!("{name}'s QEMU"), QEMU_DEADLINE, connect).await
    }

    fn aids_of(&self, node: &Node) -> BTreeSet<Aid> {
        Aid::of_node(self.image(node), self.state.accelerator, self.state.confined)
    }

    /// What the nodes that have been powered on were given.
    pub(crate) fn aids(&self) -> impl Iterator<Item = Aid> {
        let started = self.plan.nodes().iter().filter(|it| self.state.ports.contains_key(&it.name));
        started.flat_map(|node| self.aids_of(node))
    }

    /// Leaves AppArmor on in the nodes that start from now on, even under emulation.
    pub(crate) fn confine(&mut self) {
        self.state.confined = true;
    }

    /// Ends the machine at once. Its disks stay as they were at that instant.
    pub(crate) async fn cut_power(&mut self, node: &Name) -> Result<()> {
        self.supervisor.stop(node).await?;
        self.sessions.get_mut().remove(node);
        self.client.take();
        self.state.dark.insert(node.clone());
        self.save()
    }

    /// Boots a node from the disks that it had when its power was cut.
    pub(crate) async fn restore_power(&mut self, node: &Node) -> Result<()> {
        ensure!(self.state.dark.contains(&node.name), "{} has power already", node.name);
        self.start(node, Start::Boot(self.clock().await?)).await?;
        self.await_boot(&node.name).await
    }

    /// Ends the machine for good. The data disk stays, for a node that returns under this name.
    pub(super) async fn power_off(&mut self, node: &Name) -> Result<()> {
        self.cut_power(node).await?;
        self.state.dark.remove(node);
        self.state.ports.remove(node);
        self.state.booted.remove(node);
        self.save()?;
        disks(&self.folder.path, node)[..2]
            .iter()
            .try_for_each(|it| nodekiln_host::files::remove_if_there(it))
    }

    /// Keeps these nodes from the rest. With none, the network is whole again.
    pub(crate) async fn partition(&self, cut_off: Vec<Name>) -> Result<()> {
        self.supervisor.partition(cut_off).await
    }

    /// Slowed guests fall behind the host, so a node starts at the cluster's time.
    pub(super) async fn clock(&self) -> Result<Timestamp> {
        let Some(node) = self.powered_on().next() else { return Ok(Timestamp::now()) };
        let ask = async || self.run(&node.name, "date +%s").await;
        let seconds = self.until("the cluster's time", 8 * QEMU_DEADLINE, ask).await?;
        Ok(Timestamp::from_second(seconds.trim().parse().context("`date` printed no time")?)?)
    }
}
