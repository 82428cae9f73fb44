//! Pins what is installed on the node, and with it what its GPU modules are compiled from.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use nodekiln_bootstrap::recipe::NodeComponent;
use nodekiln_profiles::{
    Packages, Profile,
    lock::{Edition, Package, Pins},
};
use nodekiln_store::digest::sha256_of_file;

use crate::{
    gpu::{self, Driver},
    lock::hold,
    os::{
        self, Family, Index,
        deb::upstream_version,
        preference::{self, Preference, without_epoch},
    },
};

pub(crate) struct System<'a> {
    profile: &'a Profile,
    family: &'static dyn Family,
    names: BTreeSet<String>,
    /// Those of `names` that the profile and its GPU driver bring.
    added: BTreeSet<String>,
    driver: Option<Driver>,
    /// The profile's package files, each with its digest.
    files: Vec<String>,
}

pub(crate) struct Answer {
    pub(crate) installed: Vec<Package>,
    /// What was asked for to compile the modules, and the packages.
    pub(crate) modules: Option<(BTreeSet<String>, Vec<Package>)>,
}

impl<'a> System<'a> {
    pub(crate) fn of(
        profile: &'a Profile,
        components: &[NodeComponent],
        edition: Edition,
    ) -> Result<Self> {
        let (family, driver) = (os::family(profile.os), os::driver(profile)?);
        let own =
            family.node_packages(profile, components, edition)?.into_iter().map(str::to_owned);
        let added = profile.packages.named.keys().chain(driver.iter().flat_map(|it| &it.packages));
        let added = BTreeSet::from_iter(added.cloned());
        let describe = |(name, path): (&String, &std::path::PathBuf)| {
            let (os, ending) = (profile.os, family.extension());
            ensure!(
                name.ends_with(ending),
                "profile {}: {os} cannot install {}\nhint: give its .{ending} file",
                profile.name,
                path.display()
            );
            Ok(format!("{name} {}", sha256_of_file(path)?))
        };
        let files = profile.packages.files.iter().map(describe).collect::<Result<_>>()?;
        Ok(Self {
            profile,
            family,
            names: own.chain(added.clone()).collect(),
            added,
            driver,
            files,
        })
    }

    /// The packages' names, and whatever else decides the answer.
    pub(crate) fn requested(&self) -> BTreeSet<String> {
        let driver = self.driver.as_ref();
        let others = [
            self.profile.kernel.as_ref().map(|version| format!("kernel {version}")),
            driver.and_then(|it| it.branch).map(|branch| format!("driver branch {branch}")),
            driver.and_then(|it| it.sources.as_ref()).map(|name| format!("modules from {name}")),
        ];
        let own = self.profile.packages.entries().chain(self.files.clone());
        self.names.iter().cloned().chain(own).chain(others.into_iter().flatten()).collect()
    }

    /// Those that are known to be packages' own names. One of the user's may be only provided by
    /// a package of another name.
    pub(crate) fn sure_names(&self) -> impl Iterator<Item = &str> {
        let names = self.names.iter().filter(|name| !self.added.contains(*name));
        names.map(String::as_str)
    }

