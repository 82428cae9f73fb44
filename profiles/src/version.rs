//! Kubernetes versions, compared as numbers.

use std::{fmt, str::FromStr};

use crate::InvalidValue;

/// A Kubernetes minor release, such as `1.32`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Minor {
    pub major: u16,
    pub minor: u16,
}

/// An exact Kubernetes release. It is written `v1.32.3`, and read with or without the `v`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct KubernetesVersion {
    pub minor: Minor,
    pub patch: u16,
}

/// The release that a profile asks for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum VersionRequest {
    /// The newest patch of this minor at the time of locking.
    Minor(Minor),
    Exact(KubernetesVersion),
}

impl Minor {
    pub const fn new(major: u16, minor: u16) -> Self {
        Self { major, minor }
    }

    pub fn next(self) -> Self {
        Self::new(self.major, self.minor.saturating_add(1))
    }
}

impl VersionRequest {
    pub fn minor(self) -> Minor {
        match self {
            Self::Minor(minor) => minor,
            Self::Exact(version) => version.minor,
        }
    }
}

/// Splits `v1.2.3` into exactly `N` numbers.
fn numbers<const N: usize>(text: &str) -> Option<[u16; N]> {
    let parts = text.strip_prefix('v').unwrap_or(text).split('.');
    let number = |part: &str| part.parse().ok().filter(|_| !part.starts_with('+'));
    parts.map(number).collect::<Option<Vec<u16>>>()?.try_into().ok()
}

impl FromStr for Minor {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        numbers(text)
            .map(|[major, minor]| Self::new(major, minor))
            .ok_or_else(|| InvalidValue::new(text, "a Kubernetes minor such as 1.32"))
    }
}

impl FromStr for KubernetesVersion {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        numbers(text)
            .map(|[major, minor, patch]| Self { minor: Minor::new(major, minor), patch })
            .ok_or_else(|| InvalidValue::new(text, "a Kubernetes version such as v1.32.3"))
    }
}

impl FromStr for VersionRequest {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        (text.parse().map(Self::Minor).or_else(|_| text.parse().map(Self::Exact)))
            .map_err(|_| InvalidValue::new(text, "a Kubernetes version such as 1.32 or 1.32.3"))
    }
}

impl fmt::Display for Minor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.major, self.minor)
    }
}

impl fmt::Display for KubernetesVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "v{}.{}", self.minor, self.patch)
    }
}

impl fmt::Display for VersionRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Minor(minor) => minor.fmt(f),
            Self::Exact(version) => write!(f, "{}.{}", version.minor, version.patch),
        }
    }
}

crate::serde_as_string!(Minor);
crate::serde_as_string!(KubernetesVersion);
crate::serde_as_string!(VersionRequest);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn order_is_numeric() {
        let versions: Vec<KubernetesVersion> =
            ["1.9.11", "v1.16.2", "1.16.10", "2.0.0"].map(|text| text.parse().unwrap()).into();
        assert!(versions.is_sorted());
    }

    #[test]
    fn requests_round_trip_and_junk_is_refused() {
        for text in ["1.32", "1.32.3"] {
            assert_eq!(text.parse::<VersionRequest>().unwrap().to_string(), text);
        }
        for text in ["", "1", "1.x", "1.+32", "1.32.", "1.32.3.4", "latest"] {
            assert!(text.parse::<VersionRequest>().is_err(), "{text}");
        }
    }
}
