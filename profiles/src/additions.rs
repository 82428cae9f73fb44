//! The packages and OCI images that a profile adds.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use serde::Deserialize;

use crate::{
    FileError, OciReference, Spanned,
    custom::{existing, is_made_of, is_package_name},
    read::{self, Kind, Text},
    version::PackageVersion,
};

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Packages {
    /// Each with the version that it must have, if any.
    pub named: BTreeMap<String, Option<PackageVersion>>,
    /// `.deb` and `.rpm` files on this machine, by their names.
    pub files: BTreeMap<String, PathBuf>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Images {
    /// Those that come from their registries, or else from `archives`.
    pub named: BTreeSet<OciReference>,
    pub archives: BTreeMap<OciReference, PathBuf>,
    /// The add-on locks that could not be read. Making one takes the profile, so that still loads.
    pub unread: Vec<FileError>,
}

impl Packages {
    pub(crate) fn add(
        &mut self,
        entry: &Spanned<String>,
        text: &Text,
        folder: &Path,
    ) -> Result<(), FileError> {
        let word = entry.get_ref().trim();
        if [".deb", ".rpm"].iter().any(|it| word.to_lowercase().ends_with(it)) {
            let path = existing(entry, text, folder)?;
            // The package managers go by the ending, and scripts split at spaces.
            let name = path.file_name().unwrap_or_default().display().to_string().to_lowercase();
            self.files.insert(
                name.replace(|c: char| !c.is_ascii_alphanumeric() && !"+-._~".contains(c), "_"),
                path,
            );
            return Ok(());
        }
        let (name, version) =
            word.split_once('=').map_or((word, None), |it| (it.0.trim(), Some(it.1.trim())));
        if !is_package_name(name) || version.is_some_and(|it| !is_made_of(it, "+-._:~^")) {
            return Err(text
                .error_at(entry.span(), format!("`{word}` is not a package name"))
                .with_hint("give one per list entry: NAME, NAME=VERSION, or the path of a .deb or .rpm file"));
        }
        let held = self.named.entry(name.to_owned()).or_default();
        *held = version.map(|it| PackageVersion(it.to_owned())).or(held.take());
        Ok(())
    }

    /// Each of those that are named, as a profile has it.
    pub fn entries(&self) -> impl Iterator<Item = String> {
        self.named.iter().map(|(name, version)| {
            version.as_ref().map_or(name.clone(), |it| format!("{name}={it}"))
        })
    }
}

impl Images {
    /// Adds those of the add-ons in the lock at `path`, less the ones that every image has.
    pub(crate) fn add_locked(&mut self, path: &Spanned<String>, text: &Text, folder: &Path) {
        #[derive(Deserialize)]
        struct Lock {
            addons: BTreeMap<String, Pin>,
        }
        #[derive(Deserialize)]
        struct Pin {
            images: Vec<OciReference>,
        }

        let file = folder.join(path.get_ref().trim());
        match Text::load_as(&file, Kind::Generated).and_then(|it| read::parse::<Lock>(&it, 1)) {
            Ok(lock) => {
                let is_ours = |it: &OciReference| {
                    it.registry() == "localhost" && it.name().starts_with("nodekiln/")
                };
                self.named.extend(
                    lock.addons.into_values().flat_map(|it| it.images).filter(|it| !is_ours(it)),
                );
            }
            Err(error) => self.unread.push(
                text.error_at(
                    path.span(),
                    format!("{} is no lock of add-ons: {}", file.display(), error.cause),
                )
                .with_hint(
                    "run `nodekiln lock` on the cluster file, and name the lock that it writes",
                ),
            ),
        }
    }
}
