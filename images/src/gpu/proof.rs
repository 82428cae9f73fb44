//! Checks that an image's modules suit its kernel, and that all of its driver has one version.

use std::{fmt, path::Path};

use anyhow::{Result, bail};
use fs_err as fs;
use nodekiln_profiles::gpu::{DriverVersion, Flavour, Gpu, PciId};
use serde::{Deserialize, Serialize};

use super::{Driver, device_table};

/// Defines the shell function whose findings [`prove`] reads.
pub(crate) const SURVEY: &str = include_str!("survey.sh");

/// What has been checked of a GPU image.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct GpuProof {
    pub driver: DriverVersion,
    pub flavour: Flavour,
    /// The release that the kernel has, and that the modules were built for.
    pub kernel: String,
    pub signer: Option<String>,
    /// The profile's devices, all of which the module lists.
    pub devices: Vec<PciId>,
    /// The firmware, libraries and programs that have the module's version.
    pub matching_files: Vec<String>,
    pub has_runtime: bool,
}

struct Module<'a> {
    name: &'static str,
    info: &'a str,
}

struct Part<'a> {
    name: &'a str,
    path: &'a str,
    versions: &'a str,
}

/// Reports every fault at once.
pub(crate) fn prove(survey: &Path, gpu: &Gpu, driver: &Driver) -> Result<GpuProof> {
    let read = |name: &str| fs::read_to_string(survey.join(name)).unwrap_or_default();
    let (kernel, infos) =
        (read("kernel").trim().to_owned(), ["nvidia.info", "nvidia-uvm.info"].map(read));
    let modules = [
        Module { name: "nvidia", info: &infos[0] },
        Module { name: "nvidia-uvm", info: &infos[1] },
    ];
    let main = &modules[0];
    let Ok(version) = main.field("version").parse::<DriverVersion>() else {
        return fail(&[format!(
            "the kernel {kernel} has no module `nvidia` that states a version"
        )]);
    };
    let mut faults: Vec<_> =
        modules.iter().flat_map(|it| it.faults(&kernel, &version, gpu)).collect();

    let flavour =
        if main.field("license").contains("MIT") { Flavour::Open } else { Flavour::Proprietary };
    if flavour != driver.flavour && (gpu.driver.is_none() || gpu.flavour.is_some()) {
        faults.push(format!("the module is {flavour}, and should be {}", driver.flavour));
    }
    if let Some(branch) =
        driver.branch.filter(|it| !version.as_str().starts_with(&format!("{it}.")))
    {
        faults.push(format!("the module is {version}, which is not of branch {branch}"));
    }
    let listed = device_table::read(&fs::read(survey.join("nvidia.ko"))?);
    for device in gpu.devices.iter().filter(|device| !listed.contains(&device.id)) {
        faults.push(format!(
            "{} is not among the {} GPUs that driver {version} lists",
            device.id,
            listed.len()
        ));
    }

    let (parts, files) = (read("parts"), read("files"));
    let parts = Vec::from_iter(parts.lines().filter_map(Part::parse));
    let has_runtime = parts.iter().any(|part| part.name == "runtime");
    if let Some(runtime) = gpu.setup().runtime.filter(|_| !has_runtime && gpu.has_toolkit()) {
        faults.push(format!("the toolkit did not bring {runtime}"));
    }
    let mut matching_files = check_parts(&parts, &version, gpu, &mut faults);
    matching_files.extend(check_files(&files, &version, flavour, &mut faults));
    matching_files.sort();
    matching_files.dedup();
    if !faults.is_empty() {
        return fail(&faults);
    }
    Ok(GpuProof {
        driver: version,
        flavour,
        kernel,
        signer: Some(main.field("signer").to_owned()).filter(|it| !it.is_empty()),
        devices: gpu.devices.iter().map(|device| device.id).collect(),
        matching_files,
        has_runtime,
    })
}

