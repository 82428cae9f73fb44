//! The stage that unpacks the tools tree.

use std::path::PathBuf;

use anyhow::Result;
use nodekiln_store::Entry;

use super::Kiln;
use crate::os::tools::{entry_of, unpack};

pub(super) fn entry(kiln: &Kiln) -> Result<Entry> {
    entry_of(&kiln.locked.pins().tools)
}

pub(super) fn bake(kiln: &Kiln) -> Result<PathBuf> {
    let (entry, tools) = (entry(kiln)?, &kiln.locked.pins().tools);
    if let Some(folder) = kiln.store.find(&entry) {
        return Ok(folder);
    }
    kiln.fetch(&[tools])?;
    kiln.stage(&entry, "the tools tree", |work| unpack(tools, kiln.store, work))
}
