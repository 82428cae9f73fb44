//! Bakes an image again with no cached stage, and compares the two.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use fs_err as fs;
use nodekiln_host::Progress;
use nodekiln_profiles::Sha256Digest;
use nodekiln_store::{Store, digest::sha256_of_file};
use serde::Serialize;

use super::{DiskFormat, Kiln, build, script, tools};
use crate::{Locked, OtherMaker, sandbox::Sandbox};

const SCRIPT: &str = include_str!("compare.sh");

#[derive(Debug, Serialize)]
pub struct Verdict {
    pub path: PathBuf,
    /// Of the file at `path`, hashed anew.
    pub sha256: Sha256Digest,
    pub rebuilt_sha256: Sha256Digest,
    /// Paths in the image whose bytes, type, owner, permissions or date differ, or that one lacks.
    pub differing_files: Vec<String>,
    /// Set if the bytes differ, and `path` holds those of a release that another nodekiln made.
    pub other_nodekiln: Option<OtherMaker>,
}

/// Compares a fresh bake with `against`, or else with the image in the store.
pub fn verify(
    locked: &Locked,
    store: &Store,
    format: DiskFormat,
    against: Option<&Path>,
    progress: &dyn Progress,
) -> Result<Verdict> {
    let path = match against {
        Some(path) => path.to_owned(),
        None => build(locked, store, format, progress)?.disk,
    };
    let sha256 = sha256_of_file(&path)?;
    let work = store.work("verify")?;
    let scratch = store.share_downloads(work.path())?;
    progress.note("baking again, with no cached stage");
    let rebuilt = build(locked, &scratch, format, progress)?;
    let (mut differing_files, mut other_nodekiln) = (Vec::new(), None);
    if rebuilt.sha256 != sha256 {
        if let Some(against) = against {
            other_nodekiln =
                OtherMaker::of(sha256, [against].into_iter().chain(locked.source().path()))?;
        }
        progress.activity("comparing the files of the two images");
        differing_files =
            compare(&Kiln::new(locked, &scratch, progress)?, format, &path, &rebuilt.disk)
                .with_context(|| {
                    format!(
                        "{} differs from a fresh bake, and cannot be read as a {format} image",
                        path.display()
                    )
                })?;
    }
    Ok(Verdict { path, sha256, rebuilt_sha256: rebuilt.sha256, differing_files, other_nodekiln })
}

fn compare(kiln: &Kiln, format: DiskFormat, given: &Path, rebuilt: &Path) -> Result<Vec<String>> {
    let (tools, work) = (tools::bake(kiln)?, kiln.store.work("compare")?);
    fs::create_dir(work.out())?;
    let mut sandbox = Sandbox::new(&tools, &work)?;
    fs::copy(given, sandbox.input("a")?)?;
    sandbox.link("b", rebuilt)?;
    sandbox.set("FORMAT", format);
    sandbox.run(&script(&[SCRIPT]), &kiln.store.log(&super::entry("compare", format)?))?;
    let read =
        |side| anyhow::Ok(String::from_utf8_lossy(&fs::read(work.out().join(side))?).into_owned());
    Ok(differing(&read("a")?, &read("b")?))
}

fn differing(a: &str, b: &str) -> Vec<String> {
    let (a, b): (BTreeSet<_>, BTreeSet<_>) = (a.lines().collect(), b.lines().collect());
    let paths =
        a.symmetric_difference(&b).filter_map(|fact| Some(fact.split_once('\t')?.0.to_owned()));
    paths.collect::<BTreeSet<_>>().into_iter().collect()
}

impl Verdict {
    pub fn is_identical(&self) -> bool {
        self.sha256 == self.rebuilt_sha256
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_path_is_named_once_whichever_fact_differs() {
        let a = "/same\tf 644\n/mode\tf 644\n/mode\taa\n/gone\tf 644\n";
        let b = "/same\tf 644\n/mode\tf 600\n/mode\tbb\n/new\td 755\n";
        assert_eq!(super::differing(a, b), ["/gone", "/mode", "/new"]);
    }
}
