//! Finds, checks and writes a profile's lock.

use std::{
    collections::BTreeSet,
    fs::Permissions,
    io::Write,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use nodekiln_bootstrap::recipe::{self, Versions};
use nodekiln_profiles::{
    Profile, ProfileSource,
    lock::{Architecture, Lock, Package, PackageSet, Pins},
    read::Text,
};

use crate::{
    Progress, Store, deb,
    mirrors::Mirrors,
    resolve::{Request, Update},
};

const ARCHITECTURE: Architecture = Architecture::X86_64;

/// A profile together with a lock that is fresh for it.
#[derive(Debug, Clone)]
pub struct Locked {
    profile: Profile,
    source: ProfileSource,
    /// The profile as a command line names it.
    reference: String,
    pins: Pins,
    text: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum LockMode {
    /// Never write a lock.
    Locked,
    CreateMissing,
}

/// Reads the profile's lock. A stale one is an error in either mode.
pub fn open(
    source: &ProfileSource,
    store: &Store,
    mode: LockMode,
    progress: &dyn Progress,
) -> Result<Locked> {
    let profile = source.load()?;
    let request = Request::of(&profile)?;
    let Some(text) = read(source, store)? else {
        return match mode {
            LockMode::CreateMissing => Ok(lock(source, store, &Update::Nothing, progress)?.0),
            LockMode::Locked => {
                bail!("{source} has no lock\nhint: run `nodekiln lock {}`", reference(source))
            }
        };
    };
    let pins = parse(&text, source)?;
    let differences = request.differences(&pins);
    if !differences.is_empty() {
        let cause = format!("the lock is stale: {}", differences.join("; "));
        bail!(text.error(cause).with_hint(format!("run `nodekiln lock {}`", reference(source))));
    }
    Ok(Locked {
        profile,
        source: source.clone(),
        reference: reference(source),
        pins,
        text: text.as_str().to_owned(),
    })
}

/// Brings the profile's lock up to date and says where it is.
pub fn lock(
    source: &ProfileSource,
    store: &Store,
    update: &Update,
    progress: &dyn Progress,
) -> Result<(Locked, PathBuf)> {
    lock_from(&Mirrors::of(&source.load()?)?, source, store, update, progress)
}

/// Resolves the profile afresh, and writes no lock.
pub fn relock_scratch(
    source: &ProfileSource,
    store: &Store,
    progress: &dyn Progress,
) -> Result<Locked> {
    resolve(&Mirrors::of(&source.load()?)?, source, None, &BTreeSet::new(), store, progress)
}

impl Locked {
    pub fn profile(&self) -> &Profile {
        &self.profile
    }

    pub fn versions(&self) -> Result<Versions> {
        let requirements = recipe::requirements(&self.profile)?;
        let images = self.pins.images.iter().map(|(image, digest)| image.with_digest(*digest));
        let mut versions = Versions {
            release: self.pins.kubernetes.clone(),
            images: images.collect(),
            ..Versions::default()
        };
        for request in requirements.conda_packages {
            let version = &self.package(&self.pins.conda, request.name)?.version;
            versions.packages.insert(request.name.to_owned(), version.to_string());
        }
        for name in requirements.tool_packages {
            let version = &self.package(&self.pins.tools, name)?.version;
            versions.packages.insert(name.to_owned(), deb::upstream_version(version).to_owned());
        }
        Ok(versions)
    }

    pub fn lock_text(&self) -> &str {
        &self.text
    }

    pub(crate) fn pins(&self) -> &Pins {
        &self.pins
    }

    pub(crate) fn source(&self) -> &ProfileSource {
        &self.source
    }

    pub(crate) fn reference(&self) -> &str {
        &self.reference
    }

    pub(crate) fn package<'a>(&self, set: &'a PackageSet, name: &str) -> Result<&'a Package> {
        let profile = &self.reference;
        set.package(name).with_context(|| {
            format!(
                "the lock has no package `{name}`\nhint: run `nodekiln lock {profile} --update`"
            )
        })
    }
}

