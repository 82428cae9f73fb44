//! Reads the images in a tar archive, laid out as OCI says or as `docker save` does.

use std::{
    collections::BTreeMap,
    io::{Read, Seek, SeekFrom, Take},
    path::{Component, Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use fs_err as fs;
use nodekiln_profiles::{OciReference, Sha256Digest};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::json;

use super::{LARGEST_MANIFEST, Manifest};
use crate::oci;

pub struct Layout {
    path: PathBuf,
    /// Where each file starts, and its size.
    members: BTreeMap<PathBuf, (u64, u64)>,
}

/// An image for linux/amd64, under one of its names.
#[derive(Debug, Clone)]
pub struct Listed {
    pub name: OciReference,
    /// The digest that the name stands for: of the manifest, or of an index above it.
    pub digest: Sha256Digest,
    pub media_type: String,
    pub manifest: Vec<u8>,
    pub config: Vec<u8>,
    /// From the bottom up: each one's member, and its digest once decompressed.
    pub layers: Vec<(PathBuf, Sha256Digest)>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Saved {
    config: PathBuf,
    repo_tags: Option<Vec<String>>,
    layers: Vec<PathBuf>,
}

impl Layout {
    pub fn open(path: &Path) -> Result<Self> {
        let (mut members, mut links) = (BTreeMap::new(), Vec::new());
        for member in tar::Archive::new(fs::File::open(path)?).entries_with_seek()? {
            let member = member.ok().context("it is no whole tar archive")?;
            let name = plain(&member.path()?);
            match member.link_name()? {
                // `docker save` writes a layer that images share only once.
                Some(target) if member.header().entry_type().is_symlink() => {
                    links.push((plain(&name.with_file_name(&*target)), name));
                }
                Some(target) => links.push((plain(&target), name)),
                None => drop(members.insert(name, (member.raw_file_position(), member.size()))),
            }
        }
        for (target, name) in links {
            members.extend(members.get(&target).map(|place| (name, *place)));
        }
        Ok(Self { path: path.to_owned(), members })
    }

    pub fn images(&self) -> Result<Vec<Listed>> {
        match self.members.contains_key(Path::new("manifest.json")) {
            true => self.saved_images(),
            false => self.indexed_images(),
        }
    }

    pub fn member(&self, name: &Path) -> Result<Take<fs::File>> {
        let place = self.members.get(&plain(name));
        let (start, size) = place.with_context(|| format!("it has no {}", name.display()))?;
        let mut file = fs::File::open(&self.path)?;
        file.seek(SeekFrom::Start(*start))?;
        Ok(file.take(*size))
    }

    pub(super) fn index(&self) -> Result<Manifest> {
        self.json(Path::new("index.json"))
    }

    /// These have no manifest, so each gets one, as it would from containerd.
    fn saved_images(&self) -> Result<Vec<Listed>> {
        let mut images = Vec::new();
        for saved in self.json::<Vec<Saved>>(Path::new("manifest.json"))? {
            let config = self.document(&saved.config)?;
            let layers = with_digests(saved.layers, &config)?;
            let describe = |media_type, digest, size: u64| json!({"mediaType": media_type, "digest": format!("sha256:{digest}"), "size": size});
            let of_layer = |(member, digest): &(PathBuf, _)| {
                Ok(describe(oci::LAYER, *digest, self.member(member)?.limit()))
            };
            let manifest = oci::bytes(json!({
                "schemaVersion": 2,
                "mediaType": oci::MANIFEST,
                "config": describe(oci::CONFIG, Sha256Digest::of(&config), config.len() as u64),
                "layers": layers.iter().map(of_layer).collect::<Result<Vec<_>>>()?,
            }));
            for tag in saved.repo_tags.into_iter().flatten() {
                images.push(Listed {
                    name: tag.parse()?,
                    digest: Sha256Digest::of(&manifest),
                    media_type: oci::MANIFEST.to_owned(),
                    manifest: manifest.clone(),
                    config: config.clone(),
                    layers: layers.clone(),
                });
            }
        }
        Ok(images)
    }

    fn indexed_images(&self) -> Result<Vec<Listed>> {
        let blob = |digest| PathBuf::from(format!("blobs/sha256/{digest}"));
        let mut images = Vec::new();
        for entry in self.index()?.manifests {
            let Some(name) = entry.annotations.get(oci::NAME) else { continue };
            let mut digest = entry.digest;
            let mut manifest: Manifest = self.json(&blob(digest))?;
            while !manifest.manifests.is_empty() {
                digest = manifest.choose_platform()?;
                manifest = self.json(&blob(digest))?;
            }
            let config = manifest.config.as_ref().with_context(|| format!("{name} is no image"))?;
            let config = self.document(&blob(config.digest))?;
            let members = manifest.layers.iter().map(|layer| blob(layer.digest)).collect();
            images.push(Listed {
                name: name.parse()?,
                digest: entry.digest,
                media_type: manifest.media_type().to_owned(),
                manifest: self.document(&blob(digest))?,
                layers: with_digests(members, &config)?,
                config,
            });
        }
        Ok(images)
    }

    fn json<T: DeserializeOwned>(&self, name: &Path) -> Result<T> {
        serde_json::from_slice(&self.document(name)?)
            .with_context(|| format!("cannot read its {}", name.display()))
    }

    /// A blob must have the digest that it is named by.
    fn document(&self, name: &Path) -> Result<Vec<u8>> {
        let (mut member, mut bytes) = (self.member(name)?, Vec::new());
        ensure!(member.limit() <= LARGEST_MANIFEST, "its {} is too large", name.display());
        member.read_to_end(&mut bytes)?;
        let named = name.file_name().and_then(|it| it.to_str()?.parse::<Sha256Digest>().ok());
        let is_whole = named.is_none_or(|it| it == Sha256Digest::of(&bytes));
        ensure!(is_whole, "its {} is damaged", name.display());
        Ok(bytes)
    }
}

fn with_digests(members: Vec<PathBuf>, config: &[u8]) -> Result<Vec<(PathBuf, Sha256Digest)>> {
    let config: serde_json::Value = serde_json::from_slice(config)?;
    let listed = config["rootfs"]["diff_ids"].as_array().into_iter().flatten();
    let digests = Vec::from_iter(
        listed.map_while(|it| it.as_str()?.strip_prefix("sha256:")?.parse::<Sha256Digest>().ok()),
    );
    ensure!(digests.len() == members.len(), "an image's configuration does not list its layers");
    Ok(members.into_iter().zip(digests).collect())
}

/// `path` from the archive's top, which it cannot leave, without `.` and `..`.
pub fn plain(path: &Path) -> PathBuf {
    let mut plain = PathBuf::new();
    for part in path.components() {
        match part {
            Component::Normal(name) => plain.push(name),
            Component::ParentDir => drop(plain.pop()),
            _ => {}
        }
    }
    plain
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::archive::{Archive, Data, Member};

    #[test]
    fn a_saved_image_is_listed_under_each_full_name_with_its_linked_layer() {
        let (folder, digest) = (tempfile::tempdir().unwrap(), Sha256Digest::of("layer"));
        let config = json!({"rootfs": {"diff_ids": [format!("sha256:{digest}")]}});
        let saved = json!([
            {"Config": "c.json", "RepoTags": ["busybox:1", "rancher/pause:3"], "Layers": ["b/layer.tar"]},
            {"Config": "c.json", "RepoTags": null, "Layers": ["a/layer.tar"]},
        ]);
        let mut archive = Archive::default();
        for (name, bytes) in [
            ("c.json", oci::bytes(config)),
            ("manifest.json", oci::bytes(saved)),
            ("a/layer.tar", "layer".into()),
        ] {
            archive.add_file(name, Data::Bytes(bytes)).unwrap();
        }
        archive.add("b/layer.tar", Member::Link { target: "../a/layer.tar".into() }).unwrap();
        archive.write(&folder.path().join("saved.tar")).unwrap();

        let layout = Layout::open(&folder.path().join("saved.tar")).unwrap();
        let images = layout.images().unwrap();
        let names = Vec::from_iter(images.iter().map(|it| it.name.to_string()));
        assert_eq!(names, ["docker.io/library/busybox:1", "docker.io/rancher/pause:3"]);
        let manifest: Manifest = serde_json::from_slice(&images[0].manifest).unwrap();
        assert_eq!((manifest.layers[0].digest, manifest.layers[0].size), (digest, 5));
        assert_eq!(manifest.config.unwrap().digest, Sha256Digest::of(&images[0].config));
        let layer = layout.member(&images[0].layers[0].0).unwrap();
        assert_eq!(std::io::read_to_string(layer).unwrap(), "layer");
    }
}
