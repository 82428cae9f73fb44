use insta::assert_snapshot;

use super::Assignments;
use crate::testing::{Fixture, SMALL, THREE_SERVERS};

fn errors(distribution: &str, text: &str) -> String {
    Fixture::try_new(distribution, text, &mut Assignments::default()).err().unwrap().to_string()
}

/// Each node and the last byte of its address, planned on top of `kept` as a file would hold it.
fn addresses(kept: &mut Assignments, cidr: &str, pools: &str) -> Result<String, String> {
    let text = format!("name = 'e'\nprofile = 'x'\nnetworks.cluster.cidr = '{cidr}'\n{pools}");
    *kept = Assignments::parse(&nodekiln_profiles::read::Text::new("x", &kept.to_toml().unwrap()))
        .unwrap();
    let plan =
        Fixture::try_new("k3s", &text, kept).map_err(|errors| errors.0[0].cause.clone())?.plan;
    let nodes =
        plan.nodes().iter().map(|node| format!("{}={}", node.name, node.address.octets()[3]));
    Ok(nodes.collect::<Vec<_>>().join(" "))
}

fn pool(name: &str, role: &str, count: u16) -> String {
    format!("pools.{name} = {{ role = '{role}', count = {count} }}\n")
}

#[test]
fn addresses_and_the_founder_stay_put_as_pools_grow_shrink_and_are_added() {
    let mut kept = Assignments::default();
    let mut plan = |pools: String| {
        addresses(&mut kept, "10.0.0.0/24", &(pool("s", "server", 1) + &pools)).unwrap()
    };
    assert_eq!(plan(pool("w", "agent", 2)), "e-s-1=10 e-w-1=11 e-w-2=12");
    assert_eq!(
        plan(pool("w", "agent", 1) + &pool("a", "server", 2)),
        "e-s-1=10 e-a-1=13 e-a-2=14 e-w-1=11"
    );
    assert_eq!(plan(pool("w", "agent", 3)), "e-s-1=10 e-w-1=11 e-w-2=12 e-w-3=15");
    assert!(!kept.founded);

    addresses(&mut kept, "10.0.0.0/24", &pool("a", "server", 3)).unwrap();
    assert!(kept.founded, "the founder has left, so its successor must join");
}

#[test]
fn a_full_range_takes_back_the_addresses_of_absent_nodes() {
    let mut kept = Assignments::default();
    let mut plan =
        |pools: String| addresses(&mut kept, "10.0.0.0/29", &(pool("s", "server", 3) + &pools));
    assert_eq!(plan(pool("a", "agent", 2)).unwrap(), "e-s-1=2 e-s-2=3 e-s-3=4 e-a-1=5 e-a-2=6");
    assert_eq!(plan(pool("b", "agent", 1)).unwrap(), "e-s-1=2 e-s-2=3 e-s-3=4 e-b-1=5");
    assert_eq!(plan(pool("b", "agent", 3)).unwrap_err(), "10.0.0.0/29 has no room for 6 nodes");
}

#[test]
fn a_stated_address_is_kept_clear_and_never_moves_another_node() {
    let stated = |last| {
        format!(
            "pools.w = {{ role = 'agent', nodes = [{{ name = 'big', addresses.cluster = '10.0.0.{last}' }}] }}"
        )
    };
    let mut kept = Assignments::default();
    let mut plan =
        |pools: String| addresses(&mut kept, "10.0.0.0/24", &(pool("s", "server", 1) + &pools));
    assert_eq!(plan(stated(10)).unwrap(), "e-s-1=11 big=10");
    assert_eq!(plan(stated(11)).unwrap_err(), "10.0.0.11 is asked for, but e-s-1 already has it");
}

#[test]
fn a_merge_that_gives_two_nodes_one_address_is_refused() {
    let text = "format = 1\n[addresses.cluster]\na = '10.0.0.9'\nb = '10.0.0.9'";
    let error = Assignments::parse(&nodekiln_profiles::read::Text::new("x", text)).unwrap_err();
    assert_eq!(error.cause, "a and b both have the address 10.0.0.9");

    let renamed = text.replace("\nb =", "\n[addresses.renamed]\na =");
    assert!(Assignments::parse(&nodekiln_profiles::read::Text::new("x", &renamed)).is_ok());
}

#[test]
fn what_would_fail_only_on_the_node_is_refused() {
    for (line, cause) in [
        ("labels.'topology.kubernetes.io/rack' = 'a'", "may not give itself the label"),
        ("data_disk = { size = '9GiB', mount = '/etc/rancher' }", "would hide /etc/rancher"),
        ("nodes = [{ addresses.cluster = '10.9.0.255' }]", "is not a host's address"),
    ] {
        let found = errors("k3s", &format!("networks.cluster.cidr = '10.9.0.0/24'\n{SMALL}{line}"));
        assert!(found.contains(cause), "{found}");
    }
}

