//! Runs a host program for its output.

use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

/// Enough of a failed program's output to hold its error and what led to it.
const TAIL_LINES: usize = 20;

/// Standard output. An error carries the end of everything that the program said.
pub fn output(command: &mut Command) -> Result<String> {
    let program = command.get_program().display().to_string();
    let output =
        command.stdin(Stdio::null()).output().with_context(|| format!("cannot run {program}"))?;
    ensure!(
        output.status.success(),
        "{program} failed ({}):\n{}",
        output.status,
        tail(&[output.stdout, output.stderr].concat())
    );
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

/// The last lines of a log, indented for quoting in an error.
pub fn tail(log: &[u8]) -> String {
    let log = String::from_utf8_lossy(log);
    let lines: Vec<_> = log.lines().map(|line| format!("  {}", line.trim_end())).collect();
    lines[lines.len().saturating_sub(TAIL_LINES)..].join("\n")
}
