//! Turns a profile into questions for the resolvers, and their answers into pins.

mod freshness;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail};
use jiff::Timestamp;
use nodekiln_bootstrap::recipe::CondaRequest;
use nodekiln_profiles::{
    OciReference, Profile, Sha256Digest,
    custom::NodePath,
    lock::{Edition, Package, PackageSet, Pins, Repository},
    read,
};

pub use self::freshness::Pending;
use nodekiln_host::Progress;
use nodekiln_store::{Store, mirrors::Mirrors, registry};

use crate::{
    lock::{
        conda, hold,
        kubernetes::Release,
        system::{Answer, System},
    },
    os::{
        self, Lookup, deb,
        repositories::{self, Keys},
    },
};

/// Stands for the Kubernetes release in [`Update::Only`].
const KUBERNETES: &str = "kubernetes";

/// Which pins to move to their newest. Others move only if they must.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Update {
    Nothing,
    /// Packages and images by name, and `kubernetes`.
    Only(BTreeSet<String>),
    Everything,
    /// None moves further than in the lock of the profile that it extends.
    FromParent,
}

/// All that a profile asks of the resolvers, with one edition of our own lists.
pub(crate) struct Request<'a> {
    profile: &'a Profile,
    edition: Edition,
    system: System<'a>,
    tools: BTreeSet<String>,
    conda: Vec<CondaRequest>,
    kubernetes: Option<Release>,
}

/// Fails if the profile asks for what its OS or its distribution cannot give.
pub fn check_profile(profile: &Profile) -> Result<()> {
    Request::of(profile, Edition::NEWEST).map(drop)
}

impl<'a> Request<'a> {
    pub(crate) fn of(profile: &'a Profile, edition: Edition) -> Result<Self> {
        let (requirements, family) =
            (nodekiln_bootstrap::requirements(profile)?, os::family(profile.os));
        let tools =
            deb::packages::TOOLS.iter().chain(family.tools()).chain(&requirements.tool_packages);
        Ok(Self {
            profile,
            edition,
            system: System::of(profile, &requirements.components, edition)?,
            tools: tools.map(|&name| name.to_owned()).collect(),
            conda: requirements.conda_packages,
            kubernetes: requirements.release.map(|wanted| Release::new(profile, wanted)),
        })
    }

    /// Pins everything, keeping what it can of `old` but for the `freed` names.
    pub(crate) fn resolve(
        &self,
        old: Option<&Pins>,
        freed: &BTreeSet<String>,
        mirrors: &Mirrors,
        store: &Store,
        progress: &dyn Progress,
    ) -> Result<Pins> {
        old.iter().try_for_each(|old| check_names(freed, old))?;
        let (profile, work) = (self.profile, store.work("resolve")?);
        let now = Timestamp::from_second(Timestamp::now().as_second())?;
        let lookup = Lookup { scratch: work.path(), mirrors, now, store, progress };
        let is_whole = old.is_none_or(|old| self.lost(old).next().is_none());
        let pin = |old: Option<&PackageSet>,
                   requested: &BTreeSet<String>,
                   resolve: &dyn Fn(&[Package]) -> Result<Vec<Package>>| {
            let fresh = old.filter(|old| is_whole && old.requested == *requested);
            let is_freed = |it: &Package| self.is_freed(it, freed);
            if let Some(old) = fresh.filter(|old| !old.packages.iter().any(is_freed)) {
                return anyhow::Ok(old.clone());
            }
            Ok(set_of(requested.clone(), resolve(old.map_or(&[], |old| &old.packages))?, old, now))
        };

        let old_release =
            old.and_then(|old| old.kubernetes.as_ref()).filter(|_| !freed.contains(KUBERNETES));
        let kubernetes = self
            .kubernetes
            .as_ref()
            .map(|it| it.clone().with_settings(store.settings()).resolve(old_release, work.path()))
            .transpose()?;
        let digest = |image: &OciReference| {
            if let Some(archive) = profile.images.archives.get(image) {
                return Ok((image.clone(), registry::archived(image, archive)?));
            }
            let locked = old.and_then(|old| old.images.get(image).copied());
            match image.digest().or(locked.filter(|_| !freed.contains(&image.to_string()))) {
                Some(digest) => Ok((image.clone(), digest)),
                None => Ok((image.clone(), registry::resolve(image, store, progress)?)),
            }
        };
        let images = profile.baked_images().iter().map(digest).collect::<Result<_>>()?;
        let tools = pin(old.map(|old| &old.tools), &self.tools, &|old| {
            hold::resolve(&deb::tools_resolver(&lookup)?, &self.tools, old, freed)
        })?;
        let same_release = old.filter(|old| old.release == profile.os);
        let keys = repositories::pin_keys(profile, same_release.map(|old| &old.keys), &lookup)?;
        let (os, modules) = self.resolve_system(same_release, freed, &keys, &tools, &lookup)?;
        let repositories = self.repositories(&keys);
        let old_conda = old.map(|old| &old.conda);
        let conda = pin(old_conda, &self.conda_specs(), &|_| {
            let newest = conda::resolve(&self.conda, &lookup)?;
            let keep = |(request, newest): (&CondaRequest, Package)| {
                let old = old_conda.filter(|old| old.requested.contains(&conda::spec(request)));
                let kept = old
                    .and_then(|old| old.package(request.name))
                    .filter(|it| !self.is_freed(it, freed));
                kept.cloned().unwrap_or(newest)
            };
            Ok(self.conda.iter().zip(newest).map(keep).collect())
        })?;
        Ok(Pins {
            edition: self.edition,
            release: profile.os,
            conda,
            os,
            tools,
            modules,
            keys,
            repositories,
            kubernetes,
            images,
            downloads: self.downloads(),
        })
    }

