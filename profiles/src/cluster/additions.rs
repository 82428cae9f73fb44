//! The files and accounts that a cluster file puts on nodes.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Deserialize;

use super::{ClusterSpec, Pool, SecretSource};
pub use crate::custom::UserName;
use crate::{
    Name, Spanned,
    custom::{Mode, NodePath},
};

#[derive(Debug, Clone, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NodeFile {
    /// What it holds.
    pub text: Option<String>,
    /// A text file to copy, in place of `text`.
    pub source: Option<Spanned<String>>,
    /// In place of `text`, given as `token` is.
    pub secret: Option<Spanned<SecretSource>>,
    /// In octal, by default `"0644"`, or for a secret `"0600"`.
    pub mode: Option<Mode>,
    /// By default `root`.
    pub owner: Option<UserName>,
}

#[derive(Debug, Clone, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct User {
    /// OpenSSH public keys.
    #[serde(default)]
    pub ssh_keys: Vec<Spanned<String>>,
    /// They are made if missing.
    #[serde(default)]
    pub groups: Vec<UserName>,
    /// Whether they may run anything as root, without a password.
    #[serde(default)]
    pub sudo: bool,
    /// By default `/bin/bash`.
    pub shell: Option<NodePath>,
    /// As `openssl passwd -6` prints it, given as `token` is. Without it, no password works.
    pub password_hash: Option<Spanned<SecretSource>>,
}

impl ClusterSpec {
    pub fn files_of(&self, pool: &Name) -> BTreeMap<&NodePath, &Spanned<NodeFile>> {
        self.files.iter().chain(self.pool(pool).into_iter().flat_map(|it| &it.files)).collect()
    }

    pub fn users_of(&self, pool: &Name) -> BTreeMap<&UserName, &Spanned<User>> {
        self.users.iter().chain(self.pool(pool).into_iter().flat_map(|it| &it.users)).collect()
    }

    pub fn data_dir_of(&self, pool: &Name) -> Option<&Spanned<NodePath>> {
        self.pool(pool).and_then(|pool| pool.data_dir.as_ref()).or(self.data_dir.as_ref())
    }

    /// The cluster's, and then each pool's.
    pub fn all_files(&self) -> impl Iterator<Item = (&NodePath, &Spanned<NodeFile>)> {
        self.files.iter().chain(self.pools.values().flat_map(|pool| &pool.get_ref().files))
    }

    /// Likewise.
    pub fn all_users(&self) -> impl Iterator<Item = (&UserName, &Spanned<User>)> {
        self.users.iter().chain(self.pools.values().flat_map(|pool| &pool.get_ref().users))
    }

    pub fn pool(&self, name: &Name) -> Option<&Pool> {
        self.pools.get(name).map(Spanned::get_ref)
    }
}
