//! Gathers all that a lock pins, for an export.

use std::{collections::BTreeSet, path::Path};

use anyhow::Result;
use nodekiln_host::Progress;
use nodekiln_profiles::Sha256Digest;
use nodekiln_store::{
    Store,
    export::{Exported, Subject, pinned_files},
    registry,
};

use crate::Locked;

/// Fetches what the store lacks, and writes the archive whole or not at all.
pub fn export(
    locked: &Locked,
    store: &Store,
    out: &Path,
    progress: &dyn Progress,
) -> Result<Exported> {
    let store = &locked.in_store(store);
    let subject =
        if locked.source().path().is_some() { Subject::Profile } else { Subject::Builtin };
    let (profile, files) = ((subject, &*locked.profile().name), || gather(locked, store, progress));
    nodekiln_store::export::export(profile, locked.lock_text(), files, store, out, progress)
}

/// Brings every file that a build of the lock may read into the store.
fn gather(
    locked: &Locked,
    store: &Store,
    progress: &dyn Progress,
) -> Result<BTreeSet<Sha256Digest>> {
    let pins = locked.pins();
    locked.fetch_packages(&pins.sets(), store, progress)?;
    locked.fetch_loose_files(store, progress)?;
    let mut files = pinned_files(pins);
    for (image, digest) in &pins.images {
        files.extend(registry::fetch(&image.with_digest(*digest), store, progress)?);
    }
    Ok(files)
}
