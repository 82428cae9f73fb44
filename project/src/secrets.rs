//! Custody of a cluster's secrets: in an age file beside its cluster file, or in the user's home.

use std::{
    fs::File,
    path::{Path, PathBuf},
    time::SystemTime,
};

use anyhow::{Context, Result, bail, ensure};
use nodekiln_bootstrap::Secrets;
use nodekiln_host::{Home, Settings, files};
use nodekiln_profiles::Name;
use serde::{Deserialize, Serialize};

use crate::{Project, encryption, record};

const FORMAT: u32 = 1;
const EXTENSION: &str = "secrets.age";

/// Keeps other runs on this machine from a cluster's record and secrets, until it is dropped.
pub struct SecretsLock {
    _file: File,
}

/// A cluster's generated secrets, as they are saved.
#[derive(Clone, Serialize, Deserialize)]
struct Saved {
    #[serde(flatten)]
    secrets: Secrets,
    /// In a home: the record that they were last used with.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    record: Option<PathBuf>,
    /// In an age file: whose they are, and who can open it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    cluster: Option<Name>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    recipients: Vec<String>,
}

pub(crate) struct Custody {
    saved: Saved,
    /// Where they were found. `None` for new ones.
    found: Option<PathBuf>,
}

/// The recipients that a new encryption gains and loses.
#[derive(Serialize)]
pub struct Rekeying {
    pub file: PathBuf,
    pub added: Vec<String>,
    pub removed: Vec<String>,
}

impl SecretsLock {
    pub fn take(home: &Home) -> Result<Self> {
        fs_err::create_dir_all(home.secrets())?;
        let file = fs_err::File::create(home.secrets().join(".lock"))?.into_file();
        file.lock().context("cannot lock the folder of secrets")?;
        Ok(Self { _file: file })
    }
}

impl Custody {
    pub(crate) fn secrets(&self) -> &Secrets {
        &self.saved.secrets
    }

    /// The secrets of the cluster that the record names, or new ones if it is a new cluster.
    pub(crate) fn open(project: &Project, home: &Home, settings: &Settings) -> Result<Self> {
        let (name, own, shared) = (&project.plan.name, project.record_path()?, age_file(project)?);
        if let Some(other) =
            project.record.as_ref().and_then(|it| it.cluster.as_ref()).filter(|it| it.name != *name)
        {
            bail!(
                "{} is the record of cluster `{}`, and not of `{name}`\n\
                 hint: a cluster keeps its name. For a new one, delete that file, and any {}",
                own.display(),
                other.name,
                shared.display(),
            );
        }
        if shared.exists() {
            let saved: Saved =
                files::from_json(&encryption::decrypt(&shared, settings)?, &shared, FORMAT)?;
            ensure!(
                saved.cluster.as_ref().is_none_or(|it| it == name)
                    && project.record.as_ref().is_none_or(|it| it.belongs_to(&saved.secrets)),
                "{} holds the secrets of another cluster, and nodes with them could not join `{name}`\n\
                 hint: restore that file and {} from one commit",
                shared.display(),
                own.display(),
            );
            return Ok(Self { saved, found: Some(shared) });
        }
        let mut namesakes = Vec::new();
        for path in files::list(&home.secrets())?.into_iter().filter(|path| is_named(path, name)) {
            namesakes.push(Self { saved: files::load_json(&path, FORMAT)?, found: Some(path) });
        }
        let Some(record) = &project.record else { return Self::unrecorded(project, namesakes) };
        let others = !namesakes.is_empty();
        namesakes.into_iter().find(|it| record.belongs_to(it.secrets())).with_context(|| {
            let place = match (project.file.spec.secrets.is_some(), &record.cluster) {
                (true, _) => shared,
                (_, Some(cluster)) if others => home.secrets().join(format!("{name}.{}.json", cluster.id)),
                _ => home.secrets().join(format!("{name}.json")),
            };
            format!(
                "cluster `{name}` exists, but its token and CA are not at {}, and nodes with {} could not join it\n\
                 hint: copy that file from the machine that made it, or delete {} to start a new cluster",
                place.display(),
                if others { "another cluster's secrets" } else { "new ones" },
                own.display(),
            )
        })
    }

    /// With no record, the cluster is new, unless something says that its record has gone astray.
    fn unrecorded(project: &Project, mut namesakes: Vec<Self>) -> Result<Self> {
        let (name, own) = (&project.plan.name, project.record_path()?);
        if let Some(other) = record::namesake(&own, name)? {
            bail!(
                "a cluster `{name}` already has the record {}\n\
                 hint: if its file was renamed, rename that to {}, and its lock and secrets likewise. \
                 Otherwise give this cluster another name",
                other.display(),
                own.display(),
            );
        }
        let here = settled(&own)?;
        if let Some(at) = namesakes.iter().position(|it| it.saved.record.as_ref() == Some(&here)) {
            return Ok(namesakes.swap_remove(at));
        }
        namesakes.retain(|it| it.saved.record.as_ref().is_none_or(|record| !record.exists()));
        match (namesakes.pop(), project.plan.founded) {
            (Some(only), true) if namesakes.is_empty() => Ok(only),
            (Some(Self { found, .. }), _) => bail!(
                "{} holds the secrets of a cluster `{name}`, whose record is not at {}\n\
                 hint: if this is that cluster, put its record there, or give --existing. If that one \
                 is no more, delete its secrets; otherwise give this one another name",
                found.unwrap_or_default().display(),
                own.display(),
            ),
            (None, true) => bail!(
                "cluster `{name}` is said to exist, but neither its record nor its token and CA are here\n\
                 hint: bring {} and the secrets from where it was made",
                own.display(),
            ),
            (None, false) => Ok(Self::replacing(None, Secrets::generate(SystemTime::now())?)),
        }
    }

