//! VMs on Apache CloudStack, with KVM.
//!
//! A VM is ours by its display name, which has the cluster's id from the first call on, and is whole
//! once that has its image and shape too. Templates, volumes, groups and rules have the id in their names.

mod api;
mod catalogue;
mod making;
mod rules;
#[cfg(test)]
mod tests;

use std::{cell::OnceCell, collections::BTreeMap, sync::Arc};

use anyhow::{Result, bail};
use nodekiln_bootstrap::{ClusterId, Node, Plan};
use nodekiln_cluster::Power;
use nodekiln_host::{Progress, Settings};
use nodekiln_profiles::{ClusterFile, Name, cluster};
use serde::Deserialize;

use self::{api::Api, catalogue::Catalogue};
use crate::{
    http::{fields, persevere, poll},
    platform::{ImageMark, Order, Owner, Platform, Vm},
};

pub(crate) struct CloudStack {
    api: Api,
    stated: cluster::CloudStack,
    owner: Owner,
    catalogue: OnceCell<Catalogue>,
}

#[derive(Clone, Deserialize)]
struct Instance {
    id: String,
    name: String,
    #[serde(default)]
    displayname: String,
    state: State,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
enum State {
    Running,
    Migrating,
    Stopped,
    Starting,
    Stopping,
    /// Its deployment has failed.
    Error,
    Destroyed,
    Expunging,
    #[serde(other)]
    Other,
}

/// A template, a volume, a group or a rule.
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct Thing {
    id: String,
    name: String,
    /// Of a volume that is attached.
    virtualmachineid: Option<String>,
    /// These two are a template's.
    isready: bool,
    status: String,
}

impl Instance {
    fn whole(&self) -> Option<Vm> {
        let power = match self.state {
            State::Error | State::Destroyed | State::Expunging => return None,
            State::Running | State::Migrating | State::Starting => Power::On,
            _ => Power::Off,
        };
        let mut words = self.displayname.split(' ').skip(1);
        Some(Vm { power, image: words.next()?.parse().ok()?, shape: words.next()?.parse().ok()? })
    }
}

impl CloudStack {
    pub(crate) fn new(
        file: &ClusterFile,
        stated: &cluster::CloudStack,
        id: &ClusterId,
        settings: &Settings,
        progress: Arc<dyn Progress>,
    ) -> Result<Self> {
        let api = Api::new(file, stated, settings, progress)?;
        Ok(Self {
            api,
            stated: stated.clone(),
            owner: Owner(id.clone()),
            catalogue: OnceCell::new(),
        })
    }

    fn instances(&self, keyword: &str) -> Result<Vec<Instance>> {
        self.api.list(
            "listVirtualMachines",
            "virtualmachine",
            self.api.owned(fields!["keyword" => keyword, "details" => "min"]),
        )
    }

    fn node_of(&self, instance: &Instance) -> Option<Name> {
        self.owner.strip(instance.displayname.split(' ').next()?)?.parse().ok()
    }

    /// A keyword matches any part of a name.
    fn own(&self, node: Option<&Name>) -> Result<Vec<(Name, Instance)>> {
        let found = self.instances(&format!("{}-{}", self.owner, node.map_or("", Name::as_str)))?;
        let all = found
            .into_iter()
            .filter(|it| it.state != State::Expunging)
            .filter_map(|it| Some((self.node_of(&it)?, it)));
        Ok(all.filter(|it| node.is_none_or(|node| it.0 == *node)).collect())
    }

    /// The node's VMs, once no job of an earlier run is at work on one.
    fn at_rest(&self, node: &Name) -> Result<Vec<Instance>> {
        poll(&format!("the VM of {node} to come to rest"), &*self.api.progress, || {
            let own = Vec::from_iter(self.own(Some(node))?.into_iter().map(|it| it.1));
            Ok(Some(own).filter(|all| {
                all.iter().all(|it| {
                    !matches!(it.state, State::Starting | State::Stopping | State::Migrating)
                })
            }))
        })
    }

