//! A node's `config.yaml` and environment.

use anyhow::Result;
use nodekiln_profiles::{
    Cni, Role, Sha256Digest,
    cluster::{Host, SecretSource},
};
use serde_json::{Value, json};

use super::{Rancher, settings::Settings};
use crate::{
    Network, Node, Plan, Secret,
    payload::{Payloads, WriteFile},
    plan::{both, items},
    text::yaml,
};

/// How a node comes to be in the cluster.
pub(super) enum Entry {
    Found,
    /// With `None`, the `server` key is left for the node to add.
    Join(Option<Host>),
}

pub(super) fn config(
    rancher: Rancher,
    payloads: &Payloads,
    node: &Node,
    entry: Entry,
) -> Result<Secret> {
    let Payloads { plan, secrets, .. } = *payloads;
    let mut config = json!({"node-name": node.full_name()});
    if let Some(addresses) = plan.node_addresses(node) {
        config["node-ip"] = json!(addresses);
    }
    if rancher == Rancher::K3s && plan.cni == Cni::Flannel {
        config["flannel-iface"] = json!(plan.interface(node, plan.cluster_network()));
    }
    if plan.images.of(&node.pool).kubernetes.cis {
        config["profile"] = json!("cis");
    }
    let labels = node.labels.iter().map(|(key, value)| format!("{key}={value}"));
    set_list(&mut config, "node-label", labels);
    set_list(&mut config, "node-taint", node.taints.iter());

    let (user, password) = match node.role {
        Role::Server => ("server", secrets.token.expose()),
        Role::Agent => ("node", secrets.agent_token.expose()),
    };
    match entry {
        Entry::Found => {
            config["token"] = json!(password);
            // Even a single server runs etcd, so that others can join it later.
            if rancher == Rancher::K3s && !Settings::of_node(plan, node).has_outside_datastore() {
                config["cluster-init"] = json!(true);
            }
        }
        Entry::Join(host) => {
            // With the digest in it, the token makes the node check the cluster's CA.
            let ca = Sha256Digest::of(&secrets.pki.server_ca.certificate);
            config["token"] = json!(format!("K10{ca}::{user}:{password}"));
            if let Some(host) = host {
                config["server"] = json!(join_url(rancher, &host));
            }
        }
    }

    if node.role == Role::Server {
        config["agent-token"] = json!(secrets.agent_token);
        set_list(&mut config, "tls-san", plan.tls_names(node).iter());
        cluster_wide(rancher, plan, &mut config);
    }
    for (key, value) in plan.config_of(node) {
        config[key] = passed(payloads, &value)?;
    }
    Ok(Secret::new(yaml(&config)?))
}

/// The settings that no node has to itself, by the names of their files, to lie over the
/// `config.yaml` of another installer. Lists add to its own.
pub(super) fn drop_ins(
    rancher: Rancher,
    payloads: &Payloads,
    node: &Node,
) -> Result<Vec<(String, String)>> {
    let (mut open, mut files) = (json!({}), Vec::new());
    if node.role == Role::Server {
        cluster_wide(rancher, payloads.plan, &mut open);
    }
    for (key, value) in &payloads.plan.config_of(node) {
        let adds = !key.ends_with('+') && (value.is_array() || key.ends_with("-arg"));
        let is_secret = items(value).iter().any(|it| SecretSource::of(it).is_some());
        let (name, value) =
            (if adds { format!("{key}+") } else { (*key).to_owned() }, passed(payloads, value)?);
        match is_secret {
            true => {
                files.push((key.trim_end_matches('+').to_owned(), yaml(&json!({name: value}))?))
            }
            false => open[name] = value,
        }
    }
    if open != json!({}) {
        files.push(("nodekiln".into(), yaml(&open)?));
    }
    Ok(files)
}

fn passed(payloads: &Payloads, value: &toml::Value) -> Result<Value> {
    Ok(match (value, SecretSource::of(value)) {
        (_, Some(source)) => json!(payloads.secret(&source)?),
        (toml::Value::Array(items), _) => {
            items.iter().map(|it| passed(payloads, it)).collect::<Result<_>>()?
        }
        (toml::Value::Datetime(time), _) => json!(time.to_string()),
        (other, _) => serde_json::to_value(other)?,
    })
}

