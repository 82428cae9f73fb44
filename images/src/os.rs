//! What differs between families of operating systems.

pub(crate) mod deb;
mod driver;
pub(crate) mod existing;
pub(crate) mod preference;
pub(crate) mod repositories;
mod rpm;
pub(crate) mod tools;

use std::{cmp::Ordering, collections::BTreeSet, path::Path};

use anyhow::Result;
use jiff::Timestamp;
use nodekiln_bootstrap::recipe::NodeComponent;
use nodekiln_host::Progress;
use nodekiln_profiles::{
    FileError, Os, Packages, Profile,
    lock::{Edition, Package, PackageSet, PackageVersion, Repository, SourcePackage},
};
use nodekiln_store::{Store, digest::sha256_of_file, mirrors::Mirrors};

pub(crate) use self::driver::driver;
use crate::{
    gpu::{Driver, Needs},
    os::{preference::Preference, repositories::Specs, rpm::Rpm},
};

pub(crate) const SEQUOIA_POLICY: &str = include_str!("os/sequoia-policy.toml");

pub(crate) trait Family: Sync {
    /// What to ask the resolver for, beside the profile's own packages.
    fn node_packages(
        &self,
        profile: &Profile,
        components: &[NodeComponent],
        edition: Edition,
    ) -> Result<Vec<&'static str>>;

    /// The Debian packages that the family adds to the tools tree.
    fn tools(&self) -> &'static [&'static str];

    /// Fetches and checks the indexes of the profile's repositories.
    fn resolver<'a>(
        &self,
        profile: &Profile,
        repositories: &Specs,
        tools: &PackageSet,
        lookup: &'a Lookup<'a>,
    ) -> Result<Box<dyn Index + 'a>>;

    /// Shell variables and functions that say how the family lays out a system. `bake/boot.sh`
    /// lists them.
    fn conventions(&self, os: Os) -> String;

    /// Installs `/in/bootstrap/*` and `/in/packages/*` into `$root`, and leaves it mounted.
    fn install_script(&self) -> &'static str;

    /// Lays out the files of `/in/packages/*` in `$root`, and runs none of their scripts.
    fn unpack_script(&self) -> &'static str;

    /// Whatever else those scripts read, by its path under `/in`.
    fn script_inputs(&self, _repositories: &Specs) -> Vec<(String, Vec<u8>)> {
        Vec::new()
    }

    /// When a package file was made, in seconds since 1970.
    fn build_time(&self, package: &Path) -> Result<u64>;

    fn is_kernel(&self, package: &str) -> bool;

    /// Patterns for the packages that carry the kernel's version.
    fn kernel_packages(&self) -> &'static [&'static str];

    fn driver(&self, os: Os, needs: &Needs) -> Result<Driver, FileError>;

    /// What compiles the driver's modules for `kernel`.
    fn compiler(&self, kernel: &Package, driver: &Driver) -> Vec<String>;

    /// The family's folder in the repository of NVIDIA's container toolkit.
    fn toolkit_folder(&self) -> &'static str;

    /// What its package files end in, after the dot.
    fn extension(&self) -> &'static str;

    /// Orders two versions as its package manager does.
    fn compare(&self, a: &str, b: &str) -> Ordering;
}

pub(crate) trait Resolver {
    /// The named packages and what they depend on. Each of `held` stays at its version, if it is
    /// needed and the index still lists that version.
    fn resolve(&self, names: &BTreeSet<String>, held: &[&Package]) -> Result<Vec<Package>>;
}

/// A resolver for a node's repositories.
pub(crate) trait Index: Resolver {
    /// Applies to the questions that follow. What `apart` provides counts as installed.
    fn steer(&mut self, preferences: Vec<Preference>, apart: Option<Package>);

    /// Likewise: these versions must be taken, and these files installed too.
    fn insist(&mut self, packages: Packages);

    /// One package, without what it depends on.
    fn newest(&self, name: &str) -> Result<Package>;
}

/// What a resolver works with.
pub(crate) struct Lookup<'a> {
    pub(crate) scratch: &'a Path,
    pub(crate) mirrors: &'a Mirrors,
    pub(crate) now: Timestamp,
    pub(crate) store: &'a Store,
    pub(crate) progress: &'a dyn Progress,
}

/// The pin of a file that the profile names. `file` is its name in [`Packages::files`].
fn local_package(
    name: String,
    version: PackageVersion,
    source: SourcePackage,
    (file, path): (&str, &Path),
) -> Result<Package> {
    Ok(Package {
        name,
        version,
        source: Some(source),
        repository: Repository::Local,
        path: file.parse()?,
        size: fs_err::metadata(path)?.len(),
        sha256: sha256_of_file(path)?,
        bootstrap: false,
    })
}

/// As `/etc/os-release` has them: `debian` and `13`, or `ubuntu` and `24.04`.
pub(crate) fn vendor_and_release(os: Os) -> (&'static str, &'static str) {
    match os {
        Os::Debian12 => ("debian", "12"),
        Os::Debian13 => ("debian", "13"),
        Os::Rocky9 => ("rocky", "9"),
        Os::Rocky10 => ("rocky", "10"),
        Os::Ubuntu2204 => ("ubuntu", "22.04"),
        Os::Ubuntu2404 => ("ubuntu", "24.04"),
    }
}

pub(crate) fn family(os: Os) -> &'static dyn Family {
    match os {
        Os::Debian12 | Os::Debian13 | Os::Ubuntu2204 | Os::Ubuntu2404 => &deb::Deb,
        Os::Rocky9 => &Rpm::Rocky9,
        Os::Rocky10 => &Rpm::Rocky10,
    }
}
