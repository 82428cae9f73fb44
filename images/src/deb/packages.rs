//! The packages that we ask for by name. Changing a list makes every lock stale.

use nodekiln_bootstrap::recipe::NodeComponent;

/// What the stages' scripts run. The tree is unpacked and never configured.
pub(crate) const TOOLS: &[&str] = &[
    "base-files",
    "busybox-static",
    "coreutils",
    "cpio",
    "dash",
    "dpkg",
    "e2fsprogs",
    "fdisk",
    "findutils",
    "grep",
    "kmod",
    "mount",
    "netbase",
    "qemu-utils",
    "sed",
    "tar",
    "xz-utils",
    "zstd",
];

/// Every node has these, beside the essential packages.
const NODE: &[&str] = &[
    "apt",
    "ca-certificates",
    "cloud-guest-utils",
    "cloud-init",
    "dbus",
    "e2fsprogs",
    "iproute2",
    "kmod",
    "linux-image-cloud-amd64",
    "login",
    "netplan.io",
    "openssh-server",
    "procps",
    "sudo",
    "systemd-resolved",
    "systemd-sysv",
    "systemd-timesyncd",
    // The kernel depends on some maker of initramfs, for upgrades on the node. This is the least.
    "tiny-initramfs",
    "udev",
];

pub(crate) fn for_node(components: &[NodeComponent]) -> impl Iterator<Item = &'static str> {
    let components = components.iter().map(|component| match component {
        NodeComponent::CniPlugins => "containernetworking-plugins",
        NodeComponent::Conntrack => "conntrack",
        NodeComponent::Containerd => "containerd",
        NodeComponent::Curl => "curl",
        NodeComponent::Zstd => "zstd",
        NodeComponent::Ethtool => "ethtool",
        NodeComponent::Iptables => "iptables",
    });
    NODE.iter().copied().chain(components)
}
