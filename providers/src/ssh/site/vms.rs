//! The hosts that a platform makes.

use std::{
    cell::{Ref, RefCell},
    collections::BTreeMap,
    path::PathBuf,
    time::Duration,
};

use anyhow::{Context, Result, bail};
use futures_util::future::join_all;
use nodekiln_bootstrap::Node;
use nodekiln_cluster::{Power, Record, Waiter};
use nodekiln_images::Image;
use nodekiln_profiles::{Name, Sha256Digest};

use super::Hosts;
use crate::platform::{Order, Platform, Vm};

const BOOT: Duration = Duration::from_secs(240);

pub(crate) struct Vms {
    pub(crate) platform: Box<dyn Platform>,
    all: RefCell<BTreeMap<Name, Vm>>,
    /// Where this machine has each image. The ledger may have a colleague's paths.
    disks: RefCell<BTreeMap<Sha256Digest, PathBuf>>,
}

impl Vms {
    pub(crate) fn new(platform: Box<dyn Platform>) -> Result<Self> {
        Ok(Self { all: platform.machines()?.into(), platform, disks: RefCell::default() })
    }

    pub(crate) fn all(&self) -> Ref<'_, BTreeMap<Name, Vm>> {
        self.all.borrow()
    }

    pub(crate) fn has(&self, node: &Name) -> bool {
        self.all().contains_key(node)
    }

    pub(crate) fn offer<'a>(&self, images: impl Iterator<Item = &'a Image>) {
        self.disks.borrow_mut().extend(images.map(|it| (it.sha256, it.disk.clone())));
    }

    pub(super) fn must_run(&self, node: &Name) -> Result<()> {
        match self.all().get(node).map(|it| it.power) {
            Some(Power::On) => Ok(()),
            Some(Power::Off) => bail!("its VM is stopped"),
            None => bail!("it has no VM"),
        }
    }

    pub(super) fn create(&self, node: &Node, record: &Record) -> Result<()> {
        let Image { sha256, disk, .. } = record.image(node)?;
        let disk = &self.disks.borrow().get(sha256).unwrap_or(disk).clone();
        let made = record.with_payloads(&node.pool, |payloads| {
            self.platform.create(&Order { node, payloads, disk, sha256: *sha256 })?;
            anyhow::Ok(Vm {
                power: Power::On,
                image: (*sha256).into(),
                shape: payloads.shape(node),
            })
        });
        let vm = made.with_context(|| format!("cannot make {}", node.name))?;
        self.all.borrow_mut().insert(node.name.clone(), vm);
        Ok(())
    }

    pub(crate) fn delete(&self, node: &Name) -> Result<()> {
        self.platform.delete(node).with_context(|| format!("cannot delete {node}"))?;
        self.all.borrow_mut().remove(node);
        Ok(())
    }

    /// An image that has not been baked is taken to be the same.
    pub(super) fn is_outdated(&self, node: &Node, record: &Record) -> bool {
        self.all().get(&node.name).is_some_and(|vm| {
            record.next_image(&node.pool).is_some_and(|it| vm.image != it.sha256.into())
                || vm.shape != record.with_payloads(&node.pool, |it| it.shape(node))
        })
    }
}

impl Hosts {
    /// The file's nodes whose VMs do not answer.
    pub(crate) fn asleep(&self) -> BTreeMap<Name, Power> {
        let Some(vms) = &self.vms else { return BTreeMap::new() };
        let silent = self.all.iter().filter(|(_, host)| host.is_filed && host.facts.is_err());
        silent.filter_map(|(name, _)| Some((name.clone(), vms.all().get(name)?.power))).collect()
    }

    /// Starts those, and gives them time to boot. The next survey says which have not.
    pub(crate) async fn wake(&self) -> Result<()> {
        let (asleep, waiter) =
            (self.asleep(), Waiter { machines: self, progress: &*self.progress });
        self.vms
            .iter()
            .try_for_each(|vms| asleep.keys().try_for_each(|it| vms.platform.power_on(it)))?;
        let boot = async |node: &Name| {
            waiter
                .until(&format!("{node} to answer"), BOOT, async || self.link(node).await)
                .await
                .ok()
        };
        join_all(asleep.keys().map(boot)).await;
        Ok(())
    }

    /// Drops all that leads to the node's machine, before that goes.
    pub(super) async fn part_from(&self, node: &Name) -> Result<()> {
        let host = self.host(node)?;
        self.locks.borrow_mut().remove(node);
        host.link.lock().await.take();
        host.client.take();
        host.bundle.take();
        Ok(())
    }
}
