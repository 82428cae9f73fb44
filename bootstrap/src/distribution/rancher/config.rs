//! A node's `config.yaml`, `registries.yaml` and environment.

use anyhow::{Context, Result};
use nodekiln_profiles::{Cni, Role, Sha256Digest, cluster::Host};
use serde_json::{Value, json};

use super::{Rancher, settings::Settings};
use crate::{
    Node, Plan, Secret,
    payload::{Payloads, WriteFile},
    text::{quote, yaml},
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
    let mut config = json!({"node-name": node.name, "node-ip": node.address});
    if rancher == Rancher::K3s && plan.cni == Cni::Flannel {
        config["flannel-iface"] = json!(plan.cluster_network().interface());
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
            if rancher == Rancher::K3s {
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

    let mut pass_through = Vec::new();
    if node.role == Role::Server {
        config["agent-token"] = json!(secrets.agent_token);
        set_list(&mut config, "tls-san", plan.tls_names(node).iter());
        cluster_wide(rancher, plan, &mut config);
        pass_through.extend(&plan.spec.config);
    }
    pass_through
        .extend(plan.spec.pools.get(&node.pool).iter().flat_map(|pool| &pool.get_ref().config));
    for (key, value) in pass_through {
        config[key.get_ref()] = match value {
            toml::Value::Datetime(time) => json!(time.to_string()),
            other => serde_json::to_value(other)?,
        };
    }
    Ok(Secret::new(yaml(&config)?))
}

pub(super) fn join_url(rancher: Rancher, host: &Host) -> String {
    format!("https://{host}:{}", rancher.join_port())
}

/// Every server gets these from the one plan, since a server that differs cannot join.
fn cluster_wide(rancher: Rancher, plan: &Plan, config: &mut Value) {
    config["cluster-cidr"] = json!(plan.pod_cidr);
    config["service-cidr"] = json!(plan.service_cidr);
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
            config["cni"] = json!(plan.cni);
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

/// `registries.yaml`, and the certificates that it names.
pub(super) fn registries(rancher: Rancher, payloads: &Payloads) -> Result<Vec<WriteFile>> {
    let (mut files, mut document) = (Vec::new(), json!({}));
    for (name, registry) in &payloads.plan.spec.registries {
        let registry = registry.get_ref();
        let mirrors: Vec<&str> = registry.mirrors.iter().map(|url| url.trim()).collect();
        if !mirrors.is_empty() {
            document["mirrors"][name]["endpoint"] = json!(mirrors);
        }
        if !registry.rewrite.is_empty() {
            document["mirrors"][name]["rewrite"] = json!(registry.rewrite);
        }
        let mut access = Value::Null;
        if let Some(source) = &registry.password {
            let password = payloads
                .inputs
                .secret(source.get_ref())
                .with_context(|| format!("{source} was not read"))?;
            access["auth"] = json!({"username": registry.username, "password": password});
        }
        if let Some(ca) = &registry.ca {
            let path = rancher.config_path(&format!("registry-ca-{}.crt", files.len() + 1));
            access["tls"]["ca_file"] = json!(path);
            files.push(WriteFile::public(path, payloads.certificate(ca)?));
        }
        if registry.insecure {
            access["tls"]["insecure_skip_verify"] = json!(true);
        }
        // Access is looked up by the host that is contacted, which is a mirror if there is one.
        let hosts: Vec<&str> = mirrors.iter().filter_map(|url| url.split('/').nth(2)).collect();
        for host in if hosts.is_empty() { vec![name.as_str()] } else { hosts } {
            if !access.is_null() {
                document["configs"][host] = access.clone();
            }
        }
    }
    if document != json!({}) {
        files.push(WriteFile::private(
            rancher.config_path("registries.yaml"),
            &Secret::new(yaml(&document)?),
        ));
    }
    Ok(files)
}

/// The unit's proxy variables. Nothing inside the cluster goes through the proxy.
pub(super) fn proxy(rancher: Rancher, plan: &Plan, role: Role) -> Result<Option<WriteFile>> {
    let Some(proxy) = plan.spec.proxy.as_ref().map(|proxy| proxy.get_ref()) else {
        return Ok(None);
    };
    let domain = Settings::of_cluster(&plan.spec).text("cluster-domain").unwrap_or("cluster.local");
    let mut direct =
        vec!["localhost".to_owned(), "127.0.0.0/8".into(), ".svc".into(), format!(".{domain}")];
    let networks = plan.networks().iter().map(|network| network.cidr);
    direct
        .extend(networks.chain([plan.pod_cidr, plan.service_cidr]).map(|range| range.to_string()));
    direct.extend(plan.api_address.iter().map(Host::to_string));
    direct.extend(proxy.no_proxy.iter().map(|entry| entry.trim().to_owned()));

    let mut text = String::new();
    let https = proxy.https.as_ref().or(proxy.http.as_ref());
    for (name, value) in [
        ("HTTP_PROXY", proxy.http.as_ref()),
        ("HTTPS_PROXY", https),
        ("NO_PROXY", Some(&direct.join(","))),
    ] {
        if let Some(value) = value {
            text += &format!("{name}={}\n", quote(value.trim())?);
        }
    }
    let unit = rancher.unit(role).trim_end_matches(".service");
    Ok(Some(WriteFile::private(format!("/etc/default/{unit}"), &Secret::new(text))))
}
