//! Reads the list of supported GPUs out of `nvidia.ko`.
//!
//! The module's PCI aliases are wildcards, and the proprietary one hides its symbols' names. But
//! both flavours hold one table of released boards, which is told by its shape.

use std::collections::BTreeSet;

use nodekiln_profiles::gpu::PciId;

/// A device id, a subsystem's id and vendor, padding, and a pointer that is zero until loading.
const ROW: usize = 16;
const NVIDIA: u16 = 0x10de;

/// No other run of such rows names NVIDIA as a board's vendor this often.
const LEAST_OWN_BOARDS: usize = 20;

/// Empty if the module has no such table.
pub(super) fn read(module: &[u8]) -> BTreeSet<PciId> {
    let mut ids = BTreeSet::new();
    for start in [0, ROW / 2] {
        let mut rows =
            module.get(start..).unwrap_or_default().chunks_exact(ROW).map(board).peekable();
        while rows.peek().is_some() {
            let run = Vec::from_iter(rows.by_ref().map_while(|row| row));
            if run.iter().filter(|(_, vendor)| *vendor == NVIDIA).count() >= LEAST_OWN_BOARDS {
                ids.extend(run.into_iter().map(|(id, _)| id));
            }
        }
    }
    ids
}

fn board(row: &[u8]) -> Option<(PciId, u16)> {
    let word = |index: usize| u16::from_le_bytes([row[index], row[index + 1]]);
    (word(0) != 0 && row[6..] == [0; ROW - 6]).then(|| (PciId(word(0)), word(4)))
}

#[cfg(test)]
pub(super) fn made_of(ids: &[u16], vendor: u16) -> Vec<u8> {
    let rows = ids.iter().flat_map(|id| [[*id, 1, vendor, 0, 0, 0, 0, 0]; LEAST_OWN_BOARDS]);
    [[0xff; 8].into(), Vec::from_iter(rows.flatten().flat_map(u16::to_le_bytes)), vec![0xff; 8]]
        .concat()
}
