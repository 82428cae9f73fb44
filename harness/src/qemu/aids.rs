//! Everything that the harness gives a guest and a real platform would not.
//!
//! Any of these can hide a fault of the image, so a report names those that its run used, and
//! [`BareMachine`](super::BareMachine) boots with none.

use std::collections::BTreeSet;

use nodekiln_images::Image;
use nodekiln_profiles::keyword_enum;

use super::Accelerator;

keyword_enum! {
    pub enum Aid {
        /// QEMU loads the image's kernel itself, past the firmware and the boot loader.
        DirectKernel = "direct-kernel",
        /// One more NIC, to which vendor-data gives an address.
        ControlNetwork = "control-network",
        /// Vendor-data lets the harness log in as root.
        RootKey = "root-key",
        /// A virtio source of random numbers.
        Entropy = "entropy",
        /// The hardware clock starts at the cluster's time, which may be behind the host's.
        ClusterTime = "cluster-time",
        QuietConsole = "quiet-console",
        /// The machine's SATA ports are empty, and slow to probe.
        NoAhci = "no-ahci",
        SlowedClock = "slowed-clock",
        /// This and the next two are costly to emulate.
        NoHardening = "no-hardening",
        NoAudit = "no-audit",
        NoAppArmor = "no-apparmor",
    }
}

impl Aid {
    /// What a cluster's node gets. With `confined`, it keeps AppArmor under emulation too.
    pub(crate) fn of_node(
        image: &Image,
        accelerator: Accelerator,
        confined: bool,
    ) -> BTreeSet<Self> {
        let is_emulated = accelerator != Accelerator::Kvm;
        let applies = |aid: &Self| match aid {
            Self::SlowedClock | Self::NoHardening => is_emulated,
            // SELinux reports its denials through the audit system.
            Self::NoAudit => is_emulated && !image.selinux,
            Self::NoAppArmor => is_emulated && !confined,
            _ => true,
        };
        Self::ALL.iter().copied().filter(applies).collect()
    }

    pub fn kernel_arguments(self, accelerator: Accelerator) -> Option<String> {
        let fixed = match self {
            Self::DirectKernel
            | Self::ControlNetwork
            | Self::RootKey
            | Self::Entropy
            | Self::ClusterTime => return None,
            // Every other clock is hidden, or the kernel would find the TSC out and correct it. It would
            // spend seconds on the APIC's timer, and then reject it.
            Self::SlowedClock => {
                return accelerator.claimed_tsc_khz().map(|khz| {
                    format!(
                        "tsc_early_khz={khz} tsc=reliable clocksource=tsc nohpet pmtmr=0 no_timer_check noapictimer"
                    )
                });
            }
            Self::QuietConsole => "loglevel=5",
            Self::NoAhci => "module_blacklist=ahci",
            Self::NoHardening => "mitigations=off init_on_alloc=0",
            Self::NoAudit => "audit=0",
            Self::NoAppArmor => "apparmor=0",
        };
        Some(fixed.to_owned())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing;

    #[test]
    fn only_emulation_turns_a_guests_defences_off() {
        let tcg = Accelerator::Tcg { clock_factor: 4, host_tsc_khz: 1 };
        let withheld = |selinux, accelerator, confined| {
            let given = Aid::of_node(&Image { selinux, ..testing::image() }, accelerator, confined);
            Vec::from_iter(Aid::ALL.iter().copied().filter(|aid| !given.contains(aid)))
        };
        assert_eq!(withheld(false, tcg, false), []);
        assert_eq!(withheld(true, tcg, false), [Aid::NoAudit]);
        assert_eq!(withheld(false, tcg, true), [Aid::NoAppArmor]);
        assert_eq!(
            withheld(false, Accelerator::Kvm, false),
            [Aid::SlowedClock, Aid::NoHardening, Aid::NoAudit, Aid::NoAppArmor]
        );
    }

    #[test]
    fn the_manual_lists_every_aid() {
        let page = include_str!("../../../docs/scenarios.md");
        for aid in Aid::ALL {
            assert!(page.contains(&format!("`{aid}`")), "docs/scenarios.md lacks `{aid}`");
        }
    }
}