fn fail(faults: &[String]) -> Result<GpuProof> {
    bail!(
        "the image's GPU driver would not work:\n  {}\n\
         hint: remove what the profile adds of another driver or kernel, or choose another `gpu.branch`",
        faults.join("\n  ")
    )
}

/// What is loaded or run must state the version in its bytes. Returns the paths that do.
fn check_parts(
    parts: &[Part],
    version: &DriverVersion,
    gpu: &Gpu,
    faults: &mut Vec<String>,
) -> Vec<String> {
    let needed = ["libcuda", "libnvidia-ml", "nvidia-smi"].into_iter();
    for name in needed.chain(gpu.fabric_manager.then_some("fabric-manager")) {
        if parts.iter().all(|part| part.name != name) {
            faults.push(format!("{name} is missing"));
        }
    }
    let (matching, others): (Vec<&Part>, Vec<&Part>) =
        (parts.iter().filter(|it| it.name != "runtime"))
            .partition(|part| part.versions.split(' ').any(|it| it == version.as_str()));
    faults.extend(others.iter().map(|Part { path, versions, .. }| match versions.trim() {
        "" => format!("{path} states no version, and the module is {version}"),
        stated => format!("{path} is {stated:.60}, and the module is {version}"),
    }));
    matching.iter().map(|part| part.path.to_owned()).collect()
}

/// Libraries and firmware carry the version in their paths. Returns those that have this one.
fn check_files(
    files: &str,
    version: &DriverVersion,
    flavour: Flavour,
    faults: &mut Vec<String>,
) -> Vec<String> {
    let firmware = format!("/firmware/nvidia/{version}/");
    let mut matching =
        Vec::from_iter(files.lines().filter(|it| it.contains(&firmware)).map(str::to_owned));
    // The proprietary module can do without it.
    if matching.is_empty() && flavour == Flavour::Open {
        faults.push(format!("there is no GSP firmware for {version}"));
    }
    for path in files.lines() {
        match path.rsplit_once(".so.").and_then(|(_, ending)| ending.parse::<DriverVersion>().ok())
        {
            Some(own) if own == *version => matching.push(path.to_owned()),
            Some(own) => {
                faults.push(format!("{path} is of driver {own}, and the module is {version}"))
            }
            None => {}
        }
    }
    matching
}

impl Module<'_> {
    /// Empty if `modinfo` printed no such field.
    fn field(&self, name: &str) -> &str {
        let value = self.info.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
        value.unwrap_or_default().trim()
    }

    fn faults(&self, kernel: &str, version: &DriverVersion, gpu: &Gpu) -> Vec<String> {
        let (name, own) = (self.name, self.field("version"));
        let Some(built_for) = self.field("vermagic").split_whitespace().next() else {
            return vec![format!("the kernel {kernel} has no module `{name}`")];
        };
        let faults = [
            (
                built_for != kernel,
                format!(
                    "`{name}` was built for the kernel {built_for}, and the image boots {kernel}"
                ),
            ),
            (
                !own.is_empty() && own != version.as_str(),
                format!("`{name}` is {own}, and `nvidia` is {version}"),
            ),
            (
                (gpu.secure_boot || gpu.signing.is_some()) && self.field("signer").is_empty(),
                format!("`{name}` is not signed, so Secure Boot would refuse it"),
            ),
        ];
        faults.into_iter().filter_map(|(is_so, fault)| is_so.then_some(fault)).collect()
    }
}

impl<'a> Part<'a> {
    fn parse(line: &'a str) -> Option<Self> {
        let mut fields = line.split('\t');
        Some(Self { name: fields.next()?, path: fields.next()?, versions: fields.next()? })
    }
}

impl fmt::Display for GpuProof {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { driver, flavour, kernel, matching_files, .. } = self;
        write!(f, "the {flavour} NVIDIA modules {driver} suit the kernel {kernel}")?;
        write!(f, " and {} files of the driver", matching_files.len())?;
        self.devices.iter().try_for_each(|device| write!(f, "; they list {device}"))
    }
}
