//! The Kubernetes part of an image on its own, for upgrading a running node.

use std::path::PathBuf;

use anyhow::Result;
use nodekiln_store::archive::Data;

use super::{Kiln, content, oci, unpacked_size};

const ARCHIVE: &str = "bundle.tar";

pub(super) fn bake(kiln: &Kiln) -> Result<PathBuf> {
    let (files, pins) = (&kiln.recipe.files, kiln.locked.pins());
    let entry = super::entry(
        "bundle",
        (files, content::entries(kiln, files)?, oci::entries(kiln)?, &kiln.recipe.image_prefix),
    )?;
    let folder = kiln.stage(&entry, "the upgrade bundle", |work| {
        kiln.fetch(&[&pins.tools, &pins.conda])?;
        let mut bundle = content::node_files(kiln, "files", None)?;
        if kiln.recipe.image_prefix.is_none() {
            for image in oci::bake_all(kiln)? {
                bundle.add_file(&format!("images/{}", image.name), Data::File(image.archive))?;
            }
        }
        kiln.store.require_space(unpacked_size(&pins.conda), "it")?;
        bundle.write(&work.out().join(ARCHIVE))
    })?;
    Ok(folder.join(ARCHIVE))
}
