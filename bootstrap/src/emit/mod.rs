//! Carries payloads to the places where nodes really run, and hands a cluster to other systems.

mod cluster_api;
mod fleet;
mod proxmox;
mod terraform;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use nodekiln_profiles::{Name, cluster::Platform};

pub use self::{
    cluster_api::{SECRET_MARK, objects as cluster_api},
    fleet::{Bundled, Member, bundles as fleet},
    proxmox::script as proxmox_script,
    terraform::{module as terraform, variables as terraform_variables},
};
use crate::{Plan, payload::Payload, record::ImageId};

/// In bytes before base64, which is within the default `vm.userdata.max.length` however that is counted.
pub const CLOUDSTACK_LIMIT: usize = 32768 / 4 * 3;
/// Beside a node's NoCloud files.
pub const CLOUDSTACK_USER_DATA: &str = "cloudstack-user-data";

/// Files for another system. None holds a secret.
#[derive(Default)]
pub struct Handoff {
    pub files: BTreeMap<String, Vec<u8>>,
    pub warnings: BTreeSet<String>,
}

impl Handoff {
    fn add(&mut self, path: impl Into<String>, bytes: impl Into<Vec<u8>>) {
        self.files.insert(path.into(), bytes.into());
    }

    fn warn(&mut self, cause: impl AsRef<str>, hint: impl AsRef<str>) {
        self.warnings.insert(format!("{}\nhint: {}", cause.as_ref(), hint.as_ref()));
    }

    /// The value of `key`, or else a placeholder that is named after it.
    fn or_placeholder(&mut self, value: Option<impl ToString>, key: &str) -> String {
        value.map(|it| it.to_string()).unwrap_or_else(|| {
            let placeholder = format!(
                "replace-with-{}",
                key.trim_start_matches("provider.").replace(['.', '_'], "-")
            );
            self.warn(
                format!("the file has no `{key}`, so `{placeholder}` stands in its place"),
                "give it, and emit again",
            );
            placeholder
        })
    }
}

fn platform(plan: &Plan) -> Result<Platform<'_>> {
    plan.spec.platform().context(
        "the file names no platform to make the machines on\nhint: add `[provider.proxmox]` or `[provider.cloudstack]`",
    )
}

/// CloudStack's things are given by name or by id.
fn is_uuid(text: &str) -> bool {
    let shape = text.chars().map(|c| if c.is_ascii_hexdigit() { '0' } else { c });
    shape.eq("00000000-0000-0000-0000-000000000000".chars())
}

/// What a platform calls an image. It changes with the lock, and is fit for a tag on Proxmox.
fn image_name(ImageId { profile, lock, .. }: &ImageId) -> String {
    let profile =
        profile.to_lowercase().replace(|c: char| !c.is_ascii_alphanumeric() && c != '.', "-");
    let lock = lock.iter().map(|it| format!("-{}", hex::encode(&it.as_bytes()[..4])));
    format!("nodekiln-{profile}{}", String::from_iter(lock))
}

/// Each platform's limit on user-data, in bytes before any base64 encoding.
const USER_DATA_LIMITS: [(&str, usize); 4] = [
    ("EC2", 16 * 1024),
    ("CloudStack", CLOUDSTACK_LIMIT),
    ("OpenStack", 65535 / 4 * 3),
    // For each snippet. A node's three then keep within the 3 MiB that a VM may have in all.
    ("Proxmox", 1024 * 1024),
];

/// The platforms that would refuse `payload`, each with its limit.
pub fn exceeded_limits(payload: &Payload) -> impl Iterator<Item = (&'static str, usize)> {
    USER_DATA_LIMITS.into_iter().filter(|(_, limit)| payload.user_data.len() > *limit)
}

/// Whether `text` is the script or the variables that any release wrote for this cluster.
pub fn is_written_for(cluster: &Name, text: &str) -> bool {
    let variables: serde_json::Value = serde_json::from_str(text).unwrap_or_default();
    text.starts_with(&format!("#!/bin/sh\n# Makes the VMs of cluster {cluster}. "))
        || variables["nodekiln_format"].is_number() && variables["cluster_name"] == cluster.as_str()
}
