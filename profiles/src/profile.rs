//! What a profile says, and how one builds on another.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use toml::Spanned;

use crate::{
    FileError, VersionRequest, keyword_enum,
    read::{self, Text},
};

const FORMAT: u32 = 1;

/// A profile with its `extends` chain folded in.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Profile {
    /// The built-in name, or the file's name without `.toml`.
    pub name: String,
    pub os: Os,
    pub kubernetes: Kubernetes,
    /// OS packages beyond those that every node needs.
    pub packages: BTreeSet<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Kubernetes {
    pub distribution: Distribution,
    pub version: VersionRequest,
}

keyword_enum! {
    pub enum Os {
        Debian13 = "debian13",
    }
}

keyword_enum! {
    pub enum Distribution {
        Kubeadm = "kubeadm",
    }
}

/// One profile file, as written.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Layer {
    #[serde(rename = "format")]
    _format: Option<u32>,
    pub(crate) extends: Option<Spanned<String>>,
    os: Option<Os>,
    #[serde(default)]
    kubernetes: KubernetesLayer,
    #[serde(default)]
    packages: Vec<Spanned<String>>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct KubernetesLayer {
    distribution: Option<Distribution>,
    version: Option<VersionRequest>,
}

impl Layer {
    pub(crate) fn parse(text: &Text) -> Result<Self, FileError> {
        read::parse(text, FORMAT)
    }

    /// Lays this file over the profile that it extends: values replace, and packages add up.
    pub(crate) fn over(
        self,
        base: Option<Profile>,
        name: String,
        text: &Text,
    ) -> Result<Profile, FileError> {
        let missing = |key: &str| {
            text.error(format!("the key `{key}` is missing"))
                .with_hint("set it, or take it from another profile with `extends`")
        };
        let inherited = base.as_ref().map(|base| base.kubernetes);
        let os = self.os.or(base.as_ref().map(|base| base.os)).ok_or_else(|| missing("os"))?;
        let kubernetes = Kubernetes {
            distribution: (self.kubernetes.distribution.or(inherited.map(|k| k.distribution)))
                .ok_or_else(|| missing("kubernetes.distribution"))?,
            version: (self.kubernetes.version.or(inherited.map(|k| k.version)))
                .ok_or_else(|| missing("kubernetes.version"))?,
        };
        let mut packages = base.map(|base| base.packages).unwrap_or_default();
        for package in self.packages {
            let name = package.get_ref().trim();
            if !is_package_name(name) {
                let cause = format!("`{name}` is not a package name");
                return Err(text
                    .error_at(package.span(), cause)
                    .with_hint("give one name per list entry, without a version"));
            }
            packages.insert(name.to_owned());
        }
        Ok(Profile { name, os, kubernetes, packages })
    }
}

fn is_package_name(name: &str) -> bool {
    name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && !name.ends_with('-')
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "+-._".contains(c))
}
