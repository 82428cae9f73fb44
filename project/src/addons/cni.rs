//! Keeps a cluster's CNI as its lock has it. A new nodekiln must not move a running pod network.

#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use anyhow::Result;
use nodekiln_bootstrap::{CniChart, Plan};
use nodekiln_profiles::{Name, addon::AddonSpec};

use super::{Locker, lock_file::Origin};

impl Locker<'_> {
    /// The plan's add-ons with the locked CNI. Says what `--update` would make of that.
    pub(super) fn with_locked_cni(&self, plan: &Plan) -> Result<BTreeMap<Name, AddonSpec>> {
        let Some(newest) = plan.cni_chart() else { return Ok(plan.addons()) };
        let locked = self.locked_cni(plan, newest)?.unwrap_or(newest);
        let changes = locked.changes_to(newest);
        if !changes.is_empty() {
            self.progress.note(&format!(
                "note: the cluster keeps the CNI in its lock, and `{} --update` would {}",
                self.command()?,
                changes.join(" and ")
            ));
        }
        Ok(plan.addons_with(Some(locked)))
    }

    fn locked_cni(&self, plan: &Plan, newest: CniChart) -> Result<Option<CniChart>> {
        let pins = self.pins()?.unwrap_or_default();
        let Some(pin) = pins.get(&newest.name()) else { return Ok(None) };
        let Origin::Repository { chart, version } = &pin.source else { return Ok(None) };
        let Some(locked) = newest.at(chart, version) else { return Ok(None) };
        // Only the digest of its values tells how a chart was set up.
        if let Some(earlier) = locked.as_first_locked(plan)
            && let Some(spec) = plan.addons_with(Some(earlier)).get(&earlier.name())
            && self.settings(spec)? == pin.settings
        {
            return Ok(Some(earlier));
        }
        Ok(Some(locked))
    }
}
