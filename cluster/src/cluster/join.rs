//! Watches cloud-init make a node of a machine.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Context, Result};
use nodekiln_bootstrap::{operations, payload::first_boot::PENDING, text::quote};
use nodekiln_profiles::{Name, Role};
use serde::Deserialize;

use super::Cluster;
use crate::{
    Site,
    fault::{Fault, Log},
};

const BOOT_DEADLINE: Duration = Duration::from_secs(240);
/// An agent's wait includes the first server's start.
const JOIN_DEADLINE: Duration = Duration::from_secs(480);
/// A host may have packages to install, and a driver to compile.
const INSTALL_DEADLINE: Duration = Duration::from_secs(1800);

/// These wait inside the guest, which costs it far less than being polled over SSH.
const AWAIT_CLOUD_INIT: &str =
    "until [ -e /run/cloud-init/result.json ]; do sleep 0.5; done; cat /run/cloud-init/result.json";

impl<S: Site> Cluster<S> {
    /// Waits until cloud-init has finished on the node, and fails if cloud-init did.
    pub async fn await_boot(&self, name: &Name) -> Result<()> {
        if self.site.installer().is_some() {
            return Ok(());
        }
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
        self.agenda.rest(name);
        self.progress.note(&format!("{name} has booted"));
        Ok(())
    }

    pub(super) async fn await_join(&self, name: &Name) -> Result<()> {
        self.watch_join(name).await.map_err(|error| Fault::blame(name, Log::Journal, error))
    }

    async fn watch_join(&self, name: &Name) -> Result<()> {
        self.await_boot(name).await?;
        let role = self.node(name)?.role;
        let join = operations::units(self.software(), role).join;
        let (unit, deadline) =
            self.site.installer().map_or((join, JOIN_DEADLINE), |it| (it, INSTALL_DEADLINE));
        let milestones = operations::milestones(self.software(), role);
        let files = milestones.iter().map(|it| quote(&it.file)).collect::<Result<Vec<_>>>()?;
        let script = format!(
            "unit={unit} pending={PENDING} milestones=({})\n{}",
            files.join(" "),
            include_str!("await-join.sh")
        );
        // A host has the first one's file all the while that it installs.
        let least = 1 + usize::from(self.site.installer().is_some());
        let seen = |line: &str| {
            let Some(passed) = line.parse::<usize>().ok().filter(|it| *it >= least) else { return };
            if let [now, ahead @ ..] = milestones.get(passed - 1..).unwrap_or_default() {
                self.agenda.turn(name, now.doing, ahead.first().map(|it| it.doing));
            }
        };
        let follow = async || self.received(name, self.site.follow(name, &script, &seen).await);
        let what = format!("{name} to join");
        let joined = self.until(&what, deadline, follow);
        let output = self.unless_crashing([self.node(name)?], joined).await?;
        if output.text.lines().last() != Some("active") {
            let journal =
                self.run(name, &format!("journalctl -o cat -n 15 -u {unit} -u {join}")).await?;
            let cause = format!("{unit} failed on {name}:\n{}", journal.trim());
            return Err(Fault::fatal(name, Log::Journal, cause));
        }
        self.agenda.rest(name);
        // A K3s agent's unit is active at once, whether or not a server has answered.
        let passed = output.text.lines().filter_map(|line| line.parse::<usize>().ok()).next_back();
        self.progress.note(&match role == Role::Agent && passed < Some(milestones.len()) {
            true => format!("{name} has started {join}"),
            false => format!("{name} has joined"),
        });
        Ok(())
    }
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
    fn a_node_that_has_rebooted_since_its_join_has_joined() {
        let last_line = |pending: &str| {
            let script = format!(
                "unit=none pending={pending} milestones=(/)\n\
                 systemctl() {{ echo inactive; false; }}; sleep() {{ echo waits; exit; }}\n{}",
                include_str!("await-join.sh")
            );
            let output =
                std::process::Command::new("bash").args(["-euc", &script]).output().unwrap();
            String::from_utf8(output.stdout).unwrap().lines().last().unwrap().to_owned()
        };
        assert_eq!([last_line("/none"), last_line("/")], ["active", "waits"]);
    }

    #[test]
    fn cloud_init_errors_are_passed_on() {
        let result =
            |errors| format!(r#"{{"v1": {{"datasource": "NoCloud", "errors": {errors}}}}}"#);
        assert_eq!(cloud_init_problems(&result("[]")).unwrap(), None);
        assert_eq!(cloud_init_problems(&result(r#"["a", "b"]"#)).unwrap().unwrap(), "a; b");
    }
}
