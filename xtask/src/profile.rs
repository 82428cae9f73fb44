//! From the word that names a profile to its lock, and to what is baked from that.

use std::{path::Path, sync::Arc};

use anyhow::Result;
use nodekiln_bootstrap::Software;
use nodekiln_harness::Home;
use nodekiln_images::{DroppedFile, LockMode, Locked, Progress, Store};
use nodekiln_profiles::ProfileSource;

#[derive(Clone, Copy, clap::Args)]
pub(crate) struct LockArgs {
    /// Fail rather than make or replace a lock
    #[arg(long)]
    pub(crate) locked: bool,
}

pub(crate) struct Workshop {
    pub(crate) store: Store,
    pub(crate) progress: Arc<dyn Progress>,
    mode: LockMode,
}

/// Parses a built-in name, or a path from the working folder.
pub(crate) fn find(reference: &str) -> Result<ProfileSource> {
    Ok(ProfileSource::find(reference, Path::new(""))?)
}

pub(crate) fn software(locked: &Locked) -> Result<Software> {
    Software::new(locked.profile().kubernetes.distribution, locked.versions()?)
}

impl Workshop {
    pub(crate) fn open(home: &Home, args: LockArgs) -> Result<Self> {
        let mode = if args.locked { LockMode::Locked } else { LockMode::CreateMissing };
        Ok(Self { store: Store::open(home.store())?, progress: crate::progress::start(), mode })
    }

    pub(crate) fn locked(&self, source: &ProfileSource) -> Result<Locked> {
        nodekiln_images::open(source, &self.store, self.mode, &*self.progress)
    }

    /// Calls `bake`. If the mirror has dropped a pinned file, and `--locked` does not forbid it,
    /// calls it again with a scratch lock. Returns the lock that was used.
    pub(crate) fn bake_or_relock<T>(
        &self,
        source: &ProfileSource,
        locked: Locked,
        bake: impl Fn(&Locked, &Store, &dyn Progress) -> Result<T>,
    ) -> Result<(Locked, T)> {
        let progress = &*self.progress;
        match bake(&locked, &self.store, progress) {
            Err(error) if error.is::<DroppedFile>() && self.mode != LockMode::Locked => {
                progress.note(&format!("warning: {error:#}"));
                progress.note(&format!(
                    "going on with a scratch lock for {source}; its own is unchanged"
                ));
                let scratch = nodekiln_images::relock_scratch(source, &self.store, progress)?;
                let baked = bake(&scratch, &self.store, progress)?;
                Ok((scratch, baked))
            }
            baked => Ok((locked, baked?)),
        }
    }
}
