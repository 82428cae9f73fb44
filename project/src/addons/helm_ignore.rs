//! A chart's `.helmignore`: the files that stay out of its archive.

use std::path::Path;

use anyhow::{Result, bail};
use glob::{MatchOptions, Pattern, PatternError};
use nodekiln_profiles::{FileError, read::Text};

pub(super) struct HelmIgnore(Vec<Rule>);

struct Rule {
    pattern: Pattern,
    /// Otherwise it is matched with the last part of a path.
    is_rooted: bool,
    is_for_folders: bool,
}

impl HelmIgnore {
    pub(super) fn of(chart: &Path) -> Result<Self> {
        let path = chart.join(".helmignore");
        Self::parse(&if path.exists() { Text::load(&path)? } else { Text::new("", "") })
    }

    fn parse(text: &Text) -> Result<Self> {
        // Helm always leaves out the hidden files among templates.
        let mut patterns = vec![Rule::new("templates/.?*")?];
        for (line, number) in text.as_str().lines().map(str::trim).zip(1..) {
            if line.is_empty() || line.starts_with('#') {
                continue;
            }
            let refuse = |cause: &str| {
                let hint = "rewrite the pattern, or give the output of `helm package` as `path`";
                FileError { line: Some(number), ..text.error(format!("`{line}`: {cause}")) }
                    .with_hint(hint)
            };
            if line.starts_with('!') || line.contains("**") {
                bail!(refuse("`!` and `**` are not supported"));
            }
            patterns.push(Rule::new(line).map_err(|error| refuse(error.msg))?);
        }
        Ok(Self(patterns))
    }

    pub(super) fn skips(&self, path: &str, is_folder: bool) -> bool {
        let options = MatchOptions { require_literal_separator: true, ..MatchOptions::new() };
        let base = path.rsplit('/').next().unwrap_or(path);
        self.0.iter().filter(|rule| is_folder || !rule.is_for_folders).any(|rule| {
            rule.pattern.matches_with(if rule.is_rooted { path } else { base }, options)
        })
    }
}

impl Rule {
    fn new(line: &str) -> Result<Self, PatternError> {
        let pattern = line.trim_end_matches('/');
        // Go negates with `^` and escapes with a backslash.
        let (mut letters, mut glob) = (pattern.trim_start_matches('/').chars(), String::new());
        while let Some(letter) = letters.next() {
            match letter {
                '\\' => glob += &Pattern::escape(&String::from_iter(letters.next())),
                '^' if glob.ends_with('[') => glob.push('!'),
                letter => glob.push(letter),
            }
        }
        Ok(Self {
            pattern: Pattern::new(&glob)?,
            is_rooted: pattern.contains('/'),
            is_for_folders: pattern != line,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_match_as_in_helm() {
        let ignore =
            HelmIgnore::parse(&Text::new("i", "# c\n*.sw[n-p]\nci/\n/a?.md\nd/*.png\n[^a]\\*\n"))
                .unwrap();
        for skipped in ["x/y.swo", "ab.md", "d/e.png", "templates/.keep", "b*"] {
            assert!(ignore.skips(skipped, false), "{skipped}");
        }
        for kept in ["y.swq", "ci", "x/ab.md", "d/e/f.png", "templates/a.yaml", "a*", "bc"] {
            assert!(!ignore.skips(kept, false), "{kept}");
        }
        assert!(ignore.skips("x/ci", true));
        assert!(HelmIgnore::parse(&Text::new("i", "!a")).is_err());
    }
}
