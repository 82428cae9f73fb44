//! What a profile needs of an NVIDIA driver, and the proof that an image holds it whole.

mod device_table;
mod needs;
pub(crate) mod proof;
#[cfg(test)]
mod tests;

use nodekiln_profiles::{
    Profile,
    gpu::{Branch, DriverSource, Flavour},
};

pub(crate) use self::needs::Needs;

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
