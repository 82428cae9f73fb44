//! What changed between two locks, as release notes.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
};

use anyhow::Result;
use nodekiln_host::MIB;
use nodekiln_profiles::lock::PackageSet;
use serde::Serialize;

use crate::{Locked, Manifest, os};

/// Displays as Markdown.
#[derive(Debug, Serialize)]
pub struct Notes {
    os: Change<String>,
    kubernetes: Change<String>,
    kernel: Change<String>,
    /// In bytes: `packages` as they are downloaded, and each format that both releases have.
    sizes: BTreeMap<String, Change<u64>>,
    /// Only those that differ, here and below. One that is absent has no version.
    packages: BTreeMap<String, Change<Option<String>>>,
    images: BTreeMap<String, Change<Option<String>>>,
    tools: BTreeMap<String, Change<Option<String>>>,
    /// Whether the profiles' own files, units, settings or scripts differ.
    additions_differ: bool,
}

#[derive(Debug, Serialize)]
struct Change<T> {
    from: T,
    to: T,
}

/// Each side is a locked profile, with its release if it comes from one.
pub fn notes(sides: [(&Locked, Option<&Manifest>); 2]) -> Result<Notes> {
    let locks = sides.map(|(locked, _)| locked);
    let kubernetes = |locked: &Locked| {
        let version = nodekiln_bootstrap::recipe(locked.profile(), &locked.versions()?)?.kubernetes;
        anyhow::Ok(format!("{} {version}", locked.profile().kubernetes.distribution))
    };
    let kernel = |locked: &Locked| {
        let mut packages = locked.pins().os.packages.iter();
        let kernel = packages.rfind(|it| os::family(locked.profile().os).is_kernel(&it.name));
        kernel.map(|it| it.version.to_string()).unwrap_or_default()
    };
    let download = |locked: &Locked| {
        [&locked.pins().os, &locked.pins().conda]
            .iter()
            .flat_map(|set| &set.packages)
            .map(|it| it.size)
            .sum()
    };
    let mut sizes = BTreeMap::from([("packages".to_owned(), locks.map(download).into())]);
    if let [Some(from), Some(to)] = sides.map(|(_, manifest)| manifest) {
        for (from, to) in
            from.files.iter().flat_map(|from| to.files.iter().map(move |to| (from, to)))
        {
            if from.format == to.format {
                sizes.insert(from.format.to_string(), [from.size, to.size].into());
            }
        }
    }
    let [from, to] = locks.map(|locked| crate::bake::additions(locked.profile()));
    Ok(Notes {
        os: locks.map(|locked| locked.profile().os.to_string()).into(),
        kubernetes: [kubernetes(locks[0])?, kubernetes(locks[1])?].into(),
        kernel: locks.map(kernel).into(),
        sizes,
        packages: differences(locks.map(|it| versions(&[&it.pins().os, &it.pins().conda]))),
        images: differences(locks.map(|locked| {
            locked
                .pins()
                .images
                .iter()
                .map(|(image, digest)| (image.to_string(), format!("sha256:{digest}")))
                .collect()
        })),
        tools: differences(locks.map(|it| versions(&[&it.pins().tools]))),
        additions_differ: from? != to?,
    })
}

fn versions(sets: &[&PackageSet]) -> BTreeMap<String, String> {
    sets.iter()
        .flat_map(|set| &set.packages)
        .map(|it| (it.name.clone(), it.version.to_string()))
        .collect()
}

fn differences(sides: [BTreeMap<String, String>; 2]) -> BTreeMap<String, Change<Option<String>>> {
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

impl fmt::Display for Notes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "| | From | To |\n|---|---|---|")?;
        for (name, Change { from, to }) in
            [("OS", &self.os), ("Kubernetes", &self.kubernetes), ("Kernel", &self.kernel)]
        {
            writeln!(f, "| {name} | {from} | {} |", if from == to { "unchanged" } else { to })?;
        }
        for (name, Change { from, to }) in &self.sizes {
            let [from, to] = [from, to].map(|bytes| *bytes as f64 / MIB as f64);
            writeln!(f, "| Size of {name} | {from:.1} MiB | {to:.1} MiB |")?;
        }
        if self.additions_differ {
            writeln!(f, "\nThe profile's own files, units, settings or scripts differ.")?;
        }
        for (title, changes) in
            [("Packages", &self.packages), ("OCI images", &self.images), ("Tools", &self.tools)]
        {
            if !changes.is_empty() {
                writeln!(f, "\n## {title}\n")?;
            }
            for (name, change) in changes {
                match (&change.from, &change.to) {
                    (Some(from), Some(to)) => writeln!(f, "- {name}: {from} → {to}")?,
                    (None, Some(to)) => writeln!(f, "- {name}: added, {to}")?,
                    (_, None) => writeln!(f, "- {name}: removed")?,
                }
            }
        }
        Ok(())
    }
}
