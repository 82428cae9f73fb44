//! A cluster file for machines that run elsewhere, with what is remembered of it between runs.

use std::{
    path::{Path, PathBuf},
    time::SystemTime,
};

use anyhow::{Result, ensure};
use nodekiln_bootstrap::{Assignments, Plan, Secrets};
use nodekiln_harness::{Home, files};
use nodekiln_profiles::{ClusterFile, read::Text};

const SECRETS_FORMAT: u32 = 1;

pub(crate) struct Fleet {
    pub(crate) file: ClusterFile,
    pub(crate) plan: Plan,
    assignments: Assignments,
    /// `X.nodes.toml` beside `X.toml`. It exists once payloads have been emitted.
    assignments_path: PathBuf,
}

impl Fleet {
    pub(crate) fn load(path: &Path) -> Result<Self> {
        let file = ClusterFile::load(path)?;
        let assignments_path = path.with_extension("nodes.toml");
        let mut assignments = match assignments_path.exists() {
            true => Assignments::parse(&Text::load(&assignments_path)?)?,
            false => Assignments::default(),
        };
        let plan = Plan::new(&file, &mut assignments)?;
        Ok(Self { file, plan, assignments, assignments_path })
    }

    /// Fixes the nodes' addresses and secrets for good, and returns the secrets.
    pub(crate) fn commit(&self, home: &Home) -> Result<Secrets> {
        let path = home.secrets(&self.plan.name);
        let mut secrets = if path.exists() {
            files::load_json(&path, SECRETS_FORMAT)?
        } else {
            ensure!(
                !self.assignments_path.exists(),
                "cluster `{}` exists, but its secrets are not at {}, and nodes with new ones could not join it\n\
                 hint: copy that file from the machine that made it, or delete {} to start a new cluster",
                self.plan.name,
                path.display(),
                self.assignments_path.display(),
            );
            Secrets::generate(SystemTime::now())?
        };
        secrets.cover(&self.plan)?;
        files::save_json(&path, SECRETS_FORMAT, &secrets)?;
        files::write(&self.assignments_path, self.assignments.to_toml()?)?;
        Ok(secrets)
    }
}
