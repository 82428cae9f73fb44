//! A profile's repositories, with those of NVIDIA that its `[gpu]` implies.
//!
//! A profile's own table of the same name, `nvidia` or `nvidia-toolkit`, replaces one.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};
use fs_err as fs;
use nodekiln_host::{MIB, Settings};
use nodekiln_profiles::{
    Name, Os, Profile,
    gpu::DriverSource,
    lock::Repository,
    repository::{RepositorySpec, SigningKey},
};
use nodekiln_store::{
    http::{Client, Download},
    mirrors::{self, Mirrors},
    url::Url,
};

use super::Lookup;

const CUDA: &str = "https://developer.download.nvidia.com/compute/cuda/repos";
const TOOLKIT: &str = "https://nvidia.github.io/libnvidia-container/stable";

/// C95B 321B 61E8 8C18 09C4 F759 DDCA E044 F796 ECB0
const TOOLKIT_KEY: &str = include_str!("toolkit.asc");

pub(crate) type Specs = BTreeMap<Repository, RepositorySpec>;

/// The keys that repositories serve, as a lock holds them.
pub(crate) type Keys = BTreeMap<Repository, String>;

/// A served key that `keys` lacks is empty here, and so trusts nothing.
pub(crate) fn of(profile: &Profile, keys: &Keys) -> Specs {
    let flat = |url, key: &str| RepositorySpec {
        url,
        key: SigningKey::armoured(key),
        suite: None,
        components: Vec::new(),
    };
    let mut specs = Specs::new();
    if let Some((folder, _)) = cuda(profile) {
        let key = keys.get(&named("nvidia")).map_or("", String::as_str);
        specs.insert(named("nvidia"), flat(format!("{CUDA}/{folder}/x86_64"), key));
    }
    if profile.gpu.as_ref().is_some_and(|gpu| gpu.has_toolkit()) {
        let url = format!("{TOOLKIT}/{}", super::family(profile.os).toolkit_folder());
        specs.insert(named("nvidia-toolkit"), flat(url, TOOLKIT_KEY));
    }
    specs.extend(profile.repositories.clone());
    specs
}

/// Where those and the stock ones are served from.
pub(crate) fn mirrors(profile: &Profile, settings: &Settings) -> Result<Mirrors> {
    let own = of(profile, &Keys::new()).into_iter();
    Mirrors::of(own.map(|(name, spec)| (name, Url::new(&spec.url))).collect(), settings)
}

/// Where `repository` is served from now, without any password.
pub fn mirror_of(
    profile: &Profile,
    repository: &Repository,
    settings: &Settings,
) -> Result<String> {
    Ok(mirrors(profile, settings)?.root(repository, jiff::Timestamp::now())?.to_string())
}

/// The CUDA repository's key is taken from it once, and from then on the lock holds it.
pub(crate) fn pin_keys(profile: &Profile, old: Option<&Keys>, lookup: &Lookup) -> Result<Keys> {
    let Some((_, file)) = cuda(profile) else { return Ok(Keys::new()) };
    let repository = named("nvidia");
    if let Some(old) = old.filter(|old| old.contains_key(&repository)) {
        return Ok(old.clone());
    }
    let (url, path) =
        (lookup.mirrors.root(&repository, lookup.now)?.join(file), lookup.scratch.join(file));
    let hint = format!(
        "set {} to a mirror, or give `[repositories.nvidia]` with an address and a key",
        mirrors::setting(&repository)
    );
    let download = Client::new(lookup.store.settings()).download(&url, &path, MIB, |_| {});
    if let Download::Absent = download.map_err(|error| nodekiln_host::with_hint(error, &hint))? {
        bail!("{url} does not exist\nhint: {hint}");
    }
    let key = fs::read_to_string(&path).ok().filter(|text| text.contains("PGP PUBLIC KEY BLOCK"));
    let key = key.with_context(|| format!("{url} is not an OpenPGP key\nhint: {hint}"))?;
    lookup.progress.note(&format!("the lock now trusts the key at {url}"));
    Ok([(repository, key)].into())
}

/// The CUDA repository's folder and its key's file, if the driver comes from the official one.
fn cuda(profile: &Profile) -> Option<(&'static str, &'static str)> {
    let driver = super::driver(profile).ok()??;
    if driver.source != DriverSource::Nvidia || profile.repositories.contains_key(&named("nvidia"))
    {
        return None;
    }
    Some(match profile.os {
        Os::Debian12 => ("debian12", "3bf863cc.pub"),
        Os::Debian13 => ("debian13", "8793F200.pub"),
        Os::Rocky9 => ("rhel9", "D42D0685.pub"),
        Os::Rocky10 => ("rhel10", "CDF6BA43.pub"),
        Os::Ubuntu2204 => ("ubuntu2204", "3bf863cc.pub"),
        Os::Ubuntu2404 => ("ubuntu2404", "3bf863cc.pub"),
    })
}

fn named(name: &'static str) -> Repository {
    Repository::Extra(Name::known(name))
}
