//! Locks a cluster's add-ons, and reads them back with their content.

mod carried;
mod chart;
mod cni;
mod folder;
mod git;
mod helm;
mod helm_ignore;
mod lock_file;
mod mirror;
mod payload;
mod repository;
mod scan;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use lock_file::{Finder, Origin, Pin, Pins};
use nodekiln_bootstrap::{
    Plan,
    addons::{Addon, Content, Context, Release},
    emit::Bundled,
    text::quote,
};
use nodekiln_host::{Progress, programs::HELM};
use nodekiln_images::{Listing, LockMode, Moves};
use nodekiln_profiles::{
    ClusterFile, FileError, Name, OciReference, Sha256Digest,
    addon::{
        AddonSpec, Source,
        template::{self, Piece, Variable},
    },
    read::{Kind, Text},
};
use nodekiln_store::{
    Owner, Store,
    export::{self, Exported, Subject},
};
use payload::Payload;

/// What [`lock`] did, or in a dry run would do.
#[derive(Default)]
pub struct Locking {
    addons: Vec<Addon>,
    pub moves: Moves,
    pub is_changed: bool,
}

/// The add-ons as the lock pins them. A stale lock is an error in either mode.
pub fn open(
    plan: &Plan,
    file: &ClusterFile,
    store: &Store,
    mode: LockMode,
    progress: &dyn Progress,
) -> Result<Vec<Addon>> {
    let context = plan.addon_context();
    let mut locker = Locker::new(&context, file, store, progress)?;
    let wanted = locker.wanted(plan, false)?;
    let mut addons = locker.open(&wanted, mode)?;
    plan.settle_addons(&mut addons).with_context(|| locker.cluster_file.display().to_string())?;
    Ok(addons)
}

/// Makes the lock hold exactly the plan's add-ons. Without `update`, only the stale ones move, and
/// our chart for the CNI keeps its version.
pub fn lock(
    plan: &Plan,
    file: &ClusterFile,
    store: &Store,
    update: bool,
    dry_run: bool,
    progress: &dyn Progress,
) -> Result<Locking> {
    let context = plan.addon_context();
    let mut locker = Locker::new(&context, file, store, progress)?;
    let wanted = locker.wanted(plan, update)?;
    let mut locking = locker.lock(&wanted, update, dry_run)?;
    plan.settle_addons(&mut locking.addons)
        .with_context(|| locker.cluster_file.display().to_string())?;
    Ok(locking)
}

/// Writes the add-ons' lock, with all their content that is not beside the cluster file.
pub fn export(
    plan: &Plan,
    file: &ClusterFile,
    store: &Store,
    mode: LockMode,
    progress: &dyn Progress,
    out: &Path,
) -> Result<Exported> {
    let context = plan.addon_context();
    let mut locker = Locker::new(&context, file, store, progress)?;
    let wanted = locker.wanted(plan, false)?;
    locker.open(&wanted, mode)?;
    let gather = || {
        let mut files = BTreeSet::new();
        for (name, pin) in locker.pins()?.unwrap_or_default() {
            let source = wanted.get(&name).map(source).transpose()?;
            if let Some(source) = source.filter(|it| !matches!(it, Source::Local(_))) {
                files.extend(carried::keep(
                    &locker.fetch(source, Some(pin.sha256))?,
                    &locker.store,
                )?);
            }
        }
        Ok(files)
    };
    let (name, lock) = (
        locker.lock_path.file_stem().unwrap_or_default().to_string_lossy(),
        Text::load_as(&locker.lock_path, Kind::Generated)?,
    );
    export::export((Subject::Addons, &name), lock.as_str(), gather, &locker.store, out, progress)
}

