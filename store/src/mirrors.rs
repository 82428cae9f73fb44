//! Where each repository is served from: a setting, else the profile's address, else the host's
//! own choice, else a default.

mod host_sources;

use std::{collections::BTreeMap, path::PathBuf};

use anyhow::{Context, Result, ensure};
use jiff::{SignedDuration, Timestamp};
use nodekiln_host::Settings;
use nodekiln_profiles::{Profile, lock::Repository};
use rattler_conda_types::ChannelConfig;

use crate::url::Url;

const DEBIAN_SNAPSHOTS: &str = "https://snapshot.debian.org/archive";
const SNAPSHOTS_SETTING: &str = "NODEKILN_DEBIAN_SNAPSHOTS";
const UBUNTU: &str = "http://archive.ubuntu.com/ubuntu";
const UBUNTU_SNAPSHOTS: &str = "https://snapshot.ubuntu.com/ubuntu";
const ROCKY: &str = "https://dl.rockylinux.org/pub/rocky";

/// An archive of history may record a file this long after the mirrors first serve it.
const ARCHIVE_LAG: SignedDuration = SignedDuration::from_hours(24);

pub type Addresses = BTreeMap<Repository, Url>;

#[derive(Debug, Clone, Default)]
pub struct Mirrors {
    pub chosen: Addresses,
    /// The history of each repository whose mirror is only the host's choice, and not the user's.
    archives: Addresses,
}

impl From<Addresses> for Mirrors {
    fn from(chosen: Addresses) -> Self {
        Self { chosen, archives: Addresses::new() }
    }
}

impl Mirrors {
    /// `own` is what the profile says.
    pub fn of(own: Addresses, settings: &Settings) -> Result<Self> {
        Self::choose(own, settings, host_sources::host_mirrors)
    }

    pub fn choose(
        mut chosen: Addresses,
        settings: &Settings,
        host_mirrors: impl FnOnce() -> Addresses,
    ) -> Result<Self> {
        for repository in Vec::from_iter(chosen.keys().cloned().chain(Repository::STOCK)) {
            let name = setting(&repository);
            if let Some(value) = settings.text(&name) {
                let url = Url::new(value);
                ensure!(url.is_http(), "{name} must start with http:// or https://");
                chosen.insert(repository, url);
            }
        }
        let mut unstated = Vec::new();
        if !chosen.contains_key(&Repository::Debian) {
            unstated = vec![Repository::Debian, Repository::DebianSecurity];
            unstated.retain(|repository| !chosen.contains_key(repository));
            chosen = host_mirrors().into_iter().chain(chosen).collect();
        }
        if let Some(debian) = chosen.get(&Repository::Debian).cloned() {
            let debian = debian.with_credentials();
            chosen
                .entry(Repository::DebianSecurity)
                .or_insert(Url::new(&format!("{debian}-security")));
        }
        let service = snapshot_service(settings.text(SNAPSHOTS_SETTING))?;
        let detected = unstated.into_iter().filter(|repository| chosen.contains_key(repository));
        let archives = detected.filter_map(|repository| {
            let archive = service.as_ref()?.join(&repository.to_string());
            Some((repository, archive))
        });
        Ok(Self { archives: archives.collect(), chosen })
    }

    /// The repository's root. Where only an archive of its history is known, as it was at `time`.
    pub fn root(&self, repository: &Repository, time: Timestamp) -> Result<Url> {
        let default = || match repository {
            Repository::CondaForge => {
                let alias = ChannelConfig::default_with_root_dir(PathBuf::new()).channel_alias;
                Some(Url::new(alias.as_str()).join(&repository.to_string()))
            }
            Repository::Debian | Repository::DebianSecurity => {
                Some(snapshot(&format!("{DEBIAN_SNAPSHOTS}/{repository}"), time))
            }
            Repository::Rocky => Some(Url::new(ROCKY)),
            Repository::Ubuntu => Some(Url::new(UBUNTU)),
            Repository::Extra(_) | Repository::Local => None,
        };
        self.chosen.get(repository).cloned().or_else(default).with_context(|| {
            format!(
                "the lock names the repository `{repository}`, and the profile does not\n\
                 hint: add `[repositories.{repository}]`, or lock again with `--update`"
            )
        })
    }

    /// Where to look, in turn, for a file that was pinned at `time`. Never empty.
    pub fn roots(&self, repository: &Repository, time: Timestamp) -> Result<Vec<Url>> {
        let (root, later) = (self.root(repository, time)?, time.saturating_add(ARCHIVE_LAG)?);
        let history = match repository {
            // A minor release moves to the vault when the next one ships.
            Repository::Rocky => {
                let parent = root.with_credentials().strip_suffix("/pub/rocky");
                Vec::from_iter(parent.map(|parent| Url::new(&format!("{parent}/vault/rocky"))))
            }
            Repository::Ubuntu if root.with_credentials() == UBUNTU => {
                vec![snapshot(UBUNTU_SNAPSHOTS, time), snapshot(UBUNTU_SNAPSHOTS, later)]
            }
            _ => vec![self.root(repository, later)?],
        };
        let mut roots = [vec![root], history].concat();
        roots.dedup();
        Ok(roots)
    }

    /// Where else to look, in turn, once a mirror that was only the host's choice has failed. The
    /// user never named these, and the host may have no way to them.
    pub fn fallbacks(&self, repository: &Repository, time: Timestamp) -> Result<Vec<Url>> {
        let times = [time, time.saturating_add(ARCHIVE_LAG)?];
        let archive = self.archives.get(repository).map(Url::with_credentials);
        Ok(archive.into_iter().flat_map(|archive| times.map(|it| snapshot(archive, it))).collect())
    }

