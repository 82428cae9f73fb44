//! Resolves a set again while moving as few of its pins as will do.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use nodekiln_profiles::lock::Package;

use crate::os::Resolver;

/// Answers `names`, with each package in `freed` at its newest and the rest of `old` left alone
/// unless they stand in the way.
pub(crate) fn resolve(
    resolver: &dyn Resolver,
    names: &BTreeSet<String>,
    old: &[Package],
    freed: &BTreeSet<String>,
) -> Result<Vec<Package>> {
    let newest = resolver.resolve(names, &[])?;
    let (mut held, behind): (Vec<&Package>, Vec<&Package>) =
        (old.iter()).filter(|package| !freed.contains(&package.name)).partition(|package| {
            newest.iter().all(|it| it.name != package.name || it.version == package.version)
        });
    let attempt = |held: &[&Package]| {
        let answer = resolver.resolve(names, held).ok()?;
        let mut wanted = newest.iter().filter(|it| freed.contains(&it.name));
        wanted.all(|it| answer.contains(it)).then_some(answer)
    };
    if behind.is_empty() {
        return Ok(newest);
    }
    if let Some(answer) = attempt(&[&held[..], &behind].concat()) {
        return Ok(answer);
    }
    // Packages of one source share a version, and often can move only together.
    let mut groups = BTreeMap::<&str, Vec<&Package>>::new();
    for package in behind {
        groups.entry(&package.version.0).or_default().push(package);
    }
    let mut best = None;
    for group in groups.into_values() {
        if let Some(answer) = attempt(&[&held[..], &group].concat()) {
            held.extend(group);
            best = Some(answer);
        }
    }
    Ok(best.unwrap_or(newest))
}

#[cfg(test)]
mod tests {
    use anyhow::ensure;
    use nodekiln_profiles::lock::PackageVersion;

    use super::*;
    use crate::testing::package;

    /// Three packages, each with an old and a new version. The new `app` needs the new `lib`.
    struct Index;

    fn all(age: impl Fn(&str) -> &'static str) -> Vec<Package> {
        let one = |name| Package {
            version: PackageVersion(format!("{name}-{}", age(name))),
            ..package(name, b"")
        };
        ["app", "lib", "other"].map(one).into()
    }

    impl Resolver for Index {
        fn resolve(&self, _: &BTreeSet<String>, held: &[&Package]) -> Result<Vec<Package>> {
            let age =
                |name: &str| if held.iter().any(|it| it.name == name) { "old" } else { "new" };
            ensure!(age("app") == "old" || age("lib") == "new", "unmet dependencies");
            Ok(all(age))
        }
    }

    #[test]
    fn only_the_named_package_and_what_it_needs_move() {
        let update = |name: &str| {
            let answer =
                resolve(&Index, &BTreeSet::new(), &all(|_| "old"), &[name.to_owned()].into());
            Vec::from_iter(answer.unwrap().into_iter().map(|it| it.version.0)).join(" ")
        };
        assert_eq!(update("none"), "app-old lib-old other-old");
        assert_eq!(update("other"), "app-old lib-old other-new");
        assert_eq!(update("app"), "app-new lib-new other-old");
    }
}
