//! The address at which nodes reach the API, which outlives any one server.
//!
//! Unless the cluster file gives one, it is the lowest of the pod range, which no pod ever gets.
//! Every server holds it, and so asks itself. An agent is served by the first that answers its ARP
//! request, and asks again when that one falls silent.

use ipnet::IpNet;
use nodekiln_profiles::cluster::Host;

use super::pod_network::sysctl_interface;
use crate::{API_PORT, Node, Plan, payload::WriteFile};

pub(super) const UNIT: &str = "nodekiln-api-address.service";

pub(super) fn endpoint(plan: &Plan) -> String {
    let shared = Host::Address(plan.pod_cidr.network());
    plan.api_address.as_ref().unwrap_or(&shared).with_port(API_PORT)
}

/// Without it, the node whose pods have the lowest range would look for the address among them.
pub(super) fn route(plan: &Plan) -> Option<IpNet> {
    plan.api_address.is_none().then(|| plan.pod_cidr.network().into())
}

/// A server's unit, and the commands that start it.
pub(super) fn hold(plan: &Plan, node: &Node) -> Option<(WriteFile, String)> {
    let unit = format!(
        include_str!("files/nodekiln-api-address.service"),
        interface = sysctl_interface(plan, node),
        address = plan.pod_cidr.network(),
    );
    let start = format!("systemctl enable --no-reload {UNIT}\nsystemctl start {UNIT}\n");
    let file = WriteFile::public(format!("/etc/systemd/system/{UNIT}"), unit);
    plan.api_address.is_none().then_some((file, start))
}

/// The command by which a server hands its agents over to the others.
pub(super) fn release(plan: &Plan) -> Option<String> {
    plan.api_address.is_none().then(|| format!("systemctl stop {UNIT}\n"))
}