fn lock_from(
    mirrors: &Mirrors,
    source: &ProfileSource,
    store: &Store,
    update: &Update,
    progress: &dyn Progress,
) -> Result<(Locked, PathBuf)> {
    let (old_text, freed) = match update {
        Update::Nothing => (read(source, store)?, BTreeSet::new()),
        Update::Only(names) => (read(source, store)?, names.clone()),
        Update::Everything => (None, BTreeSet::new()),
    };
    let old = old_text.as_ref().map(|text| parse(text, source)).transpose()?;
    let mut locked = resolve(mirrors, source, old.as_ref(), &freed, store, progress)?;
    let path = lock_path(source, store);
    match old_text.filter(|_| path.exists() && old.as_ref() == Some(&locked.pins)) {
        Some(text) => locked.text = text.as_str().to_owned(),
        None => {
            write(&path, &locked.text)
                .with_context(|| format!("cannot write {}", path.display()))?;
            progress.note(&format!("locked {source} in {}", path.display()));
        }
    }
    Ok((locked, path))
}

fn resolve(
    mirrors: &Mirrors,
    source: &ProfileSource,
    old: Option<&Pins>,
    freed: &BTreeSet<String>,
    store: &Store,
    progress: &dyn Progress,
) -> Result<Locked> {
    let profile = source.load()?;
    if store.is_offline() && !old.is_some_and(|old| freed.is_empty() && is_fresh(&profile, old)) {
        bail!(
            "nodekiln is offline, and {source} needs a new lock\n\
             hint: run `nodekiln lock {}` where there is a network, and bring the lock here",
            reference(source)
        );
    }
    let pins = (Request::of(&profile)?.resolve(old, freed, mirrors, store, progress))
        .with_context(|| format!("cannot lock {source}"))?;
    let text = Lock::new([(ARCHITECTURE, pins.clone())].into()).to_toml()?;
    Ok(Locked { profile, source: source.clone(), reference: reference(source), pins, text })
}

fn is_fresh(profile: &Profile, pins: &Pins) -> bool {
    Request::of(profile).is_ok_and(|request| request.differences(pins).is_empty())
}

fn reference(source: &ProfileSource) -> String {
    let name = source.to_string();
    shlex::try_quote(&name).map_or_else(|_| name.clone(), |quoted| quoted.into_owned())
}

fn lock_path(source: &ProfileSource, store: &Store) -> PathBuf {
    match source {
        ProfileSource::Builtin(builtin) => store.builtin_lock(builtin.name),
        ProfileSource::File(path) => path.with_extension("lock"),
    }
}

/// A built-in profile's lock in the store wins over the embedded one.
pub(crate) fn read(source: &ProfileSource, store: &Store) -> Result<Option<Text>> {
    let path = lock_path(source, store);
    Ok(match source {
        _ if path.exists() => Some(Text::load(&path)?),
        ProfileSource::Builtin(builtin) => {
            builtin.lock.map(|text| Text::new(format!("{}.lock", builtin.name), text))
        }
        ProfileSource::File(_) => None,
    })
}

fn parse(text: &Text, source: &ProfileSource) -> Result<Pins> {
    let relock = format!("restore the lock, or run `nodekiln lock {} --update`", reference(source));
    let mut lock = Lock::parse(text).map_err(|error| match error.hint {
        Some(_) => error,
        None => error.with_hint(&relock),
    })?;
    let missing = || text.error(format!("nothing is locked for {ARCHITECTURE}")).with_hint(&relock);
    Ok(lock.arch.remove(&ARCHITECTURE).ok_or_else(missing)?)
}