    /// Ours, by the rest of their names.
    fn things(&self, command: &str, key: &str, rest: &str) -> Result<Vec<(String, Thing)>> {
        let mut filter = fields!["keyword" => format!("{}-{rest}", self.owner)];
        filter
            .extend((key == "template").then(|| ("templatefilter".to_owned(), "self".to_owned())));
        let all: Vec<Thing> = self.api.list(command, key, self.api.owned(filter))?;
        let all =
            all.into_iter().filter_map(|it| Some((self.owner.strip(&it.name)?.to_owned(), it)));
        Ok(all.filter(|it| rest.is_empty() || it.0 == rest).collect())
    }

    fn volume(&self, node: &Name) -> Result<Option<Thing>> {
        Ok(self.things("listVolumes", "volume", &format!("{node}-data"))?.pop().map(|it| it.1))
    }

    fn dismantle(&self, node: &Name, instance: &Instance) -> Result<()> {
        let id = || fields!["id" => instance.id];
        if instance.whole().is_some() {
            self.api.write(
                "updateVirtualMachine",
                [id(), fields!["displayname" => format!("{}-{node}", self.owner)]].concat(),
            )?;
        }
        if instance.state == State::Running {
            self.api.write("stopVirtualMachine", id())?;
        }
        if let Some(volume) =
            self.volume(node)?.filter(|it| it.virtualmachineid.as_ref() == Some(&instance.id))
        {
            self.api.write("detachVolume", fields!["id" => volume.id])?;
        }
        self.api
            .write("destroyVirtualMachine", [id(), fields!["expunge" => true]].concat())
            .map(drop)
    }

    fn sweep_templates(&self, images: &[ImageMark], acts: bool) -> Result<bool> {
        let mut unused = self.things("listTemplates", "template", "")?;
        unused.retain(|(rest, _)| images.iter().all(|it| it.as_str() != rest));
        for (_, template) in unused.iter().filter(|_| acts) {
            self.api.write("deleteTemplate", fields!["id" => template.id])?;
        }
        Ok(!unused.is_empty())
    }
}

impl Platform for CloudStack {
    fn machines(&self) -> Result<BTreeMap<Name, Vm>> {
        Ok(self.own(None)?.into_iter().filter_map(|(node, it)| Some((node, it.whole()?))).collect())
    }

    fn problems(&self, plan: &Plan, arriving: &[&Node]) -> Result<Vec<String>> {
        self.obstacles(plan, arriving)
    }

    fn create(&self, order: &Order) -> Result<()> {
        persevere(|| self.make(order))?;
        self.power_on(&order.node.name)?;
        persevere(|| self.balance(order.payloads.plan, Some(&order.node.name), true)).map(drop)
    }

    fn power_on(&self, node: &Name) -> Result<()> {
        persevere(|| match self.at_rest(node)?.iter().find(|it| it.whole().is_some()) {
            Some(it) if it.state == State::Running => Ok(()),
            Some(it) => self.api.write("startVirtualMachine", fields!["id" => it.id]).map(drop),
            None => bail!("{node} has no VM\nhint: run this again, and it is made anew"),
        })
    }

    fn delete(&self, node: &Name) -> Result<()> {
        persevere(|| self.at_rest(node)?.iter().try_for_each(|it| self.dismantle(node, it)))
    }

    fn tidy(&self, plan: &Plan, images: &[ImageMark], acts: bool) -> Result<bool> {
        persevere(|| {
            let (own, mut found) = (self.own(None)?, false);
            for (node, instance) in own.iter().filter(|it| it.1.whole().is_none()) {
                found = true;
                acts.then(|| self.dismantle(node, instance)).transpose()?;
            }
            let used = Vec::from_iter(
                own.iter().filter_map(|it| Some(it.1.whole()?.image)).chain(images.iter().cloned()),
            );
            Ok(found
                | self.sweep_templates(&used, acts)?
                | self.secure(plan, acts)?.1
                | self.balance(plan, None, acts)?)
        })
    }

    fn end(&self, with_data: bool) -> Result<Vec<String>> {
        persevere(|| self.unbalance())?;
        self.own(None)?.iter().try_for_each(|(node, _)| self.delete(node))?;
        persevere(|| {
            self.sweep_templates(&[], true)?;
            self.delete_groups()?;
            let mut kept = Vec::new();
            for (_, volume) in self.things("listVolumes", "volume", "")? {
                match with_data {
                    true => drop(self.api.write("deleteVolume", fields!["id" => volume.id])?),
                    false => kept.push(format!("the volume {}", volume.name)),
                }
            }
            Ok(kept)
        })
    }
}
