//! Where each repository is served from: a setting, else the host's own choice, else a default.

use std::{collections::BTreeMap, env, fmt, path::PathBuf};

use anyhow::{Result, ensure};
use jiff::Timestamp;
use nodekiln_profiles::lock::Repository;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use rattler_conda_types::ChannelConfig;

use crate::deb;

const DEBIAN_SNAPSHOTS: &str = "https://snapshot.debian.org/archive";

/// What apt escapes too. Object stores read a bare `+` as a space.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'-').remove(b'_').remove(b'.');

#[derive(Debug, Clone, Default)]
pub(crate) struct Mirrors(pub(crate) BTreeMap<Repository, Url>);

/// An HTTP address. It may hold a password, which `Display` leaves out.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Url(String);

impl Mirrors {
    pub(crate) fn of_host() -> Result<Self> {
        Self::choose(|name| env::var(name).ok(), deb::host_mirrors)
    }

    fn choose(
        variable: impl Fn(&str) -> Option<String>,
        host_mirrors: impl FnOnce() -> Result<Self>,
    ) -> Result<Self> {
        let mut chosen = BTreeMap::new();
        for repository in [Repository::CondaForge, Repository::Debian, Repository::DebianSecurity] {
            let name = setting(repository);
            if let Some(value) = variable(name).filter(|value| !value.trim().is_empty()) {
                let url = Url::new(&value);
                ensure!(url.is_http(), "{name} must start with http:// or https://");
                chosen.insert(repository, url);
            }
        }
        if !chosen.contains_key(&Repository::Debian) {
            chosen = host_mirrors()?.0.into_iter().chain(chosen).collect();
        }
        if let Some(Url(debian)) = chosen.get(&Repository::Debian).cloned() {
            chosen.entry(Repository::DebianSecurity).or_insert(Url(format!("{debian}-security")));
        }
        Ok(Self(chosen))
    }

    /// The repository's root. Where only an archive of its history is known, as it was at `time`.
    pub(crate) fn root(&self, repository: Repository, time: Timestamp) -> Url {
        self.0.get(&repository).cloned().unwrap_or_else(|| match repository {
            Repository::CondaForge => {
                let alias = ChannelConfig::default_with_root_dir(PathBuf::new()).channel_alias;
                Url::new(alias.as_str()).join(&repository.to_string())
            }
            Repository::Debian | Repository::DebianSecurity => {
                Url(format!("{DEBIAN_SNAPSHOTS}/{repository}/{}", time.strftime("%Y%m%dT%H%M%SZ")))
            }
        })
    }
}

/// The environment variable that names the repository's mirror.
pub(crate) fn setting(repository: Repository) -> &'static str {
    match repository {
        Repository::CondaForge => "NODEKILN_CONDA_FORGE_MIRROR",
        Repository::Debian => "NODEKILN_DEBIAN_MIRROR",
        Repository::DebianSecurity => "NODEKILN_DEBIAN_SECURITY_MIRROR",
    }
}

impl Url {
    pub(crate) fn new(text: &str) -> Self {
        Self(text.trim().trim_end_matches('/').to_owned())
    }

    pub(crate) fn is_http(&self) -> bool {
        self.0.starts_with("http://") || self.0.starts_with("https://")
    }

    pub(crate) fn join(&self, path: &str) -> Self {
        Self(format!("{}/{}", self.0, utf8_percent_encode(path, ESCAPED)))
    }

    pub(crate) fn with_credentials(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Url {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some((scheme, rest)) = self.0.split_once("://") else { return f.write_str(&self.0) };
        let authority = &rest[..rest.find('/').unwrap_or(rest.len())];
        write!(f, "{scheme}://{}", &rest[authority.rfind('@').map_or(0, |at| at + 1)..])
    }
}

impl fmt::Debug for Url {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Debian's main and security roots, given the settings and the host's own main mirror.
    fn roots(settings: &[(&str, &str)], host: Option<&str>) -> Result<[String; 2]> {
        let variable = |name: &str| {
            settings.iter().find(|(key, _)| *key == name).map(|(_, value)| value.to_string())
        };
        let host = host.map(|url| (Repository::Debian, Url::new(url)));
        let mirrors = Mirrors::choose(variable, || Ok(Mirrors(host.into_iter().collect())))?;
        Ok([Repository::Debian, Repository::DebianSecurity]
            .map(|repository| mirrors.root(repository, Timestamp::UNIX_EPOCH).to_string()))
    }

    #[test]
    fn a_setting_beats_the_host_which_beats_the_snapshot_service() {
        let host = Some("http://host.test/debian/");
        assert_eq!(
            roots(&[("NODEKILN_DEBIAN_MIRROR", " https://me:secret@set.test/d/ ")], host).unwrap(),
            ["https://set.test/d", "https://set.test/d-security"]
        );
        assert_eq!(
            roots(&[("NODEKILN_DEBIAN_SECURITY_MIRROR", "http://set.test/s")], host).unwrap(),
            ["http://host.test/debian", "http://set.test/s"]
        );
        assert_eq!(
            roots(&[("NODEKILN_DEBIAN_MIRROR", "")], None).unwrap(),
            ["debian", "debian-security"]
                .map(|it| format!("{DEBIAN_SNAPSHOTS}/{it}/19700101T000000Z"))
        );
    }

    #[test]
    fn a_setting_must_be_an_http_address() {
        let error = roots(&[("NODEKILN_DEBIAN_MIRROR", "set.test")], None).unwrap_err();
        assert_eq!(error.to_string(), "NODEKILN_DEBIAN_MIRROR must start with http:// or https://");
    }
}