    /// Takes other secrets, such as those of a backup, in place of any that `earlier` holds.
    pub(crate) fn replacing(earlier: Option<&Self>, secrets: Secrets) -> Self {
        let found = earlier.and_then(|it| it.found.clone());
        Self {
            saved: Saved { secrets, record: None, cluster: None, recipients: Vec::new() },
            found,
        }
    }

    /// Whether they are saved anywhere.
    pub(crate) fn is_found(&self) -> bool {
        self.found.is_some()
    }

    /// Saves them, unless they are where they belong. Returns what the user should know.
    pub(crate) fn keep(&self, project: &Project, home: &Home) -> Result<Option<String>> {
        let (shared, name) = (age_file(project)?, &project.plan.name);
        if self.found.as_ref() == Some(&shared) {
            // Those that replace others have no cluster's name yet.
            if self.saved.cluster.is_none() {
                return self.rekey(project).map(|_| None);
            }
            let is_current = self.saved.recipients == encryption::recipients(&project.file);
            return Ok((!is_current).then(|| {
                format!(
                    "{} is encrypted to others than `recipients`\nhint: run `nodekiln secrets rekey`",
                    shared.display()
                )
            }));
        }
        if project.file.spec.secrets.is_some() {
            self.rekey(project)?;
            return Ok(self.found.as_ref().map(|old| {
                let (old, shared) = (old.display(), shared.display());
                format!("the secrets are now in {shared}, and still in {old}\nhint: commit the first, and delete the second")
            }));
        }
        let record = Some(settled(&project.record_path()?)?);
        if self.saved.record != record {
            let [plain, apart] = [name.to_string(), format!("{name}.{}", self.secrets().id)]
                .map(|stem| home.secrets().join(format!("{stem}.json")));
            let path = self.found.clone().unwrap_or(if plain.exists() { apart } else { plain });
            files::save_json(&path, FORMAT, &Saved { record, ..self.saved.clone() })?;
        }
        Ok(None)
    }

    fn rekey(&self, project: &Project) -> Result<Rekeying> {
        let (file, old, new) =
            (age_file(project)?, &self.saved.recipients, encryption::recipients(&project.file));
        let cluster = Some(project.plan.name.clone());
        let saved = Saved { record: None, cluster, recipients: new.clone(), ..self.saved.clone() };
        files::write_durably(&file, &encryption::encrypt(&files::to_json(FORMAT, &saved)?, &new)?)?;
        let lacking = |these: &[String], those: &[String]| {
            these.iter().filter(|it| !those.contains(it)).cloned().collect()
        };
        Ok(Rekeying { file, added: lacking(&new, old), removed: lacking(old, &new) })
    }

    fn existing(project: &Project, home: &Home, settings: &Settings) -> Result<Self> {
        let custody = Self::open(project, home, settings)?;
        let name = &project.plan.name;
        ensure!(
            custody.found.is_some(),
            "cluster `{name}` has no secrets yet\nhint: `nodekiln cloud-init` makes them"
        );
        Ok(custody)
    }
}

impl Project {
    /// Those that payloads were emitted with.
    pub fn secrets(&self, home: &Home, settings: &Settings) -> Result<Secrets> {
        Ok(Custody::existing(self, home, settings)?.saved.secrets)
    }

    /// Encrypts the secrets to the recipients that the file now lists.
    pub fn rekey(&self, home: &Home, settings: &Settings) -> Result<Rekeying> {
        if self.file.spec.secrets.is_none() {
            let hint = "add `[secrets]` with the public keys as `recipients`";
            bail!(self.file.text.error("there is nobody to encrypt to").with_hint(hint));
        }
        Custody::existing(self, home, settings)?.rekey(self)
    }
}

fn age_file(project: &Project) -> Result<PathBuf> {
    project.file.companion(EXTENSION).context("the cluster file has no path")
}

/// `NAME.json`, or where that is another cluster's, `NAME.ID.json`.
fn is_named(path: &Path, name: &Name) -> bool {
    path.file_prefix() == Some(name.as_str().as_ref())
        && path.extension().is_some_and(|it| it == "json")
}

/// One spelling for a file that need not exist.
fn settled(path: &Path) -> Result<PathBuf> {
    let folder = fs_err::canonicalize(std::path::absolute(path)?.with_file_name(""))?;
    Ok(folder.join(path.file_name().unwrap_or_default()))
}
