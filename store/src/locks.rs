//! Where a profile's lock is kept.

use std::path::PathBuf;

use anyhow::Result;
use nodekiln_profiles::{
    ProfileSource,
    read::{self, Text},
};

use crate::Store;

pub fn lock_path(source: &ProfileSource, store: &Store) -> PathBuf {
    match source {
        ProfileSource::Builtin(builtin) => store.builtin_lock(builtin.name),
        ProfileSource::File(path) => path.with_extension("lock"),
    }
}

/// A built-in profile's lock in the store wins over the embedded one.
pub fn read(source: &ProfileSource, store: &Store) -> Result<Option<Text>> {
    let path = lock_path(source, store);
    Ok(match source {
        _ if path.exists() => Some(Text::load_as(&path, read::Kind::Generated)?),
        ProfileSource::Builtin(builtin) => {
            builtin.lock.map(|text| Text::new(format!("{}.lock", builtin.name), text))
        }
        ProfileSource::File(_) => None,
    })
}
