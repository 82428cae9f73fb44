//! The software bill of materials, in CycloneDX 1.6.

use std::collections::BTreeSet;

use anyhow::Result;
use nodekiln_profiles::{
    Os, Sha256Digest,
    lock::{Package, SourcePackage},
};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};

use super::Manifest;
use crate::{
    Locked,
    bake::{Installed, uuid},
    os::{self, deb},
};

/// What a package URL escapes.
const ESCAPED: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~').remove(b':');

#[derive(Debug)]
pub(super) struct Component {
    origin: Origin,
    name: String,
    version: String,
    pub(super) purl: String,
    /// `None` for a package that one of the profile's scripts installed.
    pub(super) sha256: Option<Sha256Digest>,
    source: Option<SourcePackage>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
enum Origin {
    /// The image's package database lists it.
    Os,
    /// What one of those was built from.
    OsSource,
    Kubernetes,
    OciImage,
    /// The source of the GPU modules.
    GpuModules,
    /// It only compiled those.
    Compiler,
    /// A package of the tools tree whose files are copied into the image.
    CopiedTool,
    /// It only wrote the image, or lent a library to an OCI image.
    Tool,
}

/// Everything in the image, and the tools that made it.
pub(super) fn components(locked: &Locked, installed: &[Installed]) -> Result<Vec<Component>> {
    let (pins, profile) = (locked.pins(), locked.profile());
    let mut components = os_components(&pins.os.packages, installed, profile.os);
    let mut add = |origin, name: &str, version: &str, purl, sha256| {
        components.push(Component {
            origin,
            name: name.to_owned(),
            version: version.to_owned(),
            purl,
            sha256,
            source: None,
        });
    };
    for it in &pins.conda.packages {
        let url =
            purl("conda", &it.name, &it.version.0, &[("channel", &it.repository.to_string())]);
        add(Origin::Kubernetes, &it.name, &it.version.0, url, Some(it.sha256));
    }
    for release in pins.kubernetes.iter() {
        let (name, version) =
            (profile.kubernetes.distribution.to_string(), release.version.to_string());
        for asset in release.assets.values() {
            let checksum = format!("sha256:{}", asset.sha256);
            let url = purl(
                "generic",
                &name,
                &version,
                &[("checksum", &checksum), ("file_name", &asset.name)],
            );
            add(Origin::Kubernetes, &asset.name, &version, url, Some(asset.sha256));
        }
    }
    for (image, digest) in &pins.images {
        let (version, place) =
            (format!("sha256:{digest}"), format!("{}/{}", image.registry(), image.name()));
        let name = image.name().rsplit('/').next().unwrap_or_default();
        // Two tags may have one digest.
        let tag = image.tag().map(|tag| ("tag", tag));
        let qualifiers = Vec::from_iter([("repository_url", &*place)].into_iter().chain(tag));
        let url = purl("oci", name, &version, &qualifiers);
        add(Origin::OciImage, &place, image.tag().unwrap_or(&version), url, Some(*digest));
    }
    let sources = os::driver(profile)?.and_then(|driver| driver.sources);
    for it in pins.modules.iter().flat_map(|set| &set.packages) {
        let origin =
            if sources.as_ref() == Some(&it.name) { Origin::GpuModules } else { Origin::Compiler };
        let url = package_url(&row_of(it), None, profile.os);
        add(origin, &it.name, &it.version.0, url, Some(it.sha256));
    }
    let copied = nodekiln_bootstrap::requirements(profile)?.tool_packages;
    for it in &pins.tools.packages {
        // The initramfs holds BusyBox, whatever the distribution.
        let is_copied = copied.contains(&it.name.as_str()) || it.name == "busybox-static";
        let row = row_of(it);
        let url = package_url(&row, None, deb::TOOLS_RELEASE);
        add(
            if is_copied { Origin::CopiedTool } else { Origin::Tool },
            &it.name,
            &row.version,
            url,
            Some(it.sha256),
        );
    }
    Ok(components)
}

/// Some scanners read a package's source from its own entry, and some need one for the source.
fn os_components(pinned: &[Package], installed: &[Installed], os: Os) -> Vec<Component> {
    let component = |origin, row: &Installed, pin: Option<&Package>| {
        let source = pin.and_then(|it| it.source.clone());
        let purl = package_url(row, source.as_ref(), os);
        Component {
            origin,
            name: row.name.clone(),
            version: row.version.clone(),
            purl,
            sha256: pin.map(|it| it.sha256),
            source,
        }
    };
    let mut components = Vec::from_iter(installed.iter().map(|row| {
        component(
            Origin::Os,
            row,
            pinned.iter().find(|it| it.name == row.name && it.version.0 == row.version),
        )
    }));
    for SourcePackage { name, version } in
        BTreeSet::from_iter(components.iter().filter_map(|it| it.source.clone()))
    {
        if installed.iter().all(|it| it.name != name || it.version != version.0) {
            let architecture = if is_rpm(os) { "src" } else { "source" }.into();
            components.push(component(
                Origin::OsSource,
                &Installed { name, version: version.0, architecture },
                None,
            ));
        }
    }
    components
}

impl Component {
    fn reference(&self) -> String {
        format!("{}:{}", json!(self.origin).as_str().unwrap_or_default(), self.purl)
    }

