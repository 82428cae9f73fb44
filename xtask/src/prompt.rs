//! Questions to the person at the terminal.

use std::io::{IsTerminal, Write};

use anyhow::Result;

pub(crate) fn can_ask() -> bool {
    std::io::stdin().is_terminal() && !crate::settings().in_ci()
}

/// The answer is no wherever nobody can be asked.
pub(crate) fn confirm(question: &str) -> Result<bool> {
    if !can_ask() {
        return Ok(false);
    }
    let mut answer = String::new();
    crate::progress::suspend(|| {
        write!(std::io::stderr(), "{question} [y/N] ")?;
        std::io::stdin().read_line(&mut answer)
    })?;
    Ok(matches!(answer.trim().to_lowercase().as_str(), "y" | "yes"))
}
