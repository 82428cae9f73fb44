//! Resolves packages with the host's apt, in a state folder of its own.
//!
//! apt checks each index against the release's keys, which are embedded because a host's keyring
//! may be older than the release, or absent.

use std::{
    collections::{BTreeMap, BTreeSet, btree_map},
    fmt::Write,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use fs_err as fs;
use jiff::Timestamp;
use nodekiln_profiles::{
    Os,
    lock::{Package, PackageVersion, Repository},
};
use percent_encoding::percent_decode_str;

use crate::{
    Progress, command,
    host::{APT_CONFIG, APT_GET},
    mirrors::{Mirrors, Url},
};

/// What must be unpacked before dpkg and apt can run in a new root.
const BOOTSTRAP: [&str; 2] = ["?essential", "apt"];

/// How the host reaches its mirrors, and how old an index it takes from them.
const INHERITED_SETTINGS: [&str; 4] =
    ["Acquire::http", "Acquire::https", "Acquire::Check-Date", "Acquire::Check-Valid-Until"];

const SETTINGS: &str = r#"
APT::Architecture "amd64";
APT::Architectures { "amd64"; };
APT::Install-Recommends "false";
APT::Sandbox::User "root";
Acquire::ForceHash "SHA256";
Acquire::Languages "none";
Acquire::Retries "3";
"#;

/// Reads each release's indexes once, when they are first needed.
pub(crate) struct Resolver<'a> {
    scratch: &'a Path,
    mirrors: &'a Mirrors,
    now: Timestamp,
    progress: &'a dyn Progress,
    ready: BTreeMap<Os, Apt>,
}

struct Release {
    /// ASCII-armoured public keys.
    keys: &'static str,
    suites: &'static [(Repository, &'static str)],
}

/// An apt whose indexes are fetched and checked.
struct Apt {
    config: PathBuf,
    roots: Vec<(Repository, Url)>,
}

impl<'a> Resolver<'a> {
    pub(crate) fn new(
        scratch: &'a Path,
        mirrors: &'a Mirrors,
        now: Timestamp,
        progress: &'a dyn Progress,
    ) -> Self {
        Self { scratch, mirrors, now, progress, ready: BTreeMap::new() }
    }

    /// The named packages and what they depend on.
    pub(crate) fn resolve(&mut self, os: Os, names: &BTreeSet<String>) -> Result<Vec<Package>> {
        self.apt(os)?.resolve(names.iter().map(String::as_str))
    }

    /// As [`Self::resolve`], with the essential packages that an installed system also needs.
    pub(crate) fn resolve_system(
        &mut self,
        os: Os,
        names: &BTreeSet<String>,
    ) -> Result<Vec<Package>> {
        self.apt(os)?.resolve_system(names)
    }

    fn apt(&mut self, os: Os) -> Result<&Apt> {
        Ok(match self.ready.entry(os) {
            btree_map::Entry::Occupied(ready) => ready.into_mut(),
            btree_map::Entry::Vacant(slot) => {
                self.progress.activity(&format!("resolving {os} packages"));
                let folder = self.scratch.join(os.to_string());
                slot.insert(Apt::update(&Release::of(os), &folder, self.mirrors, self.now)?)
            }
        })
    }
}

impl Release {
    fn of(os: Os) -> Self {
        match os {
            Os::Debian13 => Self {
                keys: include_str!("keys/debian13.asc"),
                suites: &[
                    (Repository::Debian, "trixie"),
                    (Repository::Debian, "trixie-updates"),
                    (Repository::DebianSecurity, "trixie-security"),
                ],
            },
        }
    }
}

impl Apt {
    fn update(release: &Release, folder: &Path, mirrors: &Mirrors, now: Timestamp) -> Result<Self> {
        for part in ["apt.conf.d", "archives/partial", "lists/partial", "preferences.d", "keys"] {
            fs::create_dir_all(folder.join(part))?;
        }
        fs::write(folder.join("keys/release.asc"), release.keys)?;
        fs::write(folder.join("status"), "")?;

        let (mut sources, mut roots) = (String::new(), Vec::new());
        for &(repository, suite) in release.suites {
            let root = mirrors.root(repository, now);
            writeln!(sources, "deb {} {suite} main", root.with_credentials())?;
            roots.push((repository, root));
        }
        fs::write(folder.join("sources.list"), sources)?;

        let mut config = command::output(
            APT_CONFIG.command()?.args(["dump", "--no-empty"]).args(INHERITED_SETTINGS),
        )?;
        let path =
            folder.to_str().filter(|path| !path.contains(['"', '\n'])).with_context(|| {
                format!(
                    "apt cannot work in {}\nhint: give the store a plainer path",
                    folder.display()
                )
            })?;
        for (key, part) in [
            ("Cache", ""),
            ("Etc", ""),
            ("Etc::TrustedParts", "keys"),
            ("State", ""),
            ("State::status", "status"),
        ] {
            writeln!(config, "Dir::{key} \"{path}/{part}\";")?;
        }
        let apt = Self { config: folder.join("private.conf"), roots };
        fs::write(&apt.config, config + SETTINGS)?;
        apt.run(["update", "--error-on=any"]).context("cannot read the signed package indexes")?;
        Ok(apt)
    }

