//! What differs between families of operating systems. Nothing outside their modules branches on one.

use std::{collections::BTreeSet, path::Path};

use anyhow::Result;
use jiff::Timestamp;
use nodekiln_bootstrap::recipe::NodeComponent;
use nodekiln_profiles::{
    Os, Profile,
    lock::{Package, PackageSet},
};

use crate::{Progress, Store, deb, mirrors::Mirrors, rpm::Rpm, sandbox::Sandbox};

pub(crate) trait Family: Sync {
    /// What to ask the resolver for, beside the profile's own packages.
    fn node_packages(
        &self,
        profile: &Profile,
        components: &[NodeComponent],
    ) -> Result<Vec<&'static str>>;

    /// The Debian packages that the family adds to the tools tree.
    fn tools(&self) -> &'static [&'static str];

    /// Fetches and checks the indexes of the profile's repositories.
    fn resolver(
        &self,
        profile: &Profile,
        tools: &PackageSet,
        lookup: &Lookup,
    ) -> Result<Box<dyn Resolver>>;

    /// Shell variables and functions that say how the family lays out a system. `bake/boot.sh`
    /// lists them.
    fn conventions(&self, os: Os) -> String;

    /// Installs `/in/bootstrap/*` and `/in/packages/*` into `$root`, and leaves it mounted.
    fn install_script(&self) -> &'static str;

    /// Gives the install script whatever else it reads. That must follow from the lock.
    fn prepare(&self, _profile: &Profile, _sandbox: &mut Sandbox) -> Result<()> {
        Ok(())
    }

    /// When a package file was made, in seconds since 1970.
    fn build_time(&self, package: &Path) -> Result<u64>;

    fn is_kernel(&self, package: &str) -> bool;

    /// The type and namespace of a package URL: `deb/debian`.
    fn purl_prefix(&self, os: Os) -> &'static str;
}

pub(crate) trait Resolver {
    /// The named packages and what they depend on. Each of `held` stays at its version, if it is
    /// needed and the index still lists that version.
    fn resolve(&self, names: &BTreeSet<String>, held: &[&Package]) -> Result<Vec<Package>>;
}

/// What a resolver works with.
pub(crate) struct Lookup<'a> {
    pub(crate) scratch: &'a Path,
    pub(crate) mirrors: &'a Mirrors,
    pub(crate) now: Timestamp,
    pub(crate) store: &'a Store,
    pub(crate) progress: &'a dyn Progress,
}

pub(crate) fn of(os: Os) -> &'static dyn Family {
    match os {
        Os::Debian12 | Os::Debian13 | Os::Ubuntu2204 | Os::Ubuntu2404 => &deb::Deb,
        Os::Rocky9 => &Rpm::Rocky9,
        Os::Rocky10 => &Rpm::Rocky10,
    }
}
