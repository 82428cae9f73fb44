//! Resolves packages with the tools tree's dnf, in the sandbox. `solve.py` is the other half.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
};

use anyhow::{Context, Result, bail};
use fs_err as fs;
use nodekiln_host::parallel;
use nodekiln_profiles::{
    Packages, Profile,
    lock::{Package, PackageSet, PackageVersion, Repository, SourcePackage},
};
use nodekiln_store::{Entry, Work, fetch};
use serde::Deserialize;
use serde_json::json;

use super::{
    Rpm,
    checksum::{Checksum, Pinner},
    repodata,
    sources::{self, Source},
};
use crate::{
    os::{
        Index, Lookup, Resolver, local_package, preference::Preference, repositories::Specs, tools,
    },
    sandbox::Sandbox,
};

const CONNECTIONS: usize = 4;

/// A dnf whose indexes are fetched. It keeps what it has parsed from one question to the next.
pub(super) struct Dnf<'a> {
    major: u32,
    sources: Vec<Source>,
    pinner: Pinner<'a>,
    sandbox: Sandbox,
    log: PathBuf,
    work: Work,
    preferences: Vec<Preference>,
    apart: Option<Package>,
    insisted: Packages,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Answer {
    Solved { minor: String, packages: Vec<Found> },
    Refused { cause: String, hint: String },
}

#[derive(Deserialize)]
struct Found {
    name: String,
    version: PackageVersion,
    built_from: SourcePackage,
    /// Or the name of a local file.
    location: String,
    size: u64,
    /// An index into the sources, and the digest that it gives. A local file has neither.
    served: Option<(usize, Checksum)>,
}

impl<'a> Dnf<'a> {
    pub(super) fn load(
        release: &Rpm,
        profile: &Profile,
        repositories: &Specs,
        tools: &PackageSet,
        lookup: &'a Lookup<'a>,
    ) -> Result<Self> {
        crate::check_sandbox()?;
        let tree = tools_tree(tools, &profile.name, lookup)?;
        lookup.progress.activity(&format!("resolving {} packages", profile.os));
        let work = lookup.store.work("dnf")?;
        fs::create_dir(work.out())?;
        let sandbox = Sandbox::new(&tree, &work)?;
        fs::write(sandbox.input("solve.py")?, include_str!("solve.py"))?;
        let key = sources::rocky_key(release, repositories);
        fs::write(sandbox.input("rocky.key")?, key.bytes())?;

        let sources = sources::sources(release, repositories);
        let numbered = Vec::from_iter(sources.iter().enumerate());
        parallel::map(&numbered, CONNECTIONS, |(number, source)| {
            repodata::download(source, &sandbox.input(&format!("sources/{number}"))?, lookup)
        })?;
        let log = lookup.store.log(&Entry::new("dnf", &profile.name)?);
        Ok(Self {
            major: release.major(),
            sources,
            pinner: Pinner::new(lookup),
            sandbox,
            log,
            work,
            preferences: Vec::new(),
            apart: None,
            insisted: Packages::default(),
        })
    }

    fn package(&self, found: Found, minor: &str) -> Result<Package> {
        let Found { name, version, built_from, location, size, served } = found;
        let Some((source, checksum)) = served else {
            return local_package(
                name,
                version,
                built_from,
                (&location, &self.sandbox.input(&format!("local/{location}"))?),
            );
        };
        let source = self.sources.get(source).context("dnf answered from an unknown source")?;
        let path = (source.lasting_path(minor, location.trim_start_matches("./")).parse())
            .with_context(|| format!("the index of `{}` misplaces {name}", source.repository))?;
        let repository = source.repository.clone();
        let sha256 = self.pinner.sha256(checksum, &repository, &path, size)?;
        Ok(Package {
            name,
            version,
            source: Some(built_from),
            repository,
            path,
            size,
            sha256,
            bootstrap: false,
        })
    }
}

impl Resolver for Dnf<'_> {
    fn resolve(&self, names: &BTreeSet<String>, held: &[&Package]) -> Result<Vec<Package>> {
        self.ask(names, held, false)
    }
}

impl Index for Dnf<'_> {
    fn steer(&mut self, preferences: Vec<Preference>, apart: Option<Package>) {
        (self.preferences, self.apart) = (preferences, apart);
    }

    fn insist(&mut self, packages: Packages) {
        self.insisted = packages;
    }

    fn newest(&self, name: &str) -> Result<Package> {
        self.ask(&[name.to_owned()].into(), &[], true)?
            .pop()
            .with_context(|| format!("dnf did not offer {name}"))
    }
}

impl Dnf<'_> {
    /// With `alone`, dependencies are left out.
    fn ask(
        &self,
        names: &BTreeSet<String>,
        held: &[&Package],
        alone: bool,
    ) -> Result<Vec<Package>> {
        let describe = |source: &Source| {
            let label = format!("{}/{}", source.repository, source.path(""));
            json!({"label": label.trim_end_matches('/'), "is_rocky": source.repository == Repository::Rocky})
        };
        for (name, path) in &self.insisted.files {
            fs::copy(path, self.sandbox.input(&format!("local/{name}"))?)?;
        }
        let exact = self
            .insisted
            .named
            .iter()
            .filter_map(|(name, version)| Some((name, version.as_ref()?)));
        let question = json!({
            "files": Vec::from_iter(self.insisted.files.keys()),
            "major": self.major.to_string(),
            "sources": Vec::from_iter(self.sources.iter().map(describe)),
            "names": names,
            "alone": alone,
            "preferences": Vec::from_iter(self.preferences.iter().map(|it| (it.packages, it.pattern()))),
            "apart": self.apart.as_ref().map(|it| (&it.name, &it.version)),
            "held": BTreeMap::from_iter(held.iter().map(|it| (&it.name, &it.version)).chain(exact)),
        });
        fs::write(self.sandbox.input("question.json")?, question.to_string())?;
        let script = "exec python3 /in/solve.py </in/question.json >/out/answer.json";
        self.sandbox.clone().run(script, &self.log).context("dnf failed")?;
        let answer = fs::read(self.work.out().join("answer.json"))?;
        match serde_json::from_slice(&answer).context("cannot read dnf's answer")? {
            Answer::Solved { minor, packages } => {
                packages.into_iter().map(|found| self.package(found, &minor)).collect()
            }
            Answer::Refused { cause, hint } => bail!("{cause}\nhint: {hint}"),
        }
    }
}

/// The same stage that a bake of this lock will use.
fn tools_tree(set: &PackageSet, profile: &str, lookup: &Lookup) -> Result<PathBuf> {
    let (entry, store) = (tools::entry_of(set)?, lookup.store);
    if let Some(folder) = store.find(&entry) {
        return Ok(folder);
    }
    fetch::fetch(&fetch::missing(&[set], store), profile, lookup.mirrors, store, lookup.progress)?;
    lookup.progress.activity("unpacking the tools");
    store.stage(&entry, |work| tools::unpack(set, store, work))
}
