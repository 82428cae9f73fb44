//! Gives a user namespace the 65,536 users and groups that a Linux system expects.

use anyhow::{Context, Result};
use fs_err as fs;
use nodekiln_host::{
    command,
    programs::{NEWGIDMAP, NEWUIDMAP},
};
use rustix::process::{getegid, geteuid};

const IDS: u32 = 65_536;

pub(super) enum IdMaps {
    /// Root may map ids to themselves.
    Identity,
    /// Root is the user, and all other ids come from the ranges that start here.
    Subordinate { users: u32, groups: u32 },
}

impl IdMaps {
    pub(super) fn of_user() -> Result<Self> {
        if geteuid().is_root() {
            return Ok(Self::Identity);
        }
        NEWUIDMAP.locate()?;
        let uid = geteuid().as_raw().to_string();
        // An account may have no name, and its ranges are then listed under its number.
        let name = command::output(std::process::Command::new("id").arg("-un"));
        let name = name.as_deref().map_or(uid.as_str(), str::trim);
        let first = |file: &str| {
            let ranges = fs::read_to_string(file).unwrap_or_default();
            first_id(&ranges, [name, &uid]).with_context(|| {
                let start = first_unused_id(&ranges);
                let range = format!("{start}-{}", start + u64::from(IDS) - 1);
                format!(
                    "{file} gives {name} no range of {IDS} ids, which the sandbox needs\n\
                     hint: sudo usermod --add-subuids {range} --add-subgids {range} {name}"
                )
            })
        };
        Ok(Self::Subordinate { users: first("/etc/subuid")?, groups: first("/etc/subgid")? })
    }

    pub(super) fn apply(&self, pid: u32) -> Result<()> {
        match *self {
            Self::Identity => {
                for map in ["uid_map", "gid_map"] {
                    fs::write(format!("/proc/{pid}/{map}"), format!("0 0 {IDS}\n"))?;
                }
            }
            Self::Subordinate { users, groups } => {
                let maps = [
                    (NEWUIDMAP, geteuid().as_raw(), users),
                    (NEWGIDMAP, getegid().as_raw(), groups),
                ];
                for (program, own, first) in maps {
                    let arguments = [pid, 0, own, 1, 1, first, IDS - 1].map(|id| id.to_string());
                    command::output(program.command()?.args(arguments))?;
                }
            }
        }
        Ok(())
    }
}

/// Reads lines of `owner:first:count`.
fn ranges(text: &str) -> impl Iterator<Item = (&str, u32, u32)> {
    text.lines().filter_map(|line| {
        let mut fields = line.trim().split(':');
        Some((fields.next()?, fields.next()?.parse().ok()?, fields.next()?.parse().ok()?))
    })
}

fn first_id(text: &str, owners: [&str; 2]) -> Option<u32> {
    let mut usable = ranges(text).filter(|(_, _, count)| *count >= IDS - 1);
    usable.find(|(owner, ..)| owners.contains(owner)).map(|(_, first, _)| first)
}

fn first_unused_id(text: &str) -> u64 {
    ranges(text)
        .map(|(_, first, count)| u64::from(first) + u64::from(count))
        .fold(100_000, u64::max)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_must_be_ours_and_large_enough() {
        let ranges = "# note\nbob:100000:65536\nann:165536:1000\n1001:200000:65536\n";
        assert_eq!(first_id(ranges, ["bob", "1000"]), Some(100_000));
        assert_eq!(first_id(ranges, ["ann", "1001"]), Some(200_000));
        assert_eq!(first_id(ranges, ["ann", "1002"]), None);
        assert_eq!((first_unused_id(ranges), first_unused_id("")), (265_536, 100_000));
    }
}
