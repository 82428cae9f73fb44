//! The recipe's OCI images, one stage each.

use std::path::PathBuf;

use anyhow::{Context, Result};
use nodekiln_bootstrap::recipe::OciImage;

use super::{Kiln, content, tools};
use crate::{
    archive::{Archive, Data, Member},
    libraries, oci, parallel,
    store::Entry,
};

const ARCHIVE: &str = "image.tar";

pub(super) fn entries(kiln: &Kiln) -> Result<Vec<Entry>> {
    kiln.recipe.oci_images.iter().map(|image| entry(kiln, image)).collect()
}

/// Each image's place in a bundle or a sandbox, and its archive.
pub(super) fn bake_all(kiln: &Kiln) -> Result<Vec<(String, PathBuf)>> {
    parallel::map(&kiln.recipe.oci_images, parallel::cores(), |image| {
        let archive = bake(kiln, image)
            .with_context(|| format!("cannot assemble the OCI image {}", image.reference))?;
        Ok((format!("images/{}.tar", image.id), archive))
    })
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
        let data = content::data(kiln, file)?;
        if let Data::File(program) = &data {
            for (path, library) in libraries::closure(program, &tools)? {
                layer.add(&path, Member::File { mode: 0o755, data: Data::File(library) })?;
            }
        }
        layer.add(&file.path, Member::File { mode: file.mode, data })?;
    }
    for (path, target) in &image.links {
        layer.add(path, Member::Link { target: target.into() })?;
    }
    layer.add_parents();
    Ok(layer)
}
