//! What a profile says, and how one builds on another.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    Distribution, FileError, Images, OciReference, Packages, Spanned, VersionRequest,
    checked_string,
    custom::{
        Account, Custom, CustomLayer, FileLayer, Group, KernelArgument, NodePath, UnitName,
        UnitState, UserName, existing,
    },
    gpu::{Gpu, GpuLayer},
    keyword_enum,
    read::{self, Text},
    release::{AssetLayer, AssetRole, Ingress, ReleaseSource},
    repository::{Repository, RepositoryLayer, RepositorySpec},
};

pub(crate) const FORMAT: u32 = 1;

/// A profile with its `extends` chain folded in.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Profile {
    /// The built-in name, or the file's name without `.toml`.
    pub name: String,
    pub os: Os,
    pub platform: Platform,
    /// Whether files are labelled, and the policy enforced.
    pub selinux: bool,
    pub kernel: Option<KernelVersion>,
    pub initramfs: Initramfs,
    pub kubernetes: Kubernetes,
    pub gpu: Option<Gpu>,
    /// OS packages beyond those that every node needs.
    pub packages: Packages,
    /// As the profile lists them. See [`Self::baked_images`].
    pub images: Images,
    pub release: ReleaseSource,
    pub repositories: BTreeMap<Repository, RepositorySpec>,
    pub custom: Custom,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Kubernetes {
    pub distribution: Distribution,
    pub version: VersionRequest,
    /// The CNI whose images are baked. `None` is the distribution's default.
    pub cni: Option<Cni>,
    /// Whether the node is prepared for RKE2's CIS profile.
    pub cis: bool,
}

checked_string!(
    /// The start of the kernel package's version.
    KernelVersion,
    "the start of a kernel package's version, such as \"6.1.176\"",
    |text| {
        text.starts_with(|c: char| c.is_ascii_digit())
            && text.chars().all(|c| c.is_ascii_alphanumeric() || ".-_+~".contains(c))
    }
);

keyword_enum! {
    pub enum Os {
        Debian12 = "debian12",
        Debian13 = "debian13",
        Rocky9 = "rocky9",
        Rocky10 = "rocky10",
        Ubuntu2204 = "ubuntu2204",
        Ubuntu2404 = "ubuntu2404",
    }
}

impl Os {
    /// Whether its programs need x86-64-v3, which has AVX2. Others run on v2.
    pub fn needs_avx2(self) -> bool {
        self == Self::Rocky10
    }

    fn ships_selinux(self) -> bool {
        matches!(self, Self::Rocky9 | Self::Rocky10)
    }
}

keyword_enum! {
    pub enum Platform {
        Virtual = "virtual",
        Metal = "metal",
    }
}

keyword_enum! {
    pub enum Initramfs {
        Ours = "nodekiln",
        Tools = "initramfs-tools",
    }
}

keyword_enum! {
    pub enum Cni {
        Bridge = "bridge",
        Calico = "calico",
        Canal = "canal",
        Cilium = "cilium",
        Flannel = "flannel",
        None = "none",
    }
}

/// One profile file, as written.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Layer {
    /// The version of this file's format, which is 1.
    #[serde(rename = "format")]
    _format: Option<u32>,
    /// A built-in name or a path, or a list of them, in which later ones win. Values replace, and
    /// lists and tables add up.
    extends: Option<Spanned<Parents>>,
    /// The operating system.
    os: Option<Os>,
    /// By default `virtual`. `metal` adds the full kernel, firmware, early microcode, and RAID and
    /// USB drivers for the root disk.
    platform: Option<Platform>,
    /// Label every file and enforce the policy. On by default only for Rocky.
    selinux: Option<bool>,
    /// The start of the kernel package's version, such as `"6.1.176"`. The repositories must still
    /// list it.
    kernel: Option<KernelVersion>,
    /// What makes the initramfs. `initramfs-tools`, on Debian and Ubuntu, runs after the scripts,
    /// with the hooks of your packages and files.
    initramfs: Option<Initramfs>,
    /// Bakes in NVIDIA's driver.
    gpu: Option<Spanned<GpuLayer>>,
    /// What the node runs.
    #[serde(default)]
    kubernetes: KubernetesLayer,
    /// More OS packages, installed without their recommendations: `NAME`, `NAME=VERSION`, or the
    /// path of a `.deb` or `.rpm` file.
    #[serde(default)]
    packages: Vec<Spanned<String>>,
    /// More OCI images to bake in. The lock holds each one's digest.
    #[serde(default)]
    images: Vec<OciReference>,
    /// More, from OCI archives on this machine: the path of each, by the name that it is to have.
    #[serde(default)]
    image_archives: BTreeMap<OciReference, Spanned<String>>,
    /// The paths of clusters' add-on locks, whose images are baked in too.
    #[serde(default)]
    images_from: Vec<Spanned<String>>,
    /// More package repositories. One named `debian`, `debian-security`, `ubuntu` or `rocky` is a
    /// copy of that one, such as a mirror that signs its indexes again. The tools always need
    /// Debian's own signature.
    #[serde(default)]
    repositories: BTreeMap<Repository, RepositoryLayer>,
    /// Files to add, by their absolute path.
    #[serde(default)]
    #[schemars(with = "BTreeMap<String, FileLayer>")]
    files: BTreeMap<Spanned<NodePath>, FileLayer>,
    /// Accounts to add. They have no password and no key: a cluster file gives those.
    #[serde(default)]
    users: BTreeMap<UserName, Account>,
    /// Groups to add, before the accounts.
    #[serde(default)]
    groups: BTreeMap<UserName, Group>,
    /// What to make of systemd units, after the scripts. Add a unit's file through `files`.
    #[serde(default)]
    units: BTreeMap<UnitName, UnitState>,
    /// Numbers or text. These win over the distribution's.
    #[serde(default)]
    #[schemars(with = "BTreeMap<String, crate::Anything>")]
    sysctls: BTreeMap<Spanned<String>, toml::Value>,
    /// Words without spaces, quotes, `\` or `$`.
    #[serde(default)]
    kernel_arguments: Vec<KernelArgument>,
    /// Paths. They run in order as root in the image, after the files are in place, with no
    /// network. Without `#!`, by `sh -e`.
    #[serde(default)]
    scripts: Vec<Spanned<String>>,
}

