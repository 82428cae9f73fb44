//! A pod network with no daemon and no per-node routes.
//!
//! Each node bridges its own pods, treats the whole pod range as on-link on the cluster NIC, and
//! answers ARP there for its own part of it. So a node's payload never changes when others join.
//! The nodes must share one layer-2 segment that does not filter by source address.

use anyhow::Result;
use serde_json::{Value, json};

use super::image::CNI_TEMPLATE;
use crate::{Plan, payload::WriteFile};

pub(super) const UNIT: &str = "nodekiln-pod-network.service";

pub(super) fn route(plan: &Plan) -> Value {
    json!({"to": plan.pod_cidr, "scope": "link"})
}

pub(super) fn files(plan: &Plan) -> Result<[WriteFile; 2]> {
    let cni = json!({
        "cniVersion": "1.0.0",
        "name": "pods",
        "plugins": [
            {
                "type": "bridge",
                "bridge": "cni0",
                "isDefaultGateway": true,
                "hairpinMode": true,
                "mtu": plan.cluster_network().mtu.unwrap_or(1500),
                "ipam": {"type": "host-local", "ranges": [[{"subnet": "{{.PodCIDR}}"}]]},
            },
            {"type": "portmap", "capabilities": {"portMappings": true}},
        ],
    });
    let unit = format!(
        include_str!("files/nodekiln-pod-network.service"),
        interface = plan.cluster_network().interface(),
        pods = plan.pod_cidr,
    );
    Ok([
        WriteFile::public(CNI_TEMPLATE, serde_json::to_string_pretty(&cni)? + "\n"),
        WriteFile::public(format!("/etc/systemd/system/{UNIT}"), unit),
    ])
}
