//! Everything that the harness gives a node and a real platform would not.
//!
//! Any of these can hide a fault of the image, so a report names those that its run used, and
//! `first-boot` boots with none.

use nodekiln_profiles::keyword_enum;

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
        /// The chipset's watchdog counts the host's time, so a slowed guest would feed it too late.
        NoWatchdog = "no-watchdog",
        /// This and the next two are costly to emulate.
        NoHardening = "no-hardening",
        NoAudit = "no-audit",
        NoAppArmor = "no-apparmor",
        /// A container starts the image's systemd on the host's kernel, with an empty `/etc/fstab`, a
        /// boot id of its own and no keyrings.
        HostKernel = "host-kernel",
        /// The payload lies in cloud-init's seed folder, and not on a disk.
        SeedFolder = "seed-folder",
        /// A veth has no permanent MAC, so systemd-networkd matches it by name.
        NicByName = "nic-by-name",
        /// The image layers and large files under `/var` are links to files that nodes share.
        SharedFiles = "shared-files",
        /// The kubelet, containerd and kube-proxy leave the host's kernel, swap and disk alone.
        UserNamespace = "user-namespace",
        /// A data disk is a folder.
        DataFolder = "data-folder",
        /// systemd is told to accept the host's cgroup v1.
        CgroupV1 = "cgroup-v1",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_manual_lists_every_aid() {
        let page = include_str!("../../docs/scenarios.md");
        for aid in Aid::ALL {
            assert!(page.contains(&format!("`{aid}`")), "docs/scenarios.md lacks `{aid}`");
        }
    }
}
