//! What a kubeadm node does at first boot.

use anyhow::Result;
use nodekiln_profiles::Role;

use super::{KUBECTL, config, coredns, pod_network};
use crate::{
    Node, Plan, Secret, Secrets, Software,
    cloud_init::{NodeSetup, WriteFile},
    lifecycle::API_PORT,
    text::yaml_documents,
};

pub(super) const JOIN_UNIT: &str = "nodekiln-join.service";

const CONFIG: &str = "/etc/kubernetes/kubeadm.yaml";
const COREDNS: &str = "/etc/kubernetes/coredns.yaml";

/// containerd's unit counts as started before its CRI plugin is.
const SCRIPT_START: &str = "#!/bin/sh\nset -eu\n\
    timeout 300 sh -c 'until ctr plugins ls id==cri | grep -qw ok; do sleep 1; done'\n";

pub(super) fn setup(
    plan: &Plan,
    node: &Node,
    software: &Software,
    secrets: &Secrets,
) -> Result<NodeSetup> {
    let mut files = Vec::from(pod_network::files(plan)?);
    if node.role == Role::Server {
        files.extend(pki_files(secrets)?);
    }
    let mut script = SCRIPT_START.to_owned();
    let documents = if node == plan.first_server() {
        files.push(WriteFile::public(COREDNS, coredns::manifest(plan, software)?));
        script += &format!("kubeadm init --config {CONFIG} --skip-token-print\n");
        script += &format!("{KUBECTL} apply --server-side --validate=false -f {COREDNS}\n");
        config::init(plan, software, secrets)?
    } else {
        script.extend(wait_for_previous_server(plan, node));
        script += &format!("kubeadm join --config {CONFIG}\n");
        config::join(plan, node, secrets)?
    };
    files.extend([
        WriteFile::private(CONFIG, &Secret::new(yaml_documents(&documents)?)),
        WriteFile::script("/usr/local/sbin/nodekiln-join", script),
        WriteFile::public(
            format!("/etc/systemd/system/{JOIN_UNIT}"),
            include_str!("files/nodekiln-join.service"),
        ),
    ]);
    Ok(NodeSetup {
        files,
        commands: vec![
            vec!["systemctl", "enable", "--no-reload", pod_network::UNIT],
            vec!["systemctl", "start", "--no-block", JOIN_UNIT],
        ],
        routes: vec![pod_network::route(plan)],
    })
}

/// etcd admits one member at a time, and a server's API port opens only once it is one.
fn wait_for_previous_server(plan: &Plan, node: &Node) -> Option<String> {
    let mut pairs = plan.servers().zip(plan.servers().skip(1));
    let address = pairs.find(|(_, server)| *server == node)?.0.address;
    Some(format!(
        "timeout 3600 bash -c 'until : </dev/tcp/{address}/{API_PORT}; do sleep 2; done 2>/dev/null'\n"
    ))
}

/// Every server holds the authorities, and kubeadm issues the node's own certificates from them.
fn pki_files(secrets: &Secrets) -> Result<Vec<WriteFile>> {
    let pki = &secrets.pki;
    let path = |name: &str| format!("/etc/kubernetes/pki/{name}");
    let mut files = vec![
        WriteFile::public(path("sa.pub"), pki.service_account_public_key()?),
        WriteFile::private(path("sa.key"), &pki.service_account_key),
    ];
    for (name, authority) in [
        ("ca", &pki.cluster_ca),
        ("etcd/ca", &pki.etcd_ca),
        ("front-proxy-ca", &pki.front_proxy_ca),
    ] {
        files.push(WriteFile::public(path(name) + ".crt", &authority.certificate));
        files.push(WriteFile::private(path(name) + ".key", &authority.key));
    }
    Ok(files)
}
