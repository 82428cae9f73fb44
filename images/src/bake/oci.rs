//! The recipe's OCI images, one stage each.

use std::path::PathBuf;

use anyhow::{Context, Result};
use nodekiln_bootstrap::recipe::{OciImage, pulled_id};
use nodekiln_host::parallel;
use nodekiln_profiles::OciReference;
use nodekiln_store::{
    Entry,
    archive::{Archive, Data, Member},
    oci,
    registry::{self, Naming},
};

use super::{Kiln, content, tools};
use crate::bake::libraries;

const ARCHIVE: &str = "image.tar";

pub(super) struct Baked {
    /// Of its file on a node.
    pub(super) name: String,
    pub(super) archive: PathBuf,
}

pub(super) fn entries(kiln: &Kiln) -> Result<Vec<Entry>> {
    let pulled =
        kiln.recipe.pulled_images.iter().map(|image| super::entry("pulled", (image, naming(kiln))));
    kiln.recipe.oci_images.iter().map(|image| entry(kiln, image)).chain(pulled).collect()
}

pub(super) fn bake_all(kiln: &Kiln) -> Result<Vec<Baked>> {
    let mut images = parallel::map(&kiln.recipe.oci_images, parallel::cores(), |image| {
        let archive = bake(kiln, image)
            .with_context(|| format!("cannot assemble the OCI image {}", image.reference))?;
        Ok(Baked { name: format!("{}.tar", image.id), archive })
    })?;
    kiln.locked.take_archives(kiln.store)?;
    for image in &kiln.recipe.pulled_images {
        let archive = pull(kiln, image)?;
        images.push(Baked { name: format!("{}.tar", pulled_id(image)), archive });
    }
    Ok(images)
}

pub(super) fn pull(kiln: &Kiln, image: &OciReference) -> Result<PathBuf> {
    registry::pull(image, naming(kiln), kiln.store, kiln.progress)
}

fn naming(kiln: &Kiln) -> Naming {
    if kiln.recipe.image_prefix.is_some() { Naming::TagOnly } else { Naming::TagAndDigest }
}

fn entry(kiln: &Kiln, image: &OciImage) -> Result<Entry> {
    super::entry("oci", (image, content::entries(kiln, &image.files)?, tools::entry(kiln)?))
}

fn bake(kiln: &Kiln, image: &OciImage) -> Result<PathBuf> {
    let folder = kiln.store.stage(&entry(kiln, image)?, |work| {
        let path = work.path().join("layer.tar");
        layer(kiln, image)?.write(&path)?;
        oci::write(image, &path, &work.out().join(ARCHIVE))
    })?;
    Ok(folder.join(ARCHIVE))
}

fn layer(kiln: &Kiln, image: &OciImage) -> Result<Archive> {
    let tools = tools::bake(kiln)?;
    let mut layer = Archive::default();
    layer.add("/tmp", Member::Folder { mode: 0o1777 })?;
    for file in &image.files {
        let member = content::member(kiln, file)?;
        if let Member::File { data: Data::File(program), .. } = &member {
            for (path, library) in libraries::closure(program, &tools)? {
                layer.add(&path, Member::File { mode: 0o755, data: Data::File(library) })?;
            }
        }
        layer.add(&file.path, member)?;
    }
    for (path, target) in &image.links {
        layer.add(path, Member::Link { target: target.into() })?;
    }
    layer.add_parents();
    Ok(layer)
}
