//! What a distribution's providers for Cluster API are told.

use anyhow::Result;
use nodekiln_profiles::Minor;
use serde_json::Value;

use crate::{
    Node, Plan,
    payload::{Payloads, WriteFile},
};

pub(crate) trait ClusterApi {
    /// What the kinds of its control plane and of its template of settings start with.
    fn kind(&self) -> &'static str;
    fn first_release(&self, minor: Minor) -> String;
    /// Those that a machine of `node`'s pool needs, whatever its name, address and NICs.
    fn files(&self, payloads: &Payloads, node: &Node) -> Result<Vec<WriteFile>>;
    /// The spec of a pool's settings.
    fn settings(&self, plan: &Plan, node: &Node, parts: Parts) -> Value;
    /// The control plane's spec, but for its version and size.
    fn control_plane(&self, plan: &Plan, settings: Value, machines: &Reference) -> Value;
}

pub(crate) struct Parts {
    pub(crate) files: Vec<Value>,
    pub(crate) commands: Vec<&'static str>,
    /// cloud-init fills it in.
    pub(crate) provider_id: &'static str,
}

pub(crate) struct Reference {
    pub(crate) group: &'static str,
    pub(crate) version: &'static str,
    pub(crate) kind: String,
    pub(crate) name: String,
}

impl Reference {
    pub(crate) fn api_version(&self) -> String {
        format!("{}/{}", self.group, self.version)
    }

    /// As the contract v1beta2 has one.
    pub(crate) fn by_group(&self) -> Value {
        serde_json::json!({"apiGroup": self.group, "kind": self.kind, "name": self.name})
    }
}
