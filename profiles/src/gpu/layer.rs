//! One file's `[gpu]` table, as written.

use std::{collections::BTreeMap, path::Path};

use serde::Deserialize;
use toml::Spanned;

use super::{
    Branch, Device, DriverSource, Flavour, Gpu, OwnDriver, PciId, Places, Signing, device::Words,
};
use crate::{
    FileError, InvalidValue, OciReference,
    custom::{NodePath, Script, existing},
    profile::is_package_name,
    read::Text,
};

const DEVICE_PLUGIN_IMAGE: &str = "nvcr.io/nvidia/k8s-device-plugin:v0.20.0";

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct GpuLayer {
    model: Option<Spanned<Words>>,
    pci_id: Option<Spanned<Words>>,
    branch: Option<Spanned<Branch>>,
    #[serde(alias = "flavor")]
    flavour: Option<Spanned<Flavour>>,
    source: Option<Spanned<DriverSource>>,
    driver: Option<Spanned<OwnDriver>>,
    #[serde(default)]
    patches: Vec<Spanned<String>>,
    signing: Option<SigningLayer>,
    secure_boot: Option<Spanned<bool>>,
    vgpu: Option<Spanned<bool>>,
    fabric_manager: Option<Spanned<bool>>,
    toolkit: Option<bool>,
    runtime: Option<NodePath>,
    device_plugin: Option<bool>,
    device_plugin_image: Option<OciReference>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct SigningLayer {
    key: String,
    certificate: Spanned<String>,
}

impl GpuLayer {
    /// Values replace, and patches add up. `model` and `pci_id` together replace the devices.
    pub(crate) fn over(
        layer: Spanned<Self>,
        base: Option<Gpu>,
        text: &Text,
        folder: &Path,
    ) -> Result<Gpu, FileError> {
        let (table, layer) = (text.error_at(layer.span(), ""), layer.into_inner());
        let mut gpu = base.map_or_else(|| defaults(&table), Ok)?;
        gpu.places.table = table;
        if let Some(stated) = layer.model.as_ref().or(layer.pci_id.as_ref()) {
            gpu.places.keys.insert("model", text.error_at(stated.span(), ""));
            gpu.devices = layer.devices(text)?;
        }
        if let Some(driver) = &layer.driver {
            let OwnDriver { sources, packages } = driver.get_ref();
            if let Some(name) = sources.iter().chain(packages).find(|it| !is_package_name(it)) {
                let error = text.error_at(driver.span(), format!("`{name}` is not a package name"));
                return Err(error.with_hint("name a package of one of the profile's repositories"));
            }
        }
        for patch in &layer.patches {
            gpu.patches.push(Script::load(patch, text, folder)?);
        }
        if let Some(SigningLayer { key, certificate }) = layer.signing {
            gpu.places.keys.insert("signing", text.error_at(certificate.span(), ""));
            let certificate = existing(&certificate, text, folder)?;
            gpu.signing = Some(Signing { key: folder.join(key.trim()), certificate });
        }
        macro_rules! replace {
            ($($key:ident),+) => {$(
                if let Some(value) = layer.$key {
                    gpu.places.keys.insert(stringify!($key), text.error_at(value.span(), ""));
                    gpu.$key = value.into_inner().into();
                }
            )+};
        }
        replace!(branch, flavour, source, driver, secure_boot, vgpu, fabric_manager);
        gpu.toolkit = layer.toolkit.or(gpu.toolkit);
        gpu.runtime = layer.runtime.or(gpu.runtime);
        gpu.device_plugin = layer.device_plugin.or(gpu.device_plugin);
        gpu.device_plugin_image = layer.device_plugin_image.unwrap_or(gpu.device_plugin_image);
        Ok(gpu)
    }

    fn devices(&self, text: &Text) -> Result<Vec<Device>, FileError> {
        let mut devices = Vec::new();
        if let Some(models) = &self.model {
            for name in &models.get_ref().0 {
                devices.push(Device::named(name).map_err(|hint| {
                    let cause = format!("the GPU model `{name}` is unknown");
                    text.error_at(models.span(), cause).with_hint(hint)
                })?);
            }
        }
        if let Some(ids) = &self.pci_id {
            for id in &ids.get_ref().0 {
                let id: PciId = id.parse().map_err(|error: InvalidValue| {
                    text.error_at(ids.span(), error.to_string())
                        .with_hint("`lspci -nn -d 10de:` shows it")
                })?;
                devices.push(id.into());
            }
        }
        Ok(devices)
    }
}

fn defaults(table: &FileError) -> Result<Gpu, FileError> {
    let invalid = |error: InvalidValue| FileError { cause: error.to_string(), ..table.clone() };
    Ok(Gpu {
        devices: Vec::new(),
        branch: None,
        flavour: None,
        source: None,
        driver: None,
        patches: Vec::new(),
        signing: None,
        secure_boot: false,
        vgpu: false,
        fabric_manager: false,
        toolkit: None,
        runtime: None,
        device_plugin: None,
        device_plugin_image: DEVICE_PLUGIN_IMAGE.parse().map_err(invalid)?,
        places: Places { table: table.clone(), keys: BTreeMap::new() },
    })
}
