//! Turns a profile into questions for the resolvers, and their answers into pins.

use std::collections::BTreeSet;

use anyhow::Result;
use jiff::Timestamp;
use nodekiln_bootstrap::recipe::{self, CondaRequest};
use nodekiln_profiles::{
    OciReference, Os, Profile,
    lock::{Package, PackageSet, Pins},
};

use crate::{Progress, Store, conda, deb, mirrors::Mirrors, registry, release::Release};

/// The tools tree comes from this release whatever the node's OS.
const TOOLS_RELEASE: Os = Os::Debian13;

/// All that a profile asks of the resolvers.
#[derive(Debug)]
pub(crate) struct Request {
    release: Os,
    os: BTreeSet<String>,
    tools: BTreeSet<String>,
    conda: Vec<CondaRequest>,
    kubernetes: Option<Release>,
    images: BTreeSet<OciReference>,
}

impl Request {
    pub(crate) fn of(profile: &Profile) -> Result<Self> {
        let requirements = recipe::requirements(profile)?;
        let node = match profile.os {
            Os::Debian13 => deb::packages::for_node(&requirements.components),
        };
        let tools = deb::packages::TOOLS.iter().chain(&requirements.tool_packages);
        Ok(Self {
            release: profile.os,
            os: node.map(str::to_owned).chain(profile.packages.iter().cloned()).collect(),
            tools: tools.map(|&name| name.to_owned()).collect(),
            conda: requirements.conda_packages,
            kubernetes: requirements.release.map(|wanted| Release::new(profile, wanted)),
            images: profile.images.clone(),
        })
    }

    /// Each way in which `pins` answer a different question. Empty for a fresh lock.
    pub(crate) fn differences(&self, pins: &Pins) -> Vec<String> {
        let mut differences = Vec::new();
        if pins.release != self.release {
            differences.push(format!("it is for {}, not {}", pins.release, self.release));
        }
        for (noun, wanted, set) in [
            ("OS package", &self.os, &pins.os),
            ("tool", &self.tools, &pins.tools),
            ("conda package", &self.conda_specs(), &pins.conda),
        ] {
            let (lacking, spare) =
                (wanted.difference(&set.requested), set.requested.difference(wanted));
            differences.extend(lacking.map(|name| format!("the {noun} `{name}` is not locked")));
            differences
                .extend(spare.map(|name| format!("the {noun} `{name}` is no longer wanted")));
        }
        differences
            .extend(self.kubernetes.iter().flat_map(|it| it.differences(pins.kubernetes.as_ref())));
        let locked: BTreeSet<OciReference> = pins.images.keys().cloned().collect();
        differences.extend(
            self.images.difference(&locked).map(|image| format!("the image {image} is not locked")),
        );
        differences.extend(
            locked
                .difference(&self.images)
                .map(|image| format!("the image {image} is no longer wanted")),
        );
        differences
    }

    /// Pins everything, keeping each set of `old` that is still fresh.
    pub(crate) fn resolve(
        &self,
        old: Option<&Pins>,
        mirrors: &Mirrors,
        store: &Store,
        progress: &dyn Progress,
    ) -> Result<Pins> {
        let now = Timestamp::from_second(Timestamp::now().as_second())?;
        let work = store.work("resolve")?;
        let mut apt = deb::Resolver::new(work.path(), mirrors, now, progress);
        let old_os = old.filter(|old| old.release == self.release).map(|old| &old.os);
        let old_release = old.and_then(|old| old.kubernetes.as_ref());
        let digest = |image: &OciReference| match image
            .digest()
            .or(old.and_then(|old| old.images.get(image).copied()))
        {
            Some(digest) => Ok((image.clone(), digest)),
            None => Ok((image.clone(), registry::resolve(image, store, progress)?)),
        };
        Ok(Pins {
            release: self.release,
            kubernetes: self
                .kubernetes
                .as_ref()
                .map(|it| it.resolve(old_release, work.path()))
                .transpose()?,
            images: self.images.iter().map(digest).collect::<Result<_>>()?,
            os: pin(old_os, &self.os, now, || match self.release {
                Os::Debian13 => apt.resolve_system(self.release, &self.os),
            })?,
            tools: pin(old.map(|old| &old.tools), &self.tools, now, || {
                apt.resolve(TOOLS_RELEASE, &self.tools)
            })?,
            conda: pin(old.map(|old| &old.conda), &self.conda_specs(), now, || {
                if self.conda.is_empty() {
                    return Ok(Vec::new());
                }
                conda::resolve(&self.conda, mirrors, now, work.path(), progress)
            })?,
        })
    }

    fn conda_specs(&self) -> BTreeSet<String> {
        self.conda.iter().map(conda::spec).collect()
    }
}

fn pin(
    old: Option<&PackageSet>,
    requested: &BTreeSet<String>,
    now: Timestamp,
    resolve: impl FnOnce() -> Result<Vec<Package>>,
) -> Result<PackageSet> {
    if let Some(old) = old.filter(|old| old.requested == *requested) {
        return Ok(old.clone());
    }
    let mut packages = resolve()?;
    packages.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(PackageSet { resolved: now, requested: requested.clone(), packages })
}