pub(crate) fn write(path: &Path, text: &str) -> Result<()> {
    let mut file = (tempfile::Builder::new().permissions(Permissions::from_mode(0o666)))
        .tempfile_in(path.parent().unwrap_or(Path::new(".")))?;
    file.write_all(text.as_bytes())?;
    file.persist(path)?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use fs_err as fs;
    use nodekiln_profiles::Builtin;
    use tempfile::TempDir;

    use super::*;
    use crate::testing::{Mirror, Quiet, Reply, repodata_of, store};

    const BASE: &str = "debian13-kubeadm-1.31";

    /// A profile that adds `lines` to a built-in one, beside a copy of that one's lock.
    fn extend(folder: &TempDir, lines: &str) -> ProfileSource {
        let path = folder.path().join("edge.toml");
        fs::write(&path, format!("extends = '{BASE}'\n{lines}")).unwrap();
        fs::write(path.with_extension("lock"), base_lock()).unwrap();
        ProfileSource::File(path)
    }

    fn base_lock() -> &'static str {
        Builtin::named(BASE).unwrap().lock.unwrap()
    }

    #[test]
    fn builtin_locks_are_fresh_canonical_and_name_no_mirror() {
        let (_folder, store) = store();
        for builtin in Builtin::ALL.iter().filter(|builtin| builtin.lock.is_some()) {
            let locked =
                open(&ProfileSource::Builtin(builtin), &store, LockMode::Locked, &Quiet).unwrap();
            let recipe = recipe::recipe(locked.profile(), &locked.versions().unwrap()).unwrap();
            assert_eq!(
                recipe.kubernetes.minor,
                locked.profile().kubernetes.version.minor().unwrap()
            );
            let lock = Lock::new([(ARCHITECTURE, locked.pins.clone())].into());
            assert_eq!(lock.to_toml().unwrap(), locked.lock_text());
            assert!(!locked.lock_text().contains("://"));
        }
    }

    #[test]
    fn a_builtin_lock_in_the_store_wins() {
        let (_folder, store) = store();
        let text = format!("# Mine.\n{}", base_lock());
        fs::write(store.builtin_lock(BASE), &text).unwrap();
        let source = ProfileSource::Builtin(Builtin::named(BASE).unwrap());
        assert_eq!(open(&source, &store, LockMode::Locked, &Quiet).unwrap().lock_text(), text);
    }

    #[test]
    fn bad_locks_are_explained() {
        let (folder, store) = store();
        let lock = folder.path().join("edge.lock");
        let error = |lines, edit: &dyn Fn(), mode| {
            let source = extend(&folder, lines);
            edit();
            let error = open(&source, &store, mode, &Quiet).unwrap_err().to_string();
            error.replace(&format!("{}/", folder.path().display()), "")
        };
        let replace = |old, new| fs::write(&lock, base_lock().replacen(old, new, 1)).unwrap();
        let errors = [
            error("packages = ['jq']", &|| {}, LockMode::CreateMissing),
            error("", &|| replace("\"udev\",", "\"udev\", \"jq\","), LockMode::Locked),
            error("", &|| fs::remove_file(&lock).unwrap(), LockMode::Locked),
            error("", &|| replace("format = 1", "format = 2"), LockMode::Locked),
            error("", &|| replace("path = \"", "path = \"..\" # "), LockMode::Locked),
            error("", &|| replace("sha256 = \"", "sha256 = \"abc\" # "), LockMode::Locked),
        ];
        insta::assert_snapshot!(errors.join("\n"), @r"
        edge.lock: the lock is stale: the OS package `jq` is not locked
        hint: run `nodekiln lock edge.toml`
        edge.lock: the lock is stale: the OS package `jq` is no longer wanted
        hint: run `nodekiln lock edge.toml`
        edge.toml has no lock
        hint: run `nodekiln lock edge.toml`
        edge.lock:2: format 2 is unknown; the newest this nodekiln reads is 1
        hint: upgrade nodekiln
        edge.lock:20: `..` is not a path within a repository
        hint: restore the lock, or run `nodekiln lock edge.toml --update`
        edge.lock:22: `abc` is not a SHA-256 digest of 64 hexadecimal digits
        hint: restore the lock, or run `nodekiln lock edge.toml --update`
        ");
    }

    #[test]
    fn locking_moves_only_what_is_stale() {
        let ((folder, store), files) = (
            store(),
            [
                "coredns-1.8.4-0.tar.bz2",
                "kubernetes-client-1.33.2-0.conda",
                "kubernetes-node-1.33.2-0.conda",
                "kubernetes-server-1.33.2-0.conda",
            ],
        );
        let index = zstd::encode_all(repodata_of(&files).as_bytes(), 1).unwrap();
        let mirror = Mirror::serve([("linux-64/repodata.json.zst", vec![Reply::Body(index)])]);
        let lock = |lines| {
            lock_from(&mirror.mirrors(), &extend(&folder, lines), &store, &Update::Nothing, &Quiet)
        };

        let (fresh, path) = lock("").unwrap();
        assert_eq!(fs::read_to_string(&path).unwrap(), base_lock());
        assert_eq!(mirror.requests(), [""; 0]);

        let (moved, _) = lock("kubernetes.version = '1.33'").unwrap();
        assert_eq!(fs::read_to_string(&path).unwrap(), moved.lock_text());
        assert_eq!(moved.versions().unwrap().packages["kubernetes-node"], "1.33.2");
        assert_eq!((moved.pins.os, moved.pins.tools), (fresh.pins.os, fresh.pins.tools));

        lock("kubernetes.version = '1.34'").unwrap_err();
        assert_eq!(fs::read_to_string(&path).unwrap(), base_lock());
    }
}
