//! A cluster file with what it points at, and with what is remembered of it between runs.

use std::{collections::BTreeMap, time::SystemTime};

use anyhow::{Context, Result, ensure};
use nodekiln_bootstrap::{Assignments, Contents, Plan, Secrets, addons::Addon};
use nodekiln_host::{Home, Settings, files};
use nodekiln_profiles::{
    ClusterFile, FileError, FileErrors, Name, ProfileSource,
    cluster::{ByPool, Inputs},
    read::Text,
};

use crate::{Blueprint, NodeImage, Workshop};

const SECRETS_FORMAT: u32 = 1;

/// `X.nodes.toml` beside `X.toml` exists once payloads have been emitted.
const ASSIGNMENTS: &str = "nodes.toml";

/// Whether a secret that cannot be read is an error, or only a warning.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum NeedsSecrets {
    Yes,
    No,
}

pub struct Project {
    pub file: ClusterFile,
    pub profile: ProfileSource,
    /// What the profiles say of their images, without a lock.
    pub contents: ByPool<Contents>,
    pools: BTreeMap<Name, ProfileSource>,
    pub plan: Plan,
    pub inputs: Inputs,
    pub warnings: Vec<FileError>,
    assignments: Assignments,
}

impl Project {
    /// Reports every problem at once. `profile` overrides the file's.
    pub fn new(
        file: ClusterFile,
        profile: Option<ProfileSource>,
        secrets: NeedsSecrets,
        settings: &Settings,
    ) -> Result<Self> {
        let profiles = file.profiles(profile.map_or_else(|| file.profile(), Ok)?)?;
        let contents = profiles.try_map(|source| {
            let profile = source.load()?;
            nodekiln_images::check_profile(&profile).map(|()| Contents::of_profile(&profile))
        })?;
        let mut assignments = match file.companion(ASSIGNMENTS).filter(|path| path.exists()) {
            Some(path) => Assignments::parse(&Text::load(&path)?)?,
            None => Assignments::default(),
        };
        let (inputs, mut errors, mut warnings) =
            file.read_inputs(|name| Some(settings.raw(name)?.to_str()?.to_owned()));
        if secrets == NeedsSecrets::Yes {
            errors.append(&mut warnings);
        }
        let plan = Plan::new(&file, &contents, &inputs, &mut assignments);
        let plan =
            plan.map_err(|faults| errors.extend(faults.0)).ok().filter(|_| errors.is_empty());
        let Some(plan) = plan else {
            errors.sort_by_key(|error| error.line);
            return Err(FileErrors(errors).into());
        };
        warnings.extend(plan.warnings.iter().cloned());
        let ByPool { cluster: profile, pools } = profiles;
        Ok(Self { file, profile, contents, pools, plan, inputs, warnings, assignments })
    }

    /// From now on, and in later runs once committed, no server's payload founds the cluster.
    pub fn mark_founded(&mut self) {
        (self.assignments.founded, self.plan.founded) = (true, true);
    }

    /// The add-ons as their lock pins them. A missing lock is made first, if the workshop may.
    pub fn addons(&self, workshop: &Workshop) -> Result<Vec<Addon>> {
        if self.file.path.is_none() {
            return Ok(Vec::new());
        }
        let Workshop { store, mode, progress, .. } = workshop;
        crate::addons::open(&self.plan, &self.file, store, *mode, &**progress)
    }

    /// `image` is the cluster's, and pools' own are baked here.
    pub fn blueprint(self, image: NodeImage, workshop: &Workshop) -> Result<Blueprint> {
        let addons = self.addons(workshop)?;
        for image in self.plan.unbaked(&image.software.contents(), &addons) {
            workshop
                .progress
                .note(&format!("warning: not baked, and a sealed node cannot pull it: {image}"));
        }
        let mut images = ByPool::from(image);
        for (pool, source) in &self.pools {
            images
                .pools
                .insert(pool.clone(), workshop.node_image(source, workshop.locked(source)?)?.1);
        }
        let Self { file, inputs, assignments, .. } = self;
        Ok(Blueprint { file, inputs, addons, assignments, images })
    }

    /// Nothing in QEMU's network would answer for an outside balancer.
    pub fn must_run_sealed(&self) -> Result<()> {
        ensure!(
            self.plan.api_address.is_none() || self.plan.kube_vip,
            "{}: the API address is an outside balancer's, which sealed nodes cannot reach\n\
             hint: move `[api]` into the `[env.…]` tables of the real clusters",
            self.file.text.name(),
        );
        Ok(())
    }

    /// Fixes the nodes' addresses and secrets for good, and returns the secrets.
    pub fn commit(&self, home: &Home) -> Result<Secrets> {
        let assignments =
            self.file.companion(ASSIGNMENTS).context("the cluster file has no path")?;
        let path = home.secrets(self.plan.name.as_str());
        let mut secrets = if path.exists() {
            files::load_json(&path, SECRETS_FORMAT)?
        } else {
            ensure!(
                !assignments.exists() && !self.plan.founded,
                "cluster `{}` exists, but its token and CA are not at {}, and nodes with new ones could not join it\n\
                 hint: copy that file from the machine that made it, or delete {} to start a new cluster",
                self.plan.name,
                path.display(),
                assignments.display(),
            );
            Secrets::generate(SystemTime::now())?
        };
        secrets.cover(&self.plan, &self.inputs)?;
        files::save_json(&path, SECRETS_FORMAT, &secrets)?;
        files::write(&assignments, self.assignments.to_toml()?)?;
        Ok(secrets)
    }
}