    fn resolve_system(&self, names: &BTreeSet<String>) -> Result<Vec<Package>> {
        let bootstrap = self.resolve(BOOTSTRAP)?;
        let mut packages = self.resolve(names.iter().map(String::as_str).chain(BOOTSTRAP))?;
        for package in &mut packages {
            package.bootstrap = bootstrap.iter().any(|first| first.name == package.name);
        }
        Ok(packages)
    }

    fn resolve<'a>(&self, names: impl IntoIterator<Item = &'a str>) -> Result<Vec<Package>> {
        // Without this, apt reads an unknown name that holds a dot as a regular expression.
        let literal_names = "-oAPT::Cmd::Pattern-Only=true";
        let arguments = ["install", "--print-uris", "--yes", literal_names];
        let plan = self.run(arguments.into_iter().chain(names))?;
        let downloads = plan.lines().filter(|line| line.starts_with('\''));
        downloads.map(|line| self.package(line).context("cannot read apt's plan")).collect()
    }

    /// Reads `'<uri>' <name>_<version>_<architecture>.deb <size> SHA256:<digest>`.
    fn package(&self, line: &str) -> Result<Package> {
        let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let words: Vec<&str> = line.split(' ').collect();
        let [uri, file, size, digest] = words.try_into().ok().context("a line has not 4 words")?;
        let mut parts = file.split('_');
        let (name, version) = parts.next().zip(parts.next()).context("a file has no version")?;
        ensure!(digest.starts_with("SHA256:"), "{file} has no SHA-256 digest in its index");

        let uri = decode(&Url::new(uri.trim_matches('\'')).to_string());
        let (repository, path) = (self.roots.iter())
            .filter_map(|(repository, root)| {
                Some((*repository, uri.strip_prefix(&decode(&format!("{root}/")))?))
            })
            .min_by_key(|(_, path)| path.len())
            .with_context(|| format!("{uri} is on none of the mirrors"))?;
        Ok(Package {
            name: name.to_owned(),
            version: PackageVersion(decode(version)),
            repository,
            path: path.parse()?,
            size: size.parse()?,
            sha256: digest.trim_start_matches("SHA256:").parse()?,
            bootstrap: false,
        })
    }

    fn run<'a>(&self, arguments: impl IntoIterator<Item = &'a str>) -> Result<String> {
        command::output(
            APT_GET.command()?.env("APT_CONFIG", &self.config).arg("-q").args(arguments),
        )
    }
}

#[cfg(test)]
mod tests {
    use nodekiln_profiles::Sha256Digest;

    use super::*;
    use crate::testing::{Mirror, Reply};

    /// The fixture is a suite signed by a key that was made for it and thrown away.
    const KEY: &str = include_str!("fixture/key.asc");
    const INDEX: &str = include_str!("fixture/Packages");

    fn resolve(keys: &'static str, index: &str, name: &str) -> Result<Vec<Package>> {
        let mirror = Mirror::serve([
            ("dists/test/InRelease", vec![Reply::Body(include_str!("fixture/InRelease").into())]),
            ("dists/test/main/binary-amd64/Packages", vec![Reply::Body(index.into())]),
        ]);
        let (folder, suites) = (tempfile::tempdir()?, &[(Repository::Debian, "test")]);
        let mut mirrors = mirror.mirrors();
        mirrors.0.insert(Repository::Debian, Url::new(&mirror.url.replace("//", "//me:secret@")));
        Apt::update(&Release { keys, suites }, folder.path(), &mirrors, Timestamp::UNIX_EPOCH)?
            .resolve_system(&[name.to_owned()].into())
    }

    fn failure(keys: &'static str, index: &str, name: &str) -> String {
        let error = format!("{:#}", resolve(keys, index, name).unwrap_err());
        assert!(!error.contains("secret"), "{error}");
        error
    }

    #[test]
    fn dependencies_and_essentials_are_pinned_without_recommendations() {
        let mut packages = resolve(KEY, INDEX, "web").unwrap();
        packages.sort_by(|a, b| a.name.cmp(&b.name));
        let lines = packages.iter().map(|it| {
            assert_eq!((it.sha256, it.size), (Sha256Digest::of(&it.name), it.name.len() as u64));
            format!("{} {} {} bootstrap={}", it.name, it.version, it.path, it.bootstrap)
        });
        insta::assert_snapshot!(Vec::from_iter(lines).join("\n"), @r"
    apt 3.0 pool/main/apt_3.0_amd64.deb bootstrap=true
    base 1.0 pool/main/base_1.0_amd64.deb bootstrap=true
    libbase 1.0 pool/main/libbase_1.0_amd64.deb bootstrap=true
    libweb 2:1.4+dfsg-1~rc1 pool/main/libweb_1.4+dfsg-1~rc1_amd64.deb bootstrap=false
    web 1.0 pool/main/web_1.0_amd64.deb bootstrap=false
    ");
    }

    #[test]
    fn an_unknown_package_is_named_and_is_no_pattern() {
        let error = failure(KEY, INDEX, "w.b");
        assert!(error.contains("Unable to locate package w.b"), "{error}");
    }

    #[test]
    fn a_foreign_signature_or_a_changed_index_is_refused() {
        let error = failure(Release::of(Os::Debian13).keys, INDEX, "web");
        assert!(error.contains("is not signed"), "{error}");
        let error = failure(KEY, &INDEX.replace("Size: 3", "Size: 4"), "web");
        assert!(error.contains("Hash Sum mismatch"), "{error}");
    }
}
