//! The keys that only `emit` reads. Their comments are the manual's reference.

use schemars::JsonSchema;
use serde::Deserialize;

use super::Label;
use crate::Name;

#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ClusterApi {
    /// Of every object, by default `default`.
    pub namespace: Option<Name>,
    /// The Secret that has the platform's login. By default the Proxmox provider's own, or for
    /// CloudStack `cloudstack-credentials`.
    pub credentials: Option<Name>,
}

#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Fleet {
    /// The address of the git repository that the bundles are committed to.
    pub repo: Option<Label>,
    /// By default `main`.
    pub branch: Option<Label>,
    /// Where `--out` lies in that repository, by default its root.
    pub path: Option<Label>,
    /// The workspace of the GitRepo and its clusters, by default `fleet-default`.
    pub namespace: Option<Name>,
}
