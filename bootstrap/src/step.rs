//! The steps that operations are made of.

use nodekiln_profiles::Name;

use crate::Node;

/// Upgrade scripts find the target's bundle, a tar archive, at the path in this variable.
pub const BUNDLE_VARIABLE: &str = "NODEKILN_BUNDLE";

/// A node's systemd units.
#[derive(Debug, Clone, Copy)]
pub struct Units {
    /// Is active once the node has founded or joined the cluster, and failed if it could not.
    pub join: &'static str,
    /// Runs the kubelet.
    pub kubelet: &'static str,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Step {
    /// Runs each script as root on its node, all at once.
    Run {
        what: &'static str,
        scripts: Vec<(Name, String)>,
    },
    Drain(Name),
    Uncordon(Name),
    /// Waits until the node is Ready and its kubelet and any API server report the target version.
    AwaitKubelet(Name),
    /// Waits until the whole cluster is healthy, so that the next disruption is the only one.
    AwaitHealth,
    /// Ends the node's machine and discards its root disk.
    PowerOff(Name),
    /// Deletes the Node object, its pods, and a Secret in `kube-system` that goes with it.
    Forget {
        node: Name,
        secret: Option<String>,
    },
}

impl Step {
    pub(crate) fn run(what: &'static str, node: &Node, script: String) -> Self {
        Self::Run { what, scripts: vec![(node.name.clone(), script)] }
    }

    pub(crate) fn on_each<'a>(
        what: &'static str,
        nodes: impl IntoIterator<Item = &'a Node>,
        script: impl Fn(&Node) -> String,
    ) -> Self {
        let scripts = nodes.into_iter().map(|node| (node.name.clone(), script(node)));
        Self::Run { what, scripts: scripts.collect() }
    }
}

/// What comes before the first node of a new image joins, and after the last old one has left.
#[derive(Debug)]
pub struct Replacement {
    pub before: Vec<Step>,
    pub after: Vec<Step>,
}

/// Whether a cluster's nodes can pull the images that they lack.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reach {
    Sealed,
    Registries,
}
