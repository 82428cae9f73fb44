//! KVM where it works, and otherwise emulation with a slowed guest clock.

use std::{fmt, fs::OpenOptions, time::Duration};

use anyhow::{Context, Result, bail};
use nodekiln_host::Settings;
use serde::{Deserialize, Serialize};

/// Small enough that idle waits stay short, and large enough for Kubernetes' fixed deadlines with
/// three nodes on two cores.
const DEFAULT_CLOCK_FACTOR: u32 = 4;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "lowercase")]
pub enum Accelerator {
    Kvm,
    /// Guests are told that the host's TSC is `clock_factor` times as fast as it is, so their time
    /// passes that much more slowly and every timeout in them stretches.
    Tcg {
        clock_factor: u32,
        host_tsc_khz: u64,
    },
}

impl Accelerator {
    /// Follows `NODEKILN_ACCEL` and `NODEKILN_CLOCK_FACTOR`. Also says which it is, and why.
    pub fn choose(settings: &Settings) -> Result<(Self, String)> {
        let cpuinfo = fs_err::read_to_string("/proc/cpuinfo")?;
        let reason = match settings.text("NODEKILN_ACCEL").unwrap_or_default() {
            "" | "auto" => kvm_obstacle(&cpuinfo),
            "tcg" => Some("NODEKILN_ACCEL is tcg".to_owned()),
            "kvm" => match kvm_obstacle(&cpuinfo) {
                Some(obstacle) => bail!("NODEKILN_ACCEL is kvm, but {obstacle}"),
                None => None,
            },
            other => bail!("NODEKILN_ACCEL is `{other}`\nhint: use auto, kvm or tcg"),
        };
        let Some(reason) = reason else { return Ok((Self::Kvm, Self::Kvm.to_string())) };
        let clock_factor = match settings.text("NODEKILN_CLOCK_FACTOR").unwrap_or_default() {
            "" => DEFAULT_CLOCK_FACTOR,
            text => {
                text.parse().ok().filter(|factor| (1..=30).contains(factor)).with_context(|| {
                    format!(
                        "NODEKILN_CLOCK_FACTOR is `{text}`\nhint: use a whole number from 1 to 30"
                    )
                })?
            }
        };
        let host_tsc_khz = tsc_khz(&cpuinfo).context("nodes can be run only on x86-64 hosts")?;
        let tcg = Self::Tcg { clock_factor, host_tsc_khz };
        Ok((tcg, format!("{tcg}, since {reason}")))
    }

    /// How long `guest_time` takes on the host's clock.
    pub(crate) fn on_host(self, guest_time: Duration) -> Duration {
        match self {
            Self::Kvm => guest_time,
            Self::Tcg { clock_factor, .. } => guest_time * clock_factor,
        }
    }

    /// The rate that a guest is told, if its clock is to be slowed.
    pub(super) fn claimed_tsc_khz(self) -> Option<u64> {
        let Self::Tcg { clock_factor, host_tsc_khz } = self else { return None };
        Some(host_tsc_khz * u64::from(clock_factor))
    }
}

impl fmt::Display for Accelerator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Kvm => f.write_str("KVM"),
            Self::Tcg { clock_factor, .. } => {
                write!(f, "TCG with the guest clock slowed {clock_factor} times")
            }
        }
    }
}

/// The model and the TSC's rate, which is rounded since each boot measures it anew.
pub(super) fn host_cpu() -> Result<String> {
    let cpuinfo = fs_err::read_to_string("/proc/cpuinfo")?;
    let model = cpu_field(&cpuinfo, "model name").unwrap_or_default();
    Ok(format!("{model} at {} MHz", (tsc_khz(&cpuinfo).unwrap_or(0) + 5000) / 10_000 * 10))
}

fn cpu_field<'a>(cpuinfo: &'a str, name: &str) -> Option<&'a str> {
    let mut fields = cpuinfo.lines().filter_map(|line| line.split_once(':'));
    fields.find(|(key, _)| key.trim() == name).map(|(_, value)| value.trim())
}

fn kvm_obstacle(cpuinfo: &str) -> Option<String> {
    let mut flags = cpu_field(cpuinfo, "flags").unwrap_or_default().split(' ');
    if !flags.any(|flag| flag == "vmx" || flag == "svm") {
        return Some("the CPU offers no virtualisation".to_owned());
    }
    let error = OpenOptions::new().read(true).write(true).open("/dev/kvm").err()?;
    Some(format!("/dev/kvm cannot be opened: {error}"))
}

/// On x86, Linux reports twice the TSC's rate in MHz as `bogomips`.
fn tsc_khz(cpuinfo: &str) -> Option<u64> {
    Some((cpu_field(cpuinfo, "bogomips")?.parse::<f64>().ok()? * 500.0).round() as u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    const CPUINFO: &str = "processor\t: 0\nflags\t\t: fpu svm_lock tsc\nbogomips\t: 5192.29\n";

    #[test]
    fn reads_the_host_cpu() {
        assert_eq!(tsc_khz(CPUINFO), Some(2_596_145));
        assert_eq!(kvm_obstacle(CPUINFO).unwrap(), "the CPU offers no virtualisation");
    }
}
