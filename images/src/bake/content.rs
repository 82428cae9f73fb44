//! Finds the bytes of a recipe's files, in the recipe, a conda package, a release or the tools tree.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nodekiln_bootstrap::recipe::{Content, File};
use nodekiln_host::parallel;
use nodekiln_profiles::release::AssetRole;
use nodekiln_store::{
    Entry, Work,
    archive::{Archive, Data, Member},
};

use super::{Kiln, oci, tools};
use crate::{
    bake::libraries,
    lock::{conda, kubernetes},
};

/// The entries that `files` are read from. With `files` themselves, they fix every byte.
pub(super) fn entries(kiln: &Kiln, files: &[File]) -> Result<Vec<Entry>> {
    let entry = |file: &File| match &file.content {
        Content::Text(_) | Content::Link(_) => None,
        Content::Asset { role, .. } => Some(asset_entry(kiln, *role)),
        Content::Conda { package, .. } => Some(conda_entry(kiln, package)),
        Content::Tool(_) => Some(tools::entry(kiln)),
    };
    files.iter().filter_map(entry).collect()
}

pub(super) fn member(kiln: &Kiln, file: &File) -> Result<Member> {
    let mode = file.mode;
    let path = match &file.content {
        Content::Text(text) => {
            return Ok(Member::File { mode, data: Data::Bytes(text.clone().into_bytes()) });
        }
        Content::Link(target) => return Ok(Member::Link { target: target.into() }),
        Content::Asset { role, member: None } => kiln.asset(*role)?,
        Content::Asset { role, member: Some(path) } => {
            libraries::resolve(&unpack_asset(kiln, *role)?, path)
                .with_context(|| format!("the release's archive has no {path}"))?
        }
        Content::Conda { package, path } => libraries::resolve(&unpack_conda(kiln, package)?, path)
            .with_context(|| format!("the conda package {package} has no {path}"))?,
        Content::Tool(path) => libraries::resolve(&tools::bake(kiln)?, path)
            .with_context(|| format!("the tools tree has no {path}"))?,
    };
    Ok(Member::File { mode, data: Data::File(path) })
}

/// The recipe's own files under `prefix`, with its OCI images if those are to be files too.
pub(super) fn node_files(kiln: &Kiln, prefix: &str) -> Result<Archive> {
    let mut archive = Archive::default();
    for file in &kiln.recipe.files {
        archive.add(&format!("{prefix}{}", file.path), member(kiln, file)?)?;
    }
    if let Some(image_prefix) = &kiln.recipe.image_prefix {
        for image in oci::bake_all(kiln)? {
            let path = format!("{prefix}{image_prefix}{}", image.name);
            archive.add_file(&path, Data::File(image.archive))?;
        }
    }
    Ok(archive)
}

/// A folder with a hard link to each file that the recipe takes from conda packages.
pub(super) fn conda_programs(kiln: &Kiln) -> Result<Option<PathBuf>> {
    let in_images = kiln.recipe.oci_images.iter().flat_map(|image| &image.files);
    let is_conda = |file: &&File| matches!(file.content, Content::Conda { .. });
    let files: Vec<File> =
        kiln.recipe.files.iter().chain(in_images).filter(is_conda).cloned().collect();
    if files.is_empty() {
        return Ok(None);
    }
    let entry = super::entry("programs", (&files, entries(kiln, &files)?))?;
    let link_all = |work: &Work| {
        for file in &files {
            if let Member::File { data: Data::File(program), .. } = member(kiln, file)? {
                let name = Path::new(&file.path).file_name().context("a program has no name")?;
                fs_err::hard_link(program, work.out().join(name))?;
            }
        }
        Ok(())
    };
    kiln.store.stage(&entry, link_all).map(Some)
}

/// Side by side, largest first.
pub(super) fn unpack_conda_packages(kiln: &Kiln) -> Result<()> {
    let mut packages = Vec::from_iter(&kiln.locked.pins().conda.packages);
    packages.sort_by_key(|package| std::cmp::Reverse(package.size));
    parallel::map(&packages, parallel::cores(), |it| unpack_conda(kiln, &it.name)).map(drop)
}

pub(super) fn asset_entry(kiln: &Kiln, role: AssetRole) -> Result<Entry> {
    super::entry("asset", kubernetes::asset(kiln.locked.release_pins()?, role)?.sha256)
}

fn unpack_asset(kiln: &Kiln, role: AssetRole) -> Result<PathBuf> {
    let file = kiln.asset(role)?;
    kiln.store.stage(&asset_entry(kiln, role)?, |work| {
        let mut archive =
            tar::Archive::new(flate2::read::MultiGzDecoder::new(fs_err::File::open(&file)?));
        archive
            .unpack(work.out())
            .with_context(|| format!("the asset `{role}` is not a gzipped tar archive"))
    })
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
