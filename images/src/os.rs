//! What differs between families of operating systems.

pub(crate) mod deb;
mod driver;
pub(crate) mod existing;
pub(crate) mod preference;
pub(crate) mod repositories;
mod rpm;
pub(crate) mod tools;

use std::{collections::BTreeSet, path::Path};

use anyhow::Result;
use jiff::Timestamp;
use nodekiln_bootstrap::recipe::NodeComponent;
use nodekiln_host::Progress;
use nodekiln_profiles::{
    FileError, Os, Profile,
    lock::{Edition, Package, PackageSet},
};
use nodekiln_store::{Store, mirrors::Mirrors};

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

    /// The type and namespace of a package URL: `deb/debian`.
    fn purl_prefix(&self, os: Os) -> &'static str;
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

pub(crate) fn family(os: Os) -> &'static dyn Family {
    match os {
        Os::Debian12 | Os::Debian13 | Os::Ubuntu2204 | Os::Ubuntu2404 => &deb::Deb,
        Os::Rocky9 => &Rpm::Rocky9,
        Os::Rocky10 => &Rpm::Rocky10,
    }
}
