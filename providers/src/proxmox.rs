//! VMs on Proxmox VE, through its API alone.
//!
//! A VM is ours by a tag with the cluster's id and its node's name, and is whole once it has those of
//! its image and shape. One with a data disk outlasts its node, without them and without a root disk.

mod api;
mod making;
mod placing;
#[cfg(test)]
mod tests;

use std::{collections::BTreeMap, sync::Arc};

use anyhow::{Result, bail, ensure};
use nodekiln_bootstrap::{ClusterId, Node, Plan};
use nodekiln_cluster::Power;
use nodekiln_host::{Progress, Settings};
use nodekiln_profiles::{ClusterFile, Name, cluster};
use serde::Deserialize;
use serde_json::Value;
use ureq::http::Method;

use self::api::{Api, segment};
use crate::{
    http::{fields, persevere, poll},
    platform::{ImageMark, Order, Owner, Platform, Vm},
};

const ROOT: &str = "scsi0";
const DATA: &str = "virtio1";
const SEED: &str = "ide2";
const IMAGE_TAG: &str = "nodekiln-image-";
const SHAPE_TAG: &str = "nodekiln-shape-";

pub(crate) struct Proxmox {
    api: Api,
    stated: cluster::Proxmox,
    owner: Owner,
}

/// A row of the cluster's resources. Its name and status come from a cache, and its tags do not.
#[derive(Clone, Deserialize)]
struct Guest {
    vmid: u32,
    #[serde(rename = "node")]
    host: String,
    #[serde(default)]
    name: String,
    #[serde(default)]
    status: String,
    #[serde(default)]
    tags: String,
    #[serde(default)]
    template: u8,
}

type Config = BTreeMap<String, Value>;

impl Guest {
    fn path(&self, rest: &str) -> String {
        format!("nodes/{}/qemu/{}{rest}", segment(&self.host), self.vmid)
    }

    fn tags(&self) -> impl Iterator<Item = &str> {
        self.tags.split([';', ',', ' ']).filter(|it| !it.is_empty())
    }

    fn whole(&self) -> Option<Vm> {
        let tag = |start: &str| self.tags().find_map(|it| it.strip_prefix(start));
        let power = if self.status == "running" { Power::On } else { Power::Off };
        Some(Vm {
            power,
            image: tag(IMAGE_TAG)?.parse().ok()?,
            shape: tag(SHAPE_TAG)?.parse().ok()?,
        })
    }
}

impl Proxmox {
    pub(crate) fn new(
        file: &ClusterFile,
        stated: &cluster::Proxmox,
        id: &ClusterId,
        settings: &Settings,
        progress: Arc<dyn Progress>,
    ) -> Result<Self> {
        Ok(Self {
            api: Api::new(file, stated, settings, progress)?,
            stated: stated.clone(),
            owner: Owner(id.clone()),
        })
    }

    fn guests(&self) -> Result<Vec<Guest>> {
        self.api.get("cluster/resources", &fields!["type" => "vm"])
    }

    fn node_of(&self, guest: &Guest) -> Option<Name> {
        guest
            .tags()
            .find_map(|it| self.owner.strip(it)?.parse().ok())
            .filter(|_| guest.template == 0)
    }

    fn own(&self) -> Result<BTreeMap<Name, Guest>> {
        let mut own = BTreeMap::new();
        for (node, guest) in
            self.guests()?.into_iter().filter_map(|it| Some((self.node_of(&it)?, it)))
        {
            if let Some(other) = own.insert(node.clone(), guest.clone()) {
                bail!(
                    "the VMs {} and {} both have the tag of {node}\nhint: take our tags off the one that is a copy",
                    other.vmid,
                    guest.vmid
                );
            }
        }
        Ok(own)
    }

