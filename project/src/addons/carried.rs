//! Keeps an add-on's content in the store by digest, so that an export can carry it.
//!
//! The digest of a set of files is that of their listing, which so leads to each of them.

use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use fs_err as fs;
use nodekiln_profiles::Sha256Digest;
use nodekiln_store::{Entry, Store};

use super::{folder, payload::Payload};

pub(super) fn keep(payload: &Payload, store: &Store) -> Result<Vec<Sha256Digest>> {
    let keep = |bytes: &[u8]| {
        let digest = Sha256Digest::of(bytes);
        store.add_file(digest, |path| Ok(fs::write(path, bytes)?)).map(|_| digest)
    };
    let files = match payload {
        Payload::Chart(chart) if chart.digest == Sha256Digest::of(&chart.archive) => {
            return Ok(vec![keep(&chart.archive)?]);
        }
        Payload::Chart(chart) => &chart.files,
        Payload::Manifests { contents, .. } => contents,
    };
    files.values().map(|it| keep(it)).chain([keep(folder::listing(files).as_bytes())]).collect()
}

/// A copy of what `path` was in its commit, if the store has all of it.
pub(super) fn restore(digest: Sha256Digest, path: &Path, store: &Store) -> Option<PathBuf> {
    let (entry, own) =
        (Entry::new("carried", &(digest, path)).ok()?, path.file_name().unwrap_or_default());
    let lay_out = |copy: &Path| {
        if folder::has_extension(&own.to_string_lossy(), &["tgz", "gz"]) {
            return Ok(fs::copy(store.file(digest), copy).map(drop)?);
        }
        let listing = fs::read_to_string(store.file(digest))?;
        for line in listing.lines() {
            let (digest, name) = line.split_once("  ").context("it is no listing")?;
            let (digest, is_alone) = (digest.parse()?, listing.lines().count() == 1 && own == name);
            ensure!(
                store.has_file(digest)
                    && Path::new(name).components().all(|it| matches!(it, Component::Normal(_)))
            );
            let target = if is_alone { copy.to_owned() } else { copy.join(name) };
            fs::create_dir_all(target.parent().unwrap_or(copy))?;
            fs::copy(store.file(digest), target)?;
        }
        anyhow::Ok(())
    };
    let stage = store.find(&entry).or_else(|| {
        store
            .has_file(digest)
            .then(|| store.stage(&entry, |work| lay_out(&work.out().join("content"))).ok())?
    });
    Some(stage?.join("content"))
}
