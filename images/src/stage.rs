//! What every stage shares: how it is named, and how its script begins.

use anyhow::Result;
use nodekiln_profiles::lock::PackageSet;
use nodekiln_store::{Entry, Inputs};
use serde::Serialize;

use crate::sandbox;

/// Part of every stage's key. Raise it when a change to Rust code alters what a stage writes.
/// The stages' own scripts are hashed. `sandbox/enter.sh`, Rocky's embedded keys and the layout of
/// pulled images are not, so raise it for those too.
const REVISION: u32 = 2;

pub(crate) fn entry(kind: &str, inputs: impl Serialize) -> Result<Entry> {
    Entry::new(kind, &(REVISION, inputs))
}

/// As [`entry`], for a stage whose runs can be explained.
pub(crate) fn entry_of(kind: &str, inputs: Inputs) -> Result<Entry> {
    Entry::of(kind, inputs.with("nodekiln's revision", REVISION)?)
}

/// A whole script for the sandbox.
pub(crate) fn script(parts: &[&str]) -> String {
    [&[sandbox::PRELUDE], parts].concat().join("\n")
}

/// An upper estimate of what the set takes once unpacked.
pub(crate) fn unpacked_size(set: &PackageSet) -> u64 {
    set.packages.iter().map(|package| package.size.saturating_mul(5)).fold(0, u64::saturating_add)
}