#[derive(Debug, Deserialize)]
#[serde(untagged, expecting = "a profile's name or path, or a list of them")]
enum Parents {
    One(String),
    Several(Vec<String>),
}

crate::given_schema!(Parents, {"type": ["string", "array"], "items": {"type": "string"}});

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct KubernetesLayer {
    /// Whose Kubernetes it is.
    distribution: Option<Distribution>,
    /// `"1.32.3"`, or `"1.32"` for the newest patch at the time of locking. K3s and RKE2 also take
    /// the channels `stable`, `latest` and `testing`.
    version: Option<VersionRequest>,
    /// The default of clusters that use this profile. For RKE2, also whose images are baked.
    cni: Option<Cni>,
    /// RKE2 only: bakes the `etcd` user and the release's sysctls, and starts nodes with `profile:
    /// cis`.
    cis: Option<bool>,
    /// RKE2 only: bakes this ingress's images. Without it, an image has ingress-nginx's up to 1.35
    /// and Traefik's from 1.36.
    ingress_images: Option<Ingress>,
    /// Serves `<version>/<file>` as K3s's or RKE2's downloads do, and the channel list as
    /// `channels`.
    mirror: Option<Spanned<String>>,
    /// States the files of the release: `program`, `images`, `cni_images` or `ingress_images`. A
    /// profile that changes the version drops those that it inherits.
    #[serde(default)]
    #[schemars(with = "BTreeMap<String, AssetLayer>")]
    assets: BTreeMap<AssetRole, AssetLayer>,
}

impl Layer {
    pub(crate) fn parse(text: &Text) -> Result<Self, FileError> {
        read::parse(text, FORMAT)
    }

    pub(crate) fn parents(&self) -> Vec<Spanned<String>> {
        let Some(extends) = &self.extends else { return Vec::new() };
        let names = match extends.get_ref() {
            Parents::One(name) => std::slice::from_ref(name),
            Parents::Several(names) => names,
        };
        names.iter().map(|name| Spanned::new(extends.span(), name.clone())).collect()
    }

    /// Lays this file over the profile that it extends: values replace, and lists add up.
    /// Paths in it start from `folder`.
    pub(crate) fn over(
        self,
        base: Option<Profile>,
        name: String,
        text: &Text,
        folder: &Path,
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
            cni: self.kubernetes.cni.or(inherited.and_then(|k| k.cni)),
            cis: self.kubernetes.cis.or(inherited.map(|k| k.cis)).unwrap_or(false),
        };
        let platform =
            self.platform.or(base.as_ref().map(|base| base.platform)).unwrap_or(Platform::Virtual);
        let same_os = base.as_ref().filter(|base| base.os == os);
        let selinux =
            self.selinux.or(same_os.map(|base| base.selinux)).unwrap_or(os.ships_selinux());
        let kernel = self.kernel.or(same_os.and_then(|base| base.kernel.clone()));
        let initramfs =
            self.initramfs.or(same_os.map(|base| base.initramfs)).unwrap_or(Initramfs::Ours);
        let gpu = match (self.gpu, base.as_ref().and_then(|base| base.gpu.clone())) {
            (Some(layer), inherited) => Some(GpuLayer::over(layer, inherited, text, folder)?),
            (None, inherited) => inherited,
        };
        let (mut packages, mut images, mut release, mut repositories, mut custom) = base
            .map(|base| (base.packages, base.images, base.release, base.repositories, base.custom))
            .unwrap_or_default();
        for (name, repository) in self.repositories {
            repositories.insert(name, repository.read(text, folder)?);
        }
        let Self { files, users, groups, units, sysctls, kernel_arguments, scripts, .. } = self;
        custom.extend(
            CustomLayer { files, users, groups, units, sysctls, kernel_arguments, scripts },
            text,
            folder,
        )?;
        images.named.extend(self.images);
        for (image, path) in self.image_archives {
            images.named.insert(image.clone());
            images.archives.insert(image, existing(&path, text, folder)?);
        }
        self.images_from.iter().for_each(|path| images.add_locked(path, text, folder));
        // A digest is true of one release only.
        let which = |k: Kubernetes| (k.distribution, k.version);
        if inherited.map(which) != Some(which(kubernetes)) {
            release.assets.clear();
        }
        if inherited.and_then(|it| it.cni) != kubernetes.cni {
            release.assets.remove(&AssetRole::CniImages);
        }
        release.ingress = self.kubernetes.ingress_images.or(release.ingress);
        release.extend(self.kubernetes.mirror, self.kubernetes.assets, text, folder)?;
        self.packages.iter().try_for_each(|it| packages.add(it, text, folder))?;
        Ok(Profile {
            name,
            os,
            platform,
            selinux,
            kernel,
            initramfs,
            kubernetes,
            gpu,
            packages,
            images,
            release,
            repositories,
            custom,
        })
    }
}

impl Profile {
    /// The OCI images to bake in, beyond the distribution's own.
    pub fn baked_images(&self) -> BTreeSet<OciReference> {
        let plugin = self.gpu.as_ref().and_then(|gpu| gpu.setup().device_plugin);
        self.images.named.iter().cloned().chain(plugin).collect()
    }
}
