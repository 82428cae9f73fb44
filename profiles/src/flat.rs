//! Writes a profile as one file that extends nothing, with the files it names beside it.

use std::path::PathBuf;

use toml::{Table, Value};

use crate::{
    Images, Initramfs, Kubernetes, Profile,
    custom::{Custom, FileContent},
    gpu::Gpu,
    profile::FORMAT,
    release::ReleaseSource,
};

/// A profile that stands on its own. Its addresses hold no password.
#[derive(Debug)]
pub struct Flat {
    pub toml: String,
    /// By path from the profile's folder.
    pub files: Vec<(String, Attachment)>,
}

#[derive(Debug)]
pub enum Attachment {
    Bytes(Vec<u8>),
    Copy(PathBuf),
}

impl Profile {
    pub fn flatten(&self) -> Result<Flat, toml::ser::Error> {
        let mut files = Vec::new();
        let mut attach = |path: String, attachment| {
            files.push((path.clone(), attachment));
            Value::from(path)
        };
        // Every field is named, so that a new key cannot be left out of releases.
        let Self {
            name: _,
            os,
            platform,
            selinux,
            kernel,
            initramfs,
            kubernetes: Kubernetes { distribution, version, cni, cis },
            gpu: own_gpu,
            packages,
            images: Images { named: images, archives, unread: _ },
            release: ReleaseSource { mirror, assets, ingress },
            repositories,
            custom:
                Custom { files: node_files, users, groups, units, sysctls, kernel_arguments, scripts },
        } = self;
        let assets = assets.iter().map(|(role, asset)| {
            // The lock holds the file's name, whose ending says how it is compressed.
            let path = asset.path.clone().map(|it| {
                let name = it.file_name().unwrap_or_default().display();
                attach(format!("assets/{role}/{name}"), Attachment::Copy(it))
            });
            (role, table([("sha256", Some(word(asset.sha256))), ("path", path)]))
        });
        let kubernetes = table([
            ("distribution", Some(word(distribution))),
            ("version", Some(word(version))),
            ("cni", cni.map(word)),
            ("cis", cis.then_some(true.into())),
            ("ingress_images", ingress.map(word)),
            ("mirror", mirror.as_deref().map(public)),
            ("assets", map(assets)),
        ]);
        let repositories = map(repositories.iter().map(|(name, spec)| {
            let path = format!("keys/{name}.{}", spec.key.extension());
            let keys = [
                ("url", Some(public(&spec.url))),
                ("key", Some(attach(path, Attachment::Bytes(spec.key.bytes().to_vec())))),
                ("suite", spec.suite.as_ref().map(word)),
                ("components", list(spec.components.iter().map(word))),
            ];
            (name, table(keys))
        }));
        let node_files = map(node_files.iter().map(|(path, file)| {
            let content = match &file.content {
                FileContent::Text(text) => ("text", Some(word(text))),
                FileContent::Source(source) => (
                    "source",
                    Some(attach(format!("files{path}"), Attachment::Copy(source.clone()))),
                ),
                FileContent::Download { url, .. } => ("url", Some(public(url))),
                FileContent::Link(target) => ("link", Some(word(target))),
                FileContent::Folder => ("folder", Some(true.into())),
            };
            let (digest, owner) =
                (file.content.download().map(|it| word(it.1)), file.owner.as_ref().map(word));
            (
                path,
                table([
                    content,
                    ("sha256", digest),
                    ("mode", Some(word(file.mode))),
                    ("owner", owner),
                ]),
            )
        }));
        let local = packages
            .files
            .iter()
            .map(|(name, path)| attach(format!("packages/{name}"), Attachment::Copy(path.clone())));
        let packages = list(packages.entries().map(word).chain(local));
        let archives = map((1..).zip(archives).map(|(number, (image, path))| {
            (image, attach(format!("images/{number}.tar"), Attachment::Copy(path.clone())))
        }));
        let scripts = list((1..).zip(scripts).map(|(number, script)| {
            attach(
                format!("scripts/{number}/{}", script.name),
                Attachment::Bytes(script.text.clone().into()),
            )
        }));
        let gpu = own_gpu.as_ref().map(|it| gpu(it, &mut attach)).transpose()?;
        let document = table([
            ("format", Some(FORMAT.into())),
            ("os", Some(word(os))),
            ("platform", Some(word(platform))),
            ("selinux", Some((*selinux).into())),
            ("kernel", kernel.as_ref().map(word)),
            ("initramfs", (*initramfs != Initramfs::Ours).then(|| word(initramfs))),
            ("packages", packages),
            ("image_archives", archives),
            ("images", list(images.iter().map(word))),
            ("kernel_arguments", list(kernel_arguments.iter().map(word))),
            ("scripts", scripts),
            ("kubernetes", Some(kubernetes)),
            ("gpu", gpu),
            ("repositories", repositories),
            ("files", node_files),
            ("users", (!users.is_empty()).then(|| Value::try_from(users)).transpose()?),
            ("groups", (!groups.is_empty()).then(|| Value::try_from(groups)).transpose()?),
            ("units", map(units.iter().map(|(unit, state)| (unit, word(state))))),
            ("sysctls", map(sysctls.iter().map(|(name, value)| (name, word(value))))),
        ]);
        Ok(Flat { toml: toml::to_string_pretty(&document)?, files })
    }
}