/// What Fleet is given of an add-on. No lock pins it, since Fleet reads none.
pub(crate) fn bundled(
    spec: &AddonSpec,
    file: &ClusterFile,
    store: &Store,
    progress: &dyn Progress,
) -> Result<Bundled> {
    let payload = match source(spec)? {
        Source::Repository { .. } => return Ok(Bundled::Remote),
        Source::Local(path) => Payload::load(&file.folder().join(path), &file.folder().join(path))?,
        Source::Git { url, commit, path } => {
            Payload::load(&git::fetch(url, commit, path, file.folder(), store, progress)?, path)?
        }
    };
    content(&payload, spec)?;
    Ok(match payload {
        Payload::Chart(chart) => Bundled::Chart(chart.files),
        Payload::Manifests { files, .. } => Bundled::Manifests(files),
    })
}

struct Locker<'a> {
    context: &'a Context,
    cluster_file: &'a Path,
    environment: Option<&'a str>,
    lock_path: PathBuf,
    /// It notes what the lock needs of it.
    store: Store,
    progress: &'a dyn Progress,
    helm: Option<PathBuf>,
}

impl<'a> Locker<'a> {
    fn new(
        context: &'a Context,
        file: &'a ClusterFile,
        store: &Store,
        progress: &'a dyn Progress,
    ) -> Result<Self> {
        let paths = file.path.as_deref().zip(file.companion("lock"));
        let (cluster_file, lock_path) = paths.context("the cluster file has no path")?;
        let store = store.clone();
        let (environment, helm) = (file.environment.as_deref(), HELM.locate().ok());
        Ok(Self { context, cluster_file, environment, lock_path, store, progress, helm })
    }

    /// What the lock is to hold. From here on, the store keeps what is fetched for it.
    fn wanted(&mut self, plan: &Plan, update: bool) -> Result<BTreeMap<Name, AddonSpec>> {
        let wanted = if update { plan.addons() } else { self.with_locked_cni(plan)? };
        if !wanted.is_empty() {
            let namesake = self.lock_path.with_extension("toml");
            ensure!(
                self.environment.is_none()
                    || Text::load(&namesake).ok().is_none_or(|it| ClusterFile::is_one(&it)),
                "{} would be the lock both of these add-ons and of the profile {}\n\
                 hint: rename that profile and its lock, or the environment",
                self.lock_path.display(),
                namesake.display(),
            );
            self.store = self.store.for_owner(Owner::lock(&self.lock_path), None, &wanted);
        }
        Ok(wanted)
    }

    fn open(&self, wanted: &BTreeMap<Name, AddonSpec>, mode: LockMode) -> Result<Vec<Addon>> {
        if wanted.is_empty() {
            return Ok(Vec::new());
        }
        let command = self.command()?;
        let Some(pins) = self.pins()? else {
            let file = self.cluster_file.display();
            ensure!(
                mode != LockMode::Locked,
                "{file} has no lock for its add-ons\nhint: run `{command}`"
            );
            return Ok(self.lock(wanted, false, false)?.addons);
        };
        let (mut addons, mut stale) = (Vec::new(), Vec::new());
        for (name, spec) in wanted {
            match self.reopen(name, spec, pins.get(name)).with_context(|| self.place(name))? {
                Ok(addon) => addons.push(addon),
                Err(reason) => stale.push(format!("add-on `{name}` {reason}")),
            }
        }
        if !stale.is_empty() {
            let cause = format!("the lock is stale: {}", stale.join("; "));
            let error = FileError::new(&self.lock_path.display().to_string(), cause);
            bail!(error.with_hint(format!("run `{command}`")));
        }
        Ok(addons)
    }

