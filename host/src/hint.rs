//! The line of an error that says how to mend it.

use anyhow::anyhow;

/// Adds a hint, unless the error has one that is nearer to its cause.
pub fn with_hint(error: anyhow::Error, hint: &str) -> anyhow::Error {
    match format!("{error:#}") {
        text if text.contains("\nhint: ") => error,
        text => anyhow!("{text}\nhint: {hint}"),
    }
}
