//! How a server leaves etcd.

use nodekiln_profiles::Role;

use super::Rancher;
use crate::{Node, step::Step};

pub(super) fn steps(rancher: Rancher, node: &Node, helper: &Node) -> Vec<Step> {
    if node.role != Role::Server {
        return Vec::new();
    }
    // A removed member exits, and joins anew at its next start. It cannot be stopped beforehand:
    // with two members, the removal needs its vote.
    let drop_ins = format!("/run/systemd/system/{}.d", rancher.unit(node.role));
    let stay_down = format!(
        "mkdir -p {drop_ins}\n\
         printf '[Service]\\nRestart=no\\n' >{drop_ins}/nodekiln-leave.conf\n\
         systemctl daemon-reload\n"
    );
    let (kubectl, name) = (rancher.kubectl(), node.full_name());
    let annotation = format!("etcd.{}.cattle.io", rancher.name());
    let remove = format!(
        "{kubectl} annotate --overwrite node {name} {annotation}/remove=true\n\
         until {kubectl} get node {name} -o yaml | grep -F {annotation}/removed-node-name; do sleep 2; done\n"
    );
    vec![
        Step::run("turn off restarts", node, stay_down),
        Step::run("remove an etcd member", helper, remove),
    ]
}

#[cfg(test)]
mod tests {
    use crate::{
        distribution::rancher::fake_node::FakeNode,
        operations::leave,
        step::Step,
        testing::{Fixture, THREE_SERVERS},
    };

    #[test]
    fn a_leaving_server_keeps_its_vote_but_is_not_restarted_once_removed() {
        for (distribution, unit) in [("k3s", "k3s"), ("rke2", "rke2-server")] {
            let plan = Fixture::new(distribution, THREE_SERVERS).plan;
            let server = &plan.nodes()[2];
            let steps = leave(&plan, server, plan.first_server());
            let is_removal =
                |step: &Step| matches!(step, Step::Run { what: "remove an etcd member", .. });
            let node = FakeNode::new(server);
            let calls = node.run(&steps[..steps.iter().position(is_removal).unwrap()]);
            assert_eq!(calls, ["systemctl daemon-reload"]);
            assert_eq!(
                node.read(&format!("/run/systemd/system/{unit}.service.d/nodekiln-leave.conf")),
                "[Service]\nRestart=no\n"
            );
        }
    }
}
