//! The Kubernetes part of an image on its own, for upgrading a running node.

use std::path::PathBuf;

use anyhow::Result;
use nodekiln_profiles::{
    lock::{Package, PackageSet},
    repository::Repository,
};
use nodekiln_store::archive::Data;

use super::{Kiln, content, oci, unpacked_size};

const ARCHIVE: &str = "bundle.tar";

pub(super) fn bake(kiln: &Kiln) -> Result<PathBuf> {
    let (files, pins) = (&kiln.recipe.files, kiln.locked.pins());
    let own = PackageSet { packages: own_packages(kiln), ..pins.os.clone() };
    let entry = super::entry(
        "bundle",
        (
            files,
            content::entries(kiln, files)?,
            oci::entries(kiln)?,
            &kiln.recipe.image_prefix,
            &own.packages,
        ),
    )?;
    let folder = kiln.stage(&entry, "the upgrade bundle", |work| {
        kiln.fetch(&[&pins.tools, &pins.conda, &own])?;
        let mut bundle = content::node_files(kiln, "files")?;
        if kiln.recipe.image_prefix.is_none() {
            for image in oci::bake_all(kiln)? {
                bundle.add_file(&format!("images/{}", image.name), Data::File(image.archive))?;
            }
        }
        for package in &own.packages {
            let ending = package.path.as_str().rsplit('.').next().unwrap_or_default();
            let file = Data::File(kiln.store.file(package.sha256));
            bundle.add_file(&format!("packages/{}.{ending}", package.name), file)?;
        }
        kiln.store.require_space(unpacked_size(&pins.conda), "it")?;
        bundle.write(&work.out().join(ARCHIVE))
    })?;
    Ok(folder.join(ARCHIVE))
}

/// The packages that the profile names from its own repositories, which an existing host lacks.
fn own_packages(kiln: &Kiln) -> Vec<Package> {
    let is_own = |package: &&Package| {
        matches!(package.repository, Repository::Extra(_))
            && kiln.locked.profile().packages.named.contains_key(&package.name)
    };
    kiln.locked.pins().os.packages.iter().filter(is_own).cloned().collect()
}
