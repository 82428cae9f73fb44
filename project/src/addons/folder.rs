//! Lists a folder's files, and names a set of files by one digest.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use fs_err as fs;
use nodekiln_profiles::Sha256Digest;

/// Contents by relative path.
pub(super) type Files = BTreeMap<String, Vec<u8>>;

/// The files beneath `root` by relative path, following links. `skip` is given each relative path
/// and whether it is a folder.
pub(super) fn list(
    root: &Path,
    skip: impl Fn(&str, bool) -> bool,
) -> Result<BTreeMap<String, PathBuf>> {
    let mut files = BTreeMap::new();
    let mut folders = vec![(String::new(), vec![fs::canonicalize(root)?])];
    while let Some((prefix, ancestors)) = folders.pop() {
        for entry in fs::read_dir(root.join(&prefix))? {
            let entry = entry?;
            let (path, name) = (entry.path(), entry.file_name());
            let name = name
                .to_str()
                .with_context(|| format!("{} is not named in UTF-8", path.display()))?;
            let (relative, is_folder) = (format!("{prefix}{name}"), path.is_dir());
            if name == ".git" || skip(&relative, is_folder) {
                continue;
            }
            if is_folder {
                let real = fs::canonicalize(&path)?;
                ensure!(
                    !ancestors.contains(&real),
                    "{} is a link to a folder above it",
                    path.display()
                );
                folders.push((format!("{relative}/"), [ancestors.as_slice(), &[real]].concat()));
            } else {
                ensure!(path.is_file(), "{} is not a file, or a link to one", path.display());
                files.insert(relative, path);
            }
        }
    }
    Ok(files)
}

/// What `sha256sum` prints for the files, in order of name.
pub(super) fn listing(files: &Files) -> String {
    files.iter().map(|(name, bytes)| format!("{}  {name}\n", Sha256Digest::of(bytes))).collect()
}

pub(super) fn digest(files: &Files) -> Sha256Digest {
    Sha256Digest::of(listing(files))
}

pub(super) fn has_extension(name: &str, extensions: &[&str]) -> bool {
    name.rsplit_once('.').is_some_and(|(_, end)| extensions.contains(&end.to_lowercase().as_str()))
}
