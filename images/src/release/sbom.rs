//! The software bill of materials, in CycloneDX 1.6.

use anyhow::Result;
use nodekiln_profiles::{Sha256Digest, lock::Package};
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
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
enum Origin {
    /// The image's package database lists it.
    Os,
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
    let mut components = Vec::new();
    let mut add = |origin, name: &str, version: &str, purl, sha256| {
        components.push(Component {
            origin,
            name: name.to_owned(),
            version: version.to_owned(),
            purl,
            sha256,
        });
    };
    for row in installed {
        let is_row = |it: &&Package| it.name == row.name && it.version.0 == row.version;
        let sha256 = pins.os.packages.iter().find(is_row).map(|it| it.sha256);
        let prefix = os::family(profile.os).purl_prefix(profile.os);
        add(Origin::Os, &row.name, &row.version, package_url(prefix, row, profile.os), sha256);
    }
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
        let prefix = os::family(profile.os).purl_prefix(profile.os);
        add(
            origin,
            &it.name,
            &it.version.0,
            package_url(prefix, &row_of(it), profile.os),
            Some(it.sha256),
        );
    }
    let copied = nodekiln_bootstrap::requirements(profile)?.tool_packages;
    for it in &pins.tools.packages {
        // The initramfs holds BusyBox, whatever the distribution.
        let is_copied = copied.contains(&it.name.as_str()) || it.name == "busybox-static";
        let row = row_of(it);
        let url = package_url("deb/debian", &row, deb::TOOLS_RELEASE);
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
                "type": if it.origin == Origin::OciImage { "container" } else { "library" },
                "bom-ref": format!("{}:{}", json!(it.origin).as_str().unwrap_or_default(), it.purl),
                "name": it.name,
                "version": it.version,
                "purl": it.purl,
                "hashes": hashes(it.sha256.as_slice()),
                "properties": [{"name": "nodekiln:origin", "value": it.origin}],
            })
        })
    };
    let nodekiln =
        json!({"type": "application", "name": "nodekiln", "version": env!("CARGO_PKG_VERSION")});
    let sums = Vec::from_iter(manifest.files.iter().map(|file| file.sha256));
    let profile = locked.profile();
    Ok(json!({
        "$schema": "http://cyclonedx.org/schema/bom-1.6.schema.json",
        "bomFormat": "CycloneDX",
        "specVersion": "1.6",
        "serialNumber": format!("urn:uuid:{}", uuid(Sha256Digest::of(serde_json::to_vec(manifest)?), "sbom")),
        "version": 1,
        "metadata": {
            "component": {
                "type": "operating-system",
                "name": profile.name,
                "version": nodekiln_bootstrap::recipe(profile, &locked.versions()?)?.kubernetes,
                "hashes": hashes(&sums),
                "properties": gpu_properties(manifest)?,
            },
            "tools": {"components": Vec::from_iter([nodekiln].into_iter().chain(list(true)))},
        },
        "components": Vec::from_iter(list(false)),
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

fn package_url(prefix: &str, row: &Installed, os: nodekiln_profiles::Os) -> String {
    // Scanners want `debian-13` and `ubuntu-24.04`.
    let os = os.to_string();
    let (vendor, release) = os.split_at(os.find(|c: char| c.is_ascii_digit()).unwrap_or(os.len()));
    let distro = match release.split_at_checked(2).filter(|(_, month)| !month.is_empty()) {
        Some((year, month)) => format!("{vendor}-{year}.{month}"),
        None => format!("{vendor}-{release}"),
    };
    let mut qualifiers = vec![("arch", row.architecture.as_str()), ("distro", &distro)];
    let mut version = row.version.as_str();
    // The `rpm` type keeps the epoch out of the version.
    if let Some((epoch, rest)) = version.split_once(':').filter(|_| prefix.starts_with("rpm/")) {
        qualifiers.push(("epoch", epoch));
        version = rest;
    }
    purl(prefix, &row.name, version, &qualifiers)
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
    use nodekiln_profiles::Os;

    use super::*;

    #[test]
    fn package_urls_follow_their_types() {
        let url = |prefix, os| {
            let row = Installed {
                name: "libstdc++6".into(),
                version: "1:14+b1-2".into(),
                architecture: "all".into(),
            };
            package_url(prefix, &row, os)
        };
        assert_eq!(
            url("deb/ubuntu", Os::Ubuntu2404),
            "pkg:deb/ubuntu/libstdc%2B%2B6@1:14%2Bb1-2?arch=all&distro=ubuntu-24.04"
        );
        assert_eq!(
            url("rpm/rocky", Os::Rocky10),
            "pkg:rpm/rocky/libstdc%2B%2B6@14%2Bb1-2?arch=all&distro=rocky-10&epoch=1"
        );
    }
}
