//! Finds the bytes of a recipe's files, in the recipe, a conda package or the tools tree.

use std::path::PathBuf;

use anyhow::{Context, Result};
use nodekiln_bootstrap::recipe::{Content, File};

use super::{Kiln, tools};
use crate::{
    archive::{Archive, Data, Member},
    conda, libraries,
    store::Entry,
};

/// The entries that `files` are read from. With `files` themselves, they fix every byte.
pub(super) fn entries(kiln: &Kiln, files: &[File]) -> Result<Vec<Entry>> {
    let entry = |file: &File| match &file.content {
        Content::Text(_) => None,
        Content::Conda { package, .. } => Some(conda_entry(kiln, package)),
        Content::Tool(_) => Some(tools::entry(kiln)),
    };
    files.iter().filter_map(entry).collect()
}

pub(super) fn data(kiln: &Kiln, file: &File) -> Result<Data> {
    let path = match &file.content {
        Content::Text(text) => return Ok(Data::Bytes(text.clone().into_bytes())),
        Content::Conda { package, path } => libraries::resolve(&unpack_conda(kiln, package)?, path)
            .with_context(|| format!("the conda package {package} has no {path}"))?,
        Content::Tool(path) => libraries::resolve(&tools::bake(kiln)?, path)
            .with_context(|| format!("the tools tree has no {path}"))?,
    };
    Ok(Data::File(path))
}

/// The recipe's own files, under `prefix`.
pub(super) fn node_files(kiln: &Kiln, prefix: &str) -> Result<Archive> {
    let mut archive = Archive::default();
    for file in &kiln.recipe.files {
        let member = Member::File { mode: file.mode, data: data(kiln, file)? };
        archive.add(&format!("{prefix}{}", file.path), member)?;
    }
    Ok(archive)
}

fn conda_entry(kiln: &Kiln, name: &str) -> Result<Entry> {
    super::entry("conda", kiln.locked.package(&kiln.locked.pins().conda, name)?.sha256)
}

fn unpack_conda(kiln: &Kiln, name: &str) -> Result<PathBuf> {
    let set = &kiln.locked.pins().conda;
    let package = kiln.locked.package(set, name)?;
    kiln.store.stage(&conda_entry(kiln, name)?, |work| {
        kiln.fetch(&[set])?;
        kiln.store.require_space(super::unpacked_size(set), &format!("unpacking {name}"))?;
        conda::unpack(package, &kiln.store.file(package.sha256), &work.out())
    })
}
