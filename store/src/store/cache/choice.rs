//! Chooses the cache entries to drop, by the disk space that each really takes.

use std::{collections::BTreeMap, os::unix::fs::MetadataExt, path::Path, time::SystemTime};

/// The unit of a file's block count, on every file system.
const BLOCK_BYTES: u64 = 512;

pub(super) struct Candidate<'a> {
    pub(super) last_used: SystemTime,
    pub(super) is_in_use: bool,
    pub(super) room: &'a Room,
}

#[derive(Debug, Default)]
pub(super) struct Choice {
    /// Indexes of candidates, the one that was used longest ago first.
    pub(super) dropped: Vec<usize>,
    pub(super) freed_bytes: u64,
}

/// The disk space of one entry, without the holes in its files.
#[derive(Debug, Default)]
pub struct Room {
    /// The bytes in folders, and in files that have one name.
    own_bytes: u64,
    /// One item for each name that the entry has for a hard-linked file.
    links: Vec<LinkedFile>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct LinkedFile {
    device: u64,
    inode: u64,
    bytes: u64,
    /// The number of names that the file has anywhere.
    names: u64,
}

/// Drops the least recently used candidates until the rest fit in `limit_bytes`, or are all in use.
pub(super) fn choose(candidates: &[Candidate], limit_bytes: u64) -> Choice {
    let mut whole = Tally::default();
    candidates.iter().for_each(|candidate| whole.add(candidate.room));
    let excess = whole.bytes.saturating_sub(limit_bytes);

    let mut idle = Vec::from_iter((0..candidates.len()).filter(|&at| !candidates[at].is_in_use));
    idle.sort_by_key(|&at| candidates[at].last_used);
    let mut freed = Tally::default();
    let mut dropped = Vec::new();
    for index in idle {
        if freed.bytes >= excess {
            break;
        }
        freed.add(candidates[index].room);
        dropped.push(index);
    }
    Choice { dropped, freed_bytes: freed.bytes }
}

/// The bytes that deleting some entries would free. A hard-linked file counts once all its names
/// are among them, so a download that a stage links to never counts.
#[derive(Default)]
struct Tally {
    bytes: u64,
    names_seen: BTreeMap<LinkedFile, u64>,
}

impl Tally {
    fn add(&mut self, room: &Room) {
        self.bytes += room.own_bytes;
        for file in &room.links {
            let seen = self.names_seen.entry(*file).or_default();
            *seen += 1;
            if *seen == file.names {
                self.bytes += file.bytes;
            }
        }
    }
}

impl Room {
    /// Measures a file or folder. What cannot be read, or has just gone, counts as nothing.
    pub fn of(path: &Path) -> Self {
        let mut room = Self::default();
        let mut pending = vec![path.to_owned()];
        while let Some(path) = pending.pop() {
            let Ok(stats) = path.symlink_metadata() else { continue };
            let bytes = stats.blocks() * BLOCK_BYTES;
            let names = stats.nlink();
            if stats.is_dir() {
                pending.extend(
                    path.read_dir().into_iter().flatten().flatten().map(|child| child.path()),
                );
            }
            if stats.is_dir() || names <= 1 {
                room.own_bytes += bytes;
            } else {
                room.links.push(LinkedFile {
                    device: stats.dev(),
                    inode: stats.ino(),
                    bytes,
                    names,
                });
            }
        }
        room
    }

    /// For an entry whose size is known without reading its folders.
    pub fn of_bytes(own_bytes: u64) -> Self {
        Self { own_bytes, links: Vec::new() }
    }
}

#[cfg(test)]
mod tests {
    use std::{fs, time::Duration};

    use super::*;

    /// Each entry is the second of its last use, whether it is in use, and its room.
    fn check(entries: &[(u64, bool, Room)], limit_bytes: u64) -> (Vec<usize>, u64) {
        let candidates =
            Vec::from_iter(entries.iter().map(|(second, is_in_use, room)| Candidate {
                last_used: SystemTime::UNIX_EPOCH + Duration::from_secs(*second),
                is_in_use: *is_in_use,
                room,
            }));
        let choice = choose(&candidates, limit_bytes);
        (choice.dropped, choice.freed_bytes)
    }

    fn linked(names: u64) -> Room {
        Room { own_bytes: 1, links: vec![LinkedFile { device: 1, inode: 1, bytes: 100, names }] }
    }

    #[test]
    fn the_oldest_idle_entries_go_until_the_rest_fit() {
        let entries = [(3, false), (1, true), (2, false), (4, false)]
            .map(|(second, is_in_use)| (second, is_in_use, Room::of_bytes(10)));
        assert_eq!(check(&entries, 40), (vec![], 0));
        assert_eq!(check(&entries, 39), (vec![2], 10));
        assert_eq!(check(&entries, 20), (vec![2, 0], 20));
        assert_eq!(check(&entries, 0), (vec![2, 0, 3], 30));
    }

    #[test]
    fn a_hard_linked_file_counts_once_and_is_freed_with_its_last_name() {
        let entries = [(1, false, linked(2)), (2, false, linked(2))];
        assert_eq!(check(&entries, 102), (vec![], 0));
        assert_eq!(check(&entries, 101), (vec![0], 1));
        assert_eq!(check(&entries, 100), (vec![0, 1], 102));
    }

    #[test]
    fn a_file_with_a_name_outside_the_cache_does_not_count() {
        assert_eq!(check(&[(1, false, linked(2))], 1), (vec![], 0));
    }

    #[test]
    fn measuring_leaves_out_holes_and_notes_hard_links() {
        let folder = tempfile::tempdir().unwrap();
        fs::File::create(folder.path().join("sparse")).unwrap().set_len(1 << 30).unwrap();
        fs::write(folder.path().join("first"), "bytes").unwrap();
        fs::hard_link(folder.path().join("first"), folder.path().join("second")).unwrap();
        let room = Room::of(folder.path());
        assert!(room.own_bytes < 1 << 20, "{room:?}");
        assert_eq!(Vec::from_iter(room.links.iter().map(|file| file.names)), [2, 2]);
    }
}
