//! Chooses an NVIDIA driver for a profile, and proves that an image holds it whole.

mod device_table;
mod needs;
pub(crate) mod proof;
pub(crate) mod repositories;
#[cfg(test)]
mod tests;

use nodekiln_profiles::{
    FileError, Profile,
    gpu::{Branch, DriverSource, Flavour, Gpu},
};

pub(crate) use self::needs::Needs;
use crate::family;

/// The packages that may carry the driver's version, as patterns.
pub(crate) const PACKAGES: &[&str] = &["*nvidia*", "libcuda*", "libnv*"];

/// The one long-term branch that serves every generation from Maxwell to Blackwell Ultra.
pub(crate) const USUAL_BRANCH: Branch = Branch(580);

/// A driver, as an OS family packages it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Driver {
    pub(crate) source: DriverSource,
    /// `None` for a driver of the profile's own that states none.
    pub(crate) branch: Option<Branch>,
    pub(crate) flavour: Flavour,
    /// Installed on the node.
    pub(crate) packages: Vec<String>,
    /// The package with the modules' source, which is never installed. `None` if `packages` hold
    /// the modules.
    pub(crate) sources: Option<String>,
}

/// `None` for a profile without `[gpu]`. An error says what would work.
pub(crate) fn driver(profile: &Profile) -> Result<Option<Driver>, FileError> {
    profile.gpu.as_ref().map(|gpu| choose(profile, gpu)).transpose()
}

fn choose(profile: &Profile, gpu: &Gpu) -> Result<Driver, FileError> {
    let needs = Needs::of(gpu)?;
    let mut driver = match &gpu.driver {
        Some(own) => Driver {
            source: gpu.source.unwrap_or(DriverSource::Os),
            branch: gpu.branch,
            flavour: needs.flavour,
            packages: own.packages.clone(),
            sources: own.sources.clone(),
        },
        None => family::of(profile.os).driver(profile.os, &needs)?,
    };
    if driver.sources.is_none() && needs.must_compile() {
        let hint = "name the package with their source as `driver.sources`";
        return Err(gpu.error(
            "driver",
            "modules that come compiled cannot be patched or signed",
            hint,
        ));
    }
    if gpu.secure_boot && driver.sources.is_some() && gpu.signing.is_none() {
        return Err(gpu.error(
            "secure_boot",
            "Secure Boot refuses unsigned modules, and these are compiled here with no key",
            "give `signing = { key = \"…\", certificate = \"…\" }` and enrol the certificate on the \
             nodes, or use Ubuntu, whose modules come signed",
        ));
    }
    driver.packages.extend(gpu.has_toolkit().then(|| "nvidia-container-toolkit".to_owned()));
    Ok(driver)
}

/// What a user should know of a profile that is valid.
pub fn caveat(profile: &Profile) -> Option<String> {
    profile.gpu.as_ref().filter(|gpu| gpu.setup().runtime.is_none()).map(|_| {
        format!(
            "{} has the NVIDIA driver and lacks the container toolkit, so pods cannot use a GPU \
             until the GPU Operator or `gpu.toolkit = true` adds it",
            profile.name
        )
    })
}
