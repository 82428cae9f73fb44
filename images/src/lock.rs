//! Finds, checks and writes a profile's lock.

pub(crate) mod conda;
mod hold;
pub(crate) mod kubernetes;
pub(crate) mod moves;
pub(crate) mod own;
pub(crate) mod resolve;
mod system;

use std::{collections::BTreeSet, path::PathBuf};

use anyhow::{Context, Result, bail, ensure};
use nodekiln_bootstrap::recipe::Versions;
use nodekiln_host::{Progress, files};
use nodekiln_profiles::{
    Profile, ProfileSource, Sha256Digest,
    lock::{Architecture, Edition, Lock, Package, PackageSet, Pins},
    read::Text,
};
use nodekiln_store::{Owner, Store, locks, mirrors::Mirrors};

use crate::{
    lock::{
        moves::Moves,
        resolve::{Pending, Request, Update},
    },
    os::{deb, repositories},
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
    let profile = load(source)?;
    crate::check_profile(&profile)?;
    let Some(text) = locks::read(source, store)? else {
        return match mode {
            LockMode::CreateMissing => {
                Ok(lock(source, store, &Update::Nothing, false, progress)?.locked)
            }
            LockMode::Locked => {
                bail!("{source} has no lock\nhint: run `nodekiln lock {}`", reference(source))
            }
        };
    };
    let pins = parse(&text, source)?;
    let differences = Request::of(&profile, edition(&profile, Some(&pins)))?.differences(&pins);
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

/// What [`lock`] has done, or would do.
#[derive(Debug)]
pub struct Relocked {
    pub locked: Locked,
    pub path: PathBuf,
    /// From the lock that there was. A first one has none.
    pub moves: Moves,
    /// Whether the file is written.
    pub is_changed: bool,
}

/// Brings the profile's lock up to date. A `dry_run` writes none.
pub fn lock(
    source: &ProfileSource,
    store: &Store,
    update: &Update,
    dry_run: bool,
    progress: &dyn Progress,
) -> Result<Relocked> {
    let profile = load(source)?;
    let mirrors = repositories::mirrors(&profile, store.settings())?;
    lock_from(&mirrors, (source, profile), store, update, dry_run, progress)
}

/// Resolves the profile afresh, in the edition of its lock, and writes no lock.
pub fn relock_scratch(
    source: &ProfileSource,
    store: &Store,
    progress: &dyn Progress,
) -> Result<Locked> {
    let profile = load(source)?;
    let own = locks::read(source, store)?.map(|text| parse(&text, source)).transpose()?;
    let edition = edition(&profile, own.as_ref());
    let mirrors = repositories::mirrors(&profile, store.settings())?;
    resolve(&mirrors, (source, profile), edition, None, &BTreeSet::new(), store, progress)
}

impl Locked {
    pub fn profile(&self) -> &Profile {
        &self.profile
    }

    pub fn versions(&self) -> Result<Versions> {
        let requirements = nodekiln_bootstrap::requirements(&self.profile)?;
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

    /// Fails if a package that nodekiln asks for has no pin, as after a bad merge.
    pub fn must_be_whole(&self) -> Result<()> {
        let (request, profile) = (Request::of(&self.profile, self.pins.edition)?, &self.reference);
        let lost = Vec::from_iter(request.lost(&self.pins)).join(", ");
        ensure!(
            lost.is_empty(),
            "the lock of {profile} has lost its pins of: {lost}\nhint: restore it, or run `nodekiln lock {profile}`"
        );
        Ok(())
    }

    pub fn pending(&self) -> Result<Pending> {
        Request::of(&self.profile, self.pins.edition)?.pending(&self.pins)
    }

    /// Says what [`Self::pending`] holds, if anything.
    pub fn reminder(&self) -> Result<Option<String>> {
        let (pending, profile) = (self.pending()?, &self.reference);
        Ok((!pending.is_empty()).then(|| {
            format!("the lock is from an earlier nodekiln, and `nodekiln lock {profile} --update` would {pending}")
        }))
    }

    pub fn lock_text(&self) -> &str {
        &self.text
    }

    /// `store`, recording that this lock needs what is used through it.
    pub(crate) fn in_store(&self, store: &Store) -> Store {
        let lock = Sha256Digest::of(&self.text);
        store.for_owner(Owner::of(&self.source), Some(lock), &self.profile)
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
    (source, profile): (&ProfileSource, Profile),
    store: &Store,
    update: &Update,
    dry_run: bool,
    progress: &dyn Progress,
) -> Result<Relocked> {
    let read = || {
        locks::read(source, store)?
            .map(|text| anyhow::Ok((parse(&text, source)?, text)))
            .transpose()
    };
    let (own, freed) = match update {
        Update::Nothing => (read()?, BTreeSet::new()),
        Update::Only(names) => (read()?, names.clone()),
        // These mend a lock that cannot be read.
        Update::Everything | Update::FromParent => (read().ok().flatten(), BTreeSet::new()),
    };
    let start = match (update, &own) {
        (Update::Everything, _) => None,
        (Update::FromParent, _) => {
            Some(inherited(source, store, progress)?.with_context(|| {
                format!("{source} extends no profile that has a lock\nhint: lock its parent first")
            })?)
        }
        (_, Some((pins, _))) => Some(pins.clone()),
        (_, None) => inherited(source, store, progress)?,
    };
    let (edition, freed) = scope(&profile, start.as_ref(), freed)?;
    let mut locked =
        resolve(mirrors, (source, profile), edition, start.as_ref(), &freed, store, progress)?;
    let path = locks::lock_path(source, store);
    let moves = own.as_ref().map(|(old, _)| Moves::between(old, &locked.pins)).unwrap_or_default();
    let kept = own.filter(|(old, _)| moves::is_same(old, &locked.pins));
    let is_changed = kept.is_none();
    if let Some((pins, text)) = kept {
        (locked.pins, locked.text) = (pins, text.as_str().to_owned());
    }
    if !dry_run && (is_changed || !path.exists()) {
        files::write(&path, &locked.text)?;
        progress.note(&format!("locked {source} in {}", path.display()));
    }
    Ok(Relocked { locked, path, moves, is_changed })
}

/// The pins of the nearest profile that `source` extends and that has a lock.
fn inherited(
    source: &ProfileSource,
    store: &Store,
    progress: &dyn Progress,
) -> Result<Option<Pins>> {
    for parent in source.ancestors()? {
        if let Some(text) = locks::read(&parent, store)? {
            progress.note(&format!("starting from the lock of {parent}"));
            return parse(&text, &parent).map(Some);
        }
    }
    Ok(None)
}

/// Fails also on what only locking and baking need.
fn load(source: &ProfileSource) -> Result<Profile> {
    let profile = source.load()?;
    profile.images.unread.first().cloned().map_or(Ok(profile), |error| Err(error.into()))
}

fn resolve(
    mirrors: &Mirrors,
    (source, profile): (&ProfileSource, Profile),
    edition: Edition,
    old: Option<&Pins>,
    freed: &BTreeSet<String>,
    store: &Store,
    progress: &dyn Progress,
) -> Result<Locked> {
    let request = Request::of(&profile, edition)?;
    let is_kept = |old| {
        freed.is_empty()
            && request.differences(old).is_empty()
            && request.lost(old).next().is_none()
    };
    if store.is_offline() && !old.is_some_and(is_kept) {
        bail!(
            "nodekiln is offline, and {source} needs a new lock\n\
             hint: run `nodekiln lock {}` where there is a network, and bring the lock here",
            reference(source)
        );
    }
    let pins = (request.resolve(old, freed, mirrors, store, progress))
        .with_context(|| format!("cannot lock {source}"))?;
    let text = Lock::new([(ARCHITECTURE, pins.clone())].into()).to_toml()?;
    Ok(Locked { profile, source: source.clone(), reference: reference(source), pins, text })
}

/// A lock keeps its edition for as long as it keeps its OS.
fn edition(profile: &Profile, old: Option<&Pins>) -> Edition {
    old.filter(|old| old.release == profile.os).map_or(Edition::NEWEST, |old| old.edition)
}

/// The edition to lock in, and the pins among `named` that are to move. Naming a package that the
/// newest edition adds takes that edition, and moves nothing for it.
fn scope(
    profile: &Profile,
    old: Option<&Pins>,
    named: BTreeSet<String>,
) -> Result<(Edition, BTreeSet<String>)> {
    let kept = edition(profile, old);
    let Some(old) = old.filter(|_| !named.is_empty()) else { return Ok((kept, named)) };
    let adds = Request::of(profile, kept)?.pending(old)?.adds;
    Ok((if named.is_disjoint(&adds) { kept } else { Edition::NEWEST }, &named - &adds))
}

fn reference(source: &ProfileSource) -> String {
    let name = source.to_string();
    shlex::try_quote(&name).map_or_else(|_| name.clone(), |quoted| quoted.into_owned())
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

#[cfg(test)]
mod tests;
