//! Finds the Debian mirrors that the host's apt uses.

use anyhow::Result;
use fs_err as fs;
use nodekiln_profiles::lock::Repository;

use crate::{command, host::APT_GET, mirrors::Mirrors, url::Url};

/// Empty unless the host is Debian or built on its archive.
pub(crate) fn host_mirrors() -> Result<Mirrors> {
    let Ok(mut apt) = APT_GET.command() else { return Ok(Mirrors::default()) };
    apt.args(["indextargets", "--no-release-info", "--format", "$(RELEASE) $(REPO_URI)"]);
    Ok(from_targets(&command::output(apt.args(["Identifier: Packages", "Component: main"]))?))
}

/// Other vendors name their suites and folders after Debian's too, so a source counts only if its
/// folder has Debian's name, and those that also carry Debian's `-updates` suite come first.
fn from_targets(targets: &str) -> Mirrors {
    let sources: Vec<(&str, Url)> = (targets.lines().filter_map(|line| line.split_once(' ')))
        .filter_map(|(suite, uri)| Some((suite, http_root(uri)?)))
        .collect();
    let find = |folder: &str, suite_suffix: &str| {
        let mut sources = sources.iter().filter(|(suite, _)| suite.ends_with(suite_suffix));
        sources.find(|(_, url)| url.to_string().ends_with(folder)).map(|(_, url)| url.clone())
    };
    let security = find("/debian-security", "-security");
    let main = find("/debian", "-updates").or_else(|| security.as_ref().and(find("/debian", "")));
    let found = [(Repository::Debian, main), (Repository::DebianSecurity, security)];
    Mirrors(found.into_iter().filter_map(|(repository, url)| Some((repository, url?))).collect())
}

/// Debian's cloud images keep their mirrors in a list that the source points to.
fn http_root(uri: &str) -> Option<Url> {
    let Some(list) = uri.strip_prefix("mirror+file:") else {
        return Some(Url::new(uri)).filter(Url::is_http);
    };
    let list = fs::read_to_string(list.trim_end_matches('/')).ok()?;
    list.lines().filter_map(|line| line.split_whitespace().next()).map(Url::new).find(Url::is_http)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn found(targets: &str) -> Vec<String> {
        from_targets(targets).0.values().map(Url::to_string).collect()
    }

    #[test]
    fn debian_is_told_from_other_vendors() {
        let debian = "trixie http://vendor.test/debian/\n\
                  trixie-security http://security.test/debian-security/\n\
                  trixie http://main.test/debian/\n\
                  trixie-updates http://main.test/debian/\n";
        assert_eq!(
            found(debian),
            ["http://main.test/debian", "http://security.test/debian-security"]
        );
        let ubuntu = "noble-updates http://main.test/ubuntu/\nstable http://vendor.test/debian/\n";
        assert_eq!(found(ubuntu), [""; 0]);
    }

    #[test]
    fn a_mirror_list_gives_its_first_address() {
        let list = tempfile::NamedTempFile::new().unwrap();
        fs::write(list.path(), "# nearest first\nhttp://near.test/debian\tpriority:1\n").unwrap();
        let targets = format!("trixie-updates mirror+file:{}/", list.path().display());
        assert_eq!(found(&targets), ["http://near.test/debian"]);
    }
}
