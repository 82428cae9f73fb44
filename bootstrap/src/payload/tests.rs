use nodekiln_profiles::Sha256Digest;
use serde_json::{Value, json};

use super::Payload;
use crate::{
    Assignments,
    testing::{Fixture, SMALL, THREE_SERVERS},
};

/// Uses every feature that needs no file beside the cluster file.
const FLEET: &str = r#"
name = "edge"
profile = "x"
token = { env = "AWKWARD" }
agent_token = { env = "NUMBER" }
cni = "cilium"
gateway_api = true
tls_names = ["k8s.example.com"]
disable = ["metrics-server"]
api = { address = "10.20.0.5", kube_vip = true }
proxy = { http = "http://proxy.example.com:3128", no_proxy = [".example.com"] }
config = { write-kubeconfig-mode = "0640" }

[registries."docker.io"]
mirrors = ["https://mirror.example.com:5000/v2"]
username = "007"
password = { env = "AWKWARD" }

[networks.cluster]
mtu = 9000
bond = { mode = "802.3ad" }

[networks.management]
cidr = "192.168.1.0/24"
gateway = "192.168.1.1"
dns = ["192.168.1.2"]
search = ["example.com"]
ntp = ["ntp.example.com"]

[networks.storage]
cidr = "10.30.0.0/24"
vlan = 30
on = "cluster"

[pools.cp]
role = "server"
schedulable = false
nodes = [{ name = "alpha", macs.management = "52:54:00:12:34:56" }]

[pools.work]
role = "agent"
networks = ["storage"]
labels = { zone = "007", note = "it's \"a\" #1: $HOME" }
taints = ["gpu=true:NoSchedule"]
data_disk = { size = "20GiB", mount = "/var/lib/data" }
config = { kubelet-arg = ["max-pods=200"] }
"#;

/// The node's payload, less everything that is drawn at random.
fn masked(cluster: &Fixture, node: usize) -> String {
    let text =
        cluster.payload(node).files().map(|(name, text)| format!("==> {name}\n{text}")).concat();
    let mut in_pem = false;
    let lines = text.lines().filter(|line| {
        let keep = !in_pem;
        in_pem = (in_pem || line.contains("-----BEGIN")) && !line.contains("-----END");
        keep
    });
    let (secrets, mut text) = (&cluster.secrets, lines.collect::<Vec<_>>().join("\n"));
    if cluster.plan.spec.token.is_none() {
        text = secrets.redact(&cluster.inputs, &text);
    }
    (text.replace(&secrets.id, "[id]"))
        .replace(&secrets.pki.cluster_ca_pin().unwrap().to_string(), "[ca-pin]")
        .replace(&Sha256Digest::of(&secrets.pki.server_ca.certificate).to_string(), "[ca-digest]")
        .replace(&secrets.host_key(&cluster.plan.nodes()[node].name).unwrap().public, "[host-key]")
}

fn file(payload: &Payload, ending: &str) -> Option<Value> {
    let user_data: Value = serde_saphyr::from_str(&payload.user_data).unwrap();
    let mut files = user_data["write_files"].as_array().unwrap().iter();
    files.find(|file| file["path"].as_str().unwrap().ends_with(ending)).cloned()
}

fn document(payload: &Payload, ending: &str) -> Value {
    let file = file(payload, ending).unwrap();
    assert_eq!(file["permissions"], "0600");
    serde_saphyr::from_str(file["content"].as_str().unwrap()).unwrap()
}

#[test]
fn payload_of_each_distribution_and_role() {
    for distribution in ["kubeadm", "k3s", "rke2"] {
        let cluster = Fixture::new(distribution, &SMALL.replace("'server'", "'server'\ncount = 3"));
        for (role, node) in [("first-server", 0), ("server", 2), ("agent", 3)] {
            insta::assert_snapshot!(format!("{distribution}-{role}"), masked(&cluster, node));
        }
    }
}

#[test]
fn payloads_of_a_fleet() {
    insta::assert_snapshot!("fleet-rke2-server", masked(&Fixture::new("rke2", FLEET), 0));
    insta::assert_snapshot!("fleet-k3s-agent", masked(&Fixture::new("k3s", FLEET), 1));
}

#[test]
fn agents_get_no_key_of_an_authority_and_no_token_that_would_fetch_one() {
    for distribution in ["kubeadm", "k3s", "rke2"] {
        let cluster = Fixture::new(distribution, SMALL);
        assert!(cluster.payload(0).user_data.contains("BEGIN PRIVATE KEY"));
        let agent = cluster.payload(1).user_data;
        assert!(
            !agent.contains("BEGIN PRIVATE KEY") && !agent.contains(cluster.secrets.token.expose())
        );
    }
}

#[test]
fn users_text_arrives_unchanged() {
    let awkward = r#"it's "a" #1: $HOME\"#;
    let cluster = Fixture::new("k3s", FLEET);
    let server = document(&cluster.payload(0), "/config.yaml");
    assert_eq!((&server["token"], &server["agent-token"]), (&json!(awkward), &json!("0123e4")));
    let agent = document(&cluster.payload(1), "/config.yaml");
    assert_eq!(agent["node-label"], json!([r#"note=it's "a" #1: $HOME"#, "zone=007"]));
    let registries = document(&cluster.payload(1), "/registries.yaml");
    assert_eq!(
        registries["configs"]["mirror.example.com:5000"]["auth"],
        json!({"username": "007", "password": awkward})
    );
}

#[test]
fn servers_differ_only_in_who_they_are_and_how_they_enter() {
    let text = format!(
        "cni = 'none'\ndisable = ['servicelb']\nconfig.secrets-encryption = true\n{THREE_SERVERS}"
    );
    let cluster = Fixture::new("k3s", &text);
    let [first, second, third] = [0, 1, 2].map(|node| {
        let mut config = document(&cluster.payload(node), "/config.yaml");
        let own = ["node-name", "node-ip", "token", "server", "cluster-init"];
        config.as_object_mut().unwrap().retain(|key, _| !own.contains(&key.as_str()));
        config
    });
    assert!(first == second && second == third && first["flannel-backend"] == "none");
}

#[test]
fn once_the_cluster_exists_the_first_server_only_joins() {
    let mut kept = Assignments::default();
    let before = Fixture::try_new("k3s", THREE_SERVERS, &mut kept).unwrap().payload(0);
    assert_eq!(document(&before, "/config.yaml")["cluster-init"], true);

    kept.founded = true;
    let after = Fixture::try_new("k3s", THREE_SERVERS, &mut kept).unwrap().payload(0);
    let config = document(&after, "/config.yaml");
    assert_eq!(
        (&config["cluster-init"], &config["server"]),
        (&Value::Null, &json!("https://10.20.0.11:6443"))
    );
    assert!(file(&after, "ca.key").is_none());
}

#[test]
fn the_plan_shows_no_secret() {
    let cluster = Fixture::new("k3s", FLEET);
    let shown = serde_json::to_string(&cluster.plan).unwrap()
        + &crate::emit::terraform_variables(&cluster.plan).unwrap();
    assert!(
        !shown.contains("0123e4")
            && !shown.contains("proxy.example.com")
            && !shown.contains("HOME\\\\")
    );
}
