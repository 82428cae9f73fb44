//! Digests the sources that decide an image's bytes, since the version number does not follow them.

use std::{error::Error, fs, path::Path};

use sha2::{Digest, Sha256};

const SOURCES: &[&str] = &["../profiles/src", "../bootstrap/src", "../store/src", "../images/src"];

/// The code that turns a stage's inputs into bytes. Each stage hashes its scripts and data itself.
const STAGE_CODE: &[&str] = &[
    "../store/src/archive.rs",
    "../store/src/oci.rs",
    "../store/src/registry.rs",
    "../store/src/registry/layout.rs",
    "src/bake.rs",
    "src/bake",
    "src/gpu",
    "src/lock/conda.rs",
    "src/os/deb/file.rs",
    "src/os/rpm/file.rs",
    "src/os/tools.rs",
    "src/sandbox.rs",
];

/// What is only for tests, by the name of its file or folder.
const TESTS: [&str; 5] = ["fixture", "snapshots", "testing", "testing.rs", "tests.rs"];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rustc-env=NODEKILN_SOURCES={}", digest(SOURCES, |_| true)?);
    let is_rust = |path: &Path| path.extension().is_some_and(|it| it == "rs");
    println!("cargo::rustc-env=NODEKILN_STAGE_CODE={}", digest(STAGE_CODE, is_rust)?);
    Ok(())
}

fn digest(roots: &[&str], counts: fn(&Path) -> bool) -> Result<String, Box<dyn Error>> {
    let is_source = |entry: &walkdir::DirEntry| {
        let name = entry.file_name().to_string_lossy();
        !name.starts_with('.') && !TESTS.contains(&&*name)
    };
    let mut hasher = Sha256::new();
    for root in roots {
        for entry in
            walkdir::WalkDir::new(root).sort_by_file_name().into_iter().filter_entry(is_source)
        {
            let path = entry?.into_path();
            if path.is_file() && counts(&path) {
                // A new file counts only once another names it, so the folders need no watching.
                println!("cargo::rerun-if-changed={}", path.display());
                let bytes = fs::read(&path)?;
                hasher.update(format!("{} {}\n", path.display(), bytes.len()));
                hasher.update(bytes);
            }
        }
    }
    Ok(hasher.finalize().iter().map(|byte| format!("{byte:02x}")).collect())
}
