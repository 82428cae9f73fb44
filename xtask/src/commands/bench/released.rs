//! A cold compile and the four scenarios, beside those of the first release.

use std::{
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};
use nodekiln_host::files;
use serde_json::Value;

use super::{Comparison, NEXT_PROFILE, PROFILE, Scratch};

const COMMIT: &str = "41b44fd";

/// Empty where the checkout's history does not reach that far.
pub(super) fn compare(scratch: &Scratch, checkout: &Path) -> Result<Vec<Comparison>> {
    let (archive, source) = (scratch.path("released.tar"), scratch.path("released"));
    let mut export = Command::new("git");
    export.arg("-C").arg(checkout).args(["archive", COMMIT, "--output"]).arg(&archive);
    if scratch.time(&mut export).is_err() {
        say!("not run: the comparison with {COMMIT}, which this checkout's history lacks");
        return Ok(Vec::new());
    }
    fs_err::create_dir(&source)?;
    scratch.time(Command::new("tar").arg("-xf").arg(archive).arg("-C").arg(&source))?;
    let [ours, theirs] = [measure(scratch, checkout)?, measure(scratch, &source)?];
    let rows = [("a cold compile", 1.15), ("the four scenarios", 0.6), ("upgrade alone", 0.5)];
    let row = |(index, (work, target)): (usize, _)| {
        let figures = [ours[index], theirs[index]];
        Comparison { work, beside: COMMIT, unit: "s", figures, target }
    };
    Ok(rows.into_iter().enumerate().map(row).collect())
}

/// The seconds of the compile, of the whole `e2e`, and of its `upgrade`.
fn measure(scratch: &Scratch, source: &Path) -> Result<[f64; 3]> {
    let (compile, program) = compile(scratch, source)?;
    let run = |line: &str| {
        scratch.time(Command::new(&program).args(line.split(' ')).env_remove("NODEKILN_CHECKOUT"))
    };
    scratch.forget_stages()?;
    files::remove_if_there(&scratch.path("evidence"))?;
    for profile in [PROFILE, NEXT_PROFILE] {
        run(&format!("build {profile}"))?;
    }
    let whole = run("e2e --strict --out evidence")?;
    let report: Value =
        serde_json::from_slice(&fs_err::read(scratch.path("evidence/report.json"))?)?;
    let upgrade = report["scenarios"].as_array().and_then(|all| {
        let steps = all.iter().find(|it| it["name"] == "upgrade")?["steps"].as_array()?;
        steps.iter().map(|step| step["seconds"].as_f64()).sum()
    });
    let figures = [compile, whole, upgrade.context("the report has no times of `upgrade`")?];
    say!("{}: {figures:.0?} s", source.display());
    Ok(figures)
}

/// With the crates downloaded, and an empty build folder.
fn compile(scratch: &Scratch, source: &Path) -> Result<(f64, PathBuf)> {
    let (target, program) = (scratch.path("target"), scratch.path("nodekiln"));
    let cargo = |words: &[&str]| {
        let mut cargo = Command::new("cargo");
        cargo.args(words).args(["--locked", "--quiet", "--manifest-path"]);
        scratch.time(cargo.arg(source.join("Cargo.toml")).env("CARGO_TARGET_DIR", &target))
    };
    cargo(&["fetch"])?;
    let seconds = cargo(&["build", "--package", "nodekiln"])?;
    fs_err::rename(target.join("debug/nodekiln"), &program)?;
    files::remove_if_there(&target)?;
    Ok((seconds, program))
}
