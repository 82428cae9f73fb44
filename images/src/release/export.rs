//! Gathers all that a lock pins, for an export.

use std::{collections::BTreeSet, path::Path};

use anyhow::{Context, Result};
use nodekiln_host::Progress;
use nodekiln_profiles::Sha256Digest;
use nodekiln_store::{
    Store,
    export::{Exported, pinned_files},
    fetch, registry,
};

use crate::{Locked, lock::kubernetes::Release, os::repositories};

/// Fetches what the store lacks, and writes the archive whole or not at all.
pub fn export(
    locked: &Locked,
    store: &Store,
    out: &Path,
    progress: &dyn Progress,
) -> Result<Exported> {
    let store = &locked.in_store(store);
    let (profile, files) =
        ((locked.source(), locked.profile()), || gather(locked, store, progress));
    nodekiln_store::export::export(profile, locked.lock_text(), files, store, out, progress)
}

/// Brings every file that a build of the lock may read into the store.
fn gather(
    locked: &Locked,
    store: &Store,
    progress: &dyn Progress,
) -> Result<BTreeSet<Sha256Digest>> {
    let (pins, profile) = (locked.pins(), locked.profile());
    let missing = fetch::missing(&pins.sets(), store);
    if !missing.is_empty() {
        fetch::fetch(
            &missing,
            locked.reference(),
            &repositories::mirrors(profile, store.settings())?,
            store,
            progress,
        )?;
    }
    if let Some(pinned) = &pins.kubernetes {
        let wanted = nodekiln_bootstrap::requirements(profile)?.release;
        let release = Release::new(profile, wanted.context("the profile has no release")?)
            .with_settings(store.settings());
        for role in pinned.assets.keys() {
            release.fetch(pinned, *role, store, progress)?;
        }
    }
    let mut files = pinned_files(pins);
    for (image, digest) in &pins.images {
        files.extend(registry::fetch(&image.with_digest(*digest), store, progress)?);
    }
    Ok(files)
}
