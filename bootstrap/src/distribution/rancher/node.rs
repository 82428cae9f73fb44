//! What a K3s or RKE2 node does at first boot.

use anyhow::Result;
use nodekiln_profiles::{Role, cluster::Host};

use super::{
    Rancher, care,
    config::{self, Entry},
    data_dir, manifests, registries, unpacked,
};
use crate::{
    API_PORT, Node, Plan,
    payload::{NodeSetup, Payloads, WriteFile, first_boot, join_unit},
    text::quote,
};

/// Where the first server keeps what it needs only if it does found the cluster, or only if not.
const STAGING: &str = "/etc/rancher/nodekiln";

pub(super) fn setup(rancher: Rancher, payloads: &Payloads, node: &Node) -> Result<NodeSetup> {
    let plan = payloads.plan;
    let config_path = rancher.config_path("config.yaml");
    let config = |entry| config::config(rancher, payloads, node, entry);
    let (mut files, mut script) = (Vec::new(), data_dir::script(rancher, plan, node)?);
    script += &unpacked::join_script(rancher, plan);
    script += &first_boot::if_resumed(&delete_empty_files(rancher));
    script += include_str!("node-password.sh");

    let peers = peers(plan, node);
    let may_found = node.name == plan.first_server().name && (!plan.founded || peers.is_empty());
    if may_found {
        files.push(WriteFile::private(&config_path, &config(Entry::Found)?));
        files.push(WriteFile::private(format!("{STAGING}/join.yaml"), &config(Entry::Join(None))?));
        let pki = &payloads.secrets.pki;
        for (name, authority) in [("server-ca", &pki.server_ca), ("client-ca", &pki.cluster_ca)] {
            files.push(WriteFile::public(format!("{STAGING}/{name}.crt"), &authority.certificate));
            files.push(WriteFile::private(format!("{STAGING}/{name}.key"), &authority.key));
        }
        // A shell would take the brackets of an IPv6 address for a pattern.
        let urls = peers.iter().map(|host| quote(config::join_url(rancher, host)));
        let urls = urls.collect::<Result<Vec<_>>>()?;
        script += &format!(
            include_str!("files/found.sh"),
            staging = STAGING,
            peers = urls.join(" "),
            config = config_path,
            tls = rancher.data_path("server/tls"),
        );
    } else {
        files.push(WriteFile::private(
            &config_path,
            &config(Entry::Join(peers.into_iter().next()))?,
        ));
        let previous = join_unit::previous_server(plan, node).filter(|it| plan.serves_api(it));
        script.extend(previous.map(|previous| {
            format!(
                include_str!("files/await-server.sh"),
                authority = Host::Address(previous.address).with_port(API_PORT)
            )
        }));
    }
    let unit = rancher.unit(node.role);
    // After an interrupted first boot the unit must wait for this script, which decides whether to join.
    let start = format!(
        "trap 'systemctl enable --no-reload {unit}' EXIT\nsystemctl start --no-block {unit}\n"
    );
    script += &if may_found && plan.restores {
        care::restore(rancher, plan, node, &start)
    } else {
        start
    };
    script += &format!(
        "timeout 3600 sh -c 'until systemctl is-active --quiet {unit}; do sleep 2; done'\n"
    );

    files.extend(registries::files(rancher, payloads)?);
    files.extend(config::proxy(rancher, payloads, node.role)?);
    if node.role == Role::Server {
        files.extend(manifests::files(rancher, payloads)?);
    }
    files.extend(join_unit::files(node, "network-online.target", &script));
    Ok(NodeSetup { files, commands: vec![join_unit::START.into()], routes: Vec::new() })
}

/// A loss of power leaves new certificates and tokens empty. Those that are missing are made again.
fn delete_empty_files(rancher: Rancher) -> String {
    format!(
        "find {} -maxdepth 4 \\( -name containerd -o -name data -o -name db -o -name storage \\) -prune \\\n    \
             -o -type f -empty -exec rm {{}} +",
        rancher.data_path("")
    )
}

/// Where `node` can find the cluster, best first.
fn peers(plan: &Plan, node: &Node) -> Vec<Host> {
    let others = plan.servers().filter(|server| server.name != node.name);
    let others: Vec<Host> = others.map(|server| Host::Address(server.address)).collect();
    // Behind the fixed address of a cluster with one server is only that server.
    let fixed = plan.api_address_for(node).filter(|_| !others.is_empty());
    fixed.cloned().into_iter().chain(others).collect()
}
