//! What the cloud offers, and whether that fits the cluster.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};
use ipnet::IpNet;
use nodekiln_bootstrap::{Node, Plan};
use nodekiln_profiles::{Name, read};
use serde::Deserialize;

use super::{CloudStack, api::Fields};
use crate::{http::fields, platform::namesake};

pub(super) struct Catalogue {
    pub(super) zone: Entry,
    offerings: Vec<Entry>,
    disk_offerings: Vec<Entry>,
    networks: Vec<Entry>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub(super) struct Entry {
    pub(super) id: String,
    name: String,
    pub(super) securitygroupsenabled: bool,
    cidr: Option<IpNet>,
    iscustomized: bool,
    cpunumber: u16,
    cpuspeed: Option<u32>,
    /// In MiB, and the other in GiB.
    memory: u64,
    disksize: u64,
}

/// The one of this name or id.
fn find<'a>(entries: &'a [Entry], what: &str, wanted: &str) -> Result<&'a Entry> {
    let found = Vec::from_iter(entries.iter().filter(|it| it.name == wanted || it.id == wanted));
    ensure!(found.len() < 2, "CloudStack has more than one {what} `{wanted}`\nhint: give its id");
    found.first().copied().with_context(|| {
        format!(
            "CloudStack has no {what} `{wanted}`\nhint: {}",
            read::suggestion(wanted, &Vec::from_iter(entries.iter().map(|it| &*it.name)))
        )
    })
}

impl CloudStack {
    pub(super) fn catalogue(&self) -> Result<&Catalogue> {
        if let Some(known) = self.catalogue.get() {
            return Ok(known);
        }
        let zones: Vec<Entry> = self.api.list("listZones", "zone", Vec::new())?;
        let zone = match (&self.stated.zone, zones.as_slice()) {
            (Some(wanted), _) => find(&zones, "zone", wanted.as_str())?.clone(),
            (None, [only]) => only.clone(),
            _ => anyhow::bail!("CloudStack has {} zones\nhint: name one as `zone`", zones.len()),
        };
        let here = || fields!["zoneid" => zone.id];
        let catalogue = Catalogue {
            offerings: self.api.list("listServiceOfferings", "serviceoffering", here())?,
            disk_offerings: self.api.list("listDiskOfferings", "diskoffering", here())?,
            networks: self.api.list(
                "listNetworks",
                "network",
                self.api.owned([here(), fields!["canusefordeploy" => true]].concat()),
            )?,
            zone,
        };
        Ok(self.catalogue.get_or_init(|| catalogue))
    }

    pub(super) fn network_id(&self, plan: &Plan, own: &Name) -> Result<&str> {
        let found = find(&self.catalogue()?.networks, "network", self.stated.network(own))?;
        let planned = plan.networks().iter().find(|it| it.name == *own).map(|it| it.cidr);
        if let Some(cidr) = found.cidr.filter(|it| Some(it.trunc()) != planned) {
            anyhow::bail!(
                "CloudStack's network `{}` is {cidr}, which the file's `{own}` is not\nhint: give that as its `cidr`",
                found.name
            );
        }
        Ok(&found.id)
    }

    /// The parameters that give a VM its size.
    pub(super) fn compute(&self, node: &Node) -> Result<Fields> {
        let wanted = self.stated.offering_of(&node.pool).with_context(|| {
            format!(
                "the pool `{}` has no compute offering\nhint: name one as `offering`",
                node.pool
            )
        })?;
        let offering = find(&self.catalogue()?.offerings, "compute offering", wanted.as_str())?;
        let mut parameters = fields!["serviceofferingid" => offering.id];
        if offering.iscustomized {
            parameters.extend(fields!["details[0].cpuNumber" => node.cpus, "details[0].memory" => node.memory.as_mib()]);
            parameters.extend(
                offering
                    .cpuspeed
                    .is_none()
                    .then(|| ("details[0].cpuSpeed".to_owned(), "1000".to_owned())),
            );
        } else {
            ensure!(
                offering.cpunumber >= node.cpus && offering.memory >= node.memory.as_mib(),
                "the offering `{}` is smaller than the pool `{}`, which has {} CPUs and {}\nhint: name a larger one, or a custom one",
                offering.name,
                node.pool,
                node.cpus,
                node.memory
            );
        }
        Ok(parameters)
    }

    /// Likewise, its data disk.
    pub(super) fn storage(&self, node: &Node) -> Result<Option<Fields>> {
        let Some(disk) = &node.data_disk else { return Ok(None) };
        let wanted = self
            .stated
            .disk_offering
            .as_ref()
            .context("data disks have no offering\nhint: name one as `disk_offering`")?;
        let (offering, size) = (
            find(&self.catalogue()?.disk_offerings, "disk offering", wanted.as_str())?,
            disk.size.as_gib(),
        );
        ensure!(
            offering.iscustomized || offering.disksize >= size,
            "the offering `{}` is smaller than the data disks of `{}`\nhint: name a larger one, or a custom one",
            offering.name,
            node.pool
        );
        let size = offering.iscustomized.then(|| ("size".to_owned(), size.to_string()));
        Ok(Some(fields!["diskofferingid" => offering.id].into_iter().chain(size).collect()))
    }

    pub(super) fn os_type(&self) -> Result<String> {
        let wanted = self.stated.template_os();
        let types: Vec<BTreeMap<String, serde_json::Value>> =
            self.api.list("listOsTypes", "ostype", fields!["description" => wanted])?;
        let id = types
            .iter()
            .find(|it| it.get("description").is_some_and(|it| it == wanted))
            .and_then(|it| it.get("id")?.as_str());
        id.map(str::to_owned).with_context(|| format!("CloudStack has no OS type `{wanted}`\nhint: name one that gets virtio disks as `os_type`"))
    }

    pub(super) fn obstacles(&self, plan: &Plan, arriving: &[&Node]) -> Result<Vec<String>> {
        let (zone, mut errors) = (&self.catalogue()?.zone, Vec::new());
        errors.extend(self.os_type().err());
        errors.extend(self.public_id().err());
        errors
            .extend(plan.networks().iter().filter_map(|it| self.network_id(plan, &it.name).err()));
        errors.extend(
            arriving
                .iter()
                .flat_map(|it| [self.compute(it).err(), self.storage(it).err()])
                .flatten(),
        );
        let mut problems = BTreeSet::from_iter(errors.iter().map(|it| format!("{it:#}")));
        if zone.securitygroupsenabled && self.stated.clients.is_empty() {
            problems.insert("the zone's security groups would let nobody log in\nhint: list this machine's range in `clients`".into());
        }
        let names = BTreeSet::from_iter(arriving.iter().map(|it| it.name.as_str()));
        let all: Vec<super::Instance> = self.api.list(
            "listVirtualMachines",
            "virtualmachine",
            self.api.owned(fields!["zoneid" => zone.id, "details" => "min"]),
        )?;
        for other in all.iter().filter(|it| self.node_of(it).is_none() && names.contains(&*it.name))
        {
            problems.insert(namesake(&other.id, &other.name));
        }
        Ok(problems.into_iter().collect())
    }
}
