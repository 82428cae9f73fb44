//! A node's NoCloud payload. Payloads alone form the cluster.

use anyhow::Result;
use serde::Serialize;
use serde_json::{Value, json};

use crate::{Node, Plan, Secret, Secrets, Software, distribution, text::yaml};

/// Every node calls its NIC on the cluster network this, whatever its hardware.
pub(crate) const CLUSTER_INTERFACE: &str = "cluster0";

/// Loses to any default route that another NIC learns by DHCP.
const DEFAULT_ROUTE_METRIC: u32 = 2000;

#[derive(Clone, PartialEq, Eq)]
pub struct Payload {
    pub user_data: String,
    pub meta_data: String,
    pub network_config: String,
}

/// What a distribution adds to a node at first boot.
pub(crate) struct NodeSetup {
    pub(crate) files: Vec<WriteFile>,
    /// Each is a program and its arguments. None may block: a unit that waits for cloud-init's
    /// last stage could never start while that stage waits for it.
    pub(crate) commands: Vec<Vec<&'static str>>,
    /// Added to the cluster NIC, in netplan's form.
    pub(crate) routes: Vec<Value>,
}

#[derive(Serialize)]
pub(crate) struct WriteFile {
    path: String,
    permissions: &'static str,
    content: String,
}

#[derive(Serialize)]
struct UserData<'a> {
    hostname: &'a str,
    manage_etc_hosts: &'static str,
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    ssh_authorized_keys: &'a [String],
    ssh_keys: Value,
    write_files: Vec<WriteFile>,
    runcmd: Vec<Vec<&'static str>>,
}

impl Payload {
    /// The same inputs give the same bytes.
    pub fn new(plan: &Plan, node: &Node, software: &Software, secrets: &Secrets) -> Result<Self> {
        let setup =
            distribution::of(software.distribution).node_setup(plan, node, software, secrets)?;
        let host_key = secrets.host_key(&node.name)?;
        let user_data = UserData {
            hostname: node.name.as_str(),
            manage_etc_hosts: "localhost",
            ssh_authorized_keys: &plan.ssh_keys,
            ssh_keys: json!({
                "ed25519_private": host_key.private,
                "ed25519_public": host_key.public,
            }),
            write_files: setup.files,
            runcmd: setup.commands,
        };
        Ok(Self {
            user_data: format!("#cloud-config\n{}", yaml(&user_data)?),
            meta_data: yaml(&json!({
                "instance-id": format!("{}-{}", node.name, secrets.id),
                "local-hostname": node.name,
            }))?,
            network_config: yaml(&network_config(plan, node, setup.routes))?,
        })
    }

    /// Each part under its NoCloud file name.
    pub fn files(&self) -> [(&'static str, &str); 3] {
        [
            ("user-data", &self.user_data),
            ("meta-data", &self.meta_data),
            ("network-config", &self.network_config),
        ]
    }
}

impl WriteFile {
    pub(crate) fn public(path: impl Into<String>, content: impl Into<String>) -> Self {
        Self { path: path.into(), permissions: "0644", content: content.into() }
    }

    pub(crate) fn private(path: impl Into<String>, content: &Secret) -> Self {
        Self { permissions: "0600", ..Self::public(path, content.expose()) }
    }

    pub(crate) fn script(path: impl Into<String>, content: String) -> Self {
        Self { permissions: "0755", ..Self::public(path, content) }
    }
}

fn network_config(plan: &Plan, node: &Node, mut routes: Vec<Value>) -> Value {
    let network = &plan.network;
    routes.push(json!({"to": "0.0.0.0/0", "via": network.gateway, "metric": DEFAULT_ROUTE_METRIC}));
    let mut interface = json!({
        "match": {"macaddress": node.mac},
        "set-name": CLUSTER_INTERFACE,
        "addresses": [format!("{}/{}", node.address, network.cidr.prefix_len())],
        "routes": routes,
    });
    if !network.dns.is_empty() {
        interface["nameservers"] = json!({"addresses": network.dns});
    }
    json!({"version": 2, "ethernets": {CLUSTER_INTERFACE: interface}})
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use super::*;
    use crate::testing::{EDGE, kubeadm, try_plan};

    fn payloads() -> (Plan, Secrets, Vec<Payload>) {
        let plan = try_plan(EDGE).unwrap();
        let mut secrets = Secrets::generate(SystemTime::now()).unwrap();
        secrets.cover(&plan).unwrap();
        let payload = |node| Payload::new(&plan, node, &kubeadm("1.31.4", "3.5.16"), &secrets);
        let payloads = plan.nodes().iter().map(payload).collect::<Result<_>>().unwrap();
        (plan, secrets, payloads)
    }

    /// Replaces everything that is drawn at random.
    fn mask(text: &str, node: &Node, secrets: &Secrets) -> String {
        let mut in_pem = false;
        let lines = text.lines().filter(|line| {
            let keep = !in_pem;
            in_pem = (in_pem || line.contains("-----BEGIN")) && !line.contains("-----END");
            keep
        });
        (secrets.redact(&lines.collect::<Vec<_>>().join("\n")).replace(&secrets.id, "[id]"))
            .replace(&secrets.pki.cluster_ca_pin().unwrap().to_string(), "[ca-pin]")
            .replace(&secrets.host_key(&node.name).unwrap().public, "[host-key]")
    }

    #[test]
    fn payload_of_each_role() {
        let (plan, secrets, payloads) = payloads();
        for (node, payload) in plan.nodes().iter().zip(payloads) {
            let text = payload.files().map(|(name, text)| format!("==> {name}\n{text}")).concat();
            insta::assert_snapshot!(format!("kubeadm-{}", node.name), mask(&text, node, &secrets));
        }
    }

    #[test]
    fn agents_get_no_key_but_their_own_host_key() {
        let (_, _, payloads) = payloads();
        let keys = |payload: &Payload| payload.user_data.matches("BEGIN PRIVATE KEY").count();
        assert_eq!(payloads.iter().map(keys).collect::<Vec<_>>(), [4, 4, 0]);
    }

    #[test]
    fn users_text_arrives_unchanged() {
        let (_, _, payloads) = payloads();
        let user_data: Value = serde_saphyr::from_str(&payloads[0].user_data).unwrap();
        let key = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5 ops: \"a\" #1 $HOME";
        assert_eq!(user_data["ssh_authorized_keys"], json!([key]));
    }
}
