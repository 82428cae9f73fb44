//! Works out what locks and clusters still need of the store, and has the rest deleted.

use std::{collections::BTreeSet, path::PathBuf};

use anyhow::{Context, Result, ensure};
use fs_err as fs;
use nodekiln_profiles::{
    Builtin, ProfileSource, Sha256Digest,
    read::{Kind, Text},
};
use serde::Serialize;

use crate::{Owner, Store, registry, store::Sweep};

#[derive(Debug, Serialize)]
pub struct Collection {
    /// The profiles and locks whose needs were kept.
    pub roots: BTreeSet<String>,
    #[serde(flatten)]
    pub sweep: Sweep,
}

/// `forget` names roots to let go of. `held` lists the files that clusters use.
pub fn collect_garbage(
    store: &Store,
    forget: &[String],
    dry_run: bool,
    held: impl FnOnce() -> Result<Vec<PathBuf>>,
) -> Result<Collection> {
    let (mut roots, mut dead) = (BTreeSet::new(), Vec::new());
    let sweep = store.sweep(dry_run, || {
        let held = held()?.into_iter().map(|path| path.canonicalize().unwrap_or(path));
        let mut needed: BTreeSet<_> = held.filter_map(|path| store.entry_at(&path)).collect();
        let records = store.records()?;
        let owners = records.iter().map(|(_, record)| &record.owner);
        for word in forget {
            ensure!(
                owners.clone().any(|owner| is_named(owner, word)),
                "the store keeps nothing for `{word}`\nhint: `nodekiln gc --dry-run` lists its roots"
            );
        }
        for (path, record) in records {
            let record = Some(record).filter(|it| !forget.iter().any(|word| is_named(&it.owner, word)));
            let lock = record.as_ref().map(|it| lock_of(&it.owner, store)).transpose()?.flatten();
            let Some((record, lock)) = record.zip(lock) else {
                dead.push(path);
                continue;
            };
            if record.lock.is_none_or(|used| used == Sha256Digest::of(lock.as_str())) {
                needed.extend(record.stages().cloned());
            }
            let pinned = digests_in(lock.as_str()).flat_map(|it| registry::reachable(it, store));
            needed.extend(pinned.map(|digest| digest.to_string()));
            roots.insert(record.owner.to_string());
        }
        Ok(needed)
    })?;
    if !dry_run {
        dead.iter().try_for_each(fs::remove_file)?;
    }
    Ok(Collection { roots, sweep })
}

fn is_named(owner: &Owner, word: &str) -> bool {
    let name = owner.to_string();
    name == word || Owner::lock(word.as_ref()).is_ok_and(|file| file.to_string() == name)
}

/// The owner's lock as it is now. `None` once that or the owner is gone.
fn lock_of(owner: &Owner, store: &Store) -> Result<Option<Text>> {
    let read = || match owner {
        Owner::Builtin(name) => Builtin::named(name).map_or(Ok(None), |builtin| {
            crate::locks::read(&ProfileSource::Builtin(builtin), store)
        }),
        Owner::Profile(path) | Owner::Lock(path) if !path.try_exists()? => Ok(None),
        Owner::Profile(path) => crate::locks::read(&ProfileSource::File(path.clone()), store),
        Owner::Lock(path) => Ok(Some(Text::load_as(path, Kind::Generated)?)),
    };
    read().with_context(|| {
        format!(
            "cannot tell what {owner} needs (`gc --forget` lets go of it), so nothing was deleted"
        )
    })
}

