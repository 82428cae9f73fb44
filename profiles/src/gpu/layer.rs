//! One file's `[gpu]` table, as written.

use std::{collections::BTreeMap, path::Path};

use schemars::JsonSchema;
use serde::Deserialize;

use super::{
    Branch, Device, DriverSource, Flavour, Gpu, OwnDriver, PciId, Places, Signing, device::Words,
};
use crate::{
    FileError, InvalidValue, OciReference, Spanned,
    custom::{NodePath, Script, existing, is_package_name},
    read::Text,
};

const DEVICE_PLUGIN_IMAGE: &str = "nvcr.io/nvidia/k8s-device-plugin:v0.20.0";

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct GpuLayer {
    /// One or a list, such as `"h100"`. A model stands for one of its boards, so give the id to
    /// prove your own.
    model: Option<Spanned<Words>>,
    /// One or a list, such as `"10de:2330"`.
    pci_id: Option<Spanned<Words>>,
    /// Overrides the choice of driver branch, such as 580.
    branch: Option<Spanned<Branch>>,
    /// Overrides the choice of modules.
    #[serde(alias = "flavor")]
    flavour: Option<Spanned<Flavour>>,
    /// Overrides the choice of repository.
    source: Option<Spanned<DriverSource>>,
    /// A driver from the profile's own `repositories`.
    driver: Option<Spanned<OwnDriver>>,
    /// Paths. They are applied in order, with `-p1`, in the driver's source folder.
    #[serde(default)]
    patches: Vec<Spanned<String>>,
    /// Without it, no module is signed.
    signing: Option<SigningLayer>,
    /// Refuse to build with unsigned modules.
    secure_boot: Option<Spanned<bool>>,
    /// The nodes are vGPU guests, which need `driver`.
    vgpu: Option<Spanned<bool>>,
    /// For NVSwitch machines. B200 and B300 also need `nvlsm` and the InfiniBand tools in
    /// `packages`.
    fabric_manager: Option<Spanned<bool>>,
    /// `false` leaves out the container toolkit and the runtime's set-up, for the GPU Operator to
    /// do.
    toolkit: Option<bool>,
    /// The path of an `nvidia-container-runtime` that the profile installs some other way.
    runtime: Option<NodePath>,
    /// On wherever there is a runtime.
    device_plugin: Option<bool>,
    /// The plugin's image, which is baked in.
    device_plugin_image: Option<OciReference>,
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct SigningLayer {
    /// The path of an unencrypted PEM key.
    key: String,
    /// The path of its certificate, which the nodes must enrol.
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
