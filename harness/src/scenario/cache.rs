//! The checkpoints that scenarios start from, kept from one run to the next.

use std::{
    ops::Deref,
    path::{Path, PathBuf},
};

use anyhow::Result;
use jiff::{SignedDuration, Timestamp};
use nodekiln_host::{Home, files};
use nodekiln_profiles::Sha256Digest;
use nodekiln_store::cache::{self, Lease};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{Runner, Scenario, steps::Memory};
use crate::{Checkpoint, LocalCluster, cache_limit, qemu};

const FORMAT: u32 = 1;
const NOTE: &str = "scenario.json";

/// Guests wake at the time they were saved, but this host checks their certificates by its own
/// clock, and those last a year.
const LIFETIME: SignedDuration = SignedDuration::from_hours(180 * 24);

#[derive(Serialize, Deserialize)]
struct Note {
    fingerprint: Sha256Digest,
    memory: Memory,
}

/// A checkpoint that the cache's size limit cannot drop while this value lives.
pub(super) struct LeasedCheckpoint {
    checkpoint: Checkpoint,
    _lease: Lease,
}

impl Deref for LeasedCheckpoint {
    type Target = Checkpoint;

    fn deref(&self) -> &Checkpoint {
        &self.checkpoint
    }
}

/// Each cached checkpoint's folder, with the bytes that it holds.
pub fn cached_checkpoints(home: &Home) -> Result<Vec<(PathBuf, u64)>> {
    let size = |folder: PathBuf| {
        let files = files::list(&folder)?;
        Ok((folder, files.iter().filter_map(|file| file.metadata().ok()).map(|it| it.len()).sum()))
    };
    files::list(&home.checkpoints())?.into_iter().map(size).collect()
}

/// The cluster as `scenario` leaves it, if one that is still good was saved.
pub(super) fn find(run: &Runner, scenario: &Scenario) -> Option<(LeasedCheckpoint, Memory)> {
    let checkpoint = place(run, scenario).ok()?;
    let note: Note = files::load_json(&checkpoint.path.join(NOTE), FORMAT).ok()?;
    let is_fresh = Timestamp::now().duration_since(checkpoint.taken().ok()?) < LIFETIME;
    let fits =
        checkpoint.fingerprint(&run.blueprint, run.driver.accelerator()?).ok()? == note.fingerprint;
    (is_fresh && fits).then(|| {
        cache::mark_used(&checkpoint.path);
        (checkpoint, note.memory)
    })
}

pub(super) async fn save(
    run: &Runner,
    scenario: &Scenario,
    cluster: &LocalCluster,
    memory: Memory,
) -> Result<()> {
    let checkpoint = place(run, scenario)?;
    let drafts = cache_limit::lease_drafts(&run.home)?;
    cluster.checkpoint(&checkpoint).await?;
    drop(drafts);
    let fingerprint = checkpoint.fingerprint(&run.blueprint, cluster.site().accelerator()?)?;
    files::save_json(&checkpoint.path.join(NOTE), FORMAT, &Note { fingerprint, memory })?;
    if let Some(line) = cache_limit::trim_cache(&run.home, &run.settings) {
        run.progress.note(&line);
    }
    Ok(())
}

fn place(run: &Runner, scenario: &Scenario) -> Result<LeasedCheckpoint> {
    let mut steps = Vec::from_iter(scenario.all_steps().cloned());
    let mut read = Vec::new();
    for path in steps.iter_mut().flat_map(|step| step.paths()) {
        stamp(path, &mut read)?;
    }
    let (file, images) = (&run.blueprint.file, &run.blueprint.images);
    let inputs = json!({
        "nodekiln": env!("CARGO_PKG_VERSION"),
        "platform": qemu::platform()?,
        "cluster": [Some(file.text.as_str()), file.environment.as_deref()],
        "images": images.map(|it| it.image.as_ref().map(|it| (it.sha256, it.disk.clone()))),
        "target": run.upgrade_to.as_ref().filter(|_| scenario.upgrades()).map(|it| &it.bundle),
        "new image": run.upgrade_to.as_ref().filter(|_| scenario.boots_new_image()).and_then(|it| Some(it.image.as_ref()?.image.as_ref()?.sha256)),
        "steps": steps,
        "files": read,
    });
    let key = Sha256Digest::of(inputs.to_string()).to_string();
    let path = run.home.checkpoints().join(format!("{}-{key:.32}", scenario.name));
    let lease = cache_limit::lease_checkpoint(&run.home, &path)?;
    Ok(LeasedCheckpoint { checkpoint: Checkpoint::at(path), _lease: lease })
}

/// Notes the size and time of each file, since an OCI archive is too large to read on every run.
fn stamp(path: &Path, stamps: &mut Vec<String>) -> Result<()> {
    let metadata = fs_err::metadata(path)?;
    if metadata.is_dir() {
        return files::list(path)?.iter().try_for_each(|path| stamp(path, stamps));
    }
    stamps.push(format!("{} {} {:?}", path.display(), metadata.len(), metadata.modified()?));
    Ok(())
}
