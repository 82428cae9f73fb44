//! What a profile's GPUs need of a driver, whatever the OS.

use std::ops::RangeInclusive;

use nodekiln_profiles::{
    FileError,
    gpu::{Branch, Device, Flavour, Generation, Gpu},
};

/// The first branch with open modules that data centres can use.
const OLDEST: Branch = Branch(515);
const NEWEST: Branch = Branch(999);

/// The last branch with proprietary modules for the generations before Turing.
const LAST_FOR_VOLTA: Branch = Branch(580);

pub(crate) struct Needs<'a> {
    pub(crate) gpu: &'a Gpu,
    pub(crate) flavour: Flavour,
}

impl<'a> Needs<'a> {
    pub(crate) fn of(gpu: &'a Gpu) -> Result<Self, FileError> {
        let first =
            |is: fn(Generation) -> bool| gpu.devices.iter().find(|it| is(it.id.generation()));
        if let Some(device) = first(|it| it == Generation::Kepler) {
            return Err(gpu.error(
                "model",
                format!("{}, which no driver after branch 470 serves", describe(device)),
                "use a Maxwell or later GPU, or leave out `[gpu]` and run the node without it",
            ));
        }
        let is_guest = gpu.devices.iter().any(|device| device.is_virtual);
        if (gpu.vgpu || is_guest) && gpu.driver.is_none() {
            return Err(gpu.error(
                if gpu.vgpu { "vgpu" } else { "model" },
                "a vGPU guest needs NVIDIA's licensed guest driver, and none is supplied",
                "serve its packages from one of the profile's `repositories` and name them in \
                 `gpu.driver`, or pass the whole GPU through",
            ));
        }
        let old = first(|it| it == Generation::MaxwellToVolta);
        let new = first(|it| it >= Generation::Blackwell);
        let only = |device, flavour| {
            format!("{}, which only the {flavour} modules serve", describe(device))
        };
        let (needed, device) = match (old, new) {
            (Some(old), Some(new)) => {
                let causes = [only(old, Flavour::Proprietary), only(new, Flavour::Open)];
                let cause = format!("no one driver serves these GPUs: {}", causes.join("; "));
                return Err(gpu.error(
                    "model",
                    cause,
                    "make a profile for each, and give each pool its own",
                ));
            }
            (Some(old), None) => (Flavour::Proprietary, Some(old)),
            (None, new) => (Flavour::Open, new),
        };
        let flavour = gpu.flavour.unwrap_or(needed);
        if let Some(device) = device.filter(|_| flavour != needed) {
            let hint = format!("remove `flavour`, or set it to \"{needed}\"");
            return Err(gpu.error("flavour", only(device, needed), hint));
        }
        let needs = Self { gpu, flavour };
        gpu.branch
            .iter()
            .try_for_each(|branch| needs.check(*branch, "branch", "remove `branch`"))?;
        Ok(needs)
    }

    pub(crate) fn must_compile(&self) -> bool {
        !self.gpu.patches.is_empty() || self.gpu.signing.is_some()
    }

    /// Fails, at `key`, unless `branch` serves every device. `way_out` ends the hint.
    pub(crate) fn check(&self, branch: Branch, key: &str, way_out: &str) -> Result<(), FileError> {
        let range = |device: &Device| branches(device.id.generation());
        let (cause, range) = match self.gpu.devices.iter().find(|it| !range(it).contains(&branch)) {
            Some(device) => (
                format!("{}, which branch {branch} does not serve", describe(device)),
                range(device),
            ),
            None if branch < OLDEST => {
                (format!("branch {branch} is out of support"), OLDEST..=NEWEST)
            }
            None => return Ok(()),
        };
        let working = match range.into_inner() {
            (first, NEWEST) => format!("{first} or later"),
            (first, last) => format!("{first} to {last}"),
        };
        Err(self.gpu.error(key, cause, format!("branch {working} would work: {way_out}")))
    }
}

fn branches(generation: Generation) -> RangeInclusive<Branch> {
    match generation {
        Generation::Kepler | Generation::MaxwellToVolta => OLDEST..=LAST_FOR_VOLTA,
        Generation::TuringToHopper => OLDEST..=NEWEST,
        Generation::Blackwell => Branch(570)..=NEWEST,
        Generation::BlackwellUltra => Branch(580)..=NEWEST,
    }
}

fn describe(device: &Device) -> String {
    format!("`{}` is {}", device.name, device.id.generation())
}
