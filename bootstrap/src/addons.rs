//! Add-ons as the YAML that a K3s or RKE2 server applies from its manifests folder.

mod context;
mod manifest;

use std::collections::BTreeSet;

use anyhow::{Context as _, Result, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use nodekiln_profiles::{Name, OciReference, addon::AddonSpec, cluster::SecretSource};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{Secret, text};
pub use context::Context;
pub(crate) use context::table_to_json;
pub use manifest::{Manifest, read_yaml};

/// The Helm controller hands the encoded chart to its job in a ConfigMap, which holds 1 MiB.
const LARGEST_CHART: usize = (1 << 20) / 4 * 3;

/// An add-on with all of its content.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Addon {
    pub name: Name,
    pub images: BTreeSet<OciReference>,
    pub content: Content,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Content {
    Manifests(Vec<Manifest>),
    Chart(Release),
}

/// A chart, and how to install it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Release {
    archive_base64: String,
    namespace: Name,
    values: toml::Table,
    bootstrap: bool,
    #[serde(default)]
    adopts: bool,
    /// Each with the keys that lead to it. No variable is filled in these.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    secret_values: Vec<(Vec<String>, Secret)>,
}

/// What the Helm controller does with a CNI's release that has failed. Its own default is to
/// uninstall it, which would take the pod network down.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum FailurePolicy {
    /// Leaves it to be repaired by hand. All that earlier controllers can do.
    Abort,
    Retry,
}

impl Addon {
    /// One YAML stream: the manifests, or a `HelmChart` that carries its chart. `policy` is for a
    /// `bootstrap` chart.
    pub fn manifest(&self, context: &Context, policy: FailurePolicy) -> Result<String> {
        let rendered = match &self.content {
            Content::Manifests(files) => join(files, context),
            Content::Chart(release) => release.helm_chart(&self.name, context, policy),
        };
        rendered.with_context(|| format!("add-on `{}`", self.name))
    }
}

fn join(files: &[Manifest], context: &Context) -> Result<String> {
    let mut parts = files.iter().map(|file| file.render(context)).collect::<Result<Vec<_>>>()?;
    parts.retain(|part| !part.is_empty());
    Ok(parts.join("---\n"))
}

impl Release {
    /// `archive` is the chart as a `.tgz` file.
    pub fn new(archive: &[u8], spec: &AddonSpec) -> Result<Self> {
        ensure!(
            archive.len() <= LARGEST_CHART,
            "the chart is {} KiB packed, and a HelmChart object carries at most {} KiB\n\
             hint: list large files in .helmignore, or add the output of `helm template` as manifests",
            archive.len().div_ceil(1024),
            LARGEST_CHART / 1024,
        );
        Ok(Self {
            archive_base64: BASE64_STANDARD.encode(archive),
            namespace: spec.namespace.clone().map_or_else(|| "default".parse(), Ok)?,
            values: spec.values.clone(),
            bootstrap: spec.bootstrap,
            adopts: spec.adopts,
            secret_values: Vec::new(),
        })
    }

    pub fn namespace(&self) -> &Name {
        &self.namespace
    }

    /// Takes in those of `spec`'s secret values that `read` gives.
    pub fn with_secrets<'a>(
        mut self,
        spec: &AddonSpec,
        read: impl Fn(&SecretSource) -> Option<&'a str>,
    ) -> Self {
        let value = |(keys, source): &(Vec<String>, _)| {
            Some((keys.clone(), Secret::new(read(source)?.to_owned())))
        };
        self.secret_values = spec.secret_values.0.iter().filter_map(value).collect();
        self
    }

    pub fn values(&self, context: &Context) -> Result<Value> {
        let mut values = context.values(&self.values)?;
        for (keys, secret) in &self.secret_values {
            let mut place = &mut values;
            for key in keys {
                ensure!(
                    place.is_object() || place.is_null(),
                    "`values` has no table where `secret_values.{}` goes\nhint: remove one of the two",
                    keys.join(".")
                );
                place = &mut place[key];
            }
            *place = secret.expose().into();
        }
        values.sort_all_objects();
        Ok(values)
    }

    fn helm_chart(&self, name: &Name, context: &Context, policy: FailurePolicy) -> Result<String> {
        let mut spec = json!({
            "chartContent": self.archive_base64,
            "createNamespace": true,
            "targetNamespace": self.namespace,
        });
        if !self.values.is_empty() || !self.secret_values.is_empty() {
            spec["valuesContent"] = text::yaml(&self.values(context)?)?.into();
        }
        if self.bootstrap {
            spec["bootstrap"] = true.into();
            spec["failurePolicy"] = json!(policy);
            // Otherwise Helm 4 fails an upgrade over the fields that an operator has edited.
            if policy == FailurePolicy::Retry {
                spec["forceConflicts"] = true.into();
            }
        }
        if self.adopts {
            spec["takeOwnership"] = true.into();
        }
        spec.sort_all_objects();
        text::yaml(&json!({
            "apiVersion": "helm.cattle.io/v1",
            "kind": "HelmChart",
            "metadata": { "name": name, "namespace": "kube-system" },
            "spec": spec,
        }))
    }
}

#[cfg(test)]
mod tests;