    fn lock(
        &self,
        wanted: &BTreeMap<Name, AddonSpec>,
        update: bool,
        dry_run: bool,
    ) -> Result<Locking> {
        if wanted.is_empty() && !self.lock_path.exists() {
            return Ok(Locking::default());
        }
        let old = self.pins();
        // An update also mends a lock that cannot be read.
        let old = if update { old.ok().flatten() } else { old? };
        let (mut addons, mut pins) = (Vec::new(), Pins::new());
        for (name, spec) in wanted {
            let kept = old.as_ref().filter(|_| !update).and_then(|old| old.get(name));
            let (addon, pin) = self.relock(name, spec, kept).with_context(|| self.place(name))?;
            addons.push(addon);
            pins.insert(name.clone(), pin);
        }
        let list = |pins: &Pins| {
            Listing::from_iter(pins.iter().map(|(name, pin)| (name.to_string(), pin.to_string())))
        };
        let moves = old.as_ref().map(|old| Moves::of("addons", [list(old), list(&pins)]));
        let is_changed = old.as_ref() != Some(&pins);
        if is_changed && !dry_run {
            lock_file::write(&self.lock_path, pins)?;
            self.progress.note(&format!("locked the add-ons in {}", self.lock_path.display()));
        }
        Ok(Locking { addons, moves: moves.unwrap_or_default(), is_changed })
    }

    /// `None` if there is no lock.
    fn pins(&self) -> Result<Option<Pins>> {
        lock_file::read(&self.lock_path, &self.command()?)
    }

