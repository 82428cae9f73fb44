//! A wish for some packages to have a certain version, where their repositories offer it.

use nodekiln_profiles::lock::{Package, PackageVersion};

#[derive(Debug, Clone)]
pub(crate) struct Preference {
    /// Names, each of which may start or end in `*`.
    pub(crate) packages: &'static [&'static str],
    /// The start of a version, after any epoch. It is not followed by a digit.
    pub(crate) version: String,
}

impl Preference {
    pub(crate) fn accepts(&self, version: &PackageVersion) -> bool {
        let rest = without_epoch(version).strip_prefix(&self.version);
        rest.is_some_and(|rest| !rest.starts_with(|c: char| c.is_ascii_digit()))
    }

    pub(crate) fn is_against(&self, package: &Package) -> bool {
        matches(self.packages, &package.name) && !self.accepts(&package.version)
    }

    /// What [`Self::accepts`] does, as an extended regular expression.
    pub(crate) fn pattern(&self) -> String {
        format!("^([0-9]+:)?{}([^0-9].*)?$", self.version.replace('.', "[.]").replace('+', "[+]"))
    }
}

pub(crate) fn without_epoch(version: &PackageVersion) -> &str {
    version.0.split_once(':').map_or(&version.0, |(_epoch, rest)| rest)
}

pub(crate) fn matches(patterns: &[&str], name: &str) -> bool {
    patterns.iter().any(|pattern| glob::Pattern::new(pattern).is_ok_and(|it| it.matches(name)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_version_matches_by_whole_numbers() {
        let preference = Preference { packages: &[], version: "6.1.17".into() };
        let accepts = |version: &str| preference.accepts(&PackageVersion(version.into()));
        assert_eq!(
            ["6.1.17", "3:6.1.17-1", "6.1.176-1", "16.1.17"].map(accepts),
            [true, true, false, false]
        );
    }
}