    /// Those of `wanted` that the token lacks at `path`.
    fn lacking<'a>(&self, path: &str, wanted: &[&'a str]) -> Result<Vec<&'a str>> {
        let held: BTreeMap<String, Config> =
            self.api.get("access/permissions", &fields!["path" => path])?;
        Ok(wanted
            .iter()
            .copied()
            .filter(|it| !held.values().any(|all| all.contains_key(*it)))
            .collect())
    }

    fn vm_path(&self) -> String {
        self.stated.resource_pool.as_ref().map_or("/vms".to_owned(), |it| format!("/pool/{it}"))
    }

    fn online_hosts(&self) -> Result<Vec<String>> {
        #[derive(Deserialize)]
        struct Host {
            node: String,
            status: String,
        }

        let hosts: Vec<Host> = self.api.get("nodes", &[])?;
        let mut names =
            Vec::from_iter(hosts.into_iter().filter(|it| it.status == "online").map(|it| it.node));
        names.sort();
        Ok(names)
    }

    /// Once no task of an earlier run, and no backup or migration, has it locked.
    fn config(&self, guest: &Guest) -> Result<Config> {
        poll(&format!("VM {} to be unlocked", guest.vmid), &*self.api.progress, || {
            Ok(Some(self.api.get::<Config>(&guest.path("/config"), &[])?)
                .filter(|it| !it.contains_key("lock")))
        })
    }

    fn is_running(&self, guest: &Guest) -> Result<bool> {
        Ok(self.api.get::<Value>(&guest.path("/status/current"), &[])?["status"] == "running")
    }

    fn storage(&self, host: &str) -> String {
        format!("nodes/{}/storage/{}", segment(host), segment(self.stated.uploads()))
    }

    /// The ids of our files that `host` sees, by the rest of their names.
    fn uploads(&self, host: &str) -> Result<BTreeMap<String, String>> {
        #[derive(Deserialize)]
        struct Volume {
            volid: String,
        }

        let volumes: Vec<Volume> = self.api.get(&format!("{}/content", self.storage(host)), &[])?;
        let own = |Volume { volid }| {
            Some((self.owner.strip(volid.rsplit_once('/')?.1)?.to_owned(), volid))
        };
        Ok(volumes.into_iter().filter_map(own).collect())
    }

    fn discard(&self, host: &str, volume: &str) -> Result<()> {
        self.api.write(
            Method::DELETE,
            &format!("{}/content/{}", self.storage(host), segment(volume)),
            &[],
        )
    }

    /// Deletes our files that are not `is_used`, and says if there were any.
    fn sweep(&self, is_used: impl Fn(&str) -> bool, acts: bool) -> Result<bool> {
        #[derive(Deserialize)]
        struct Storage {
            node: String,
            storage: String,
            status: String,
        }

        let (storages, mut found): (Vec<Storage>, _) =
            (self.api.get("cluster/resources", &fields!["type" => "storage"])?, false);
        for host in storages
            .iter()
            .filter(|it| it.storage == self.stated.uploads() && it.status == "available")
            .map(|it| &it.node)
        {
            for (_, volume) in self.uploads(host)?.iter().filter(|(name, _)| !is_used(name)) {
                found = true;
                acts.then(|| self.discard(host, volume)).transpose()?;
            }
        }
        Ok(found)
    }

    /// Takes all but a data disk from it, and says whether it is still there, to keep one.
    fn dismantle(&self, node: &Name, guest: &Guest, keeps_data: bool) -> Result<bool> {
        let config = self.config(guest)?;
        if guest.whole().is_some() {
            let tags = Vec::from_iter(
                guest.tags().filter(|it| !it.starts_with(IMAGE_TAG) && !it.starts_with(SHAPE_TAG)),
            );
            self.api.write(
                Method::PUT,
                &guest.path("/config"),
                &fields!["tags" => tags.join(";"), "onboot" => 0],
            )?;
        }
        if self.is_running(guest)? {
            self.api.write(
                Method::POST,
                &guest.path("/status/shutdown"),
                &fields!["forceStop" => 1, "timeout" => 60],
            )?;
        }
        let stays = keeps_data && has_data(&config);
        let parts = Vec::from_iter(config.keys().map(String::as_str).filter(|it| is_replaced(it)));
        if !stays {
            self.api.write(Method::DELETE, &guest.path(""), &fields!["purge" => 1])?;
        } else if !parts.is_empty() {
            self.api.write(
                Method::POST,
                &guest.path("/config"),
                &fields!["delete" => parts.join(","), "force" => 1],
            )?;
        }
        if let Some(seed) = self.uploads(&guest.host)?.get(&seed_name(node)) {
            self.discard(&guest.host, seed)?;
        }
        Ok(stays)
    }
}

