//! An `[addons.NAME]` table of a cluster file.

pub mod template;

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Component, Path, PathBuf},
};

use schemars::JsonSchema;
use serde::Deserialize;

use crate::{Name, OciReference, secret::SecretTree};

/// A cause, and a hint that says how to fix it.
pub type Problem = (String, String);

#[derive(Debug, Clone, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct AddonSpec {
    /// A manifest, a folder of manifests, a chart folder or a chart's `.tgz`. With `git`, it is
    /// within the commit.
    path: Option<PathBuf>,
    /// An `https://`, `http://` or `oci://` chart repository.
    repo: Option<String>,
    /// A chart in `repo`.
    chart: Option<String>,
    /// The chart's exact version.
    version: Option<String>,
    /// A repository's address. It needs `git` on the host, and submodules are not fetched.
    git: Option<String>,
    /// All 40 digits.
    commit: Option<String>,
    /// Where a chart is installed, by default `default`. It is created if missing.
    pub namespace: Option<Name>,
    /// A chart's values. TOML has no null, so a default can be replaced but not removed.
    #[schemars(with = "BTreeMap<String, crate::Anything>")]
    pub values: toml::Table,
    /// More values, each given as `token` is. They are in no lock.
    pub secret_values: SecretTree,
    /// Labels that the cluster's `labels` must all match. Without it, the add-on is always
    /// installed.
    pub selector: BTreeMap<String, String>,
    /// Images that scanning cannot find, such as those an operator starts.
    pub images: BTreeSet<OciReference>,
    /// `true` for a CNI's chart: it installs before nodes are Ready.
    pub bootstrap: bool,
    /// Whether the release takes over objects that exist already. Only nodekiln's own charts do.
    #[serde(skip)]
    pub adopts: bool,
}

/// Where an add-on comes from.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Source<'a> {
    /// Relative to the cluster file.
    Local(&'a Path),
    Repository {
        url: &'a str,
        chart: &'a str,
        version: &'a str,
    },
    /// `path` is within the commit's tree, and empty for its root.
    Git {
        url: &'a str,
        commit: &'a str,
        path: &'a Path,
    },
}

impl AddonSpec {
    pub fn chart(
        repo: &str,
        chart: &str,
        version: &str,
        namespace: Name,
        values: toml::Table,
        bootstrap: bool,
    ) -> Self {
        Self {
            repo: Some(repo.to_owned()),
            chart: Some(chart.to_owned()),
            version: Some(version.to_owned()),
            namespace: Some(namespace),
            values,
            bootstrap,
            ..Self::default()
        }
    }

    /// The manifests in a folder of a git repository.
    pub fn from_git(url: &str, commit: &str, path: &str) -> Self {
        Self {
            git: Some(url.to_owned()),
            commit: Some(commit.to_owned()),
            path: Some(path.into()),
            ..Self::default()
        }
    }

    pub fn selects(&self, labels: &BTreeMap<String, String>) -> bool {
        self.selector.iter().all(|(key, value)| labels.get(key) == Some(value))
    }

    /// Contradictory or missing keys, and unknown variables.
    pub fn problems(&self) -> Vec<Problem> {
        let mut problems = self.source().err().unwrap_or_default();
        for text in self.value_strings() {
            problems.extend(template::pieces(text).err().filter(|it| !problems.contains(it)));
        }
        problems
    }

    /// Every string in `values`, at any depth.
    pub fn value_strings(&self) -> Vec<&str> {
        fn strings(value: &toml::Value) -> Vec<&str> {
            match value {
                toml::Value::String(text) => vec![text],
                toml::Value::Array(items) => items.iter().flat_map(strings).collect(),
                toml::Value::Table(table) => table.values().flat_map(strings).collect(),
                _ => Vec::new(),
            }
        }
        self.values.values().flat_map(strings).collect()
    }

    pub fn source(&self) -> Result<Source<'_>, Vec<Problem>> {
        let [repo, chart, version, git, commit] =
            [&self.repo, &self.chart, &self.version, &self.git, &self.commit]
                .map(|key| key.as_deref().map(str::trim));
        let path = self.path.as_deref();
        let given = [
            ("path", path.is_some()),
            ("repo", repo.is_some()),
            ("chart", chart.is_some()),
            ("version", version.is_some()),
            ("commit", commit.is_some()),
        ];
        let (main, needed, source): (_, &[_], _) = match (git, repo, path) {
            (Some(url), ..) => {
                let path = path.unwrap_or(Path::new(""));
                ("git", &["commit"], commit.map(|commit| Source::Git { url, commit, path }))
            }
            (_, Some(url), _) => {
                let source = |(chart, version)| Source::Repository { url, chart, version };
                ("repo", &["chart", "version"], chart.zip(version).map(source))
            }
            (.., Some(path)) => ("path", &[], Some(Source::Local(path))),
            _ => {
                let hint = "give `path`; or `repo`, `chart` and `version`; or `git` and `commit`";
                return Err(vec![("the add-on has no source".into(), hint.into())]);
            }
        };
        let mut problems = Vec::new();
        for (key, is_given) in given {
            let is_needed = needed.contains(&key);
            if is_needed && !is_given {
                problems.push((format!("`{main}` needs `{key}`"), format!("add `{key} = \"…\"`")));
            } else if is_given && !is_needed && key != main && (main, key) != ("git", "path") {
                let cause = format!("`{key}` does not go with `{main}`");
                problems.push((cause, "remove one of them: an add-on has one source".into()));
            }
        }
        problems.extend(source.iter().flat_map(Source::problems));
        source.filter(|_| problems.is_empty()).ok_or(problems)
    }
}