    /// Trivy takes a source only from properties of its own.
    fn properties(&self) -> Vec<Value> {
        let mut properties = vec![json!({"name": "nodekiln:origin", "value": self.origin})];
        if let Some(SourcePackage { name, version }) = &self.source {
            let (epoch, rest) = version.0.split_once(':').unwrap_or(("", &version.0));
            let (version, release) = rest.rsplit_once('-').unwrap_or((rest, ""));
            let parts =
                [("Name", &**name), ("Epoch", epoch), ("Version", version), ("Release", release)];
            let parts = parts.into_iter().filter(|(_, value)| !value.is_empty());
            properties.extend(parts.map(|(part, value)| json!({"name": format!("aquasecurity:trivy:Src{part}"), "value": value})));
        }
        properties
    }
}

/// It holds no date, so that one lock gives one document.
pub(super) fn document(
    locked: &Locked,
    manifest: &Manifest,
    components: &[Component],
) -> Result<Value> {
    let hashes = |sums: &[Sha256Digest]| {
        Vec::from_iter(sums.iter().map(|sum| json!({"alg": "SHA-256", "content": sum})))
    };
    let list = |tools: bool| {
        let chosen = components
            .iter()
            .filter(move |it| matches!(it.origin, Origin::Tool | Origin::Compiler) == tools);
        chosen.map(|it| {
            json!({
                "type": match it.origin {
                    Origin::OciImage => "container",
                    // As a library, it would count as a package that is installed.
                    Origin::OsSource => "data",
                    _ => "library",
                },
                "bom-ref": it.reference(),
                "name": it.name,
                "version": it.version,
                "purl": it.purl,
                "hashes": hashes(it.sha256.as_slice()),
                "properties": it.properties(),
            })
        })
    };
    let nodekiln =
        json!({"type": "application", "name": "nodekiln", "version": env!("CARGO_PKG_VERSION")});
    let sums = Vec::from_iter(manifest.files.iter().map(|file| file.sha256));
    let profile = locked.profile();
    let (vendor, release) = os::vendor_and_release(profile.os);
    let system =
        json!({"type": "operating-system", "bom-ref": "os", "name": vendor, "version": release});
    let packages = components.iter().filter(|it| it.origin == Origin::Os).map(Component::reference);
    Ok(json!({
        "$schema": "http://cyclonedx.org/schema/bom-1.6.schema.json",
        "bomFormat": "CycloneDX",
        "specVersion": "1.6",
        "serialNumber": format!("urn:uuid:{}", uuid(Sha256Digest::of(serde_json::to_vec(manifest)?), "sbom")),
        "version": 1,
        "metadata": {
            "component": {
                "type": "container",
                "bom-ref": "image",
                "name": profile.name,
                "version": nodekiln_bootstrap::recipe(profile, &locked.versions()?)?.kubernetes,
                "hashes": hashes(&sums),
                "properties": gpu_properties(manifest)?,
            },
            "tools": {"components": Vec::from_iter([nodekiln].into_iter().chain(list(true)))},
        },
        "components": Vec::from_iter(list(false).chain([system])),
        "dependencies": [{"ref": "image", "dependsOn": ["os"]}, {"ref": "os", "dependsOn": Vec::from_iter(packages)}],
    }))
}

/// A property for each field of the GPU proof, and for each item of one that is a list.
fn gpu_properties(manifest: &Manifest) -> Result<Vec<Value>> {
    let Value::Object(fields) = serde_json::to_value(&manifest.gpu)? else { return Ok(Vec::new()) };
    let property = |name: &str, value: &Value| {
        let value = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        json!({"name": format!("nodekiln:gpu:{name}"), "value": value})
    };
    let items = |(name, value): (&String, &Value)| match value {
        Value::Null => Vec::new(),
        Value::Array(items) => items.iter().map(|item| property(name, item)).collect(),
        _ => vec![property(name, value)],
    };
    Ok(fields.iter().flat_map(items).collect())
}

/// A package that no database lists has its architecture in its file's name.
fn row_of(package: &Package) -> Installed {
    let file = package.path.file_name();
    let architecture = match file.strip_suffix(".rpm") {
        Some(stem) => stem.rsplit('.').next(),
        None => file.trim_end_matches(".deb").rsplit('_').next(),
    };
    Installed {
        name: package.name.clone(),
        version: package.version.0.clone(),
        architecture: architecture.unwrap_or_default().to_owned(),
    }
}

fn is_rpm(os: Os) -> bool {
    os::family(os).extension() == "rpm"
}

fn package_url(row: &Installed, source: Option<&SourcePackage>, os: Os) -> String {
    let (vendor, release) = os::vendor_and_release(os);
    let distro = format!("{vendor}-{release}");
    let mut qualifiers = vec![("arch", row.architecture.as_str()), ("distro", &distro)];
    let mut version = row.version.as_str();
    // The `rpm` type keeps the epoch out of the version.
    if let Some((epoch, rest)) = version.split_once(':').filter(|_| is_rpm(os)) {
        qualifiers.push(("epoch", epoch));
        version = rest;
    }
    let upstream = source.map(|SourcePackage { name, version }| match is_rpm(os) {
        true => format!("{name}-{}.src.rpm", os::preference::without_epoch(version)),
        false => format!("{name}@{version}"),
    });
    qualifiers.extend(upstream.iter().map(|it| ("upstream", it.as_str())));
    purl(&format!("{}/{vendor}", os::family(os).extension()), &row.name, version, &qualifiers)
}

/// `qualifiers` are in the order of their keys.
fn purl(prefix: &str, name: &str, version: &str, qualifiers: &[(&str, &str)]) -> String {
    let escape = |text| utf8_percent_encode(text, ESCAPED);
    let qualifiers = qualifiers.iter().map(|(key, value)| format!("{key}={}", escape(value)));
    format!(
        "pkg:{prefix}/{}@{}?{}",
        escape(name),
        escape(version),
        Vec::from_iter(qualifiers).join("&")
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn package_urls_follow_their_types() {
        let url = |os| {
            let row = Installed {
                name: "libstdc++6".into(),
                version: "1:14+b1-2".into(),
                architecture: "all".into(),
            };
            package_url(&row, "gcc 1:14-2".parse().ok().as_ref(), os)
        };
        assert_eq!(
            url(Os::Ubuntu2404),
            "pkg:deb/ubuntu/libstdc%2B%2B6@1:14%2Bb1-2?arch=all&distro=ubuntu-24.04&upstream=gcc%401:14-2"
        );
        assert_eq!(
            url(Os::Rocky10),
            "pkg:rpm/rocky/libstdc%2B%2B6@14%2Bb1-2?arch=all&distro=rocky-10&epoch=1&upstream=gcc-14-2.src.rpm"
        );
    }
}
