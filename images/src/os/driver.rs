//! Chooses an NVIDIA driver for a profile.

use nodekiln_profiles::{
    FileError, Profile,
    gpu::{DriverSource, Gpu},
};

use crate::gpu::{Driver, Needs};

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
        None => super::family(profile.os).driver(profile.os, &needs)?,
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
