//! Overrides the Helm controller's defaults where those would lose data or ignore a user's values.

use serde::Serialize;
use serde_json::{Value, json};

const INJECT_ANNOTATION: &str = "rke2.cattle.io/inject-cluster-config";

/// What differs between releases in how they install a HelmChart.
#[derive(Debug, Clone, Copy)]
pub struct HelmController {
    pub failure_policy: FailurePolicy,
    /// Whether a server may rewrite a chart's file at each start, with `global` values that
    /// overrule the user's. RKE2 does so by default before 1.36.
    pub injects_cluster_config: bool,
}

/// What the controller does with a release that has failed. Its own default is to uninstall the
/// release, with the volumes and CRDs that the chart owns.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum FailurePolicy {
    /// Leaves it to be repaired by hand. All that earlier controllers can do.
    Abort,
    Retry,
}

impl HelmController {
    /// Fills in what a HelmChart or a HelmChartConfig leaves unsaid. Other objects stay as they are.
    pub(super) fn adjust(self, object: &mut Value) {
        if object["apiVersion"] != "helm.cattle.io/v1" {
            return;
        }
        set_default(object, &["spec", "failurePolicy"], json!(self.failure_policy));
        if object["kind"] != "HelmChart" {
            return;
        }
        // Otherwise Helm 4 fails a CNI's upgrade over the fields that an operator has edited.
        if object["spec"].get("bootstrap") == Some(&json!(true))
            && self.failure_policy == FailurePolicy::Retry
        {
            set_default(object, &["spec", "forceConflicts"], json!(true));
        }
        if self.injects_cluster_config {
            set_default(object, &["metadata", "annotations", INJECT_ANNOTATION], json!("false"));
        }
    }
}

/// Leaves a malformed object for the API server to refuse.
fn set_default(place: &mut Value, path: &[&str], default: Value) {
    match path.split_first() {
        None if place.is_null() => *place = default,
        Some((key, rest)) if place.is_null() || place.is_object() => {
            set_default(&mut place[key], rest, default);
        }
        _ => {}
    }
}
