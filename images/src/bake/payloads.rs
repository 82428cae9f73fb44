//! Has the image's own cloud-init judge the payloads that it will be given.

use std::{fs::OpenOptions, io::Write, os::unix::fs::OpenOptionsExt};

use anyhow::{Context, Result};
use nodekiln_bootstrap::payload::Payload;
use nodekiln_profiles::Name;

use super::{Kiln, os, script, tools};

const SCRIPT: &str = include_str!("payloads.sh");

pub(super) fn check(kiln: &Kiln, payloads: &[(Name, Payload)]) -> Result<()> {
    let (tools, system) = (tools::bake(kiln)?, os::bake(kiln)?);
    kiln.progress.activity("checking the payloads");
    let work = kiln.store.work("payloads")?;
    fs_err::create_dir(work.out())?;
    let sandbox = system.sandbox(&tools, &work)?;
    for (node, payload) in payloads {
        for (name, text) in payload.files() {
            let path = sandbox.input(&format!("payloads/{node}/{name}"))?;
            OpenOptions::new()
                .write(true)
                .create_new(true)
                .mode(0o600)
                .open(path)?
                .write_all(text.as_bytes())?;
        }
    }
    let log = kiln.store.log(&super::entry("payloads", os::entry(kiln)?)?);
    sandbox.run(&script(&[SCRIPT]), &log).context("cloud-init does not accept the payloads")?;
    kiln.progress
        .note(&format!("cloud-init's schema accepts the payloads of {} nodes", payloads.len()));
    Ok(())
}
