//! Bakes a locked profile in stages, each cached under a hash of its inputs.
//!
//! ```text
//! tools ─┬─ os ─────────────────────────┬─ disk ─ format
//! conda ─┴─ oci ─ unpacked (each image) ┤
//!                    modules ─ signed ──┘
//! ```
//!
//! Each stage's module has `entry`, which names its output from the lock alone, and `bake`, which
//! makes it and whatever it needs. So a finished image is found without touching the other stages.

mod accounts;
mod bolt;
mod bundle;
mod compare;
mod containerd;
mod content;
mod custom;
mod disk;
mod explain;
mod image;
mod layer;
mod libraries;
mod modules;
mod oci;
mod os;
mod payloads;
mod root_tar;
mod tools;
mod unpacked;

use std::{path::PathBuf, sync::Mutex, time::Instant};

use anyhow::{Context, Result};
use nodekiln_bootstrap::{payload::Payload, recipe::Recipe};
use nodekiln_profiles::{Name, Sha256Digest, lock::PackageSet, release::AssetRole};
use nodekiln_store::digest::sha256_of_file;

use crate::{
    os::repositories,
    stage::{entry, entry_of, script, unpacked_size},
};

pub(crate) use self::{
    compare::compare,
    custom::{additions, digest_of},
    disk::uuid,
    image::Installed,
};
pub use self::{
    disk::HYGIENE,
    explain::StageRun,
    image::{DiskFormat, Image},
};
use nodekiln_host::Progress;
use nodekiln_store::{Entry, Inputs, Store, Work};

use crate::{Locked, check_sandbox, os::Family, sandbox};

/// Bakes the node image, or finds it in the store.
pub fn build(
    locked: &Locked,
    store: &Store,
    format: DiskFormat,
    progress: &dyn Progress,
) -> Result<Image> {
    let store = &locked.in_store(store);
    Kiln::new(locked, store, progress)?.build(format)
}

/// As [`build`] for each format, with the stages that had to run and why.
pub fn build_all(
    locked: &Locked,
    store: &Store,
    formats: &[DiskFormat],
    progress: &dyn Progress,
) -> Result<(Vec<Image>, Vec<StageRun>)> {
    let store = &locked.in_store(store);
    let kiln = Kiln::new(locked, store, progress)?;
    let images = formats.iter().map(|format| kiln.build(*format)).collect::<Result<_>>()?;
    Ok((images, kiln.runs.into_inner().unwrap_or_default()))
}

/// An uncompressed tar of what an in-place upgrade needs: `files/<path>` for each of the recipe's
/// files, `images/<id>.tar` for each OCI image, and `packages/` from the profile's own repositories.
pub fn bundle(locked: &Locked, store: &Store, progress: &dyn Progress) -> Result<PathBuf> {
    let store = &locked.in_store(store);
    bundle::bake(&Kiln::new(locked, store, progress)?)
}

/// Runs the `cloud-init schema` of the profile's own OS on each node's payload, in the sandbox.
pub fn check_payloads(
    locked: &Locked,
    store: &Store,
    nodes: &[(Name, Payload)],
    progress: &dyn Progress,
) -> Result<()> {
    check_sandbox()?;
    let store = &locked.in_store(store);
    payloads::check(&Kiln::new(locked, store, progress)?, nodes)
}

/// A folder of the profile's Kubernetes programs that are separate files, and so can be asked on
/// the host which flags they take. `None` where the distribution has them all inside one.
pub fn programs(
    locked: &Locked,
    store: &Store,
    progress: &dyn Progress,
) -> Result<Option<PathBuf>> {
    let store = &locked.in_store(store);
    content::conda_programs(&Kiln::new(locked, store, progress)?)
}

/// What every stage works from.
struct Kiln<'a> {
    locked: &'a Locked,
    recipe: Recipe,
    /// The profile's own files and settings, hashed once.
    additions: Inputs,
    /// Likewise, the certificate that modules are signed with.
    certificate: Option<Sha256Digest>,
    runs: Mutex<Vec<StageRun>>,
    store: &'a Store,
    progress: &'a dyn Progress,
}

impl<'a> Kiln<'a> {
    fn new(locked: &'a Locked, store: &'a Store, progress: &'a dyn Progress) -> Result<Self> {
        let recipe = nodekiln_bootstrap::recipe(locked.profile(), &locked.versions()?)?;
        let additions = additions(locked.profile())?;
        let signing = locked.profile().gpu.as_ref().and_then(|gpu| gpu.signing.as_ref());
        let certificate = signing.map(|it| sha256_of_file(&it.certificate)).transpose()?;
        Ok(Self { locked, recipe, additions, certificate, runs: Mutex::default(), store, progress })
    }

    fn build(&self, format: DiskFormat) -> Result<Image> {
        if let Some(folder) = self.store.find(&image::entry(self, format)?) {
            return Image::read(&folder, self.locked.profile());
        }
        check_sandbox()?;
        Image::read(&image::bake(self, format)?, self.locked.profile())
    }

    fn family(&self) -> &'static dyn Family {
        crate::os::family(self.locked.profile().os)
    }

    /// What the family's scripts read beside packages.
    fn script_inputs(&self) -> Vec<(String, Vec<u8>)> {
        let repositories = repositories::of(self.locked.profile(), &self.locked.pins().keys);
        self.family().script_inputs(&repositories)
    }

    fn prepare(&self, sandbox: &sandbox::Sandbox) -> Result<()> {
        let write = |(name, bytes): (String, _)| Ok(fs_err::write(sandbox.input(&name)?, bytes)?);
        self.script_inputs().into_iter().try_for_each(write)
    }

    /// A whole script for the sandbox, which may use the conventions of the profile's OS.
    fn script(&self, parts: &[&str]) -> String {
        script(&[&[self.family().conventions(self.locked.profile().os).as_str()], parts].concat())
    }

    fn fetch(&self, sets: &[&PackageSet]) -> Result<()> {
        self.locked.fetch_packages(sets, self.store, self.progress)
    }

    /// All that a disk needs, so that a dropped file is known before any long stage.
    fn fetch_for_disk(&self) -> Result<()> {
        let (pins, store) = (self.locked.pins(), self.store);
        self.locked.fetch_loose_files(store, self.progress)?;
        let pull = |image| oci::pull(self, image).map(drop);
        self.recipe.pulled_images.iter().try_for_each(pull)?;
        let mut sets = vec![&pins.conda];
        for (stage, set) in [(tools::entry(self)?, &pins.tools), (os::entry(self)?, &pins.os)] {
            sets.extend(store.find(&stage).is_none().then_some(set));
        }
        self.fetch(&sets)
    }

    fn asset(&self, role: AssetRole) -> Result<PathBuf> {
        self.locked.fetch_asset(role, self.store, self.progress)
    }

    /// As [`Store::stage`], for a stage long enough to report. `what` is its output, as a noun.
    fn stage(
        &self,
        entry: &Entry,
        what: &str,
        make: impl FnOnce(&Work) -> Result<()>,
    ) -> Result<PathBuf> {
        if let Some(folder) = self.store.find(entry) {
            return Ok(folder);
        }
        self.progress.activity(&format!("baking {what}"));
        self.store.stage(entry, |work| {
            let start = Instant::now();
            make(work).with_context(|| format!("cannot bake {what}"))?;
            self.progress.note(&format!("baked {what} in {:.1} s", start.elapsed().as_secs_f64()));
            let run = explain::record(entry, self.store)?;
            if let Ok(mut runs) = self.runs.lock() {
                runs.push(run);
            }
            Ok(())
        })
    }
}

#[cfg(test)]
mod tests;
