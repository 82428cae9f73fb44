//! What differs between two locks.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
};

use nodekiln_profiles::{
    Sha256Digest,
    lock::{PackageSet, Pins},
};
use serde::Serialize;

/// Displays as a line for each.
#[derive(Debug, Default, Serialize)]
pub struct Moves(pub Vec<Move>);

#[derive(Debug, Serialize)]
pub struct Move {
    /// The part of the lock that it is in.
    pub set: &'static str,
    pub name: String,
    #[serde(flatten)]
    pub change: Change<Option<String>>,
}

#[derive(Debug, Serialize)]
pub struct Change<T> {
    pub from: T,
    pub to: T,
}

/// Versions or other descriptions, by name.
pub type Listing = BTreeMap<String, String>;

impl Moves {
    pub(crate) fn between(old: &Pins, new: &Pins) -> Self {
        let release = |pins: &Pins| {
            Listing::from_iter(
                pins.kubernetes.iter().map(|it| ("kubernetes".into(), it.version.to_string())),
            )
        };
        let sides = [old, new];
        let sets = [
            ("kubernetes", sides.map(release)),
            ("conda", sides.map(|it| versions([&it.conda]))),
            ("os", sides.map(|it| versions([&it.os]))),
            ("modules", sides.map(|it| versions(&it.modules))),
            ("images", sides.map(images)),
            ("downloads", sides.map(|it| digests(&it.downloads))),
            ("tools", sides.map(|it| versions([&it.tools]))),
        ];
        Self(sets.into_iter().flat_map(|(set, sides)| Self::of(set, sides).0).collect())
    }

    pub fn of(set: &'static str, sides: [Listing; 2]) -> Self {
        Self(
            differences(sides)
                .into_iter()
                .map(|(name, change)| Move { set, name, change })
                .collect(),
        )
    }
}

/// Whether they differ in nothing but when they were resolved.
pub(crate) fn is_same(old: &Pins, new: &Pins) -> bool {
    let mut new = new.clone();
    for (new, old) in [&mut new.conda, &mut new.os, &mut new.tools]
        .into_iter()
        .chain(&mut new.modules)
        .zip(old.sets())
    {
        new.resolved = old.resolved;
    }
    *old == new
}

pub(crate) fn versions<'a>(sets: impl IntoIterator<Item = &'a PackageSet>) -> Listing {
    let packages = sets.into_iter().flat_map(|set| &set.packages);
    packages.map(|it| (it.name.clone(), it.version.to_string())).collect()
}

pub(crate) fn images(pins: &Pins) -> Listing {
    digests(&pins.images)
}

fn digests(pinned: &BTreeMap<impl ToString, Sha256Digest>) -> Listing {
    pinned.iter().map(|(name, it)| (name.to_string(), format!("sha256:{it}"))).collect()
}

pub(crate) fn differences(sides: [Listing; 2]) -> BTreeMap<String, Change<Option<String>>> {
    let names: BTreeSet<&String> = sides.iter().flat_map(BTreeMap::keys).collect();
    let changes = names.into_iter().map(|name| {
        (name.clone(), Change::from(sides.each_ref().map(|side| side.get(name).cloned())))
    });
    changes.filter(|(_, change)| change.from != change.to).collect()
}

impl<T> From<[T; 2]> for Change<T> {
    fn from([from, to]: [T; 2]) -> Self {
        Self { from, to }
    }
}

impl fmt::Display for Change<Option<String>> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.from, &self.to) {
            (Some(from), Some(to)) => write!(f, "{from} → {to}"),
            (None, Some(to)) if to.is_empty() => f.write_str("added"),
            (None, Some(to)) => write!(f, "added, {to}"),
            (_, None) => f.write_str("removed"),
        }
    }
}

impl fmt::Display for Moves {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0
            .iter()
            .try_for_each(|Move { set, name, change }| writeln!(f, "{set}: {name}: {change}"))
    }
}
