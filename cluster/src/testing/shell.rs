//! A shell that knows what the distributions' scripts do by the commands in them.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use nodekiln_profiles::Name;

use super::{Memory, World, world::Machine};
use crate::{Job, Output, Shell};

impl Shell for Memory {
    async fn run(&self, node: &Name, script: &str) -> Result<Output> {
        self.read(|world| {
            world.reach(node)?;
            let text = match script {
                _ if script.contains("result.json") => r#"{"v1": {"errors": []}}"#,
                _ if script.contains("is-active nodekiln-join") => {
                    let state = world.try_to_join(node);
                    ensure!(state != "activating", "it is still joining");
                    state
                }
                _ if world.parts.machines[node].is_stopped => "inactive",
                _ => "active",
            };
            Ok(Output { succeeded: true, text: text.into() })
        })
        .await
    }

    /// A bundle's path is its version.
    async fn put(&self, node: &Name, file: &Path) -> Result<String> {
        let version = file.to_str().unwrap().parse()?;
        self.change(|world| Ok(world.reach(node)?.bundle.replace(version))).await?;
        Ok("/bundle".into())
    }

    async fn take_back(&self, node: &Name) -> Result<()> {
        self.change(|world| Ok(world.reach(node)?.bundle.take())).await.map(drop)
    }

    /// It keeps no result, as after a reboot. So a step that is asked for twice runs twice.
    async fn run_job(&self, node: &Name, job: &Job) -> Result<Output> {
        self.change(|world| {
            world.reach(node)?;
            let result = world.perform(node, &job.script);
            Ok(Output {
                succeeded: result.is_ok(),
                text: result.err().map(|it| it.to_string()).unwrap_or_default(),
            })
        })
        .await
    }
}

impl World {
    fn reach(&mut self, node: &Name) -> Result<&mut Machine> {
        self.parts.machines.get_mut(node).filter(|it| it.has_power).context("connection refused")
    }

    fn perform(&mut self, node: &Name, script: &str) -> Result<()> {
        let has = |words: &str| script.contains(words);
        let machine = self.parts.machines.get_mut(node).unwrap();
        if has("\"$NODEKILN_BUNDLE\"") {
            ensure!(has("=/bundle\n") && machine.bundle.is_some(), "tar: no such file");
        }
        if has("cp -Pl") {
            machine.backup = Some(machine.version);
        } else if has("rm -rf /var/lib/nodekiln/backup/files") {
            machine.backup = None;
        }
        machine.is_stopped |= has("systemctl stop k3s") || has("systemctl stop rke2");
        if has("\" -ef \"") {
            machine.version = machine.backup.take().unwrap_or(machine.version);
        }
        machine.is_stopped &= !has("systemctl start");

        if has("--cluster-reset ") || has("snapshot restore") {
            self.parts.etcd = [node.clone()].into();
            self.parts.nodes.values_mut().for_each(|is_cordoned| *is_cordoned = false);
        } else if has("/rejoining") {
            ensure!(self.has_quorum(), "there is no cluster to join");
            self.parts.etcd.insert(node.clone());
        } else if has("kubeadm upgrade")
            || has("systemctl restart k3s")
            || has("systemctl restart rke2")
        {
            self.serve_api()?;
            self.restart_upgraded(node);
        } else if has("remove-etcd-member") || has("/remove=true") {
            self.serve_api()?;
            let named =
                script.split_once("--overwrite node ").and_then(|it| it.1.split(' ').next());
            let member = named.map_or(Ok(node.clone()), str::parse)?;
            self.disrupt("a member's removal", |world| {
                world.parts.etcd.remove(&member);
            });
        }
        Ok(())
    }

    fn restart_upgraded(&mut self, node: &Name) {
        // Fewer than three members can spare none, however it is done.
        if self.parts.etcd.len() >= 3 {
            self.disrupt("a restart", |world| world.reach(node).unwrap().is_stopped = true);
        }
        let machine = self.reach(node).unwrap();
        (machine.version, machine.is_stopped) = (machine.bundle.unwrap(), false);
    }
}
