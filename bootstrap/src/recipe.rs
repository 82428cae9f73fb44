//! What goes into a node image: what to lock, and what to do with the locked files.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use nodekiln_profiles::{
    KubernetesVersion, OciReference, VersionRequest, lock::ReleasePins, release::AssetRole,
};
use serde::{Deserialize, Serialize};

/// Cluster API runs it on a new machine. A running node is not given it.
pub(crate) const INSTALLER: &str = "/opt/install.sh";

/// The made-up registry that baked OCI images are named under, so that none passes for upstream's.
pub(crate) const IMAGE_REPOSITORY: &str = "localhost/nodekiln";

/// A BusyBox image on every node, for probes and for debugging without a registry.
pub const TOOLBOX_IMAGE: &str = "localhost/nodekiln/toolbox:1";

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Requirements {
    pub components: Vec<NodeComponent>,
    /// Their dependencies are not needed: only the files that the recipe names are used.
    pub conda_packages: Vec<CondaRequest>,
    /// Debian 13 packages for the tools tree, whatever the node's OS.
    pub tool_packages: Vec<&'static str>,
    pub release: Option<ReleaseRequest>,
}

/// The files wanted of a K3s or RKE2 release.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct ReleaseRequest {
    /// Serves `<version>/<file>`.
    pub downloads: &'static str,
    /// Answers with a JSON list of channels and their versions.
    pub channels: &'static str,
    /// The file that lists the others' digests.
    pub checksums: &'static str,
    pub assets: BTreeMap<AssetRole, String>,
}

/// Software that the node's OS supplies, under whatever package name it has there.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub enum NodeComponent {
    /// containerd, `ctr` and runc.
    Containerd,
    /// The reference CNI plugins. They must be reachable under `/opt/cni/bin`.
    CniPlugins,
    Conntrack,
    Curl,
    Ethtool,
    Iptables,
    Zstd,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct CondaRequest {
    pub name: &'static str,
    /// `None` takes the newest. Packages with the same request must lock to one version.
    pub version: Option<VersionRequest>,
}

/// What the lock pinned.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Versions {
    /// The upstream version of each conda and tool package in the [`Requirements`], by name:
    /// `3.5.16` for Debian's `3.5.16-4`.
    pub packages: BTreeMap<String, String>,
    pub release: Option<ReleasePins>,
    /// The profile's extra images, each with its digest.
    pub images: Vec<OciReference>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Recipe {
    pub kubernetes: KubernetesVersion,
    /// Added to the node's root, replacing what the OS put there.
    pub files: Vec<File>,
    pub enabled_units: Vec<&'static str>,
    /// System users to add, each with a group of the same name.
    pub users: Vec<&'static str>,
    pub oci_images: Vec<OciImage>,
    /// Fetched from their registries by digest.
    pub pulled_images: Vec<OciReference>,
    /// Where the distribution imports both kinds of image from, as `<prefix><id>.tar`. A release's
    /// archives are among the `files`, under the same prefix.
    pub image_prefix: Option<String>,
    /// `None` leaves the images to be imported at boot.
    pub unpacked: Option<Unpacked>,
}

/// What a disk has, and a bundle has not, so that a node need not import its images.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
pub struct Unpacked {
    /// containerd's root folder.
    pub store: String,
    /// The file in which the distribution looks up the archives that it need not import.
    pub import_cache: Option<String>,
    /// An image whose files are wanted in a folder too.
    pub copy: Option<(OciReference, String)>,
    pub files: Vec<File>,
    /// Runs in the root, once all else is there.
    pub script: String,
}

/// An entry of [`Unpacked::import_cache`], under the archive's path. K3s defines the format.
#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ImportedArchive {
    pub size: u64,
    /// In RFC 3339. An archive that is newer is imported.
    pub mod_time: String,
    pub images: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct File {
    /// Absolute. Parent folders are made as needed, and everything belongs to root.
    pub path: String,
    pub mode: u32,
    pub content: Content,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub enum Content {
    Text(String),
    /// A file of a conda package, such as `bin/kubelet`.
    Conda {
        package: &'static str,
        path: String,
    },
    /// A file of the tools tree, by absolute path.
    Tool(&'static str),
    /// A release's file, or with a `member`, a file of that gzipped tar archive.
    Asset {
        role: AssetRole,
        member: Option<String>,
    },
    /// A symbolic link to this target.
    Link(String),
}

/// A one-layer OCI image.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct OciImage {
    /// A short name, unique in the recipe: `etcd`.
    pub id: &'static str,
    /// The full name with its tag.
    pub reference: String,
    pub entrypoint: Vec<&'static str>,
    /// `NAME=value` pairs.
    pub env: Vec<&'static str>,
    /// Each ELF program among them brings its loader and shared libraries from the tools tree.
    pub files: Vec<File>,
    /// Symbolic links, as path and target.
    pub links: Vec<(String, &'static str)>,
}

/// A pulled image's counterpart of [`OciImage::id`].
pub fn pulled_id(image: &OciReference) -> String {
    format!("{:.16}", nodekiln_profiles::Sha256Digest::of(image.to_string()))
}

impl Versions {
    pub(crate) fn of(&self, package: &str) -> Result<&str> {
        let version = self.packages.get(package).map(String::as_str);
        version.with_context(|| format!("the lock has no package `{package}`"))
    }
}

impl File {
    pub(crate) fn text(path: impl Into<String>, text: impl Into<String>) -> Self {
        Self { path: path.into(), mode: 0o644, content: Content::Text(text.into()) }
    }

    pub(crate) fn link(path: impl Into<String>, target: &str) -> Self {
        Self { path: path.into(), mode: 0o777, content: Content::Link(target.to_owned()) }
    }

    pub(crate) fn program(path: impl Into<String>, content: Content) -> Self {
        Self { path: path.into(), mode: 0o755, content }
    }
}
