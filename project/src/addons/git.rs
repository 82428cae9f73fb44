//! Copies one path of a git commit into the store, through the `git` program.

use std::{
    ffi::OsString,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, ensure};
use fs_err as fs;
use nodekiln_host::{Progress, command};
use nodekiln_store::{Entry, Store, network, url::Url};

use super::{folder, mirror};

/// Set when we run inside a git hook, and then about the user's own repository.
const INHERITED: [&str; 4] =
    ["GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY", "GIT_COMMON_DIR", "GIT_PREFIX"];

const SETTINGS: [&str; 5] = [
    "core.autocrlf=false",
    "core.hooksPath=/dev/null",
    "gc.auto=0",
    // A server that is silent for a minute has dropped the connection.
    "http.lowSpeedLimit=1",
    "http.lowSpeedTime=60",
];

/// The copy. An address that is a relative path starts at `base`.
pub(super) fn fetch(
    url: &str,
    commit: &str,
    path: &Path,
    base: &Path,
    store: &Store,
    progress: &dyn Progress,
) -> Result<PathBuf> {
    let entry = Entry::new(nodekiln_store::cache::GIT_STAGE, &(commit, path))?;
    let stage = store.stage(&entry, |work| {
        progress.activity(&format!("fetching commit {commit:.12}"));
        let tree = work.path().join("tree");
        let local = fs::canonicalize(base.join(url)).ok();
        let url = match local.as_deref().and_then(Path::to_str) {
            Some(local) => local.to_owned(),
            None => mirror::of(url, store.settings())?,
        };
        if local.is_none() && !url.starts_with("file://") {
            store.require_network(format_args!("commit {commit} of {}", Url::new(&url)))?;
        }
        let authorities = network::ca_bundle(store.settings(), work.path())?;
        let mut variables = network::proxy_variables(store.settings());
        variables.extend(authorities.map(|file| ("GIT_SSL_CAINFO", file.into())));
        check_out(&url, commit, &tree, &variables)?;
        ensure!(
            tree.join(path).exists(),
            "commit {commit} has no `{}`\nhint: give `path` from the repository's root",
            path.display()
        );
        copy(&tree, path, &work.out().join("content"))
    })?;
    Ok(stage.join("content"))
}

fn check_out(url: &str, commit: &str, tree: &Path, variables: &[(&str, OsString)]) -> Result<()> {
    fs::create_dir(tree)?;
    let git = |arguments: &[&str]| {
        let mut git = nodekiln_host::programs::tied("git");
        git.current_dir(tree).env("GIT_DIR", tree.join(".git")).env("GIT_WORK_TREE", tree);
        git.env("GIT_TERMINAL_PROMPT", "0").envs(variables.iter().cloned());
        for name in INHERITED {
            git.env_remove(name);
        }
        command::output(git.args(SETTINGS.iter().flat_map(|it| ["-c", it])).args(arguments))
    };
    git(&["init", "--quiet"]).map_err(|error| anyhow!("{error:#}\nhint: install git"))?;
    let shown = Url::new(url).to_string();
    // Some servers give out a commit only as part of a branch or tag.
    git(&["fetch", "--quiet", "--depth=1", "--", url, commit])
        .or_else(|_| git(&["fetch", "--quiet", "--tags", "--", url, "+refs/heads/*:refs/remotes/source/*"]))
        .map_err(|error| {
            let error = format!("{error:#}").replace(url.trim_end_matches('/'), &shown);
            anyhow!("cannot fetch {shown}: {error}\nhint: check that `git clone` takes it without a prompt")
        })?;
    git(&["cat-file", "-e", &format!("{commit}^{{commit}}")])
        .map_err(|_| anyhow!("{shown} has no commit {commit}\nhint: check that it was pushed"))?;
    git(&["checkout", "--quiet", "--detach", commit]).map(drop)
}

/// Links become the files that they point at, which must be in the commit too.
fn copy(tree: &Path, path: &Path, to: &Path) -> Result<()> {
    let is_ours = |path: &Path| {
        let real = fs::canonicalize(path);
        real.is_ok_and(|real| real.starts_with(tree) && !real.starts_with(tree.join(".git")))
    };
    let from = tree.join(path);
    let outside = |link: &Path| {
        let link = link.strip_prefix(tree).unwrap_or(link).display();
        format!("`{link}` is a link to something outside the commit")
    };
    ensure!(is_ours(&from), outside(&from));
    if !from.is_dir() {
        return Ok(fs::copy(from, to).map(drop)?);
    }
    let stray = std::cell::OnceCell::new();
    let files = folder::list(&from, |name, _| {
        let path = from.join(name);
        let is_stray = !is_ours(&path);
        if is_stray {
            stray.get_or_init(|| path);
        }
        is_stray
    })?;
    stray.get().map_or(Ok(()), |link| Err(anyhow!(outside(link))))?;
    fs::create_dir(to)?;
    for (name, file) in files {
        let target = to.join(name);
        fs::create_dir_all(target.parent().context("a file has no folder")?)?;
        fs::copy(file, target)?;
    }
    Ok(())
}
