//! Powers nodes on, and watches cloud-init make a cluster of them.

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use anyhow::{Context, Result};
use futures_util::future::try_join_all;
use jiff::Timestamp;
use nodekiln_bootstrap::{
    Node,
    cloud_init::Payloads,
    lifecycle::{self, API_PORT},
    seed_disk,
    text::quote,
};
use nodekiln_profiles::Name;
use serde::Deserialize;

use super::{Cluster, Keys, Ports};
use crate::{
    fault::{Fault, Log},
    files,
    qemu::{self, CONTROL_ADDRESS, CONTROL_MAC, Machine},
};

const OVERLAY: &str = "qcow2";
const SEED: &str = "seed.img";
const DATA: &str = "data.img";

const QEMU_DEADLINE: Duration = Duration::from_secs(30);
const BOOT_DEADLINE: Duration = Duration::from_secs(240);
/// An agent's wait includes the first server's start.
const JOIN_DEADLINE: Duration = Duration::from_secs(480);

/// These wait inside the guest, which costs it far less than being polled over SSH.
const AWAIT_CLOUD_INIT: &str =
    "until [ -e /run/cloud-init/result.json ]; do sleep 0.5; done; cat /run/cloud-init/result.json";

impl Cluster {
    /// Boots every planned node that is not yet running, and returns once all have joined.
    pub async fn boot(&mut self) -> Result<()> {
        let is_new = |node: &&Node| !self.state.ports.contains_key(&node.name);
        let new: Vec<Node> = self.plan.nodes().iter().filter(is_new).cloned().collect();
        self.keys.secrets.cover(&self.plan, &self.keys.inputs)?;
        let clock = self.clock().await?;
        for node in &new {
            let ports = self.power_on(node, clock).await?;
            self.state.ports.insert(node.name.clone(), ports);
            self.save()?;
        }
        let join = async |node: &Node| {
            self.await_join(node)
                .await
                .map_err(|error| Fault::blame(&node.name, Log::Journal, error))
        };
        try_join_all(new.iter().map(join)).await?;
        self.state.assignments.founded = true;
        self.plan.founded = true;
        self.save()
    }

    /// The data disk stays, for a node that returns under this name.
    pub(super) async fn power_off(&mut self, node: &Name) -> Result<()> {
        self.supervisor.stop(node).await?;
        self.sessions.get_mut().remove(node);
        if self.state.ports.remove(node).is_some() {
            self.save()?;
            fs_err::remove_file(self.disk(node, OVERLAY))?;
            fs_err::remove_file(self.disk(node, SEED))?;
        }
        Ok(())
    }

    fn disk(&self, node: &Name, kind: &str) -> PathBuf {
        self.folder.path.join(format!("{node}.{kind}"))
    }

    /// Slowed guests fall behind the host, so a new node starts at the cluster's time.
    async fn clock(&self) -> Result<Timestamp> {
        let Some(node) = self.powered_on().next() else { return Ok(Timestamp::now()) };
        let ask = self.run(&node.name, "date +%s");
        let seconds = self.within("the cluster's time", QEMU_DEADLINE, ask).await?;
        Ok(Timestamp::from_second(seconds.trim().parse().context("`date` printed no time")?)?)
    }

    async fn power_on(&self, node: &Node, clock: Timestamp) -> Result<Ports> {
        let name = &node.name;
        node.vfio.iter().try_for_each(qemu::check_vfio)?;
        let image = self.state.images.of(&node.pool);
        let (overlay, seed, data) =
            (self.disk(name, OVERLAY), self.disk(name, SEED), self.disk(name, DATA));
        if let Some(disk) = node.data_disk.as_ref().filter(|_| !data.exists()) {
            fs_err::File::create(&data)?.set_len(disk.size.as_mib() << 20)?;
        }

        let Keys { secrets, inputs, addons, .. } = &self.keys;
        let payload = Payloads {
            plan: &self.plan,
            contents: &image.software.contents(),
            secrets,
            inputs,
            addons,
        }
        .of(node)?;
        let vendor_data = vendor_data(&self.keys.identity.public)?;
        let seed_files = [&payload.files()[..], &[("vendor-data", &vendor_data)]].concat();
        files::write_private(&seed, seed_disk(&seed_files)?)?;
        qemu::create_overlay(&image.image, node.disk, &overlay).await?;
        fs_err::create_dir_all(self.state.logs.join(name.as_str()))?;

        let machine = Machine {
            node,
            image: &image.image,
            accelerator: self.state.accelerator,
            clock,
            overlay: &overlay,
            seed: &seed,
            data: node.data_disk.as_ref().map(|_| data.as_path()),
            console: &self.log(name, Log::Console),
            monitor: &self.monitor_socket(name),
        };
        self.supervisor.start(name, machine.command()?, self.log(name, Log::Qemu)).await?;
        self.until(&format!("{name}'s QEMU"), QEMU_DEADLINE, async || {
            let mut qmp = self.monitor(name).await?;
            Ok(Ports {
                ssh: qmp.forwarded_port(22).await?,
                api: qmp.forwarded_port(API_PORT).await?,
            })
        })
        .await
    }

    async fn await_join(&self, node: &Node) -> Result<()> {
        let name = &node.name;
        let what = format!("{name} to boot");
        let result =
            self.until(&what, BOOT_DEADLINE, async || self.run(name, AWAIT_CLOUD_INIT).await);
        if let Some(problems) = cloud_init_problems(&result.await?)? {
            return Err(Fault::fatal(
                name,
                Log::Console,
                format!("cloud-init failed on {name}: {problems}"),
            ));
        }
        self.progress.note(&format!("{name} has booted"));

        let unit = lifecycle::units(&self.state.software, node.role).join;
        let script = format!(
            "until state=$(systemctl is-active {unit}) || [ $state = failed ]; do sleep 1; done; echo $state"
        );
        let what = format!("{name} to join");
        let state =
            self.until(&what, JOIN_DEADLINE, async || self.run(name, &script).await).await?;
        if state.trim() != "active" {
            let journal = self.run(name, &format!("journalctl -o cat -n 15 -u {unit}")).await?;
            let cause = format!("{unit} failed on {name}:\n{}", journal.trim());
            return Err(Fault::fatal(name, Log::Journal, cause));
        }
        self.progress.note(&format!("{name} has joined"));
        Ok(())
    }
}

/// All that the harness adds to a node: an address on the control NIC, and its key for root.
fn vendor_data(public_key: &str) -> Result<String> {
    Ok(format!(
        include_str!("vendor-data.sh"),
        mac = CONTROL_MAC,
        address = CONTROL_ADDRESS,
        key = quote(public_key)?,
    ))
}

fn cloud_init_problems(result_json: &str) -> Result<Option<String>> {
    #[derive(Deserialize)]
    struct Outcome {
        errors: Vec<String>,
    }

    let versions: BTreeMap<String, Outcome> =
        serde_json::from_str(result_json).context("cloud-init's result cannot be read")?;
    let errors: Vec<String> = versions.into_values().flat_map(|outcome| outcome.errors).collect();
    Ok((!errors.is_empty()).then(|| errors.join("; ")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cloud_init_errors_are_passed_on() {
        let result =
            |errors| format!(r#"{{"v1": {{"datasource": "NoCloud", "errors": {errors}}}}}"#);
        assert_eq!(cloud_init_problems(&result("[]")).unwrap(), None);
        assert_eq!(cloud_init_problems(&result(r#"["a", "b"]"#)).unwrap().unwrap(), "a; b");
    }
}
