//! Lists `snapshots/` for embedding, so that accepting a snapshot needs no change of code.

use std::{env, fs, path::Path};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=snapshots");
    let root = Path::new(&env::var("CARGO_MANIFEST_DIR")?).join("snapshots");
    let mut rows = Vec::new();
    for distribution in fs::read_dir(&root)? {
        for file in fs::read_dir(distribution?.path())? {
            let path = file?.path();
            if path.extension().is_some_and(|end| end == "snap") {
                rows.push(format!("({:?}, include_str!({path:?})),", path.strip_prefix(&root)?));
            }
        }
    }
    rows.sort();
    let table = format!("&[{}]", rows.concat());
    Ok(fs::write(Path::new(&env::var("OUT_DIR")?).join("snapshots.rs"), table)?)
}
