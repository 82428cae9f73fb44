//! The users and groups that a profile bakes in.

use std::num::NonZeroU16;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::NodePath;
use crate::checked_string;

checked_string!(
    UserName,
    "a name for a user or group: use up to 32 lower-case letters, digits, `-` and `_`",
    |text| {
        text.len() <= 32
            && text.starts_with(|c: char| c.is_ascii_lowercase() || c == '_')
            && text
                .chars()
                .all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || "-_".contains(c))
    }
);

checked_string!(Owner, "an owner, such as `app`, `app:adm` or `1000:1000`", |text| {
    text.splitn(2, ':').all(|it| it.parse::<UserName>().is_ok() || it.parse::<u16>().is_ok())
});

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Account {
    /// By default, the next that is free.
    pub uid: Option<NonZeroU16>,
    /// Its own group. By default, one of its name.
    pub group: Option<UserName>,
    /// More groups, which must exist.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub groups: Vec<UserName>,
    /// A service's account: it has a low id, and unless they are given no home and no shell.
    #[serde(default)]
    pub system: bool,
    /// By default `/home/NAME`.
    pub home: Option<NodePath>,
    /// By default `/bin/bash`.
    pub shell: Option<NodePath>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Group {
    /// By default, the next that is free.
    pub gid: Option<NonZeroU16>,
    /// Whether that is a low one.
    #[serde(default)]
    pub system: bool,
}
