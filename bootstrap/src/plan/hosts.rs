//! What follows from nodes' being hosts that exist already.

use std::collections::BTreeSet;

use nodekiln_profiles::{
    Name, Spanned,
    cluster::{SshAddress, StatedNode},
};

use super::{Check, MANAGEMENT, Network, Node, Plan};

impl Plan {
    /// What `node` calls its NIC on `network`.
    pub(crate) fn interface(&self, node: &Node, network: &Network) -> String {
        let found = self.interfaces.get(&network.name).and_then(|nodes| nodes.get(&node.name));
        found.cloned().unwrap_or_else(|| network.interface())
    }

    /// Whether the NICs' names are the hosts' own, and so may differ between nodes.
    pub(crate) fn has_found_interfaces(&self) -> bool {
        !self.interfaces.is_empty()
    }

    /// Where to log in to `node`.
    pub fn ssh_address(&self, node: &Node) -> SshAddress {
        let stated = self.stated(node).and_then(|it| it.get_ref().ssh.clone());
        let managed = node.nic(&Name::known(MANAGEMENT)).filter(|_| self.spec.platform().is_some());
        let host = managed.map_or(node.address, |it| it.address).to_string();
        stated.unwrap_or(SshAddress { user: None, host, port: None })
    }

    /// This plan less some nodes. At least one server must stay.
    pub fn without(mut self, gone: &BTreeSet<Name>) -> Self {
        self.nodes.retain(|node| !gone.contains(&node.name));
        self
    }

    fn stated(&self, node: &Node) -> Option<&Spanned<StatedNode>> {
        let mut nodes = self.spec.pool(&node.pool)?.nodes.iter();
        nodes.find(|it| it.get_ref().name.as_ref() == Some(&node.name))
    }
}

/// A host has its addresses already, and must keep its name when the one before it leaves the list.
pub(super) fn check(check: &mut Check, plan: &Plan) {
    let spec = check.spec();
    if spec.ssh_provider().is_none() {
        return;
    }
    let mut logins = BTreeSet::new();
    for node in plan.nodes() {
        let Some(pool) = spec.pools.get(&node.pool) else { continue };
        let Some(stated) = plan.stated(node) else {
            let hint = "list each in `nodes`, as { name = \"a\", addresses.cluster = \"10.20.0.11\" }, and give no `count`";
            check.refuse(
                pool.span(),
                "with `[provider.ssh]`, each host is given outright, with its name",
                hint,
            );
            continue;
        };
        for nic in
            node.nics.iter().filter(|it| !stated.get_ref().addresses.contains_key(&it.network))
        {
            let cause = format!("{} has no address on `{}`", node.name, nic.network);
            check.refuse(
                stated.span(),
                cause,
                format!("give the one that the host has as `addresses.{}`", nic.network),
            );
        }
        if let Some(ssh) = &stated.get_ref().ssh
            && !logins.insert((&ssh.host, ssh.port))
        {
            check.refuse(
                stated.span(),
                format!("two nodes are at {ssh}"),
                "give each its own `ssh`",
            );
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::testing::Fixture;

    #[test]
    fn a_host_needs_its_name_its_addresses_and_a_login_of_its_own() {
        let file = "name = 'edge'\nprofile = 'x'\n[provider.ssh]\n[pools.cp]\nrole = 'server'\nnodes = [\n\
            { name = 'a', ssh = 'ops@gate:2201', addresses.cluster = '10.20.0.11' },\n\
            { name = 'b', addresses.cluster = '10.20.0.12' },\n";
        let plan = Fixture::new("k3s", &format!("{file}]")).plan;
        let logins = Vec::from_iter(plan.nodes().iter().map(|it| plan.ssh_address(it).to_string()));
        assert_eq!(logins, ["ops@gate:2201", "10.20.0.12"]);

        let wrong = format!(
            "{file}{{ name = 'c', ssh = 'gate:2201' }},\n{{ addresses.cluster = '10.20.0.14' }}]"
        );
        let errors = Fixture::try_new("k3s", &wrong, &mut Default::default()).err().unwrap().0;
        assert_eq!(
            Vec::from_iter(errors.iter().map(|it| (it.line.unwrap(), it.cause.as_str()))),
            [
                (4, "with `[provider.ssh]`, each host is given outright, with its name"),
                (9, "c has no address on `cluster`"),
                (9, "two nodes are at gate:2201"),
            ]
        );
    }
}
