//! A Terraform variables file. It names the payloads' files, and so holds no secret itself.

use std::collections::BTreeMap;

use anyhow::Result;
use serde_json::{Value, json};

use crate::{Node, Plan};

pub fn variables(plan: &Plan) -> Result<String> {
    let nodes: BTreeMap<_, _> = plan.nodes().iter().map(|one| (&one.name, node(one))).collect();
    let networks: BTreeMap<_, _> =
        plan.networks().iter().map(|network| (&network.name, network)).collect();
    let variables = json!({
        "nodekiln_format": 1,
        "cluster_name": plan.name,
        "api_address": plan.api_address,
        "networks": networks,
        "nodes": nodes,
        "firewall_rules": plan.firewall,
    });
    Ok(serde_json::to_string_pretty(&variables)? + "\n")
}

fn node(node: &Node) -> Value {
    let file = |name| format!("{}/{name}", node.name);
    json!({
        "role": node.role,
        "pool": node.pool,
        "cpus": node.cpus,
        "memory_mib": node.memory.as_mib(),
        "disk_mib": node.disk.as_mib(),
        "data_disk_mib": node.data_disk.as_ref().map(|disk| disk.size.as_mib()),
        "nics": node.nics,
        "user_data_file": file("user-data"),
        "meta_data_file": file("meta-data"),
        "network_config_file": file("network-config"),
        "seed_file": file("seed.img"),
    })
}