    pub(crate) fn resolve(
        &self,
        index: &mut dyn Index,
        old: Option<&Pins>,
        freed: &BTreeSet<String>,
    ) -> Result<Answer> {
        let old_modules =
            old.and_then(|old| old.modules.as_ref()).map_or(&[][..], |it| &it.packages);
        let sources = self.sources(index, old_modules, freed)?;
        let kernel = self.profile.kernel.as_ref().map(|version| self.kernel_at(version.as_str()));
        // The driver's other packages may be newer than its modules' source, and must follow that.
        let driver = sources.as_ref().map(|it| driver_at(upstream_version(&it.version)));
        let preferences = Vec::from_iter(kernel.iter().cloned().chain(driver));
        index.steer(preferences.clone(), sources.clone());
        index.insist(self.profile.packages.clone());
        let old_os = old.map_or(&[][..], |old| &old.os.packages);
        let kept = unopposed(index, &self.names, old_os, &preferences)?;
        let installed = hold::resolve(index, &self.names, &kept, freed)?;
        index.insist(Packages::default());
        for found in &installed {
            if let Some(Some(wanted)) = self.profile.packages.named.get(&found.name) {
                ensure!(
                    *wanted == found.version,
                    "the repositories have no {} {wanted}, and their newest is {}\n\
                     hint: give the whole version, or use a mirror that still has it",
                    found.name,
                    found.version,
                );
            }
        }

        let found = installed.iter().find(|it| self.family.is_kernel(&it.name));
        if let Some((wanted, found)) = kernel.zip(found) {
            ensure!(
                wanted.accepts(&found.version),
                "the repositories have no kernel {}, and their newest is {}\n\
                 hint: change `kernel`, or use a mirror that still has it",
                wanted.version,
                found.version,
            );
        }
        let (Some(sources), Some(driver)) = (sources, &self.driver) else {
            return Ok(Answer { installed, modules: None });
        };
        let kernel = found.context("the image has no kernel to compile the GPU modules for")?;
        let mut names = BTreeSet::from_iter(self.family.compiler(kernel, driver));
        let preferences = vec![self.kernel_at(without_epoch(&kernel.version))];
        index.steer(preferences.clone(), None);
        let kept = unopposed(index, &names, old_modules, &preferences)?;
        let mut packages = hold::resolve(index, &names, &kept, freed)?;
        names.insert(sources.name.clone());
        packages.push(sources);
        Ok(Answer { installed, modules: Some((names, packages)) })
    }

    /// The modules' source: as it was, unless a part of the driver is to move; else the branch's newest.
    fn sources(
        &self,
        index: &mut dyn Index,
        old: &[Package],
        freed: &BTreeSet<String>,
    ) -> Result<Option<Package>> {
        let Some(Driver { sources: Some(name), branch, .. }) = &self.driver else {
            return Ok(None);
        };
        let mut newest = |preference: Option<&Preference>| {
            index.steer(Vec::from_iter(preference.cloned()), None);
            index.newest(name)
        };
        let branch = branch.map(|branch| driver_at(&branch.to_string()));
        let is_in_branch = |it: &Package| branch.iter().all(|branch| branch.accepts(&it.version));
        let is_freed = freed.iter().any(|it| {
            it == name || preference::matches(gpu::PACKAGES, it) && !it.contains("container")
        });
        if let Some(old) = old.iter().find(|it| it.name == *name && is_in_branch(it) && !is_freed) {
            let found = newest(Some(&driver_at(without_epoch(&old.version))))?;
            if found.version == old.version {
                return Ok(Some(found));
            }
        }
        let found = newest(branch.as_ref())?;
        ensure!(
            is_in_branch(&found),
            "the repositories have {name} {}, and none of the branch that is wanted\nhint: set `gpu.branch`",
            found.version,
        );
        Ok(Some(found))
    }

    fn kernel_at(&self, version: &str) -> Preference {
        Preference { packages: self.family.kernel_packages(), version: version.to_owned() }
    }
}

fn driver_at(version: &str) -> Preference {
    Preference { packages: gpu::PACKAGES, version: version.to_owned() }
}

/// The old pins, but for those that a preference can move to its version.
fn unopposed(
    index: &dyn Index,
    names: &BTreeSet<String>,
    old: &[Package],
    preferences: &[Preference],
) -> Result<Vec<Package>> {
    if old.is_empty() || preferences.is_empty() {
        return Ok(old.to_vec());
    }
    let preferred = index.resolve(names, &[])?;
    let is_opposed = |old: &Package| {
        let new = preferred.iter().find(|new| new.name == old.name);
        let would_move = |it: &Preference| new.is_none_or(|new| it.accepts(&new.version));
        preferences.iter().any(|it| it.is_against(old) && would_move(it))
    };
    Ok(old.iter().filter(|it| !is_opposed(it)).cloned().collect())
}