/// The text is searched rather than parsed, so that a lock of another kind or format, or one in
/// the middle of a merge, keeps its downloads too.
fn digests_in(lock: &str) -> impl Iterator<Item = Sha256Digest> {
    lock.split(|c: char| !c.is_ascii_hexdigit()).filter_map(|word| word.parse().ok())
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use tempfile::TempDir;

    use super::*;
    use crate::Entry;

    struct Project(TempDir);

    impl Project {
        fn new(pinned: &str) -> Self {
            let project = Self(TempDir::new().unwrap());
            fs::write(project.path("edge.toml"), "").unwrap();
            project.pin(pinned);
            project
        }

        fn path(&self, name: &str) -> PathBuf {
            self.0.path().join(name)
        }

        fn pin(&self, bytes: &str) {
            let line = format!("sha256 = \"{}\"\n", Sha256Digest::of(bytes));
            fs::write(self.path("edge.lock"), line).unwrap();
        }

        fn store(&self) -> Store {
            Store::open(self.path("store")).unwrap()
        }

        /// Uses `stages` for the profile, which says `request`.
        fn build(&self, request: &str, stages: &[&str]) {
            let owner = Owner::of(&ProfileSource::File(self.path("edge.toml")));
            let lock = Sha256Digest::of(fs::read(self.path("edge.lock")).unwrap());
            let store = self.store().for_owner(owner, Some(lock), &request);
            stages.iter().for_each(|kind| drop(stage(&store, kind)));
        }

        /// The kinds of the stages that are left.
        fn collect(&self, held: &[&Path]) -> BTreeSet<String> {
            let held = || Ok(held.iter().map(PathBuf::from).collect());
            collect_garbage(&self.store(), &[], false, held).unwrap();
            let names = fs::read_dir(self.path("store/v1/stages")).unwrap();
            let names = names.map(|entry| entry.unwrap().file_name().display().to_string());
            names.map(|name| name.split('-').next().unwrap().to_owned()).collect()
        }
    }

    fn stage(store: &Store, kind: &str) -> PathBuf {
        let entry = Entry::new(kind, &1).unwrap();
        store.stage(&entry, |work| Ok(fs::write(work.out().join("file"), kind)?)).unwrap()
    }

    fn download(store: &Store, bytes: &str) -> PathBuf {
        store.add_file(Sha256Digest::of(bytes), |path| Ok(fs::write(path, bytes)?)).unwrap()
    }

    fn kinds<const N: usize>(kinds: [&str; N]) -> BTreeSet<String> {
        kinds.map(str::to_owned).into()
    }

    #[test]
    fn a_profile_keeps_its_stages_until_a_change_makes_others() {
        let project = Project::new("package");
        project.build("first", &["os", "qcow2"]);
        project.build("first", &["qcow2"]);
        project.build("first", &["raw"]);
        project.build("a change of no consequence", &["qcow2"]);
        assert_eq!(project.collect(&[]), kinds(["os", "qcow2", "raw"]));
        project.build("second", &["os", "other"]);
        assert_eq!(project.collect(&[]), kinds(["os", "other"]));
        fs::remove_file(project.path("edge.toml")).unwrap();
        assert_eq!(project.collect(&[]), kinds([]));
        assert_eq!(project.store().records().unwrap().len(), 0);
    }

    #[test]
    fn a_lock_keeps_the_downloads_that_it_pins_now() {
        let project = Project::new("old");
        project.build("", &["disk"]);
        let [old, new] = ["old", "new"].map(|bytes| download(&project.store(), bytes));
        project.pin("new");
        assert_eq!(project.collect(&[]), kinds([]));
        assert_eq!((old.exists(), new.exists()), (false, true));
    }

    #[test]
    fn a_damaged_root_stops_the_collection_until_it_is_written_again() {
        let project = Project::new("pinned");
        project.build("", &["disk"]);
        let file = download(&project.store(), "pinned");
        fs::write(&project.store().records().unwrap()[0].0, "{").unwrap();
        let error = collect_garbage(&project.store(), &[], false, || Ok(Vec::new())).unwrap_err();
        assert!(error.to_string().contains("is damaged, so nothing was deleted") && file.exists());
        project.build("", &["disk"]);
        assert_eq!((project.collect(&[]), file.exists()), (kinds(["disk"]), true));
    }

    #[test]
    fn clusters_and_running_builds_keep_what_they_use() {
        let project = Project::new("package");
        let disk = stage(&project.store(), "booted").join("file");
        stage(&project.store(), "stray");
        let running = project.store();
        let file = download(&running, "in use");
        let entry = Entry::new("baking", &1).unwrap();
        let baked = running.stage(&entry, |work| {
            assert_eq!(project.collect(&[&disk]), kinds(["booted"]));
            Ok(fs::copy(&file, work.out().join("file")).map(drop)?)
        });
        baked.unwrap();
        assert_eq!(project.collect(&[]), kinds(["baking"]));
        drop(running);
        assert_eq!(project.collect(&[]), kinds([]));
        assert!(!file.exists());
    }
}
