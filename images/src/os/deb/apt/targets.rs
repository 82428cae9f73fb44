//! Tells which sources gave an index. apt skips one that the release does not list, and succeeds.

use std::{collections::BTreeSet, path::Path};

use fs_err as fs;

/// Has apt list each index that it sought, whether or not it came.
pub(super) const LIST: [&str; 5] = [
    "indextargets",
    "--no-release-info",
    "--format",
    "$(METAKEY) $(SOURCESENTRY)\t$(FILENAME)",
    "Created-By: Packages",
];

/// The lines of `sources.list`, counted from 1, of which `listing` has an index that was served.
pub(super) fn served_lines(listing: &str) -> BTreeSet<usize> {
    let served = |target: &str| {
        let (index, rest) = target.split_once(' ')?;
        let (entry, file) = rest.split_once('\t')?;
        let line = entry.rsplit_once(':')?.1.parse().ok()?;
        (Path::new(file).exists() || is_empty(index, file)).then_some(line)
    };
    listing.lines().filter_map(served).collect()
}

/// apt does not download an index whose release gives its size as 0. It would be kept as `file`.
fn is_empty(index: &str, file: &str) -> bool {
    let Some(stem) = file.strip_suffix(&index.replace('_', "%5f").replace('/', "_")) else {
        return false;
    };
    let read = |name| fs::read_to_string(format!("{stem}{name}"));
    let release = read("InRelease").or_else(|_| read("Release")).unwrap_or_default();
    release.lines().any(|line| line.split_whitespace().skip(1).eq(["0", index]))
}