    /// The conda packages that were asked for by version are Kubernetes, and move together.
    fn is_freed(&self, package: &Package, freed: &BTreeSet<String>) -> bool {
        let kubernetes = || self.conda.iter().filter(|it| it.version.is_some()).map(|it| it.name);
        freed.contains(&package.name)
            || package.repository == Repository::CondaForge
                && kubernetes().any(|name| name == package.name)
                && kubernetes().chain([KUBERNETES]).any(|name| freed.contains(name))
    }

    fn downloads(&self) -> BTreeMap<NodePath, Sha256Digest> {
        let files = self.profile.custom.files.iter();
        files.filter_map(|(path, file)| Some((path.clone(), file.content.download()?.1))).collect()
    }

    fn conda_specs(&self) -> BTreeSet<String> {
        self.conda.iter().map(conda::spec).collect()
    }

    /// The `os` and `modules` sets, which move together. `old` is for the same release.
    fn resolve_system(
        &self,
        old: Option<&Pins>,
        freed: &BTreeSet<String>,
        keys: &Keys,
        tools: &PackageSet,
        lookup: &Lookup,
    ) -> Result<(PackageSet, Option<PackageSet>)> {
        let requested = self.system.requested();
        let is_kept = |old: &&Pins| {
            let mut packages = old.modules.iter().chain([&old.os]).flat_map(|set| &set.packages);
            old.os.requested == requested
                && self.lost(old).next().is_none()
                && old.repositories == self.repositories(keys)
                && !packages.any(|it| freed.contains(&it.name))
        };
        if let Some(old) = old.filter(is_kept) {
            return Ok((old.os.clone(), old.modules.clone()));
        }
        let (profile, specs) = (self.profile, repositories::of(self.profile, keys));
        let mut index = os::family(profile.os).resolver(profile, &specs, tools, lookup)?;
        let Answer { installed, modules } = self.system.resolve(&mut *index, old, freed)?;
        let old_modules = old.and_then(|old| old.modules.as_ref());
        Ok((
            set_of(requested, installed, old.map(|old| &old.os), lookup.now),
            modules.map(|(names, packages)| set_of(names, packages, old_modules, lookup.now)),
        ))
    }

    fn repositories(&self, keys: &Keys) -> BTreeMap<Repository, Sha256Digest> {
        repositories::of(self.profile, keys)
            .iter()
            .map(|(name, spec)| (name.clone(), spec.fingerprint()))
            .collect()
    }
}

/// An answer that has not moved keeps its date.
fn set_of(
    requested: BTreeSet<String>,
    mut packages: Vec<Package>,
    old: Option<&PackageSet>,
    now: Timestamp,
) -> PackageSet {
    packages.sort_by(|a, b| a.name.cmp(&b.name));
    let unmoved = old.filter(|old| old.requested == requested && old.packages == packages);
    unmoved.cloned().unwrap_or(PackageSet { resolved: now, requested, packages })
}

fn check_names(freed: &BTreeSet<String>, pins: &Pins) -> Result<()> {
    let packages = pins.sets().into_iter().flat_map(|set| &set.packages);
    let others = pins.images.keys().map(ToString::to_string).chain([KUBERNETES.to_owned()]);
    let known: BTreeSet<String> = packages.map(|it| it.name.clone()).chain(others).collect();
    let Some(name) = freed.difference(&known).next() else { return Ok(()) };
    match read::closest(name, known.iter().map(String::as_str)) {
        Some(known) => bail!("the lock has no `{name}`\nhint: did you mean `{known}`?"),
        None => bail!(
            "the lock has no `{name}`\nhint: name one of its packages or images, or `{KUBERNETES}`"
        ),
    }
}
