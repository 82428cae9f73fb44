//! `test`: every check that a change must pass.

use std::{
    path::Path,
    process::{Command, ExitCode},
};

use anyhow::{Context, Result};
use nodekiln_host::programs::{HostNeed, ISO_WRITER};

use crate::{host_packages, inputs::LockArgs};

const MICROMAMBA: HostNeed = HostNeed::new("micromamba", ["micromamba"; 2], "fetches API servers");

/// Templates for `format!`, and the initramfs' script, which BusyBox runs.
const NOT_BASH: &str = "':!*/files/*' ':!*/proxmox.sh' ':!*/vendor-data.sh' ':!*/init.sh'";

#[derive(clap::Args)]
#[command(after_help = "Example: cargo xtask test --quick")]
pub(crate) struct Args {
    /// Leave out the checks that download files or boot VMs
    #[arg(long)]
    quick: bool,
    #[command(flatten)]
    lock: LockArgs,
}

pub(crate) fn run(args: Args) -> Result<ExitCode> {
    let root = super::checkout()
        .context("`test` needs the source\nhint: run `cargo xtask test` in a checkout")?;
    let git = HostNeed::new("git", ["git"; 2], "makes test repositories");
    let openssl = HostNeed::new("openssl", ["openssl"; 2], "checks certificates");
    let shellcheck = HostNeed::new("shellcheck", ["shellcheck", "ShellCheck"], "lints scripts");
    args.lock.ensure_installed(
        &[
            host_packages::for_e2e(nodekiln_harness::DriverKind::Qemu),
            vec![git, openssl, shellcheck, ISO_WRITER],
        ]
        .concat(),
    )?;
    let mut checks = vec![
        "cargo fmt --all --check".to_owned(),
        "grep -rl '^#!.* bash$' .ci ci | xargs shellcheck".to_owned(),
        // These are parts of longer scripts, which set their variables and stop at any error.
        format!(
            "git ls-files '*.sh' {NOT_BASH} | xargs shellcheck -s bash -S warning -e SC2034,SC2154,SC2164"
        ),
        "cargo clippy --workspace --all-targets -- -D warnings".to_owned(),
        "cargo test --workspace --no-fail-fast".to_owned(),
    ];
    if !args.quick && !args.lock.is_offline() {
        let locked = if args.lock.locked { " --locked" } else { "" };
        checks.push("ci/payloads".to_owned());
        if MICROMAMBA.is_installed() {
            checks.extend(["ci/apicheck 1.31", "ci/secrets"].map(str::to_owned));
        } else {
            say!(
                "not run: ci/apicheck and ci/secrets, which take real servers from conda-forge through micromamba"
            );
        }
        checks.push(format!("cargo xtask e2e deploy stopped-kubelet first-boot{locked}"));
    }

    // All run, so that one pass shows everything that needs mending.
    let mut failed = Vec::new();
    for check in &checks {
        say!("\n==> {check}");
        if !passes(check, &root)? {
            failed.push(check);
        }
    }
    failed.iter().for_each(|check| say!("FAILED: {check}"));
    say!("\n{} of {} checks passed", checks.len() - failed.len(), checks.len());
    Ok(super::exit_code(failed.is_empty()))
}

fn passes(check: &str, root: &Path) -> Result<bool> {
    let mut shell = Command::new("sh");
    shell.args(["-c", check]).current_dir(root);
    // `cargo run` set these for this program. Build scripts watch them, and would all run again.
    for name in
        ["CARGO_PKG_", "CARGO_MANIFEST_"].into_iter().flat_map(|it| crate::settings().family(it))
    {
        shell.env_remove(name);
    }
    Ok(shell.status().with_context(|| format!("cannot run `{check}`"))?.success())
}
