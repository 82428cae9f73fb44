//! A shell that knows what the distributions' scripts do by the commands in them.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use nodekiln_profiles::Name;

use super::{
    Memory, World,
    world::{Machine, Parts},
};
use crate::{Job, Output, Shell};

const SNAPSHOT: &str = "a snapshot";

impl Shell for Memory {
    async fn run(&self, node: &Name, script: &str) -> Result<Output> {
        self.read(|world| {
            world.reach(node)?;
            let text = match script {
                _ if script.contains("result.json") => r#"{"v1": {"errors": []}}"#,
                _ if script.contains("unit=nodekiln-join") => {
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

    async fn download(&self, node: &Name, script: &str, file: &Path) -> Result<Output> {
        self.read(|world| {
            world.reach(node)?;
            world.serve_api()?;
            ensure!(script.contains("snapshot save"), "it prints no snapshot");
            world.snapshot = Some(world.parts.clone().into());
            std::fs::write(file, SNAPSHOT)?;
            Ok(Output { succeeded: true, text: String::new() })
        })
        .await
    }

    /// A bundle's path is its version.
    async fn put(&self, node: &Name, file: &Path) -> Result<String> {
        let Ok(version) = file.to_str().unwrap().parse() else {
            assert_eq!(std::fs::read_to_string(file).unwrap(), SNAPSHOT);
            return self.change(|world| world.reach(node).map(|_| "/snapshot".into())).await;
        };
        self.change(|world| Ok(world.reach(node)?.bundle.replace(version))).await?;
        Ok("/bundle".into())
    }

    async fn take_back(&self, node: &Name) -> Result<()> {
        self.change(|world| Ok(world.reach(node)?.bundle.take())).await.map(drop)
    }

    /// It keeps no result, as after a reboot. So a step that is asked for twice runs twice.
    async fn run_job(&self, node: &Name, job: &Job, _: &dyn Fn(&str)) -> Result<Output> {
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
        if let Some(result) = self.perform_day_two(node, script) {
            return result;
        }
        let machine = self.parts.machines.get_mut(node).unwrap();
        if has("\"$NODEKILN_BUNDLE\"") {
            ensure!(has("=/bundle\n") && machine.bundle.is_some(), "tar: no such file");
        }
        if has("cp -Pl") && !has(".restored") {
            machine.backup = Some(machine.version);
        } else if has("rm -rf /var/lib/nodekiln/backup/files") {
            machine.backup = None;
        }
        machine.is_stopped |= ["k3s", "rke2", "kubelet.service\n"]
            .iter()
            .any(|it| has(&format!("systemctl stop {it}")))
            && !has("snapshot restore");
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

    /// `None` for the scripts of other operations.
    fn perform_day_two(&mut self, node: &Name, script: &str) -> Option<Result<()>> {
        let has = |words: &str| script.contains(words);
        let ends_restarting =
            script.lines().last().is_some_and(|it| it.starts_with("systemctl restart "));
        Some(if has("touch /var/lib/nodekiln/restore/ready") {
            assert!(has("=/snapshot\n") && self.parts.etcd.is_empty(), "{script}");
            let Parts { nodes, mut secrets, .. } = *self.snapshot.clone().unwrap();
            secrets.retain(|it| !it.starts_with(&format!("{node}.")));
            (self.parts.nodes, self.parts.secrets) = (nodes, secrets);
            self.reach(node).map(|it| it.awaits_snapshot = false)
        } else if has("certs renew") && !has("kubeadm upgrade")
            || has("rm -f /var/lib/kubelet/pki/kubelet.crt")
            || has("systemctl stop") && script.lines().count() <= 4 && has("systemctl start")
        {
            self.reach(node).unwrap().has_new_certificates = true;
            self.restart(node)
        } else if has("token rotate") || has("kubeadm token create") {
            self.serve_api().map(|()| self.parts.has_new_token = true)
        } else if has("\nwanted=") {
            if !has("\nsystemctl restart ") {
                return Some(Ok(()));
            }
            self.reach(node).unwrap().settings = has("place /etc/note ");
            self.restart(node)
        } else if ends_restarting && script.lines().count() == 2 {
            self.restart(node)
        } else if has(" member remove ") {
            let plan = self.record().plan.clone();
            let member = plan.servers().find(|it| has(&format!("//{}:2380", it.address))).unwrap();
            self.serve_api().map(|()| self.parts.etcd.retain(|it| *it != member.name))
        } else {
            return None;
        })
    }

    fn restart_upgraded(&mut self, node: &Name) {
        self.restart(node).unwrap();
        let machine = self.reach(node).unwrap();
        machine.version = machine.bundle.unwrap();
    }

    pub(super) fn restart(&mut self, node: &Name) -> Result<()> {
        // Fewer than three members can spare none, however it is done.
        if self.parts.etcd.len() >= 3 {
            self.disrupt("a restart", |world| world.reach(node).unwrap().is_stopped = true);
        }
        self.reach(node).map(|it| it.is_stopped = false)
    }
}