pub(super) fn join_url(rancher: Rancher, host: &Host) -> String {
    format!("https://{}", host.with_port(rancher.join_port()))
}

/// Every server gets these from the one plan, since a server that differs cannot join.
fn cluster_wide(rancher: Rancher, plan: &Plan, config: &mut Value) {
    config["cluster-cidr"] = json!(both(plan.pod_cidr, plan.pod_cidr6));
    config["service-cidr"] = json!(both(plan.service_cidr, plan.service_cidr6));
    config["cluster-dns"] = json!(plan.cluster_dns());
    let mut disable: Vec<&str> =
        plan.spec.disable.iter().map(|name| name.get_ref().trim()).collect();
    match rancher {
        Rancher::K3s if plan.cni != Cni::Flannel => {
            config["flannel-backend"] = json!("none");
            config["disable-network-policy"] = json!(true);
        }
        Rancher::K3s => {}
        Rancher::Rke2 => {
            config["cni"] = if plan.multus { json!(["multus", plan.cni]) } else { json!(plan.cni) };
            // It reports to an outside service, and fails forever where there is no way out.
            disable.push("rke2-security-responder");
        }
    }
    if plan.cni == Cni::Cilium {
        config["disable-kube-proxy"] = json!(true);
    }
    disable.sort_unstable();
    disable.dedup();
    set_list(config, "disable", disable.into_iter());
}

fn set_list(config: &mut Value, key: &str, items: impl Iterator<Item = impl ToString>) {
    let items: Vec<String> = items.map(|item| item.to_string()).collect();
    if !items.is_empty() {
        config[key] = json!(items);
    }
}

/// The unit's proxy variables. Nothing inside the cluster goes through the proxy.
pub(super) fn proxy(
    rancher: Rancher,
    payloads: &Payloads,
    role: Role,
) -> Result<Option<WriteFile>> {
    let plan = payloads.plan;
    let Some(proxy) = plan.spec.proxy.as_ref().map(|proxy| proxy.get_ref()) else {
        return Ok(None);
    };
    let domain = Settings::of_cluster(&plan.spec).text("cluster-domain").unwrap_or("cluster.local");
    let mut direct =
        vec!["localhost".to_owned(), "127.0.0.0/8".into(), ".svc".into(), format!(".{domain}")];
    let networks = plan.networks().iter().flat_map(Network::cidrs);
    let own = [Some(plan.pod_cidr), Some(plan.service_cidr), plan.pod_cidr6, plan.service_cidr6];
    direct.extend(networks.chain(own.into_iter().flatten()).map(|range| range.to_string()));
    direct.extend(plan.spec.domain.iter().flat_map(|_| plan.servers()).map(Node::full_name));
    direct.extend(plan.api_address.iter().map(Host::to_string));
    direct.extend(proxy.no_proxy.iter().map(|entry| entry.trim().to_owned()));

    let mut text = String::new();
    let https = proxy.https.as_ref().or(proxy.http.as_ref());
    for (name, address) in [("HTTP_PROXY", proxy.http.as_ref()), ("HTTPS_PROXY", https)] {
        if let Some(address) = address {
            text += &variable(name, payloads.text(address)?.trim());
        }
    }
    text += &variable("NO_PROXY", &direct.join(","));
    let unit = rancher.unit(role).trim_end_matches(".service");
    Ok(Some(WriteFile::private(format!("/etc/default/{unit}"), &Secret::new(text))))
}

/// A line for systemd, which unlike a shell takes a quote only at the start of a value.
fn variable(name: &str, value: &str) -> String {
    match value.chars().all(|c| c.is_ascii_alphanumeric() || "+-./:@_".contains(c)) {
        true => format!("{name}={value}\n"),
        false => format!("{name}='{}'\n", value.replace('\'', "%27")),
    }
}
