//! What a running cluster should look like, and the steps that upgrade it.

use anyhow::{Result, ensure};
use nodekiln_profiles::{Name, Role};

use crate::{Plan, Software, distribution};

pub const API_PORT: u16 = 6443;

/// Upgrade scripts find the target's bundle, a tar archive, at the path in this variable.
pub const BUNDLE_VARIABLE: &str = "NODEKILN_BUNDLE";

/// A node's systemd units.
#[derive(Debug, Clone, Copy)]
pub struct Units {
    /// Is active once the node has founded or joined the cluster, and failed if it could not.
    pub join: &'static str,
    /// Runs the kubelet.
    pub kubelet: &'static str,
}

/// Pods that a healthy cluster runs in `kube-system`.
#[derive(Debug, Clone)]
pub struct ExpectedPods {
    /// The name of their static pod, DaemonSet or Deployment.
    pub name: &'static str,
    pub count: usize,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum UpgradeStep {
    /// Runs each script as root on its node, all at once.
    Run {
        what: &'static str,
        scripts: Vec<(Name, String)>,
    },
    Drain(Name),
    Uncordon(Name),
    /// Waits until the node is Ready and its kubelet reports the target version.
    AwaitKubelet(Name),
    /// Waits until the whole cluster is healthy, so that the next disruption is the only one.
    AwaitHealth,
}

pub fn units(software: &Software, role: Role) -> Units {
    distribution::of(software.distribution).units(role)
}

pub fn expected_pods(plan: &Plan, software: &Software) -> Vec<ExpectedPods> {
    distribution::of(software.distribution).expected_pods(plan)
}

/// Refuses a change of distribution, a downgrade and a skipped minor.
pub fn check_upgrade(from: &Software, to: &Software) -> Result<()> {
    let (old, new) = (from.kubernetes, to.kubernetes);
    ensure!(
        from.distribution == to.distribution,
        "a {} cluster cannot be upgraded to {}\nhint: upgrade to another {0} profile",
        from.distribution,
        to.distribution,
    );
    ensure!(new >= old, "{old} to {new} is a downgrade\nhint: upgrade to a later version");
    let next = old.minor.next();
    ensure!(new.minor <= next, "{old} to {new} skips a minor\nhint: upgrade to {next} first");
    Ok(())
}

pub fn upgrade(plan: &Plan, from: &Software, to: &Software) -> Result<Vec<UpgradeStep>> {
    check_upgrade(from, to)?;
    distribution::of(to.distribution).upgrade(plan, from, to)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{EDGE, kubeadm, try_plan};

    #[test]
    fn downgrades_and_skipped_minors_are_refused() {
        let check = |to| {
            check_upgrade(&kubeadm("1.32.3", "3.5.16"), &kubeadm(to, "3.5.16"))
                .map_err(|error| error.to_string().lines().next().unwrap().to_owned())
        };
        assert_eq!(check("1.32.4"), Ok(()));
        assert_eq!(check("1.33.0"), Ok(()));
        assert_eq!(check("1.32.2").unwrap_err(), "v1.32.3 to v1.32.2 is a downgrade");
        assert_eq!(check("1.34.0").unwrap_err(), "v1.32.3 to v1.34.0 skips a minor");
    }

    #[test]
    fn kubeadm_loads_images_everywhere_then_takes_servers_then_agents() {
        let (from, to) = (kubeadm("1.31.4", "3.5.16"), kubeadm("1.32.3", "3.5.21"));
        let steps = upgrade(&try_plan(EDGE).unwrap(), &from, &to).unwrap();
        let describe = |step: &UpgradeStep| match step {
            UpgradeStep::Run { what, scripts } => (scripts.iter())
                .map(|(node, script)| {
                    // The add-on manifest is covered by the payload snapshots.
                    let script = script.split("<<'MANIFEST'").next().unwrap();
                    format!("== {what} on {node}\n{script}\n")
                })
                .collect(),
            other => format!("== {other:?}\n"),
        };
        insta::assert_snapshot!(steps.iter().map(describe).collect::<String>());
    }
}
