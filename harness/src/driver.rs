//! What a local cluster's nodes are: VMs or containers.

use std::{fmt, time::Duration};

use anyhow::Result;
use nodekiln_host::{
    Settings,
    programs::{HostNeed, SETPRIV},
};
use nodekiln_images::DiskFormat;
use nodekiln_profiles::keyword_enum;
use serde::{Deserialize, Serialize};

use crate::{
    container,
    qemu::{self, Accelerator},
};

keyword_enum! {
    /// The driver that a user asks for.
    pub enum DriverKind {
        Qemu = "qemu",
        Container = "container",
    }
}

/// A driver, as it runs on this host.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "lowercase")]
pub enum Driver {
    Container,
    #[serde(untagged)]
    Qemu(Accelerator),
}

impl DriverKind {
    /// The programs that the host must have to run a cluster.
    pub fn needs(self) -> Vec<HostNeed> {
        let own = match self {
            Self::Qemu => vec![
                qemu::emulator(),
                HostNeed::new(
                    qemu::IMAGE_PROGRAM,
                    ["qemu-utils", "qemu-img"],
                    "makes the nodes' overlay disks",
                ),
            ],
            Self::Container => container::NEEDS.into(),
        };
        let ssh =
            HostNeed::new("ssh", ["openssh-client", "openssh-clients"], "opens a shell on a node");
        [own, vec![SETPRIV, ssh]].concat()
    }

    /// The form of an image that its nodes boot.
    pub fn image_format(self) -> DiskFormat {
        match self {
            Self::Qemu => DiskFormat::Qcow2,
            Self::Container => DiskFormat::Tar,
        }
    }

    /// Fails if this host cannot run such nodes. Otherwise also says how it will, and why.
    pub fn on_this_host(self, settings: &Settings) -> Result<(Driver, String)> {
        match self {
            Self::Container => Ok((Driver::Container, container::check_host()?)),
            Self::Qemu => {
                let (accelerator, mut explanation) = Accelerator::choose(settings)?;
                if accelerator != Accelerator::Kvm {
                    explanation +=
                        ". `--driver container` is much faster, but tests no kernel or disk";
                }
                Ok((Driver::Qemu(accelerator), explanation))
            }
        }
    }
}

impl Driver {
    pub fn kind(self) -> DriverKind {
        match self {
            Self::Qemu(_) => DriverKind::Qemu,
            Self::Container => DriverKind::Container,
        }
    }

    /// `None` for containers.
    pub fn accelerator(self) -> Option<Accelerator> {
        match self {
            Self::Qemu(accelerator) => Some(accelerator),
            Self::Container => None,
        }
    }

    /// The parts of an image that a run with this driver does not exercise.
    pub(crate) fn not_proven(self) -> &'static [&'static str] {
        match self {
            Self::Qemu(_) => &[],
            Self::Container => &container::NOT_PROVEN,
        }
    }

    /// How long `node_time` takes on the host's clock.
    pub(crate) fn on_host(self, node_time: Duration) -> Duration {
        self.accelerator().map_or(node_time, |accelerator| accelerator.on_host(node_time))
    }
}

impl fmt::Display for Driver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Qemu(accelerator) => write!(f, "QEMU on {accelerator}"),
            Self::Container => f.write_str("containers"),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json, to_value};

    use super::*;

    #[test]
    fn a_vm_is_stored_as_its_accelerator() {
        let tcg = Accelerator::Tcg { clock_factor: 4, host_tsc_khz: 9 };
        for (driver, stored) in [
            (Driver::Qemu(Accelerator::Kvm), json!({"kind": "kvm"})),
            (Driver::Qemu(tcg), json!({"kind": "tcg", "clock_factor": 4, "host_tsc_khz": 9})),
            (Driver::Container, json!({"kind": "container"})),
        ] {
            assert_eq!(to_value(driver).unwrap(), stored);
            assert_eq!(from_value::<Driver>(stored).unwrap(), driver);
        }
    }
}
