//! What a K3s or RKE2 node needs when it is a container. Both configure containerd for it themselves.

use nodekiln_profiles::Role;
use serde_json::json;

use super::Rancher;
use crate::{ContainerFile, distribution::in_container::KUBELET_FLAGS};

/// kube-proxy may not size the kernel's table of connections.
const PROXY_FLAGS: [&str; 3] = [
    "conntrack-max-per-core=0",
    "conntrack-tcp-timeout-established=0s",
    "conntrack-tcp-timeout-close-wait=0s",
];

const SOURCE: &str = "/etc/nodekiln-container-node.yaml";

/// An install on a host clears the folder of drop-ins, so each start of the unit copies this one in.
pub(super) fn files(rancher: Rancher) -> Vec<ContainerFile> {
    let config = json!({"kubelet-arg+": KUBELET_FLAGS, "kube-proxy-arg+": PROXY_FLAGS});
    let drop_in = rancher.config_path("config.yaml.d/99-container-node.yaml");
    let mut files = vec![ContainerFile { path: SOURCE.into(), text: format!("{config:#}\n") }];
    files.extend([Role::Server, Role::Agent].map(|role| ContainerFile {
        path: format!("/etc/systemd/system/{}.d/container-node.conf", rancher.unit(role)),
        text: format!("[Service]\nExecStartPre=install -D -m 644 {SOURCE} {drop_in}\n"),
    }));
    files
}
