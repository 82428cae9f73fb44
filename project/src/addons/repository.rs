//! Downloads a chart from a Helm repository.

#[cfg(test)]
mod tests;

use std::{
    collections::BTreeMap,
    fmt::Display,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use fs_err as fs;
use nodekiln_bootstrap::addons::read_yaml;
use nodekiln_host::{MIB, Progress, with_hint};
use nodekiln_profiles::{OciReference, Sha256Digest, read::closest};
use nodekiln_store::{
    Store,
    digest::sha256_of_file,
    http::{Client, Download},
    registry,
    url::Url,
};
use serde::Deserialize;

use super::mirror;

/// Several times the largest public index.
const LARGEST_FILE: u64 = 256 * MIB;
const VERSIONS_SHOWN: usize = 5;

#[derive(Deserialize)]
struct Index {
    entries: BTreeMap<String, Vec<Release>>,
}

#[derive(Deserialize)]
struct Release {
    version: String,
    #[serde(default)]
    urls: Vec<String>,
    digest: Option<String>,
}

/// The chart's `.tgz` file in the store, checked against the digest that the repository lists.
pub(super) fn fetch(
    repository: &str,
    chart: &str,
    version: &str,
    store: &Store,
    progress: &dyn Progress,
) -> Result<PathBuf> {
    store.require_network(format_args!("chart {chart} {version}"))?;
    progress.activity(&format!("downloading chart {chart} {version}"));
    if let Some(root) = repository.strip_prefix("oci://") {
        ensure!(
            !root.contains('@'),
            "an oci:// `repo` takes no password\nhint: give it in NODEKILN_REGISTRY_MIRRORS"
        );
        let name = format!("{}/{chart}:{version}", root.trim_end_matches('/'));
        return registry::pull_chart(&reference(&name)?, store, progress);
    }
    let root = Url::new(&mirror::of(repository, store.settings())?);
    let work = store.work(&format!("charts-{}", Sha256Digest::of(root.to_string())))?;
    let (client, file, index_url) =
        (Client::new(store.settings()).reporting_to(progress), work.out(), root.join("index.yaml"));
    download(&client, &index_url, &file)?;
    let index = read_yaml::<Index>(&index_url.to_string(), &fs::read_to_string(&file)?)
        .map_err(|error| error.with_hint("check that `repo` is what `helm repo add` takes"))?;
    let index = index.first().with_context(|| format!("{index_url} is empty"))?;
    let release = index.find(chart, version)?;
    let url = release.urls.first().with_context(|| format!("{index_url} has no address for it"))?;
    if let Some(link) = url.strip_prefix("oci://") {
        let reference = release.in_registry(link).map_err(|error| {
            let error = error.context(format!("{index_url} has a faulty address for it"));
            with_hint(error, "set `repo` to the chart's own oci:// repository")
        })?;
        let file = registry::pull_chart(&reference, store, progress)?;
        release.check(&reference, sha256_of_file(&file)?)?;
        return Ok(file);
    }
    let url = locate(&root, &mirror::of(url, store.settings())?)?;
    let found = download(&client, &url, &file)?;
    release.check(&url, found)?;
    store.add_file(found, |path| Ok(fs::rename(&file, path)?))
}

impl Release {
    /// `link` is what follows `oci://`. Without a tag or a digest, it stands for this version.
    fn in_registry(&self, link: &str) -> Result<OciReference> {
        let link = link.trim_end_matches('/');
        let is_whole = link.rsplit('/').next().is_some_and(|name| name.contains(':'));
        reference(&if is_whole { link.to_owned() } else { format!("{link}:{}", self.version) })
    }

    /// The digest in an index is that of the `.tgz` file, wherever that is kept.
    fn check(&self, source: &dyn Display, found: Sha256Digest) -> Result<()> {
        if let Some(listed) = self.digest.as_deref().filter(|digest| !digest.is_empty()) {
            ensure!(
                listed.trim_start_matches("sha256:").eq_ignore_ascii_case(&found.to_string()),
                "{source} has SHA-256 {found}, but the repository's index says {listed}\n\
                 hint: try again, or set `repo` to another mirror"
            );
        }
        Ok(())
    }
}

/// A tag cannot hold `+`, so Helm writes `_`.
fn reference(text: &str) -> Result<OciReference> {
    Ok(text.replace('+', "_").parse()?)
}

impl Index {
    fn find(&self, chart: &str, version: &str) -> Result<&Release> {
        let releases = self.entries.get(chart).with_context(|| {
            let hint = closest(chart, self.entries.keys().map(String::as_str))
                .map_or("check `repo` and `chart`".into(), |known| {
                    format!("did you mean `{known}`?")
                });
            format!("the repository has no chart `{chart}`\nhint: {hint}")
        })?;
        let is_wanted =
            |it: &&Release| it.version.trim_start_matches('v') == version.trim_start_matches('v');
        releases.iter().find(is_wanted).with_context(|| {
            let some: Vec<_> =
                releases.iter().take(VERSIONS_SHOWN).map(|it| it.version.as_str()).collect();
            format!("chart `{chart}` has no version {version}\nhint: it has {}", some.join(", "))
        })
    }
}

/// An index gives full addresses or relative ones. The repository's password goes only to itself.
fn locate(root: &Url, link: &str) -> Result<Url> {
    let link = link.strip_prefix(&format!("{root}/")).unwrap_or(link);
    root.follow(link).with_context(|| format!("the index of {root} has a faulty address"))
}

fn download(client: &Client, url: &Url, path: &Path) -> Result<Sha256Digest> {
    let download = (client.download(url, path, LARGEST_FILE, |_| {}))
        .map_err(|error| with_hint(error, "try again, or set `repo` to a mirror"))?;
    match download {
        Download::Saved { size, sha256 } if size <= LARGEST_FILE => Ok(sha256),
        Download::Saved { .. } => bail!("{url} is larger than {} MiB", LARGEST_FILE / MIB),
        Download::Absent => {
            bail!("{url} does not exist\nhint: check that `repo` is what `helm repo add` takes")
        }
    }
}
