//! The packages that we ask for by name. A change to a list needs a new `Edition`.

use anyhow::{Context, Result, ensure};
use nodekiln_bootstrap::recipe::NodeComponent;
use nodekiln_profiles::{Initramfs, Platform, Profile};

use super::Rpm;

/// Debian's builds of dnf, rpm and an OpenPGP verifier.
pub(super) const TOOLS: &[&str] = &["python3-dnf", "rpm", "sqv"];

/// What compiles GPU modules. It needs no DKMS, and so no EPEL.
#[rustfmt::skip]
pub(super) const COMPILER: &[&str] = &[
    "coreutils", "diffutils", "findutils", "gawk", "gcc", "gcc-c++", "glibc-minimal-langpack", "grep",
    "kernel-devel", "make", "patch", "sed",
];

const NODE: &[&str] = &[
    "NetworkManager",
    "ca-certificates",
    "chrony",
    "cloud-init",
    "cloud-utils-growpart",
    "coreutils",
    "dbus",
    "dnf",
    // For a kernel that is installed on the node.
    "dracut-config-generic",
    "e2fsprogs",
    "findutils",
    // Without it, the solver may pick every language.
    "glibc-minimal-langpack",
    "grub2-efi-x64",
    "grub2-pc-modules",
    "grub2-tools",
    "grubby",
    "hostname",
    "iproute",
    "kernel",
    "kmod",
    "openssh-server",
    "procps-ng",
    "rocky-release",
    "rootfiles",
    "shadow-utils",
    "shim-x64",
    "sudo",
    "systemd",
    "systemd-pam",
    "systemd-udev",
    "tar",
    "util-linux",
];

const SELINUX: &[&str] =
    &["audit", "libselinux-utils", "policycoreutils", "selinux-policy-targeted"];

pub(super) fn for_node(
    release: &Rpm,
    profile: &Profile,
    components: &[NodeComponent],
) -> Result<Vec<&'static str>> {
    ensure!(
        profile.initramfs == Initramfs::Ours,
        "profile {}: {} has no initramfs-tools\nhint: remove `initramfs`",
        profile.name,
        profile.os
    );
    let (metal, ten) = (profile.platform == Platform::Metal, matches!(release, Rpm::Rocky10));
    let optional = [
        // Rocky 9 has it in linux-firmware.
        ("amd-ucode-firmware", metal && ten),
        // br_netfilter and the iptables matches.
        ("kernel-modules-extra", ten),
        ("linux-firmware", metal),
        ("microcode_ctl", metal),
        // Rocky 10 has it in shadow-utils.
        ("passwd", !ten),
    ];
    let mut names = NODE.to_vec();
    names.extend(optional.into_iter().filter_map(|(name, wanted)| wanted.then_some(name)));
    names.extend(SELINUX.iter().filter(|_| profile.selinux));
    for component in components {
        names.push(package_of(*component).with_context(|| {
            format!(
                "profile {}: {} needs containerd from the OS, and {} has no such package\n\
                 hint: use k3s or rke2, which bring their own, or Debian or Ubuntu",
                profile.name, profile.kubernetes.distribution, profile.os
            )
        })?);
    }
    Ok(names)
}

pub(crate) fn package_of(component: NodeComponent) -> Option<&'static str> {
    match component {
        NodeComponent::CniPlugins | NodeComponent::Containerd => None,
        NodeComponent::Conntrack => Some("conntrack-tools"),
        NodeComponent::Curl => Some("curl"),
        NodeComponent::Ethtool => Some("ethtool"),
        NodeComponent::Iptables => Some("iptables-nft"),
        NodeComponent::Zstd => Some("zstd"),
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use nodekiln_profiles::{Os, Profile, ProfileSource};

    #[test]
    fn kubeadm_is_refused() {
        let debian = ProfileSource::find("debian13-kubeadm-1.32", Path::new("")).unwrap();
        let profile = Profile { name: "edge".into(), os: Os::Rocky9, ..debian.load().unwrap() };
        assert_eq!(
            crate::check_profile(&profile).unwrap_err().to_string(),
            "profile edge: kubeadm needs containerd from the OS, and rocky9 has no such package\n\
             hint: use k3s or rke2, which bring their own, or Debian or Ubuntu"
        );
    }
}