/// Whether a key of a VM's settings is for a part that goes with its node.
fn is_replaced(key: &str) -> bool {
    [ROOT, SEED].contains(&key)
        || ["net", "hostpci"].contains(&key.trim_end_matches(|c: char| c.is_ascii_digit()))
}

/// Any disk but the root's counts, such as one that somebody has added or detached.
fn has_data(config: &Config) -> bool {
    let is_disk = |key: &str| {
        ["ide", "sata", "scsi", "unused", "virtio"]
            .contains(&key.trim_end_matches(|c: char| c.is_ascii_digit()))
    };
    config.keys().any(|it| is_disk(it) && !is_replaced(it))
}

fn seed_name(node: &Name) -> String {
    format!("seed-{node}.iso")
}

fn image_name(image: &ImageMark) -> String {
    format!("{image}.qcow2")
}

impl Platform for Proxmox {
    /// Without the right to see them, they would be left out and nothing said.
    fn machines(&self) -> Result<BTreeMap<Name, Vm>> {
        let path = self.vm_path();
        ensure!(
            self.lacking(&path, &["VM.Audit"])?.is_empty(),
            "the token lacks VM.Audit on {path}, and so would not be shown the cluster's VMs\nhint: give it to the token, and to its user"
        );
        Ok(self.own()?.into_iter().filter_map(|(node, it)| Some((node, it.whole()?))).collect())
    }

    fn problems(&self, plan: &Plan, arriving: &[&Node]) -> Result<Vec<String>> {
        self.obstacles(plan, arriving)
    }

    fn create(&self, order: &Order) -> Result<()> {
        persevere(|| self.make(order))?;
        self.power_on(&order.node.name)
    }

    fn power_on(&self, node: &Name) -> Result<()> {
        persevere(|| match self.own()?.get(node) {
            Some(guest) if self.is_running(guest)? => Ok(()),
            Some(guest) => self.api.write(Method::POST, &guest.path("/status/start"), &[]),
            None => bail!("{node} has no VM\nhint: run this again, and it is made anew"),
        })
    }

    fn delete(&self, node: &Name) -> Result<()> {
        persevere(|| match self.own()?.get(node) {
            Some(guest) => self.dismantle(node, guest, true).map(drop),
            None => self.sweep(|it| it != seed_name(node), true).map(drop),
        })
    }

    fn tidy(&self, _: &Plan, images: &[ImageMark], acts: bool) -> Result<bool> {
        persevere(|| {
            let (own, mut found) = (self.own()?, false);
            for (node, guest) in own.iter().filter(|it| it.1.whole().is_none()) {
                let config = self.config(guest)?;
                if !has_data(&config) || config.keys().any(|it| is_replaced(it)) {
                    found = true;
                    acts.then(|| self.dismantle(node, guest, true)).transpose()?;
                }
            }
            let seeds = own.iter().filter(|it| it.1.whole().is_some()).map(|it| seed_name(it.0));
            let used =
                std::collections::BTreeSet::from_iter(seeds.chain(images.iter().map(image_name)));
            Ok(self.sweep(|it| used.contains(it), acts)? || found)
        })
    }

    fn end(&self, with_data: bool) -> Result<Vec<String>> {
        let mut kept = Vec::new();
        for node in self.own()?.keys() {
            let stays = |guest: &Guest| {
                anyhow::Ok(
                    self.dismantle(node, guest, !with_data)?
                        .then(|| format!("that of {node}, on the stopped VM {}", guest.vmid)),
                )
            };
            kept.extend(persevere(|| self.own()?.get(node).map_or(Ok(None), stays))?);
        }
        persevere(|| self.sweep(|_| false, true))?;
        Ok(kept)
    }
}
