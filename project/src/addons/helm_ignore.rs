//! A chart's `.helmignore`: the files that stay out of its archive.

use std::path::Path;

use anyhow::{Result, bail};
use nodekiln_profiles::{FileError, read::Text};

pub(super) struct HelmIgnore(Vec<String>);

impl HelmIgnore {
    pub(super) fn of(chart: &Path) -> Result<Self> {
        let path = chart.join(".helmignore");
        Self::parse(&if path.exists() { Text::load(&path)? } else { Text::new("", "") })
    }

    fn parse(text: &Text) -> Result<Self> {
        // Helm always leaves out the hidden files among templates.
        let mut patterns = vec!["templates/.?*".to_owned()];
        for (line, number) in text.as_str().lines().map(str::trim).zip(1..) {
            if line.is_empty() || line.starts_with('#') {
                continue;
            }
            if line.starts_with('!') || line.contains("**") {
                let error = text.error(format!("`{line}`: `!` and `**` are not supported"));
                let hint = "rewrite the pattern, or give the output of `helm package` as `path`";
                bail!(FileError { line: Some(number), ..error }.with_hint(hint));
            }
            patterns.push(line.to_owned());
        }
        Ok(Self(patterns))
    }

    pub(super) fn skips(&self, path: &str, is_folder: bool) -> bool {
        self.0.iter().filter(|pattern| is_folder || !pattern.ends_with('/')).any(|pattern| {
            let pattern = pattern.trim_end_matches('/');
            let base = path.rsplit('/').next().unwrap_or(path);
            let subject = if pattern.contains('/') { path } else { base };
            matches(pattern.trim_start_matches('/').as_bytes(), subject.as_bytes())
        })
    }
}

/// Shell-style matching with `*`, `?` and `[…]`, none of which matches a slash.
fn matches(pattern: &[u8], text: &[u8]) -> bool {
    let class_end = pattern.iter().position(|byte| *byte == b']');
    match (pattern, text, class_end) {
        ([], ..) => text.is_empty(),
        ([b'*', rest @ ..], ..) => {
            matches(rest, text)
                || text.first().is_some_and(|first| *first != b'/' && matches(pattern, &text[1..]))
        }
        (_, [], _) => false,
        ([b'?', rest @ ..], [first, tail @ ..], _) => *first != b'/' && matches(rest, tail),
        ([b'[', ..], [first, tail @ ..], Some(end)) => {
            *first != b'/'
                && is_in_class(&pattern[1..end], *first)
                && matches(&pattern[end + 1..], tail)
        }
        ([b'\\', wanted, rest @ ..] | [wanted, rest @ ..], [first, tail @ ..], _) => {
            wanted == first && matches(rest, tail)
        }
    }
}

fn is_in_class(class: &[u8], byte: u8) -> bool {
    let (is_negated, class) = class.strip_prefix(b"^").map_or((false, class), |rest| (true, rest));
    let in_range = |range: &[u8]| range[1] == b'-' && (range[0]..=range[2]).contains(&byte);
    is_negated != (byte != b'-' && class.contains(&byte) || class.windows(3).any(in_range))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_match_as_in_helm() {
        let ignore =
            HelmIgnore::parse(&Text::new("i", "# c\n*.sw[n-p]\nci/\n/a?.md\nd/*.png\n")).unwrap();
        for skipped in ["x/y.swo", "ab.md", "d/e.png", "templates/.keep"] {
            assert!(ignore.skips(skipped, false), "{skipped}");
        }
        for kept in ["y.swq", "ci", "x/ab.md", "d/e/f.png", "templates/a.yaml"] {
            assert!(!ignore.skips(kept, false), "{kept}");
        }
        assert!(ignore.skips("x/ci", true));
        assert!(HelmIgnore::parse(&Text::new("i", "!a")).is_err());
    }
}
