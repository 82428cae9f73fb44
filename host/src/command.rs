//! Runs a host program for its output.

use std::{
    io::{self, IsTerminal, Read},
    process::{Command, Stdio},
    sync::mpsc,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use wait_timeout::ChildExt;

use crate::programs::program_of;

/// Enough of a failed program's output to hold its error and what led to it.
const TAIL_LINES: usize = 20;

const LARGEST_SECRET: u64 = 1 << 20;

/// Standard output. An error carries the end of everything that the program said.
pub fn output(command: &mut Command) -> Result<String> {
    let program = program_of(command).display().to_string();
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

/// Standard output, which no error repeats. What else the program says may be as secret, and goes
/// only to a terminal. An error's text follows the program's name.
pub fn secret_output(command: &mut Command, limit: Duration) -> Result<String> {
    let said = if io::stderr().is_terminal() { Stdio::inherit() } else { Stdio::null() };
    let child = command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(said).spawn();
    let (mut child, started) = (child.context("cannot be run")?, Instant::now());
    let mut stdout = child.stdout.take().context("has no output")?.take(LARGEST_SECRET + 1);
    let (sender, receiver) = mpsc::channel();
    thread::spawn(move || {
        let mut text = String::new();
        sender.send(stdout.read_to_string(&mut text).map(|_| text)).ok();
    });
    let text = receiver.recv_timeout(limit).ok();
    let status = child.wait_timeout(limit.saturating_sub(started.elapsed()))?;
    let Some((text, status)) = text.zip(status) else {
        child.kill().and_then(|()| child.wait())?;
        bail!("gave no answer in {} s", limit.as_secs_f64());
    };
    let text = text.map_err(|_| anyhow!("printed something other than text"))?;
    ensure!(text.len() as u64 <= LARGEST_SECRET, "printed more than 1 MiB");
    ensure!(status.success(), "failed ({status}); run it by hand to see why");
    Ok(text)
}

/// The last lines of a log, indented for quoting in an error.
pub fn tail(log: &[u8]) -> String {
    let log = String::from_utf8_lossy(log);
    let lines: Vec<_> = log.lines().map(|line| format!("  {}", line.trim_end())).collect();
    lines[lines.len().saturating_sub(TAIL_LINES)..].join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tied_program_fails_under_its_own_name() {
        let error = output(crate::programs::tied("sh").args(["-c", "echo no; false"])).unwrap_err();
        assert_eq!(error.to_string(), "sh failed (exit status: 1):\n  no");
    }

    #[test]
    fn a_secret_command_has_a_deadline_and_is_never_quoted() {
        let run = |script, limit| {
            secret_output(Command::new("sh").args(["-c", script]), Duration::from_millis(limit))
                .map_err(|error| format!("{error:#}"))
        };
        assert_eq!(run("echo s3cr3t", 600_000).unwrap(), "s3cr3t\n");
        assert_eq!(
            run("echo s3cr3t; exit 2", 600_000).unwrap_err(),
            "failed (exit status: 2); run it by hand to see why"
        );
        assert_eq!(run("exec sleep 600", 50).unwrap_err(), "gave no answer in 0.05 s");
        assert_eq!(run("exec yes", 600_000).unwrap_err(), "printed more than 1 MiB");
    }
}
