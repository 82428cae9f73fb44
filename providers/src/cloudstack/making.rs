//! Makes a VM: stopped, then with its data disk, and last with the name that says it is whole.

use std::io::Write;

use anyhow::{Context, Result, bail, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use flate2::{Compression, write::GzEncoder};
use nodekiln_bootstrap::emit::CLOUDSTACK_LIMIT;
use nodekiln_profiles::Role;
use serde_json::Value;

use super::{CloudStack, api::Slot};
use crate::{
    http::{fields, poll},
    platform::{ImageMark, Order},
};

pub(super) fn id_of(answer: &Value) -> Result<String> {
    answer["id"].as_str().map(str::to_owned).context("CloudStack's answer has no id")
}

impl CloudStack {
    pub(super) fn make(&self, order: &Order) -> Result<()> {
        let (node, plan) = (order.node, order.payloads.plan);
        let found = self.at_rest(&node.name)?;
        if found.iter().any(|it| it.whole().is_some()) {
            return Ok(());
        }
        let (user_data, zone) = (user_data(order)?, fields!["zoneid" => self.catalogue()?.zone.id]);
        found.iter().try_for_each(|it| self.dismantle(&node.name, it))?;

        let label = format!("{}-{}", self.owner, node.name);
        let mut parameters = fields![
            "name" => node.name,
            "displayname" => label,
            "templateid" => self.template(order)?,
            "rootdisksize" => node.disk.as_gib(),
            "userdata" => user_data,
            "startvm" => false,
        ];
        parameters.extend([zone.clone(), self.compute(node)?].concat());
        for (at, nic) in node.nics.iter().enumerate() {
            let key = |name| format!("iptonetworklist[{at}].{name}");
            parameters.extend(fields![key("networkid") => self.network_id(plan, &nic.network)?, key("ip") => nic.address]);
        }
        let groups = self.secure(plan, true)?.0;
        let groups = &groups[..groups.len().min(if node.role == Role::Server { 2 } else { 1 })];
        parameters.extend(
            (!groups.is_empty()).then(|| ("securitygroupids".to_owned(), groups.join(","))),
        );
        if node.role == Role::Server {
            parameters.extend(self.affinity_group()?.map(|id| ("affinitygroupids".to_owned(), id)));
        }
        let id = id_of(&self.api.write("deployVirtualMachine", self.api.owned(parameters))?)?;

        if let Some(storage) = self.storage(node)? {
            let volume = match self.volume(&node.name)? {
                Some(volume) => volume.id,
                None => id_of(&self.api.write(
                    "createVolume",
                    self.api.owned(
                        [fields!["name" => format!("{label}-data")], zone, storage].concat(),
                    ),
                )?)?,
            };
            self.api.write(
                "attachVolume",
                fields!["id" => volume, "virtualmachineid" => id, "deviceid" => 1],
            )?;
        }
        let label =
            format!("{label} {} {}", ImageMark::from(order.sha256), order.payloads.shape(node));
        self.api.write("updateVirtualMachine", fields!["id" => id, "displayname" => label])?;
        self.api.progress.note(&format!("{} is VM {id}", node.name));
        Ok(())
    }

    /// An upload that was cut off cannot go on, and is begun anew.
    fn template(&self, order: &Order) -> Result<String> {
        let mark = ImageMark::from(order.sha256);
        let (name, own) = (format!("{}-{mark}", self.owner), || {
            self.things("listTemplates", "template", mark.as_str())
        });
        let found = own()?;
        if let Some((_, ready)) = found.iter().find(|it| it.1.isready) {
            return Ok(ready.id.clone());
        }
        for (_, template) in found {
            self.api.write("deleteTemplate", fields!["id" => template.id])?;
        }
        let parameters = fields![
            "name" => name,
            "displaytext" => format!("A node of the cluster {}", order.payloads.plan.name),
            "format" => "QCOW2",
            "hypervisor" => "KVM",
            "ostypeid" => self.os_type()?,
            "zoneid" => self.catalogue()?.zone.id,
            "checksum" => format!("{{SHA-256}}{}", order.sha256),
        ];
        let mut answer =
            self.api.write("getUploadParamsForTemplate", self.api.owned(parameters))?;
        let slot: Slot = serde_json::from_value(answer["getuploadparams"].take())
            .context("CloudStack's address for the upload cannot be read")?;
        self.api.upload(&slot, &format!("{name}.qcow2"), order.disk)?;
        let id = poll(&format!("the template {name}"), &*self.api.progress, || {
            match own()?.pop() {
                Some((_, it)) if it.isready => Ok(Some(it.id)),
                // The API tells a template that has failed by nothing but these words.
                Some((_, it))
                    if !["error", "fail", "abandon"]
                        .iter()
                        .any(|word| it.status.to_lowercase().contains(word)) =>
                {
                    Ok(None)
                }
                other => bail!(
                    "CloudStack did not take the template {name}: {}\nhint: see the log of the secondary storage's VM",
                    other.map_or("it has gone".into(), |it| it.1.status)
                ),
            }
        })?;
        self.api.progress.note(&format!("uploaded the template {name}"));
        Ok(id)
    }

    fn affinity_group(&self) -> Result<Option<String>> {
        let Some(kind) = self.stated.affinity_type() else { return Ok(None) };
        let rest = kind.replace(' ', "-");
        match self.things("listAffinityGroups", "affinitygroup", &rest)?.pop() {
            Some((_, group)) => Ok(Some(group.id)),
            None => id_of(&self.api.write(
                "createAffinityGroup",
                self.api.owned(fields!["name" => format!("{}-{rest}", self.owner), "type" => kind]),
            )?)
            .map(Some),
        }
    }
}

fn user_data(Order { node, payloads, .. }: &Order) -> Result<String> {
    let mut packer = GzEncoder::new(Vec::new(), Compression::best());
    packer.write_all(payloads.for_cloudstack(node)?.as_bytes())?;
    let packed = packer.finish()?;
    ensure!(
        packed.len() <= CLOUDSTACK_LIMIT,
        "{}'s user-data is {} bytes packed, and CloudStack takes {CLOUDSTACK_LIMIT}\nhint: move large `files` into the profile, and deliver charts with `emit fleet`",
        node.name,
        packed.len()
    );
    Ok(BASE64_STANDARD.encode(packed))
}
