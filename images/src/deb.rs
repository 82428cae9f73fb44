//! The Debian family: which packages a node needs, resolving them, and installing them.

mod apt;
mod file;
mod host_sources;
pub(crate) mod packages;

use nodekiln_profiles::lock::PackageVersion;

pub(crate) use self::{
    apt::Resolver,
    file::{build_time, unpack},
    host_sources::host_mirrors,
};

/// Installs `/in/bootstrap/*.deb` and `/in/packages/*.deb` into the sandbox's new root.
pub(crate) const INSTALL_SCRIPT: &str = include_str!("deb/install.sh");

/// The version without Debian's epoch, revision and repacking suffix.
pub(crate) fn upstream_version(version: &PackageVersion) -> &str {
    let version = version.0.split_once(':').map_or(version.0.as_str(), |(_epoch, rest)| rest);
    let version = version.rsplit_once('-').map_or(version, |(rest, _revision)| rest);
    let suffixes = ["+dfsg", "+ds", "~dfsg", "~ds"].into_iter().filter_map(|it| version.find(it));
    &version[..suffixes.min().unwrap_or(version.len())]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn upstream_versions_lose_what_debian_added() {
        for (debian, upstream) in [
            ("3.5.16-4", "3.5.16"),
            ("1:1.37.0-6+b9", "1.37.0"),
            ("1.7.24~ds1-6+deb13u1", "1.7.24"),
            ("2.0-rc1+dfsg-1", "2.0-rc1"),
            ("6.5", "6.5"),
        ] {
            assert_eq!(upstream_version(&PackageVersion(debian.into())), upstream);
        }
    }
}
