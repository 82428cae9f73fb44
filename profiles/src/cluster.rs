//! The cluster file.

use std::{
    collections::BTreeMap,
    fmt,
    net::Ipv4Addr,
    path::{Path, PathBuf},
    str::FromStr,
};

use ipnet::Ipv4Net;
use serde::Deserialize;
use toml::Spanned;

use crate::{
    ByteSize, FileError, InvalidValue, Name, ProfileSource, keyword_enum,
    read::{self, Text},
};

const FORMAT: u32 = 1;

/// A parsed cluster file, with its text so that later checks can name lines.
#[derive(Debug, Clone)]
pub struct ClusterFile {
    pub spec: ClusterSpec,
    pub text: Text,
    /// `None` for a file that is embedded, or read back from a cluster's state.
    pub path: Option<PathBuf>,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ClusterSpec {
    #[serde(rename = "format")]
    _format: Option<u32>,
    pub name: Name,
    profile: Spanned<String>,
    /// OpenSSH public keys for the image's default user.
    #[serde(default)]
    pub ssh_keys: Vec<Spanned<String>>,
    pub pod_cidr: Option<Spanned<Cidr>>,
    pub service_cidr: Option<Spanned<Cidr>>,
    #[serde(default)]
    pub networks: Networks,
    pub pools: BTreeMap<Name, Spanned<Pool>>,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Networks {
    /// The network on which nodes reach each other.
    #[serde(default)]
    pub cluster: Network,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Network {
    pub cidr: Option<Spanned<Cidr>>,
    pub gateway: Option<Spanned<Address>>,
    #[serde(default)]
    pub dns: Vec<Address>,
}

/// Like nodes, named `<cluster>-<pool>-1`, `-2`, ….
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Pool {
    pub role: Role,
    #[serde(default = "one")]
    pub count: u16,
    pub cpus: Option<Spanned<u16>>,
    pub memory: Option<Spanned<ByteSize>>,
    pub disk: Option<Spanned<ByteSize>>,
}

keyword_enum! {
    pub enum Role {
        /// Runs the control plane.
        Server = "server",
        Agent = "agent",
    }
}

/// An IPv4 range whose host bits are zero.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Cidr(pub Ipv4Net);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Address(pub Ipv4Addr);

fn one() -> u16 {
    1
}

impl ClusterFile {
    pub fn load(path: &Path) -> Result<Self, FileError> {
        Ok(Self { path: Some(path.to_owned()), ..Self::parse(Text::load(path)?)? })
    }

    pub fn parse(text: Text) -> Result<Self, FileError> {
        Ok(Self { spec: read::parse(&text, FORMAT)?, text, path: None })
    }

    /// Tells a cluster file, even a faulty one, from a profile.
    pub fn is_one(text: &Text) -> bool {
        let table: toml::Table = text.as_str().parse().unwrap_or_default();
        ["name", "profile", "pools", "networks"].iter().any(|key| table.contains_key(*key))
    }

    /// The profile that the file names. A path is relative to the file.
    pub fn profile(&self) -> Result<ProfileSource, FileError> {
        ProfileSource::find_in_file(&self.spec.profile, &self.text, self.path.as_deref())
    }
}

impl FromStr for Cidr {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        match text.parse::<Ipv4Net>() {
            Ok(range) if range == range.trunc() => Ok(Self(range)),
            Ok(_) => Err(InvalidValue::new(text, "the start of a range: set its host bits to 0")),
            Err(_) => Err(InvalidValue::new(text, "an IPv4 range such as 10.20.0.0/24")),
        }
    }
}

impl FromStr for Address {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        text.parse().map(Self).map_err(|_| InvalidValue::new(text, "an IPv4 address"))
    }
}

impl fmt::Display for Cidr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

crate::serde_as_string!(Cidr);
crate::serde_as_string!(Address);
