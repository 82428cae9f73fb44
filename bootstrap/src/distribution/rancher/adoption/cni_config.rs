//! Compares the values that an adopted RKE2 cluster gives its CNI with those that it would get.

use anyhow::Result;
use serde_json::Value;

use crate::{
    Plan,
    addons::read_yaml,
    distribution::{
        care::{Comparison, Inventory},
        rancher::manifests,
    },
};

/// Stands, within an inventory, for the HelmChartConfigs that the API has in `kube-system`.
const LIVE_CONFIGS: &str = "chart-configs";

pub(super) fn compare(
    plan: &Plan,
    inventory: &Inventory,
    comparison: &mut Comparison,
) -> Result<()> {
    let name = format!("rke2-{}", plan.cni);
    let is_cni_config =
        |object: &Value| object["kind"] == "HelmChartConfig" && object["metadata"]["name"] == name;

    for (path, text) in inventory.0.iter().filter(|(path, _)| path.contains("/server/manifests/")) {
        let mut objects = read_yaml::<Value>(path, text)?;
        objects.retain(|object| !object.is_null());
        if objects.iter().all(|object| object["kind"] == "HelmChartConfig") && objects.len() == 1 {
            comparison.changes.push(format!("{path}: replaced by `cni_values`"));
        } else {
            comparison.refusals.push(format!(
                "{path} holds the HelmChartConfig {name} beside other objects\n\
                 hint: move that one to a file of its own, which `cni_values` then replaces"
            ));
        }
    }

    let Some(live) = inventory.0.get(LIVE_CONFIGS) else { return Ok(()) };
    let live: Value = serde_json::from_str(live)?;
    let config =
        live["items"].as_array().into_iter().flatten().find(|object| is_cni_config(object));
    let Some(text) = config.and_then(|config| config["spec"]["valuesContent"].as_str()) else {
        return Ok(());
    };
    let wanted = manifests::rke2_cni_values(plan, true)?.unwrap_or_default();
    let mut lost = Vec::new();
    for found in read_yaml::<Value>(&name, text)?.iter().filter(|values| values.is_object()) {
        find_lost("cni_values", found, &wanted, &mut lost);
    }
    if !lost.is_empty() {
        comparison.refusals.push(format!(
            "{name} has values that the cluster file would change or drop: {}\n\
             hint: copy them from `kubectl -n kube-system get helmchartconfig {name} -o yaml`",
            lost.join(", ")
        ));
    }
    Ok(())
}

/// Lists the paths, and not the values, which may be secret.
fn find_lost(path: &str, found: &Value, wanted: &Value, lost: &mut Vec<String>) {
    match found.as_object() {
        Some(table) => {
            for (key, value) in table {
                find_lost(&format!("{path}.{key}"), value, &wanted[key], lost);
            }
        }
        None if found != wanted => lost.push(path.to_owned()),
        None => {}
    }
}