    /// The add-on, or why the pin does not fit it.
    fn reopen(
        &self,
        name: &Name,
        spec: &AddonSpec,
        pin: Option<&Pin>,
    ) -> Result<Result<Addon, &'static str>> {
        let source = source(spec)?;
        let Some(pin) = pin else { return Ok(Err("is not in it")) };
        if pin.source != Origin::of(source) {
            return Ok(Err("has another source or version"));
        }
        if pin.settings != self.settings(spec)? {
            return Ok(Err("has other values, images or namespace"));
        }
        let payload = self.fetch(source, Some(pin.sha256))?;
        if payload.digest() != pin.sha256 {
            return Ok(Err("has files that changed"));
        }
        let content = content(&payload, spec)?;
        // The cluster's variables may be part of an image's name.
        if matches!(content, Content::Manifests(_))
            && self.images(name, spec, &payload, &content)?.0 != pin.images
        {
            return Ok(Err("uses other images"));
        }
        Ok(Ok(Addon { name: name.clone(), images: pin.images.clone(), content }))
    }

    fn relock(&self, name: &Name, spec: &AddonSpec, old: Option<&Pin>) -> Result<(Addon, Pin)> {
        if let (Ok(addon), Some(old)) = (self.reopen(name, spec, old)?, old) {
            return Ok((addon, old.clone()));
        }
        self.progress.activity(&format!("locking add-on {name}"));
        let source = source(spec)?;
        let origin = Origin::of(source);
        let payload =
            self.fetch(source, old.filter(|it| it.source == origin).map(|it| it.sha256))?;
        let content = content(&payload, spec)?;
        let (images, images_from) = self.images(name, spec, &payload, &content)?;
        if images_from == Finder::ChartScan {
            self.progress.note(&format!(
                "add-on `{name}`: without `helm` on PATH, its images are a guess from its values"
            ));
        }
        let addon = Addon { name: name.clone(), images: images.clone(), content };
        let (sha256, settings) = (payload.digest(), self.settings(spec)?);
        Ok((addon, Pin { source: origin, sha256, settings, images_from, images }))
    }

    /// Remote content must have the `pinned` digest. Local files are free to change.
    fn fetch(&self, source: Source, pinned: Option<Sha256Digest>) -> Result<Payload> {
        let base = self.cluster_file.parent().unwrap_or(Path::new(""));
        let (payload, what) = match source {
            Source::Local(path) => return Payload::load(&base.join(path), &base.join(path)),
            Source::Repository { url, chart, version } => {
                let file = match pinned.filter(|digest| self.store.has_file(*digest)) {
                    Some(digest) => self.store.file(digest),
                    None => repository::fetch(url, chart, version, &self.store, self.progress)?,
                };
                let what = format!("chart {chart} {version}");
                (Payload::packed_chart(&file, &what)?, what)
            }
            Source::Git { url, commit, path } => {
                let copy =
                    match pinned.and_then(|digest| carried::restore(digest, path, &self.store)) {
                        Some(copy) => copy,
                        None => git::fetch(url, commit, path, base, &self.store, self.progress)?,
                    };
                (Payload::load(&copy, path)?, format!("the content of commit {commit}"))
            }
        };
        if let Some(pinned) = pinned.filter(|pinned| *pinned != payload.digest()) {
            bail!(
                "{what} has SHA-256 {}, but the lock says {pinned}\n\
                 hint: if you trust the new content, run `{} --update`",
                payload.digest(),
                self.command()?
            );
        }
        Ok(payload)
    }

    fn images(
        &self,
        name: &Name,
        spec: &AddonSpec,
        payload: &Payload,
        content: &Content,
    ) -> Result<(BTreeSet<OciReference>, Finder)> {
        let (mut images, finder) = match (payload, content) {
            (Payload::Chart(chart), Content::Chart(release)) => {
                // A chart may insist on a value that is secret, and so has no part in the lock.
                let stand_in = |_: &_| Some("secret");
                let values = release.clone().with_secrets(spec, stand_in).values(self.context)?;
                if let Some(helm) = &self.helm {
                    let objects = helm::template(helm, name, release.namespace(), chart, &values)?;
                    (scan::objects(&objects)?, Finder::HelmTemplate)
                } else {
                    (scan::chart(&chart.files, &values)?, Finder::ChartScan)
                }
            }
            _ => {
                let mut images = BTreeSet::new();
                for file in payload.manifests() {
                    let objects = file.objects(self.context)?;
                    images.extend(scan::objects(&objects).with_context(|| file.file.clone())?);
                }
                (images, Finder::Manifests)
            }
        };
        images.extend(spec.images.iter().cloned());
        Ok((images, finder))
    }

    /// A digest of the keys that decide which images are used. It covers the labels that values
    /// refer to, but not the cluster's addresses, which may change without a new lock.
    fn settings(&self, spec: &AddonSpec) -> Result<Sha256Digest> {
        let pieces = spec.value_strings().into_iter().flat_map(template::pieces).flatten();
        let labels = pieces.filter_map(|piece| match piece {
            Piece::Variable(Variable::Label(key)) | Piece::Integer(Variable::Label(key)) => {
                Some((key, self.context.labels.get(key)))
            }
            _ => None,
        });
        let labels: BTreeMap<_, _> = labels.collect();
        let mut settings =
            serde_json::to_value((&spec.namespace, &spec.values, &spec.images, labels))?;
        settings.sort_all_objects();
        Ok(Sha256Digest::of(settings.to_string()))
    }

    fn command(&self) -> Result<String> {
        let environment = self.environment.map(quote).transpose()?;
        let flag = environment.map(|name| format!(" --env {name}")).unwrap_or_default();
        Ok(format!("nodekiln lock {}{flag}", quote(self.cluster_file.display())?))
    }

    fn place(&self, name: &Name) -> String {
        format!("{}: add-on `{name}`", self.cluster_file.display())
    }
}

fn source(spec: &AddonSpec) -> Result<Source<'_>> {
    spec.source().map_err(|problems| {
        let problems = problems.iter().map(|(cause, hint)| format!("{cause}\nhint: {hint}"));
        anyhow!(problems.collect::<Vec<_>>().join("\n"))
    })
}

fn content(payload: &Payload, spec: &AddonSpec) -> Result<Content> {
    Ok(match payload {
        Payload::Chart(chart) => Content::Chart(Release::new(&chart.archive, spec)?),
        Payload::Manifests { files, .. } => {
            ensure!(
                spec.values.is_empty()
                    && spec.secret_values.0.is_empty()
                    && spec.namespace.is_none(),
                "`values` and `namespace` are for charts, and its path holds manifests\n\
                 hint: remove them; a manifest names its own namespace and may use cluster variables"
            );
            Content::Manifests(files.clone())
        }
    })
}
