//! Our own TOML files: those that ignore findings, and those that add rules.

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};

use crate::text::{Text, line_at};

/// The top of a settings file: the version of its format.
#[derive(serde::Deserialize)]
struct Versioned {
    version: Option<i64>,
}

/// Reads one of our own TOML files, all of which are at version 1. Returns its text as well.
pub(crate) fn read<T: serde::de::DeserializeOwned>(path: &Path) -> Result<(T, String)> {
    let file = path.display();
    let text = Text::open(path).with_context(|| file.to_string())?.content;
    let explain = |error: toml::de::Error| {
        let line = line_at(&text, error.span().unwrap_or_default().start);
        anyhow!("{file}:{line}: {}", error.message())
    };
    match toml::from_str::<Versioned>(&text).map_err(explain)?.version {
        Some(1) => Ok((toml::from_str(&text).map_err(explain)?, text)),
        Some(other) => bail!("{file}: this nodekiln reads `version = 1`, not {other}; update it"),
        None => bail!("{file}:1: the file must start with `version = 1`"),
    }
}
