//! The values that each CNI's chart is given.

use ipnet::IpNet;
use nodekiln_profiles::{Cni, Role, cluster::Pool};

use super::{Rancher, settings::Settings, taints};
use crate::{API_PORT, Node, Plan};

/// The default of an agent's load balancer, and of the API server within a K3s server.
const LOCAL_PORT: u16 = 6444;

/// Where Cilium finds the API. It replaces kube-proxy, and so cannot use the API's Service.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum ApiRoute {
    /// This port on loopback, which works on any node, whatever networks it is on.
    Local(u16),
    FixedAddress,
}

impl ApiRoute {
    /// Loopback, unless the pools' settings leave no port there that all nodes have.
    pub(super) fn of(rancher: Rancher, plan: &Plan) -> Self {
        let pools = plan.spec.pools.values();
        let mut ports = pools.map(|pool| local_port(rancher, plan, pool.get_ref()));
        match ports.next().flatten() {
            Some(port) if ports.all(|other| other == Some(port)) => Self::Local(port),
            _ => Self::FixedAddress,
        }
    }
}

fn local_port(rancher: Rancher, plan: &Plan, pool: &Pool) -> Option<u16> {
    let settings = Settings::of_pool(&plan.spec, pool);
    let has_api = pool.role == Role::Server && !settings.is_on("disable-apiserver");
    // Port 0 asks for any that is free.
    let port = |key| settings.port_or(key, LOCAL_PORT).filter(|port| *port != 0);
    match (rancher, has_api) {
        (Rancher::K3s, true) => {
            let address = settings.text("apiserver-bind-address");
            port("apiserver-port")
                .filter(|_| matches!(address, None | Some("127.0.0.1" | "0.0.0.0")))
        }
        (Rancher::K3s, false) => {
            port("lb-server-port").filter(|_| !settings.is_on("disable-apiserver-lb"))
        }
        (Rancher::Rke2, true) => Some(API_PORT),
        // That port is the supervisor's, and the API's is the one below.
        (Rancher::Rke2, false) => port("lb-server-port").map(|port| port - 1),
    }
}

/// `ours`, with the cluster file's `cni_values` laid over them.
pub(super) fn with_stated_values(plan: &Plan, mut ours: toml::Table) -> toml::Table {
    fn merge(base: &mut toml::Table, over: &toml::Table) {
        for (key, value) in over {
            match (base.get_mut(key), value) {
                (Some(toml::Value::Table(base)), toml::Value::Table(over)) => merge(base, over),
                _ => drop(base.insert(key.clone(), value.clone())),
            }
        }
    }
    if let Some(stated) = &plan.spec.cni_values {
        merge(&mut ours, stated.get_ref());
    }
    ours
}

/// The value at a dotted path in `cni_values`.
pub(super) fn stated_value<'a>(plan: &'a Plan, path: &str) -> Option<&'a toml::Value> {
    let mut keys = path.split('.');
    let first = plan.spec.cni_values.as_ref()?.get_ref().get(keys.next()?)?;
    keys.try_fold(first, |table, key| table.get(key))
}

/// Each CNI is told the cluster NIC, which it would otherwise guess from the default route.
pub(super) fn rke2_values(plan: &Plan) -> Option<toml::Table> {
    let interface = plan.interface(plan.first_server(), plan.cluster_network());
    let pattern = address_pattern(plan);
    match plan.cni {
        Cni::Canal if let Some(pattern) = pattern => {
            Some(toml::toml! { flannel.regexIface = pattern })
        }
        Cni::Canal => Some(toml::toml! { flannel.iface = interface }),
        Cni::Flannel => {
            let interface = match pattern {
                Some(pattern) => format!("--iface-regex={pattern}"),
                None => format!("--iface={interface}"),
            };
            // RKE2's copy of the chart tolerates four taints, and a node with another stays NotReady.
            Some(toml::toml! {
                [flannel]
                args = ["--ip-masq", "--kube-subnet-mgr", interface]
                tolerations = [{ operator = "Exists" }]
            })
        }
        Cni::Calico => Some(toml::toml! {
            installation.calicoNetwork.nodeAddressAutodetectionV4.kubernetes = "NodeInternalIP"
        }),
        Cni::Cilium => Some(cilium_values(plan, ApiRoute::of(Rancher::Rke2, plan))),
        Cni::Bridge | Cni::None => None,
    }
}

/// Existing hosts name their NICs as they like, so flannel is told how their addresses begin.
fn address_pattern(plan: &Plan) -> Option<String> {
    let IpNet::V4(range) = plan.cluster_network().cidr else { return None };
    let octets =
        range.network().octets().into_iter().take(usize::from(range.prefix_len() / 8).min(3));
    plan.has_found_interfaces()
        .then(|| format!("^{}", String::from_iter(octets.map(|it| format!("{it}[.]")))))
}

pub(super) fn cilium_values(plan: &Plan, route: ApiRoute) -> toml::Table {
    let (host, port) = match route {
        ApiRoute::Local(port) => ("127.0.0.1".to_owned(), i64::from(port)),
        ApiRoute::FixedAddress => (plan.addon_context().api_host, i64::from(API_PORT)),
    };
    let gateway_api = plan.has_gateway_api();
    // Two operators never share a node, and of a user's taints they tolerate only this one.
    let takes_operator =
        |node: &&Node| taints::admits(node, |taint| taint.key == taints::CONTROL_PLANE);
    let operators = if plan.nodes().iter().filter(takes_operator).count() > 1 { 2 } else { 1 };
    toml::toml! {
        kubeProxyReplacement = true
        k8sServiceHost = host
        k8sServicePort = port
        gatewayAPI.enabled = gateway_api
        operator.replicas = operators
    }
}