#[test]
fn faults_of_networks_and_pools_are_reported_in_one_pass() {
    assert_snapshot!(errors(
        "k3s",
        "name = 'edge'
         profile = 'x'
         ssh_keys = ['~/.ssh/id_ed25519.pub']
         pod_cidr = '10.20.0.0/23'
         service_cidr = '10.96.0.0/11'
         api = { address = 'api.example.com', kube_vip = true }
         [networks.cluster]
         cidr = '10.20.0.0/30'
         gateway = '10.21.0.1'
         [networks.storage]
         cidr = '10.30.0.0/24'
         vlan = 5000
         mtu = 9000
         on = 'cluster'
         [pools.work]
         role = 'agent'
         count = 4
         memory = '256M'
         networks = ['storge']
         labels.'node-role.kubernetes.io/worker' = 'true'
         data_disk = { size = '9GiB', mount = '/var/lib/rancher' }
         nodes = [{ name = 'edge-work-2' }]"
    ));
}

#[test]
fn faults_that_k3s_would_take_silently_are_reported_in_one_pass() {
    assert_snapshot!(errors(
        "k3s",
        "name = 'edge'
         profile = 'x'
         token = { env = 'BOOTSTRAP' }
         agent_token = { env = 'PINNED' }
         cni = 'cilium'
         proxy.http = 'proxy:3128'
         allow_unknown_keys = ['brand-new']
         [config]
         kublet-arg = ['v=2']
         tls-san = ['a']
         brand-new = true
         brand-newer = true
         [pools.cp]
         role = 'server'
         config.secrets-encryption = true
         [pools.work]
         role = 'agent'
         config.etcd-s3 = true"
    ));
}

#[test]
fn each_distribution_refuses_what_it_lacks() {
    let with = |distribution, line: &str| errors(distribution, &format!("{line}\n{SMALL}"));
    assert_snapshot!(
        [
            with("k3s", "cni = 'canal'"),
            with("rke2", "config.flannel-backend = 'host-gw'"),
            with("rke2", "gateway_api = true"),
            with("kubeadm", "disable = ['traefik']\ntoken = { env = 'NUMBER' }"),
        ]
        .join("\n")
    );
}

#[test]
fn an_even_number_of_servers_only_warns() {
    assert!(Fixture::new("k3s", THREE_SERVERS).plan.warnings.is_empty());
    let plan = Fixture::new("k3s", &THREE_SERVERS.replace('3', "2")).plan;
    assert_eq!(
        plan.warnings[0].to_string(),
        "edge.toml:3: 2 etcd servers survive no more failures than 1\nhint: use an odd number of servers"
    );
}

#[test]
fn administrators_are_sent_to_the_management_network() {
    let host = |lines: &str| {
        Fixture::new("rke2", &format!("{lines}\n{SMALL}")).plan.admin_host().to_string()
    };
    let management = "networks.management.cidr = '192.168.1.0/24'";
    assert_eq!(host(""), "10.20.0.10");
    assert_eq!(host("api.address = '10.20.0.5'"), "10.20.0.5");
    assert_eq!(host(management), "192.168.1.10");
    assert_eq!(host(&format!("{management}\napi.address = '10.20.0.5'")), "192.168.1.10");
    assert_eq!(host(&format!("{management}\napi.address = '192.168.1.5'")), "192.168.1.5");
}

#[test]
fn what_is_not_baked_is_listed() {
    let text =
        format!("cni = 'cilium'\napi = {{ address = '10.20.0.5', kube_vip = true }}\n{SMALL}");
    let Fixture { plan, mut software, .. } = Fixture::new("rke2", &text);
    assert_snapshot!(Vec::from_iter(plan.unbaked(&software.contents(), &[])).join("\n"), @r#"
    ghcr.io/kube-vip/kube-vip:v0.8.9
    rke2-images-cilium (set `kubernetes.cni = "cilium"` in the profile)
    "#);
    software.cni = Some(plan.cni);
    software.versions.images.push("example.com/kube-vip:v1".parse().unwrap());
    assert!(plan.unbaked(&software.contents(), &[]).is_empty());
}

#[test]
fn k3s_gets_a_chart_for_a_cni_that_rke2_packages() {
    let text = format!("cni = 'calico'\n{SMALL}");
    assert!(Fixture::new("rke2", &text).plan.addons().is_empty());
    let addons = Fixture::new("k3s", &text).plan.addons();
    let calico = &addons[&"calico".parse().unwrap()];
    assert!(calico.bootstrap && calico.values.to_string().contains("10.42.0.0/16"));
}
