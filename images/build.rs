//! Digests the sources that decide an image's bytes, since the version number does not follow them.

use std::{error::Error, fs};

use sha2::{Digest, Sha256};

const SOURCES: [&str; 4] = ["../profiles/src", "../bootstrap/src", "../store/src", "../images/src"];

/// What is only for tests, by the name of its file or folder.
const TESTS: [&str; 5] = ["fixture", "snapshots", "testing", "testing.rs", "tests.rs"];

fn main() -> Result<(), Box<dyn Error>> {
    let is_source = |entry: &walkdir::DirEntry| {
        let name = entry.file_name().to_string_lossy();
        !name.starts_with('.') && !TESTS.contains(&&*name)
    };
    let mut hasher = Sha256::new();
    for folder in SOURCES {
        for entry in
            walkdir::WalkDir::new(folder).sort_by_file_name().into_iter().filter_entry(is_source)
        {
            let path = entry?.into_path();
            if path.is_file() {
                // A new file counts only once another names it, so the folders need no watching.
                println!("cargo::rerun-if-changed={}", path.display());
                let bytes = fs::read(&path)?;
                hasher.update(format!("{} {}\n", path.display(), bytes.len()));
                hasher.update(bytes);
            }
        }
    }
    let digest = String::from_iter(hasher.finalize().iter().map(|byte| format!("{byte:02x}")));
    println!("cargo::rustc-env=NODEKILN_SOURCES={digest}");
    Ok(())
}