    /// The chosen addresses that are not a vendor's own, without their scheme or password.
    pub fn private_addresses(&self, profile: &Profile) -> Vec<String> {
        let vendors =
            [".debian.org", ".nvidia.com", "nvidia.github.io", ".rockylinux.org", ".ubuntu.com"];
        // An extra repository is the user's to name on the node too.
        let is_published = |repository: &Repository, url: &Url| {
            let own = profile.repositories.get(repository).map(|spec| Url::new(&spec.url));
            matches!(repository, Repository::Extra(_)) && own.as_ref() == Some(url)
        };
        (self.chosen.iter().filter(|(repository, url)| !is_published(repository, url)))
            .filter_map(|(_, url)| Some(url.to_string().split_once("://")?.1.to_owned()))
            .filter(|address| {
                let host = address.split('/').next().unwrap_or_default();
                !vendors.iter().any(|vendor| host.ends_with(vendor))
            })
            .collect()
    }
}

/// The environment variable that names the repository's mirror.
pub fn setting(repository: &Repository) -> String {
    format!("NODEKILN_{}_MIRROR", repository.to_string().to_uppercase().replace('-', "_"))
}

fn snapshot_service(setting: Option<&str>) -> Result<Option<Url>> {
    let setting = setting.unwrap_or(DEBIAN_SNAPSHOTS);
    let service = (setting != "off").then(|| Url::new(setting));
    ensure!(
        service.as_ref().is_none_or(Url::is_http),
        "{SNAPSHOTS_SETTING} must be `off`, or start with http:// or https://"
    );
    Ok(service)
}

fn snapshot(archive: &str, time: Timestamp) -> Url {
    Url::new(&format!("{archive}/{}", time.strftime("%Y%m%dT%H%M%SZ")))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `host` is the host's own main mirror.
    fn choose(settings: &[(&str, &str)], host: Option<&str>) -> Result<Mirrors> {
        let settings = Settings::new(settings.iter().copied());
        let host = host.map(|url| (Repository::Debian, Url::new(url)));
        Mirrors::choose(Addresses::new(), &settings, || host.into_iter().collect())
    }

    /// Debian's main and security roots.
    fn roots(settings: &[(&str, &str)], host: Option<&str>) -> Result<[String; 2]> {
        let mirrors = choose(settings, host)?;
        Ok([Repository::Debian, Repository::DebianSecurity].map(|repository| {
            mirrors.root(&repository, Timestamp::UNIX_EPOCH).unwrap().to_string()
        }))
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
    fn old_files_are_sought_in_the_vault_and_in_snapshots() {
        let roots = |mirrors: &Mirrors, repository| {
            Vec::from_iter(
                mirrors
                    .roots(&repository, Timestamp::UNIX_EPOCH)
                    .unwrap()
                    .iter()
                    .map(Url::to_string),
            )
        };
        let set = [
            (Repository::Rocky, "http://set.test/pub/rocky"),
            (Repository::Ubuntu, "http://set.test/u"),
        ];
        let set = Mirrors::from(Addresses::from(
            set.map(|(repository, url)| (repository, Url::new(url))),
        ));
        assert_eq!(
            roots(&set, Repository::Rocky),
            ["http://set.test/pub/rocky", "http://set.test/vault/rocky"]
        );
        assert_eq!(roots(&set, Repository::Ubuntu), ["http://set.test/u"]);
        assert_eq!(
            roots(&Mirrors::default(), Repository::Ubuntu)[..2],
            [UBUNTU.to_owned(), format!("{UBUNTU_SNAPSHOTS}/19700101T000000Z")]
        );
    }

    #[test]
    fn only_a_mirror_that_nobody_set_falls_back_on_the_snapshots() {
        let fallbacks = |settings: &[_], host| {
            let mirrors = choose(settings, host).unwrap();
            let of = |it| mirrors.fallbacks(it, Timestamp::UNIX_EPOCH).unwrap();
            Vec::from_iter(Repository::STOCK.iter().flat_map(of).map(|url| url.to_string()))
        };
        let host = Some("http://host.test/debian");
        let all = [
            "debian/19700101T000000Z",
            "debian/19700102T000000Z",
            "debian-security/19700101T000000Z",
            "debian-security/19700102T000000Z",
        ]
        .map(|it| format!("{DEBIAN_SNAPSHOTS}/{it}"));
        assert_eq!(fallbacks(&[], host), all);
        let set = "http://set.test/d";
        assert_eq!(fallbacks(&[("NODEKILN_DEBIAN_SECURITY_MIRROR", set)], host), all[..2]);
        assert_eq!(fallbacks(&[("NODEKILN_DEBIAN_MIRROR", set)], host), [""; 0]);
        assert_eq!(fallbacks(&[(SNAPSHOTS_SETTING, "off")], host), [""; 0]);
        // There the snapshots are the roots already.
        assert_eq!(fallbacks(&[], None), [""; 0]);
    }

    #[test]
    fn a_setting_must_be_an_http_address() {
        let error = roots(&[("NODEKILN_DEBIAN_MIRROR", "set.test")], None).unwrap_err();
        assert_eq!(error.to_string(), "NODEKILN_DEBIAN_MIRROR must start with http:// or https://");
        let error = roots(&[(SNAPSHOTS_SETTING, "no")], None).unwrap_err().to_string();
        assert!(error.starts_with("NODEKILN_DEBIAN_SNAPSHOTS must be `off`, or start"), "{error}");
    }
}
