//! What a stage's folder held when it was made, so that damage shows without hashing it.
//!
//! Link counts and change times are left out, since files get hard-linked into sandboxes.

use std::{collections::BTreeMap, io::ErrorKind, os::unix::fs::MetadataExt, path::Path};

use anyhow::Result;
use fs_err as fs;
use serde::{Deserialize, Serialize};

/// With more files than this, one flush of the file system is quicker than one for each.
const FEW_FILES: usize = 64;

/// Everything beneath a folder, by its path from there.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Seal(BTreeMap<String, Mark>);

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Mark {
    Folder,
    File { size: u64, modified: (i64, i64) },
    Link(String),
    Other,
}

impl Seal {
    pub(super) fn of(folder: &Path) -> Result<Self> {
        let (mut marks, mut pending) = (BTreeMap::new(), vec![folder.to_owned()]);
        while let Some(next) = pending.pop() {
            for entry in fs::read_dir(next)? {
                let entry = entry?;
                let (path, stats) = (entry.path(), entry.metadata()?);
                let name = path.strip_prefix(folder)?.display().to_string();
                let mark = if stats.is_dir() {
                    pending.push(path);
                    Mark::Folder
                } else if stats.is_file() {
                    Mark::File { size: stats.len(), modified: (stats.mtime(), stats.mtime_nsec()) }
                } else if stats.is_symlink() {
                    Mark::Link(fs::read_link(path)?.display().to_string())
                } else {
                    Mark::Other
                };
                marks.insert(name, mark);
            }
        }
        Ok(Self(marks))
    }

    /// Seals `folder` in the file `path`, and has both reach the disk.
    pub(super) fn apply(folder: &Path, path: &Path) -> Result<()> {
        let seal = Self::of(folder)?;
        let files = seal.0.iter().filter(|(_, mark)| matches!(mark, Mark::File { .. }));
        let flush = |(name, _): (&String, _)| fs::File::open(folder.join(name))?.sync_all();
        if files.clone().count() > FEW_FILES || files.clone().try_for_each(flush).is_err() {
            #[cfg(target_os = "linux")]
            rustix::fs::syncfs(fs::File::open(folder)?.file()).map_err(std::io::Error::from)?;
            #[cfg(not(target_os = "linux"))]
            rustix::fs::sync();
        }
        nodekiln_host::files::write_durably(path, &serde_json::to_vec(&seal)?)
    }

    /// Says how `folder` differs from the seal in `path`. One with no seal is taken as it is.
    pub(super) fn damage(folder: &Path, path: &Path) -> Option<String> {
        let compare = || -> Result<Option<String>> {
            let bytes = match fs::read(path) {
                Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
                bytes => bytes?,
            };
            let Ok(Self(then)) = serde_json::from_slice(&bytes) else {
                return Ok(Some("its seal cannot be read".to_owned()));
            };
            let Self(now) = Self::of(folder)?;
            let changed = then.iter().find_map(|(name, mark)| match now.get(name) {
                None => Some(format!("{name} is gone")),
                Some(found) => (found != mark).then(|| format!("{name} has changed")),
            });
            let added = || now.keys().find(|name| !then.contains_key(*name));
            Ok(changed.or_else(|| added().map(|name| format!("{name} was added"))))
        };
        compare().unwrap_or_else(|error| Some(format!("{error:#}")))
    }
}
