//! What every stage shares: how it is named, and how its script begins.

use anyhow::Result;
use nodekiln_profiles::lock::PackageSet;
use nodekiln_store::{Entry, Inputs};
use serde::Serialize;

use crate::sandbox;

/// A digest of the Rust code that writes stages. `build.rs` says which that is.
const CODE: &str = env!("NODEKILN_STAGE_CODE");

pub(crate) fn entry(kind: &str, inputs: impl Serialize) -> Result<Entry> {
    Ok(Entry::new(kind, &inputs)?.made_by(CODE))
}

/// As [`entry`], for a stage whose runs can be explained.
pub(crate) fn entry_of(kind: &str, inputs: Inputs) -> Result<Entry> {
    Ok(Entry::of(kind, inputs)?.made_by(CODE))
}

/// A whole script for the sandbox.
pub(crate) fn script(parts: &[&str]) -> String {
    [&[sandbox::PRELUDE], parts].concat().join("\n")
}

/// An upper estimate of what the set takes once unpacked.
pub(crate) fn unpacked_size(set: &PackageSet) -> u64 {
    set.packages.iter().map(|package| package.size.saturating_mul(5)).fold(0, u64::saturating_add)
}
