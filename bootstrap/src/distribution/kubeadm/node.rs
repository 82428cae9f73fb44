//! What a kubeadm node does at first boot.

use anyhow::{Context, Result};
use nodekiln_profiles::Role;

use super::{KUBECTL, api_address, care, config, coredns, pod_network};
use crate::{
    API_PORT, Node, Secret, Secrets,
    distribution::gpu_manifest,
    payload::{NodeSetup, Payloads, WriteFile, first_boot, join_unit},
    text::yaml_documents,
};

pub(super) const CONFIG: &str = "/etc/kubernetes/kubeadm.yaml";
const COREDNS: &str = "/etc/kubernetes/coredns.yaml";
const GPU: &str = "/etc/kubernetes/gpu.yaml";

/// containerd's unit counts as started before its CRI plugin is.
pub(super) const AWAIT_CONTAINERD: &str =
    "timeout 300 sh -c 'until ctr plugins ls id==cri | grep -qw ok; do sleep 1; done'\n";

/// Once a server's etcd member votes, that server must be able to start it again without the API.
const SYNC_BEFORE_ETCD: &str =
    "(until [ -s /etc/kubernetes/manifests/etcd.yaml ]; do sleep 0.2; done; sync) &\n";

pub(super) fn setup(payloads: &Payloads, node: &Node) -> Result<NodeSetup> {
    let Payloads { plan, contents, secrets, .. } = *payloads;
    let software = contents.software.as_ref().context("the profile is not locked")?;
    let mut files = pod_network::files(plan, node)?;
    if node.role == Role::Server {
        files.extend(pki_files(secrets)?);
    }
    let is_first = node.name == plan.first_server().name;
    let has_others_to_join = plan.founded && plan.servers().count() > 1;
    let shared = api_address::hold(plan, node).filter(|_| node.role == Role::Server);
    let (unit, hold) = shared.unzip();
    files.extend(unit);
    let mut script = format!("{AWAIT_CONTAINERD}skipped=\n");
    script += &first_boot::if_resumed(concat!(include_str!("resume.sh"), "skipped=preflight"));
    let documents = if is_first && !has_others_to_join {
        files.push(WriteFile::public(COREDNS, coredns::manifest(plan, software)?));
        script.extend(hold);
        let mut init =
            format!("kubeadm init --config {CONFIG} --skip-token-print --skip-phases=$skipped");
        if plan.restores {
            script += &care::restore(software, node)?;
            init += " --ignore-preflight-errors DirAvailable--var-lib-etcd";
        }
        script += &(init + "\n");
        script += &format!("{KUBECTL} apply --server-side --validate=false -f {COREDNS}\n");
        if let Some(manifest) = gpu_manifest::manifest(plan, false)? {
            files.push(WriteFile::public(GPU, manifest));
            script += &format!("{KUBECTL} apply --server-side --validate=false -f {GPU}\n");
        }
        config::init(plan, node, software, secrets)?
    } else {
        // A server's API port opens only once it is a member of etcd.
        script.extend(join_unit::previous_server(plan, node).map(|previous| {
            let port = format!("/dev/tcp/{}/{API_PORT}", previous.address);
            format!(
                "timeout 3600 bash -c 'until : <{port}; do sleep 2; done 2>/dev/null' || true\n"
            )
        }));
        if node.role == Role::Server {
            script += SYNC_BEFORE_ETCD;
        }
        script += &join();
        script.extend(hold.map(|hold| {
            let ask = format!("{KUBECTL} --server https://{}:{API_PORT}", node.address);
            format!("timeout 600 sh -c 'until {ask} get --raw /readyz; do sleep 2; done'\n{hold}")
        }));
        config::join(plan, node, secrets)?
    };
    files.push(WriteFile::private(CONFIG, &Secret::new(yaml_documents(&documents)?)));
    let units = Vec::from_iter(pod_network::units(plan));
    files.extend(join_unit::files(
        node,
        &format!("containerd.service {}", units.join(" ")),
        &script,
    ));
    Ok(NodeSetup {
        files,
        commands: vec![
            [vec!["systemctl", "enable", "--no-reload"], units].concat(),
            join_unit::START.into(),
        ],
        routes: pod_network::routes(plan).chain(api_address::route(plan)).collect(),
    })
}

/// After an interruption this server's etcd member may be down, and the Node may still be Ready.
/// kubeadm refuses to join until Kubernetes has noticed that the kubelet is stopped.
fn join() -> String {
    format!(
        "if [ -z \"$skipped\" ]; then\n    \
             kubeadm join --config {CONFIG}\n\
         else\n    \
             timeout 1800 sh -c 'until kubeadm join --config {CONFIG} --skip-phases=preflight,check-etcd; do sleep 5; done'\n\
         fi\n"
    )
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
