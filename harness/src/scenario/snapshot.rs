//! Compares live state with insta's `.snap` files. insta's own macros would need a checkout.

use std::path::{Path, PathBuf};

use anyhow::Result;
use nodekiln_profiles::{Distribution, Name, read::Text};
use similar::TextDiff;

use crate::{
    files::{self, remove_if_there},
    report::Failure,
};

pub struct Snapshots {
    /// Holds `<distribution>/<name>.snap`.
    pub folder: PathBuf,
    /// By the same relative paths. One is used where `folder` has no such file.
    pub embedded: &'static [(&'static str, &'static str)],
    /// Accepts what the cluster shows.
    pub update: bool,
}

#[derive(Debug, thiserror::Error)]
#[error(
    "snapshot {name} {problem}\n{diff}hint: if this is right, accept it with --update-snapshots"
)]
pub(super) struct Mismatch {
    name: Name,
    problem: &'static str,
    diff: String,
    saved: PathBuf,
}

impl Snapshots {
    /// A [`Mismatch`] is saved in `evidence`, and beside the old snapshot for `cargo insta review`.
    pub(super) fn compare(
        &self,
        distribution: Distribution,
        name: &Name,
        actual: &str,
        evidence: &Path,
    ) -> Result<()> {
        let path = self.path(distribution, name);
        let pending = path.with_extension("snap.new");
        let expected = self.expected(distribution, name)?;
        if expected.as_deref() == Some(&tidy(actual)) {
            return remove_if_there(&pending);
        }
        if self.folder.is_dir() {
            files::write(&pending, file_text(name, actual))?;
        }
        let problem = if expected.is_some() { "differs" } else { "does not exist yet" };
        let diff = TextDiff::from_lines(expected.unwrap_or_default(), tidy(actual));
        let diff = diff.unified_diff().header("expected", "live").to_string();
        let saved = evidence.join(format!("{name}.diff"));
        files::write(&saved, &diff)?;
        Err(Mismatch { name: name.clone(), problem, diff, saved }.into())
    }

    pub(super) fn accept(
        &self,
        distribution: Distribution,
        name: &Name,
        actual: &str,
    ) -> Result<String> {
        let path = self.path(distribution, name);
        remove_if_there(&path.with_extension("snap.new"))?;
        if self.expected(distribution, name)? == Some(tidy(actual)) {
            return Ok("matches".to_owned());
        }
        files::write(&path, file_text(name, actual))?;
        Ok(format!("written to {}", path.display()))
    }

    fn expected(&self, distribution: Distribution, name: &Name) -> Result<Option<String>> {
        let path = self.path(distribution, name);
        let text = if path.exists() {
            Text::load(&path)?
        } else {
            match self.embedded.iter().find(|(relative, _)| path.ends_with(relative)) {
                Some((relative, text)) => Text::new(*relative, text),
                None => return Ok(None),
            }
        };
        let text = tidy(text.as_str());
        let body = text.strip_prefix("---\n").and_then(|rest| rest.split_once("\n---\n"));
        Ok(Some(body.map_or(text.as_str(), |(_, body)| body).to_owned()))
    }

    fn path(&self, distribution: Distribution, name: &Name) -> PathBuf {
        self.folder.join(distribution.to_string()).join(format!("{name}.snap"))
    }
}

impl From<Mismatch> for Failure {
    fn from(mismatch: Mismatch) -> Self {
        let cause = mismatch.to_string();
        Self { cause, log: Some(mismatch.saved), ..Self::default() }
    }
}

fn file_text(name: &Name, body: &str) -> String {
    format!("---\nsource: nodekiln e2e\nexpression: {name}\n---\n{}", tidy(body))
}

/// Space at the ends of lines and of the text is not compared.
fn tidy(text: &str) -> String {
    text.trim_end().lines().flat_map(|line| [line.trim_end(), "\n"]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const KUBEADM: Distribution = Distribution::Kubeadm;

    #[test]
    fn a_mismatch_shows_a_diff_until_it_is_accepted() {
        let folder = tempfile::tempdir().unwrap();
        let embedded =
            &[("kubeadm/deploy.snap", "\u{feff}---\r\nsource: x\r\n---\r\na: 1  \r\nb: 2\r\n\r\n")];
        let snapshots = Snapshots { folder: folder.path().into(), embedded, update: false };
        let name = "deploy".parse().unwrap();
        let compare = |live| snapshots.compare(KUBEADM, &name, live, folder.path());
        compare("a: 1\nb: 2\n").unwrap();

        insta::assert_snapshot!(compare("a: 1\nb: 3\n").unwrap_err(), @r"
        snapshot deploy differs
        --- expected
        +++ live
        @@ -1,2 +1,2 @@
         a: 1
        -b: 2
        +b: 3
        hint: if this is right, accept it with --update-snapshots
        ");
        let pending = folder.path().join("kubeadm/deploy.snap.new");
        let as_insta_reads_it = insta::Snapshot::from_file(&pending).unwrap();
        assert_eq!(as_insta_reads_it.as_text().unwrap().to_string(), "a: 1\nb: 3");

        snapshots.accept(KUBEADM, &name, "a: 1\nb: 3\n").unwrap();
        compare("a: 1\nb: 3\n").unwrap();
        assert!(!pending.exists());
    }

    #[test]
    fn a_missing_snapshot_is_a_failure() {
        let folder = tempfile::tempdir().unwrap();
        let snapshots = Snapshots { folder: folder.path().into(), embedded: &[], update: false };
        let error = snapshots.compare(KUBEADM, &"x".parse().unwrap(), "a: 1", folder.path());
        assert!(error.unwrap_err().to_string().starts_with("snapshot x does not exist yet"));
    }
}
