//! Which host gets a VM, and what would keep one from being made.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use nodekiln_bootstrap::{Node, Plan};
use nodekiln_profiles::{Name, Role, cluster};
use serde::Deserialize;

use super::Proxmox;
use crate::platform::namesake;

const ON_VMS: [&str; 9] = [
    "VM.Allocate",
    "VM.Config.CDROM",
    "VM.Config.CPU",
    "VM.Config.Disk",
    "VM.Config.HWType",
    "VM.Config.Memory",
    "VM.Config.Network",
    "VM.Config.Options",
    "VM.PowerMgmt",
];
/// The first lets files be deleted, and a seed must be.
const ON_UPLOADS: [&str; 3] =
    ["Datastore.Allocate", "Datastore.AllocateTemplate", "Datastore.Audit"];

/// The hosts that are online, and what of the cluster each has.
pub(super) struct Room<'a> {
    stated: &'a cluster::Proxmox,
    hosts: BTreeMap<String, Load>,
    placed: BTreeMap<Name, String>,
}

#[derive(Default)]
struct Load {
    servers: usize,
    nodes: usize,
    /// The devices of each mapping that the cluster does not use.
    free: BTreeMap<String, i64>,
}

impl Room<'_> {
    /// The one with the fewest servers for a server, and then with the fewest nodes. An error has its fix.
    pub(super) fn take(&mut self, plan: &Plan, node: &Node) -> Result<String, String> {
        if let Some(host) = self.placed.get(&node.name) {
            return Ok(host.clone());
        }
        let (allowed, gpus) = (self.stated.hosts_of(&node.pool), self.stated.gpus_of(&node.pool));
        let online = Vec::from_iter(self.hosts.iter().filter(|(host, _)| {
            allowed.is_empty() || allowed.iter().any(|it| it.as_str() == *host)
        }));
        let has_gpus = |load: &Load| {
            gpus.iter().all(|gpu| {
                load.free
                    .get(gpu.as_str())
                    .is_some_and(|free| *free >= gpus.iter().filter(|it| *it == gpu).count() as i64)
            })
        };
        let best = online.iter().filter(|it| has_gpus(it.1)).min_by_key(|(_, load)| {
            (if node.role == Role::Server { load.servers } else { 0 }, load.nodes)
        });
        let host = best.map(|it| it.0.clone()).ok_or_else(|| match online.is_empty() {
            true => format!("none of the hosts for {} is online\nhint: check `hosts`; these are: {}", node.name, Vec::from_iter(self.hosts.keys().cloned()).join(", ")),
            false => format!(
                "no host for {} has a free device of each of: {}\nhint: add devices to the mapping, and give the token Mapping.Use on it",
                node.name,
                Vec::from_iter(gpus.iter().map(|it| it.as_str())).join(", ")
            ),
        })?;
        self.put(plan, &node.name, &host);
        Ok(host)
    }

    fn put(&mut self, plan: &Plan, name: &Name, host: &str) {
        self.placed.insert(name.clone(), host.to_owned());
        let Some((load, node)) = self.hosts.get_mut(host).zip(plan.node(name).ok()) else { return };
        (load.nodes, load.servers) =
            (load.nodes + 1, load.servers + usize::from(node.role == Role::Server));
        self.stated
            .gpus_of(&node.pool)
            .iter()
            .for_each(|gpu| *load.free.entry(gpu.to_string()).or_default() -= 1);
    }
}

impl Proxmox {
    pub(super) fn room(&self, plan: &Plan) -> Result<Room<'_>> {
        #[derive(Deserialize)]
        struct Mapping {
            id: String,
            map: Vec<String>,
        }

        let hosts = self.online_hosts()?.into_iter().map(|it| (it, Load::default())).collect();
        let mut room = Room { stated: &self.stated, hosts, placed: BTreeMap::new() };
        if self.stated.pools.values().any(|it| !it.gpus.is_empty()) {
            for Mapping { id, map } in self.api.get::<Vec<Mapping>>("cluster/mapping/pci", &[])? {
                for host in map
                    .iter()
                    .filter_map(|it| it.split(',').find_map(|it| it.strip_prefix("node=")))
                {
                    room.hosts
                        .get_mut(host)
                        .into_iter()
                        .for_each(|it| *it.free.entry(id.clone()).or_default() += 1);
                }
            }
        }
        self.own()?.iter().for_each(|(node, guest)| room.put(plan, node, &guest.host));
        Ok(room)
    }

    pub(super) fn obstacles(&self, plan: &Plan, arriving: &[&Node]) -> Result<Vec<String>> {
        let mut wanted = BTreeMap::from([
            (self.vm_path(), Vec::from(ON_VMS)),
            (format!("/storage/{}", self.stated.uploads()), ON_UPLOADS.into()),
        ]);
        for storage in
            BTreeSet::from_iter(arriving.iter().map(|it| self.stated.storage_of(&it.pool)))
        {
            wanted
                .entry(format!("/storage/{storage}"))
                .or_default()
                .push("Datastore.AllocateSpace");
        }
        let mut problems = Vec::new();
        for (path, privileges) in wanted {
            let lacking = self.lacking(&path, &privileges)?;
            problems.extend((!lacking.is_empty()).then(|| {
                format!(
                    "the token lacks {} on {path}\nhint: give that to the token, and to its user",
                    lacking.join(", ")
                )
            }));
        }
        let names = BTreeSet::from_iter(arriving.iter().map(|it| it.name.as_str()));
        for other in self
            .guests()?
            .iter()
            .filter(|it| self.node_of(it).is_none() && names.contains(&*it.name))
        {
            problems.push(namesake(other.vmid, &other.name));
        }
        let mut room = self.room(plan)?;
        problems.extend(arriving.iter().filter_map(|node| room.take(plan, node).err()));
        Ok(problems)
    }
}
