//! The images of one archive with their layers rewritten, a stage for each archive.

use std::{
    collections::BTreeMap,
    io,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use fs_err as fs;
use nodekiln_bootstrap::recipe::{Content, File, ImportedArchive};
use nodekiln_host::parallel;
use nodekiln_profiles::{OciReference, Sha256Digest, release::AssetRole};
use nodekiln_store::{Entry, Work, registry::Layout};
use serde::{Deserialize, Serialize};

use super::{
    Kiln, content,
    layer::{self, Folders, Layer, Stream},
    oci,
};

const LIST: &str = "images.json";
/// A compressed archive is written out, and then its layers are.
const GROWTH: u64 = 8;
/// Smaller ones are done before anybody could read of it.
const SLOW: u64 = 128 << 20;

/// The stage's output. Each layer has a folder, named by its chain id.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Contents {
    pub(super) images: Vec<OciImage>,
    pub(super) layers: BTreeMap<Sha256Digest, Layer>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct OciImage {
    pub(super) name: OciReference,
    /// The digest that the archive gives it, which may be that of an index.
    pub(super) digest: Sha256Digest,
    pub(super) media_type: String,
    pub(super) manifest: Vec<u8>,
    pub(super) config: Vec<u8>,
    /// Its layers' chain ids, from the bottom up.
    pub(super) chain: Vec<Sha256Digest>,
}

/// An archive whose images have been unpacked.
pub(super) struct UnpackedArchive {
    /// The archive's path on a node that imports its images.
    node_path: String,
    size: u64,
    /// The stage's output.
    pub(super) folder: PathBuf,
    pub(super) contents: Contents,
}

/// The role of a release's archive of images, if it is one that can be unpacked here.
fn release_archive(kiln: &Kiln, file: &File) -> Option<AssetRole> {
    let Content::Asset { role, member: None } = file.content else { return None };
    let is_archive = file.path.starts_with(kiln.recipe.image_prefix.as_ref()?);
    (is_archive && !file.path.ends_with(".lz4")).then_some(role)
}

pub(super) fn entries(kiln: &Kiln) -> Result<Vec<Entry>> {
    let assets = roles(kiln).map(|role| content::asset_entry(kiln, role));
    let archives = oci::entries(kiln)?.into_iter().map(Ok).chain(assets);
    archives.map(|archive| super::entry("unpacked", archive?)).collect()
}

/// In the order of [`entries`]. There are none where the node imports its images.
pub(super) fn bake_all(kiln: &Kiln) -> Result<Vec<UnpackedArchive>> {
    if kiln.recipe.unpacked.is_none() {
        return Ok(Vec::new());
    }
    let prefix = kiln.recipe.image_prefix.as_deref().unwrap_or_default();
    let mut archives = Vec::new();
    for image in oci::bake_all(kiln)? {
        archives.push((format!("{prefix}{}", image.name), image.name, image.archive));
    }
    for file in &kiln.recipe.files {
        if let Some(role) = release_archive(kiln, file) {
            archives.push((file.path.clone(), format!("the asset `{role}`"), kiln.asset(role)?));
        }
    }
    let stages = Vec::from_iter(entries(kiln)?.into_iter().zip(archives));
    parallel::map(&stages, parallel::cores(), |(entry, (node_path, name, archive))| {
        let size = fs::metadata(archive)?.len();
        let folder = kiln.store.stage(entry, |work| {
            kiln.store.require_space(size.saturating_mul(GROWTH), name)?;
            if size > SLOW {
                kiln.progress.activity(&format!("unpacking the images of {name}"));
            }
            unpack(archive, work).with_context(|| format!("cannot unpack the images of {name}"))
        })?;
        let contents = serde_json::from_slice(&fs::read(folder.join(LIST))?)?;
        Ok(UnpackedArchive { node_path: node_path.clone(), size, folder, contents })
    })
}

/// Says that every archive has been imported. No file of the image is newer than `epoch`.
pub(super) fn import_cache(archives: &[UnpackedArchive], epoch: u64) -> Result<Vec<u8>> {
    let mod_time = jiff::Timestamp::from_second(epoch.try_into()?)?.to_string();
    let entries = archives.iter().map(|archive| {
        let images = archive.contents.images.iter().flat_map(OciImage::imported_names).collect();
        (
            &archive.node_path,
            ImportedArchive { size: archive.size, mod_time: mod_time.clone(), images },
        )
    });
    Ok(serde_json::to_vec(&BTreeMap::from_iter(entries))?)
}

impl OciImage {
    /// Its own name, and the name by digest that K3s's and RKE2's import adds.
    pub(super) fn imported_names(&self) -> [String; 2] {
        let (registry, repository) = (self.name.registry(), self.name.name());
        [self.name.to_string(), format!("{registry}/{repository}@sha256:{}", self.digest)]
    }
}

fn roles(kiln: &Kiln) -> impl Iterator<Item = AssetRole> {
    kiln.recipe.files.iter().filter_map(|file| release_archive(kiln, file))
}

fn unpack(archive: &Path, work: &Work) -> Result<()> {
    // Its list of images may come last, so a compressed one is written out first.
    let layout = match Stream::of(fs::File::open(archive)?)? {
        Stream::Plain(_) => Layout::open(archive)?,
        Stream::Decompressed(mut stream) => {
            let plain = work.path().join("images.tar");
            let mut copy = io::BufWriter::with_capacity(1 << 20, fs::File::create(&plain)?);
            io::copy(&mut stream, &mut copy)?;
            copy.into_inner()?;
            Layout::open(&plain)?
        }
    };
    let (mut contents, mut folders) = (Contents::default(), BTreeMap::<_, Folders>::new());
    for image in layout.images()? {
        let mut chain: Vec<Sha256Digest> = Vec::new();
        for (member, digest) in &image.layers {
            let id = match chain.last() {
                Some(parent) => Sha256Digest::of(format!("sha256:{parent} sha256:{digest}")),
                None => *digest,
            };
            if !folders.contains_key(&id) {
                let below = Vec::from_iter(chain.iter().filter_map(|it| folders.get(it)));
                let out = work.out().join(id.to_string());
                let (layer, own) = layer::rewrite(layout.member(member)?, *digest, &below, &out)
                    .with_context(|| image.name.to_string())?;
                contents.layers.insert(id, layer);
                folders.insert(id, own);
            }
            chain.push(id);
        }
        let (name, media_type) = (image.name, image.media_type);
        let (manifest, config) = (image.manifest, image.config);
        contents.images.push(OciImage {
            name,
            digest: image.digest,
            media_type,
            manifest,
            config,
            chain,
        });
    }
    Ok(fs::write(work.out().join(LIST), serde_json::to_vec(&contents)?)?)
}