impl Source<'_> {
    fn problems(&self) -> Vec<Problem> {
        let mut problems = Vec::new();
        let mut require = |holds: bool, cause: &str, hint: &str| {
            problems.extend((!holds).then(|| (cause.to_owned(), hint.to_owned())));
        };
        match *self {
            Self::Local(path) => require(
                path != Path::new(""),
                "`path` is empty",
                "name a manifest, a folder or a chart, relative to the cluster file",
            ),
            Self::Repository { url, chart, version } => {
                require(
                    ["https://", "http://", "oci://"].iter().any(|start| url.starts_with(start)),
                    "`repo` is not the address of a chart repository",
                    "start it with https://, http:// or oci://",
                );
                require(
                    is_word(chart),
                    &format!("`{chart}` is not the name of a chart"),
                    "give the name alone, without the repository's",
                );
                let release = version.trim_start_matches('v').split(['-', '+']).next();
                let is_number = |part: &str| part.parse::<u64>().is_ok();
                require(
                    is_word(version) && release.is_some_and(|it| it.split('.').all(is_number)),
                    &format!("`{version}` is not one exact version"),
                    "write it in full, as in `1.16.5`",
                );
            }
            Self::Git { url, commit, path } => {
                require(
                    !url.is_empty(),
                    "`git` is empty",
                    "give the address that `git clone` takes",
                );
                require(
                    commit.len() == 40 && commit.chars().all(|c| c.is_ascii_hexdigit()),
                    &format!("`{commit}` is not a full commit hash"),
                    "give all 40 digits, which `git rev-parse` prints for a branch or tag",
                );
                require(
                    path.components()
                        .all(|it| matches!(it, Component::Normal(_) | Component::CurDir)),
                    &format!("`{}` leaves the git repository", path.display()),
                    "give `path` from the repository's root, without `..`",
                );
            }
        }
        problems
    }
}

fn is_word(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || "._+-".contains(c))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn causes(text: &str) -> Vec<String> {
        let spec: AddonSpec = toml::from_str(text).unwrap();
        spec.problems().into_iter().map(|(cause, _)| cause).collect()
    }

    #[test]
    fn each_kind_of_source_is_accepted() {
        let git = format!("git = 'a.git'\ncommit = '{}'\npath = './deploy'", "a".repeat(40));
        for text in ["path = 'a'", "repo = 'oci://a/b'\nchart = 'c'\nversion = 'v1.2.3-rc.1'", &git]
        {
            assert_eq!(causes(text), [""; 0], "{text}");
        }
    }

    #[test]
    fn every_problem_is_found() {
        assert_eq!(causes(""), ["the add-on has no source"]);
        assert_eq!(
            causes("repo = 'https://a'\npath = 'b'\nvalues.a = [{ b = '{{ cluster.podcidr }}' }]"),
            [
                "`path` does not go with `repo`",
                "`repo` needs `chart`",
                "`repo` needs `version`",
                "unknown variable `cluster.podcidr`"
            ]
        );
        assert_eq!(
            causes("git = 'a'\ncommit = 'main'\npath = '../b'"),
            ["`main` is not a full commit hash", "`../b` leaves the git repository"]
        );
        assert_eq!(
            causes("repo = 'a'\nchart = 'a/b'\nversion = '1.x'"),
            [
                "`repo` is not the address of a chart repository",
                "`a/b` is not the name of a chart",
                "`1.x` is not one exact version"
            ]
        );
    }

    #[test]
    fn a_selector_needs_all_its_labels() {
        let spec: AddonSpec = toml::from_str("selector = { a = '1', b = '2' }").unwrap();
        let selects = |labels| spec.selects(&toml::from_str(labels).unwrap());
        assert!(selects("a = '1'\nb = '2'\nc = '3'"));
        assert!(!selects("a = '1'") && !selects("a = '1'\nb = '3'"));
        assert!(AddonSpec::default().selects(&BTreeMap::new()));
    }
}
