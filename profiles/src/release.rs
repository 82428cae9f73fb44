//! Where a profile takes the files of a K3s or RKE2 release from.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use schemars::JsonSchema;
use serde::Deserialize;

use crate::{FileError, Sha256Digest, Spanned, keyword_enum, read::Text};

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct ReleaseSource {
    /// Serves `<version>/<file>` as the project's own downloads do.
    pub mirror: Option<String>,
    /// The files whose digest the profile states, so that no checksum file is asked.
    pub assets: BTreeMap<AssetRole, StatedAsset>,
    /// An ingress whose images are wanted, even if RKE2's core archive lacks them.
    pub ingress: Option<Ingress>,
}

keyword_enum! {
    pub enum AssetRole {
        /// K3s's binary, or RKE2's tarball.
        Program = "program",
        /// The air-gap images: K3s's, or RKE2's core set.
        Images = "images",
        /// RKE2's images for the chosen CNI.
        CniImages = "cni_images",
        /// RKE2's images for the ingress that is not in its core set.
        IngressImages = "ingress_images",
    }
}

keyword_enum! {
    pub enum Ingress {
        Nginx = "ingress-nginx",
        Traefik = "traefik",
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct StatedAsset {
    pub sha256: Sha256Digest,
    /// A local copy, which is used instead of a download.
    pub path: Option<PathBuf>,
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct AssetLayer {
    /// The file's digest.
    sha256: Sha256Digest,
    /// A local copy, in place of a download.
    path: Option<String>,
}

impl ReleaseSource {
    pub(crate) fn extend(
        &mut self,
        mirror: Option<Spanned<String>>,
        assets: BTreeMap<AssetRole, AssetLayer>,
        text: &Text,
        folder: &Path,
    ) -> Result<(), FileError> {
        if let Some(mirror) = mirror {
            let url = mirror.get_ref().trim();
            if !crate::url::is_http(url) {
                return Err(text
                    .error_at(mirror.span(), "the mirror is not an http:// or https:// address")
                    .with_hint("for files on this machine, use `[kubernetes.assets]`"));
            }
            self.mirror = Some(url.to_owned());
        }
        for (role, asset) in assets {
            let AssetLayer { sha256, path } = asset;
            let path = path.map(|path| folder.join(path.trim()));
            self.assets.insert(role, StatedAsset { sha256, path });
        }
        Ok(())
    }
}
