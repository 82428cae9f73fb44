//! The cluster file.

mod additions;
mod by_pool;
mod certificates;
mod environments;
mod handoff;
mod inputs;
mod layers;
mod platform;
mod provider;
mod spec;
mod values;

use std::path::{Path, PathBuf};

pub use additions::*;
pub use by_pool::ByPool;
pub use handoff::*;
pub use inputs::{Inputs, Reading};
pub use platform::*;
pub use provider::*;
pub use spec::*;
pub use values::*;

pub use crate::secret::{MaybeSecret, SecretSource};
use crate::{FileError, Name, ProfileSource, read::Text};

const FORMAT: u32 = 1;

/// A parsed cluster file, with its text so that later checks can name lines.
#[derive(Debug, Clone)]
pub struct ClusterFile {
    pub spec: ClusterSpec,
    pub text: Text,
    /// The `[env.…]` table that was laid over the rest.
    pub environment: Option<String>,
    /// All that the file has.
    pub environments: Vec<Name>,
    /// Whether a cluster was made from it already, perhaps by a release that checked less.
    pub is_saved: bool,
    /// `None` for a file that is embedded, or read back from a cluster's state.
    pub path: Option<PathBuf>,
}

impl ClusterFile {
    pub fn load(path: &Path, environment: Option<&str>) -> Result<Self, FileError> {
        Ok(Self { path: Some(path.to_owned()), ..Self::parse(layers::load(path)?, environment)? })
    }

    pub fn parse(text: Text, environment: Option<&str>) -> Result<Self, FileError> {
        let (spec, environments) = layers::parse(&text, environment)?;
        let environment = environment.map(str::to_owned);
        Ok(Self { spec, text, environment, environments, is_saved: false, path: None })
    }

    /// The same file without an environment, and then with each.
    pub fn variants(&self) -> impl Iterator<Item = Result<Self, FileError>> {
        let names = [None].into_iter().chain(self.environments.iter().map(|it| Some(it.as_str())));
        names.map(|name| {
            Ok(Self { path: self.path.clone(), ..Self::parse(self.text.clone(), name)? })
        })
    }

    /// With a count, the cluster becomes that many servers, which also run workloads, and no more.
    pub fn with_servers_only(mut self, count: Option<u16>) -> Self {
        let Some(mut count) = count else { return self };
        for pool in self.spec.pools.values_mut() {
            let (at, pool) = (pool.span(), pool.get_mut());
            pool.count = Some(0);
            if pool.role == Role::Server {
                pool.count = Some(std::mem::take(&mut count));
                pool.schedulable = Some(crate::Spanned::new(at, true));
            }
        }
        self
    }

    /// Tells a cluster file, even a faulty one, from a profile.
    pub fn is_one(text: &Text) -> bool {
        let table: toml::Table = text.as_str().parse().unwrap_or_default();
        ["name", "profile", "pools", "networks", "env"].iter().any(|key| table.contains_key(*key))
    }

    /// The profile that the file names. A path is relative to the file.
    pub fn profile(&self) -> Result<ProfileSource, FileError> {
        ProfileSource::find_in_file(&self.spec.profile, &self.text, self.path.as_deref())
    }

    /// `cluster`, with the profiles that pools name.
    pub fn profiles(&self, cluster: ProfileSource) -> Result<ByPool<ProfileSource>, FileError> {
        let mut profiles = ByPool::from(cluster);
        for (name, pool) in &self.spec.pools {
            if let Some(own) = &pool.get_ref().profile {
                let own = ProfileSource::find_in_file(own, &self.text, self.path.as_deref())?;
                profiles.pools.insert(name.clone(), own);
            }
        }
        Ok(profiles)
    }

    /// The file of the given kind that belongs to this one: `edge.lock`, or `edge.prod.lock`.
    pub fn companion(&self, extension: &str) -> Option<PathBuf> {
        let environment = self.environment.iter().map(|name| format!("{name}."));
        Some(self.path.as_ref()?.with_extension(environment.collect::<String>() + extension))
    }
}
