//! Asking a component's binary what it accepts.
//!
//! Every question leads with `--help` or `--version`, so the component never starts.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result};

use super::{Component, Setting, is_name};
use crate::Minor;

pub(crate) struct Binary {
    path: PathBuf,
    pub(crate) release: Minor,
    /// What its help lists. It also accepts hidden flags, and gates that are on for good.
    pub(super) listed: BTreeSet<Setting>,
}

impl Binary {
    pub(crate) fn open(folder: &Path, component: Component) -> Result<Self> {
        let path = std::path::absolute(folder.join(component.name()))?;
        let version = run(&path, &["--version"])?;
        let release = version.lines().find_map(|it| it.strip_prefix("Kubernetes ")?.parse().ok());
        let release = release.with_context(|| format!("{} prints no version", path.display()))?;
        let listed = run(&path, &["--help"])?.lines().flat_map(listed_on).collect();
        Ok(Self { path, release, listed })
    }

    pub(crate) fn refuses(&self, setting: &Setting) -> Result<bool> {
        if self.listed.contains(setting) {
            return Ok(false);
        }
        Ok(match setting {
            Setting::Flag(name) => {
                run(&self.path, &["--help", &format!("--{name}")])?.contains("unknown flag: --")
            }
            Setting::Gate(name, value) => {
                let answer =
                    run(&self.path, &["--version", &format!("--feature-gates={name}={value}")])?;
                answer.contains("unrecognized feature gate")
                    || answer.contains("feature is locked to")
            }
            Setting::AdmissionPlugin(_) => true,
        })
    }
}

/// The settings that one line of help offers.
fn listed_on(line: &str) -> Vec<Setting> {
    let line = line.trim_start();
    if let Some((gate, _)) = line.split_once("=true|false (") {
        return ["true", "false"].iter().filter_map(|value| Setting::gate(gate, value)).collect();
    }
    // A flag may follow its one-letter form, as in `-v, --v Level`.
    let flag = line.split_whitespace().take(2).take_while(|word| word.starts_with('-')).last();
    let flag = flag.and_then(|word| word.strip_prefix("--")).filter(|name| is_name(name));
    let plugins = line.split_once("Comma-delimited list of admission plugins: ");
    let plugins = plugins.and_then(|(_, list)| list.split('.').next()).unwrap_or_default();
    let plugins = plugins.split(", ").filter(|name| is_name(name));
    let plugins = plugins.map(|name| Setting::AdmissionPlugin(name.to_owned()));
    flag.map(|name| Setting::Flag(name.to_owned())).into_iter().chain(plugins).collect()
}

/// All that the program prints. A refusal is an answer, so its exit status is of no interest.
fn run(program: &Path, arguments: &[&str]) -> Result<String> {
    let output = Command::new(program).args(arguments).stdin(Stdio::null()).output();
    let output = output.with_context(|| format!("cannot run {}", program.display()))?;
    Ok(String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned())
}