/// The signing key is named and left out.
fn gpu(
    gpu: &Gpu,
    attach: &mut impl FnMut(String, Attachment) -> Value,
) -> Result<Value, toml::ser::Error> {
    let (ids, models): (Vec<_>, Vec<_>) =
        gpu.devices.iter().partition(|it| it.name == it.id.to_string());
    let patches = list((1..).zip(&gpu.patches).map(|(number, patch)| {
        attach(
            format!("patches/{number}/{}", patch.name),
            Attachment::Bytes(patch.text.clone().into()),
        )
    }));
    let signing = gpu.signing.as_ref().map(|signing| {
        let certificate =
            attach("keys/modules.crt".into(), Attachment::Copy(signing.certificate.clone()));
        table([("key", Some(word("keys/modules.key"))), ("certificate", Some(certificate))])
    });
    Ok(table([
        ("model", list(models.iter().map(|it| word(&it.name)))),
        ("pci_id", list(ids.iter().map(|it| word(it.id)))),
        ("branch", gpu.branch.map(word)),
        ("flavour", gpu.flavour.map(word)),
        ("source", gpu.source.map(word)),
        ("driver", gpu.driver.as_ref().map(Value::try_from).transpose()?),
        ("patches", patches),
        ("signing", signing),
        ("secure_boot", Some(gpu.secure_boot.into())),
        ("vgpu", Some(gpu.vgpu.into())),
        ("fabric_manager", Some(gpu.fabric_manager.into())),
        ("toolkit", gpu.toolkit.map(Value::from)),
        ("runtime", gpu.runtime.as_ref().map(word)),
        ("device_plugin", gpu.device_plugin.map(Value::from)),
        ("device_plugin_image", Some(word(&gpu.device_plugin_image))),
    ]))
}

fn public(url: &str) -> Value {
    crate::url::without_credentials(url).into()
}

fn word(value: impl ToString) -> Value {
    value.to_string().into()
}

fn table<const N: usize>(keys: [(&str, Option<Value>); N]) -> Value {
    Value::Table(
        keys.into_iter().filter_map(|(key, value)| Some((key.to_owned(), value?))).collect(),
    )
}

/// `None` if there is nothing in it.
fn map(entries: impl Iterator<Item = (impl ToString, Value)>) -> Option<Value> {
    let table: Table = entries.map(|(key, value)| (key.to_string(), value)).collect();
    (!table.is_empty()).then_some(table.into())
}

fn list(values: impl Iterator<Item = Value>) -> Option<Value> {
    let values: Vec<Value> = values.collect();
    (!values.is_empty()).then_some(values.into())
}
