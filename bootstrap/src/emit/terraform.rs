//! A module for Terraform, and its variables. They name the payloads' files, and so hold no secret.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use nodekiln_profiles::{
    Name,
    cluster::{ByPool, CloudStack, Platform, Proxmox},
};
use serde_json::{Value, json};

use super::{CLOUDSTACK_USER_DATA, Handoff, image_name, is_uuid};
use crate::{Node, Plan, record::ImageId};

pub fn variables(plan: &Plan) -> Result<String> {
    text(&common(plan))
}

pub fn module(plan: &Plan, images: &ByPool<ImageId>) -> Result<Handoff> {
    let (mut out, mut variables) = (Handoff::default(), common(plan));
    for node in plan.nodes() {
        variables["nodes"][node.name.as_str()]["image"] = json!(image_name(images.of(&node.pool)));
    }
    let main = match super::platform(plan)? {
        Platform::Proxmox(it) => {
            on_proxmox(plan, it, &mut variables, &mut out);
            include_str!("terraform/proxmox.tf")
        }
        Platform::CloudStack(it) => {
            on_cloudstack(plan, it, &mut variables, &mut out);
            include_str!("terraform/cloudstack.tf")
        }
    };
    out.add("main.tf", main);
    out.add("variables.tf", include_str!("terraform/variables.tf"));
    out.add("nodekiln.auto.tfvars.json", text(&variables)?);
    out.add(".gitignore", "/payloads/\n/images/\n/.terraform/\n*.tfstate\n*.tfstate.*\n");
    out.warn(
        "the module reads each node's payload from `payloads/`, and Terraform's state and plans will hold their secrets",
        "write them there with `nodekiln cloud-init`, and keep the state encrypted and out of git",
    );
    Ok(out)
}

/// A node keeps its host as its pool grows or shrinks.
fn on_proxmox(plan: &Plan, proxmox: &Proxmox, variables: &mut Value, out: &mut Handoff) {
    let mut counts = BTreeMap::<_, usize>::new();
    for node in plan.nodes() {
        let (hosts, count) = (proxmox.hosts_of(&node.pool), counts.entry(&node.pool).or_default());
        let number = node
            .name
            .as_str()
            .rsplit('-')
            .next()
            .and_then(|it| it.parse::<usize>().ok()?.checked_sub(1));
        let host = hosts.get(number.unwrap_or(*count) % hosts.len().max(1));
        *count += 1;
        variables["nodes"][node.name.as_str()]["platform"] = json!({
            "host": out.or_placeholder(host, "provider.proxmox.hosts"),
            "storage": proxmox.storage_of(&node.pool),
            "cables": plan.cables(proxmox, node),
            "gpus": proxmox.gpus_of(&node.pool),
        });
    }
    variables["platform"] = json!({
        "url": proxmox.url,
        "upload_storage": proxmox.uploads(),
        "resource_pool": proxmox.resource_pool,
        "cpu": proxmox.cpu_type(),
        "start_at_boot": proxmox.start_at_boot.unwrap_or(true),
        "tags": BTreeSet::from_iter(&proxmox.tags),
    });
}

fn on_cloudstack(plan: &Plan, cloud: &CloudStack, variables: &mut Value, out: &mut Handoff) {
    for node in plan.nodes() {
        let own = &mut variables["nodes"][node.name.as_str()];
        own["user_data_file"] = json!(format!("{}/{CLOUDSTACK_USER_DATA}", node.name));
        own["platform"] = json!({"offering": out.or_placeholder(cloud.offering_of(&node.pool), "provider.cloudstack.offering")});
    }
    let mut id = |name: &Name| {
        let id = Some(cloud.network(name)).filter(|it| is_uuid(it));
        if id.is_none() {
            out.warn(
                format!("Terraform needs the id of network `{name}`"),
                format!("give it as `provider.cloudstack.networks.{name}`"),
            );
        }
        id.map_or(format!("replace-with-id-of-{name}"), str::to_owned)
    };
    let networks = BTreeMap::from_iter(plan.networks().iter().map(|it| (&it.name, id(&it.name))));
    let has_disks = plan.nodes().iter().any(|it| it.data_disk.is_some());
    variables["platform"] = json!({
        "url": cloud.url,
        "zone": out.or_placeholder(cloud.zone.as_ref(), "provider.cloudstack.zone"),
        "project": cloud.project,
        "disk_offering": has_disks.then(|| out.or_placeholder(cloud.disk_offering.as_ref(), "provider.cloudstack.disk_offering")),
        "os_type": cloud.template_os(),
        "affinity_type": cloud.affinity_type(),
        "network_ids": networks,
        "public_address": cloud.public_address.as_ref().map(ToString::to_string),
        "balanced": cloud.public_address.as_ref().map_or(Vec::new(), |_| plan.balanced()),
        "ranges": {"clients": cloud.clients, "nodes": [plan.cluster_network().cidr], "pods": [plan.pod_cidr]},
    });
}

fn text(variables: &Value) -> Result<String> {
    Ok(serde_json::to_string_pretty(variables)? + "\n")
}

fn common(plan: &Plan) -> Value {
    let nodes: BTreeMap<_, _> = plan.nodes().iter().map(|one| (&one.name, node(one))).collect();
    let networks: BTreeMap<_, _> =
        plan.networks().iter().map(|network| (&network.name, network)).collect();
    json!({
        "nodekiln_format": 1,
        "cluster_name": plan.name,
        "api_address": plan.api_address,
        "networks": networks,
        "nodes": nodes,
        "firewall_rules": plan.firewall,
    })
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
