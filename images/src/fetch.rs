//! Brings pinned files into the store, checked against their digests.

use std::{
    cmp::Reverse,
    path::Path,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use anyhow::{Result, anyhow, bail};
use jiff::{SignedDuration, Timestamp};
use nodekiln_profiles::lock::{Package, PackageSet};

use crate::{
    MIB, Progress, Store,
    http::{Client, Download},
    mirrors::{self, Mirrors},
    parallel,
};

/// Enough to hide the latency of many small files, and few enough for a shared mirror.
const CONNECTIONS: usize = 6;

/// An archive of history may record a file this long after the mirrors first serve it.
const ARCHIVE_LAG: SignedDuration = SignedDuration::from_hours(24);

/// The lock pins a file that its mirror no longer serves.
#[derive(Debug, thiserror::Error)]
#[error(
    "{mirror} no longer has {file}, which the lock pins\n\
     hint: run `nodekiln lock {profile} --update`, or use a mirror that keeps old files"
)]
pub struct DroppedFile {
    /// The path within its repository.
    pub file: String,
    mirror: String,
    profile: String,
}

/// The packages of `sets` that the store lacks, largest first, each with the time of its pin.
pub(crate) fn missing<'a>(sets: &[&'a PackageSet], store: &Store) -> Vec<(&'a Package, Timestamp)> {
    let mut missing: Vec<_> = (sets.iter())
        .flat_map(|set| set.packages.iter().map(|package| (package, set.resolved)))
        .filter(|(package, _)| !store.file(package.sha256).exists())
        .collect();
    missing.sort_by_key(|(package, _)| (Reverse(package.size), package.sha256));
    missing.dedup_by_key(|(package, _)| package.sha256);
    missing
}

/// `profile` is how the user names the profile, for the command that relocks it.
pub(crate) fn fetch(
    packages: &[(&Package, Timestamp)],
    profile: &str,
    mirrors: &Mirrors,
    store: &Store,
    progress: &dyn Progress,
) -> Result<()> {
    let total = packages.iter().map(|(package, _)| package.size).fold(0, u64::saturating_add);
    store.require_space(total, "downloading the packages")?;
    let (count, total) = (packages.len(), total.div_ceil(MIB));
    let (files, bytes) = (AtomicU64::new(0), AtomicU64::new(0));
    let fetcher = Fetcher { client: Client::new(), profile, mirrors };
    parallel::map(packages, CONNECTIONS, |&(package, pinned)| {
        let mut counted = 0;
        store.add_file(package.sha256, |path| {
            fetcher.download(package, pinned, path, |size| {
                let gain = size.saturating_sub(counted);
                counted += gain;
                let (files, done) = (files.load(Relaxed), bytes.fetch_add(gain, Relaxed) / MIB);
                progress.activity(&format!("downloading {files}/{count} ({done} of {total} MiB)"));
            })
        })?;
        files.fetch_add(1, Relaxed);
        Ok(())
    })?;
    progress.note(&format!("downloaded {count} packages ({total} MiB)"));
    Ok(())
}

struct Fetcher<'a> {
    client: Client,
    profile: &'a str,
    mirrors: &'a Mirrors,
}

impl Fetcher<'_> {
    fn download(
        &self,
        package: &Package,
        pinned: Timestamp,
        path: &Path,
        mut progress: impl FnMut(u64),
    ) -> Result<()> {
        let root = |time| self.mirrors.root(package.repository, time);
        let mut roots = vec![root(pinned), root(pinned.saturating_add(ARCHIVE_LAG)?)];
        roots.dedup();
        let hint = format!("hint: set {} to another mirror", mirrors::setting(package.repository));
        for root in &roots {
            let url = root.join(package.path.as_str());
            let download = (self.client.download(&url, path, package.size, &mut progress))
                .map_err(|error| anyhow!("{error:#}\n{hint}, or try again"))?;
            match download {
                Download::Absent => {}
                Download::Saved { sha256, .. } if sha256 == package.sha256 => return Ok(()),
                Download::Saved { size, .. } if size > package.size => {
                    bail!("{url} is longer than the {} bytes locked\n{hint}", package.size)
                }
                Download::Saved { size, .. } if size < package.size => {
                    bail!("{url} ends after {size} of the {} bytes locked\n{hint}", package.size)
                }
                Download::Saved { sha256, .. } => bail!(
                    "{url} has SHA-256 {sha256}, but the lock says {}\n\
                     {hint}; if the lock was edited, restore it",
                    package.sha256
                ),
            }
        }
        bail!(DroppedFile {
            file: package.path.to_string(),
            mirror: root(pinned).to_string(),
            profile: self.profile.to_owned(),
        })
    }
}
