//! Boots new nodes, and watches cloud-init make a cluster of them.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Context, Result};
use futures_util::future::try_join_all;
use nodekiln_bootstrap::{
    Node, Plan, operations,
    payload::{Payload, Payloads},
    seed_disk,
    text::quote,
};
use nodekiln_host::files;
use nodekiln_profiles::Name;
use serde::Deserialize;

use super::{Cluster, Keys, State, power::disks};
use crate::{
    fault::{Fault, Log},
    qemu::{self, CONTROL_ADDRESS, CONTROL_MAC, Start},
};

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
            // An interrupted run may have started this machine and not recorded it.
            self.supervisor.stop(&node.name).await?;
            let image = self.state.images.of(&node.pool).image.clone();
            self.state.booted.insert(node.name.clone(), image);
            self.state.joining.insert(node.name.clone());
            self.make_disks(node).await?;
            let [_, seed, _] = disks(&self.folder.path, &node.name);
            files::write_private(&seed, seed_of(node, &self.plan, &self.state, &self.keys)?)?;
            self.start(node, Start::Boot(clock)).await?;
        }
        self.await_joins().await
    }

    /// Also waits for the nodes that an interrupted run has started.
    pub(super) async fn await_joins(&mut self) -> Result<()> {
        let join = async |node: &Node| {
            self.await_join(node)
                .await
                .map_err(|error| Fault::blame(&node.name, Log::Journal, error))
        };
        let joining = self.powered_on().filter(|node| self.state.joining.contains(&node.name));
        try_join_all(joining.map(join)).await?;
        self.state.joining.clear();
        self.state.assignments.founded = true;
        self.plan.founded = true;
        self.save()
    }

    /// The overlay, and the data disk unless the node has one from an earlier life.
    pub(super) async fn make_disks(&self, node: &Node) -> Result<()> {
        let [overlay, _, data] = disks(&self.folder.path, &node.name);
        if let Some(disk) = node.data_disk.as_ref().filter(|_| !data.exists()) {
            fs_err::File::create(&data)?.set_len(disk.size.as_mib() << 20)?;
        }
        qemu::create_overlay(self.image(node), node.disk, &overlay).await
    }

    pub(super) async fn await_boot(&self, name: &Name) -> Result<()> {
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
        Ok(())
    }

    async fn await_join(&self, node: &Node) -> Result<()> {
        let name = &node.name;
        self.await_boot(name).await?;
        let unit = operations::units(&self.state.software, node.role).join;
        let script = format!(
            "until state=$(systemctl is-active {unit}) || [ $state = failed ]; do sleep 1; done; echo $state"
        );
        let state = self
            .until("the nodes to join", JOIN_DEADLINE, async || self.run(name, &script).await)
            .await?;
        if state.trim() != "active" {
            let journal = self.run(name, &format!("journalctl -o cat -n 15 -u {unit}")).await?;
            let cause = format!("{unit} failed on {name}:\n{}", journal.trim());
            return Err(Fault::fatal(name, Log::Journal, cause));
        }
        self.progress.note(&format!("{name} has joined"));
        Ok(())
    }
}

/// The disk from which cloud-init sets `node` up.
pub(super) fn seed_of(node: &Node, plan: &Plan, state: &State, keys: &Keys) -> Result<Vec<u8>> {
    let payload = payload_of(node, plan, state, keys)?;
    let vendor_data = vendor_data(&keys.identity.public)?;
    seed_disk(&[&payload.files()[..], &[("vendor-data", &vendor_data)]].concat())
}

pub(super) fn payload_of(node: &Node, plan: &Plan, state: &State, keys: &Keys) -> Result<Payload> {
    let Keys { secrets, inputs, addons, .. } = keys;
    let contents = &state.images.of(&node.pool).software.contents();
    Payloads { plan, contents, secrets, inputs, addons }.of(node)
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
