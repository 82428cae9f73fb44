//! Carries payloads to the places where nodes really run.

mod proxmox;
mod terraform;

pub use proxmox::script as proxmox_script;
pub use terraform::variables as terraform_variables;

use nodekiln_profiles::Name;

use crate::payload::Payload;

/// Each platform's limit on user-data, in bytes before any base64 encoding.
const USER_DATA_LIMITS: [(&str, usize); 4] = [
    ("EC2", 16 * 1024),
    ("CloudStack", 32768 / 4 * 3),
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
