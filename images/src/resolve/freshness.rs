//! Compares a lock with what its profile asks for: in the lock's own edition, and in the newest.

use std::{collections::BTreeSet, fmt};

use anyhow::Result;
use nodekiln_profiles::{
    OciReference,
    lock::{Edition, PackageSet, Pins},
};
use serde::Serialize;

use super::Request;

/// What this nodekiln wants otherwise than the one that wrote a fresh lock, and `lock --update`
/// would therefore change, beside versions.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
pub struct Pending {
    pub adds: BTreeSet<String>,
    pub drops: BTreeSet<String>,
}

impl Request<'_> {
    /// Each way in which `pins` answer a different question. Empty for a fresh lock.
    pub(crate) fn differences(&self, pins: &Pins) -> Vec<String> {
        let mut differences = Vec::new();
        if pins.release != self.profile.os {
            differences.push(format!("it is for {}, not {}", pins.release, self.profile.os));
        }
        if pins.repositories != self.repositories(&pins.keys) {
            differences.push("the profile's repositories or their keys have changed".to_owned());
        }
        for (noun, wanted, set) in self.sets(pins) {
            let (lacking, spare) =
                (wanted.difference(&set.requested), set.requested.difference(&wanted));
            differences.extend(lacking.map(|name| format!("the {noun} `{name}` is not locked")));
            differences
                .extend(spare.map(|name| format!("the {noun} `{name}` is no longer wanted")));
        }
        differences
            .extend(self.kubernetes.iter().flat_map(|it| it.differences(pins.kubernetes.as_ref())));
        let locked: BTreeSet<OciReference> = pins.images.keys().cloned().collect();
        let wanted = self.profile.baked_images();
        differences.extend(
            wanted.difference(&locked).map(|image| format!("the image {image} is not locked")),
        );
        differences.extend(
            locked
                .difference(&wanted)
                .map(|image| format!("the image {image} is no longer wanted")),
        );
        differences
    }

    /// `pins` are fresh for this request. A package that they hold as a dependency is no addition.
    pub(crate) fn pending(&self, pins: &Pins) -> Result<Pending> {
        let (newest, mut pending) = (Self::of(self.profile, Edition::NEWEST)?, Pending::default());
        for (_, wanted, set) in newest.sets(pins) {
            let lacking = wanted.difference(&set.requested).filter(|it| set.package(it).is_none());
            pending.adds.extend(lacking.cloned());
            pending.drops.extend(set.requested.difference(&wanted).cloned());
        }
        let (locked, wanted) = (&pins.repositories, newest.repositories(&pins.keys));
        for (names, these, those) in
            [(&mut pending.adds, &wanted, locked), (&mut pending.drops, locked, &wanted)]
        {
            let others = these.iter().filter(|(name, it)| those.get(name) != Some(it));
            names.extend(others.map(|(name, _)| format!("the repository {name}")));
        }
        Ok(pending)
    }

    /// For each set of `pins`: what one of its members is called, and what is asked for.
    fn sets<'a>(&self, pins: &'a Pins) -> [(&'static str, BTreeSet<String>, &'a PackageSet); 3] {
        [
            ("OS package", self.system.requested(), &pins.os),
            ("tool", self.tools.clone(), &pins.tools),
            ("conda package", self.conda_specs(), &pins.conda),
        ]
    }
}

impl Pending {
    pub fn is_empty(&self) -> bool {
        self.adds.is_empty() && self.drops.is_empty()
    }
}

/// Follows "would".
impl fmt::Display for Pending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts = [("add", &self.adds), ("drop", &self.drops)];
        let parts = parts.iter().filter(|(_, names)| !names.is_empty()).map(|(verb, names)| {
            format!("{verb} {}", Vec::from_iter(names.iter().map(String::as_str)).join(", "))
        });
        f.write_str(&Vec::from_iter(parts).join(", and "))
    }
}
