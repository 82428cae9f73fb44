//! How a plan differs from the record, and which differences a running cluster cannot take.

use std::{collections::BTreeMap, fmt, ops::Range};

use nodekiln_profiles::{ClusterFile, FileError, Name, cluster::ByPool, keyword_enum};
use serde::Serialize;
use serde_json::json;

use super::{Aspect, Fingerprint, Fixed, Given, Identity, ImageId, NodeRecord, Sources};
use crate::{
    Node, Plan, Secrets,
    plan::{ranges, span},
};

/// Displays as a line that starts with `+`, `-`, `~` or `^`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Change {
    pub node: Name,
    pub change: ChangeKind,
    pub why: Vec<String>,
}

keyword_enum! {
    pub enum ChangeKind {
        Added = "added",
        Removed = "removed",
        Reconfigured = "reconfigured",
        /// Its image is another, and perhaps its settings too.
        Upgraded = "upgraded",
    }
}

impl NodeRecord {
    /// From what was applied, if the cluster has a provider, and otherwise from what was emitted.
    pub fn changes(&self, sources: &Sources, images: &ByPool<ImageId>) -> Vec<Change> {
        let plan = sources.plan;
        let is_applied = plan.spec.provider.is_some() && self.applied.is_some();
        let given =
            self.applied.as_ref().filter(|_| is_applied).map_or(&self.emitted, |it| &it.nodes);
        let has_address = |node: &Name| self.addresses.values().any(|it| it.contains_key(node));
        let of_node = |node: &Node| {
            let (change, why) = match given.get(&node.name) {
                Some(given) => compare(
                    given,
                    images.of(&node.pool),
                    sources.of(node, |it| {
                        !is_applied || plan.spec.platform().is_some() || it.is_applied()
                    }),
                )?,
                // Format 1 does not say what it was given.
                None if self.cluster.is_none() && has_address(&node.name) => return None,
                None => (ChangeKind::Added, vec![format!("new in pool `{}`", node.pool)]),
            };
            Some(Change { node: node.name.clone(), change, why })
        };
        let planned = plan.names();
        let removed = given.keys().filter(|node| !planned.contains(node)).map(|node| Change {
            node: node.clone(),
            change: ChangeKind::Removed,
            why: vec!["in no pool".to_owned()],
        });
        plan.nodes().iter().filter_map(of_node).chain(removed).collect()
    }

    /// What nodes that were booted from earlier payloads could not live with. The errors lack a
    /// hint. `tokens` are the kept secrets, and those with the supplied tokens in them.
    pub fn conflicts(
        &self,
        file: &ClusterFile,
        plan: &Plan,
        tokens: Option<[&Secrets; 2]>,
    ) -> Vec<FileError> {
        let (spec, mut conflicts) = (&file.spec, Vec::new());
        let mut add = |at: Option<Range<usize>>, cause: String| {
            conflicts.push(
                at.map_or_else(|| file.text.error(&cause), |at| file.text.error_at(at, &cause)),
            );
        };
        let (old, new) = (json!(self.fixed), json!(Fixed::of(plan)));
        for (key, at) in [
            ("distribution", None),
            ("cni", span(&spec.cni)),
            ("pod_cidr", span(&spec.pod_cidr)),
            ("service_cidr", span(&spec.service_cidr)),
            ("pod_cidr6", span(&spec.pod_cidr6)),
            ("service_cidr6", span(&spec.service_cidr6)),
            ("domain", span(&spec.domain)),
            ("cluster_domain", None),
        ] {
            let [was, is] = [&old, &new].map(|it| it[key].as_str().unwrap_or("unset"));
            if self.fixed.is_some() && was != is {
                add(at, format!("`{key}` changes from {was} to {is}"));
            }
        }
        for network in plan.networks() {
            let lost =
                plan.nodes().iter().filter(|node| node.nic(&network.name).is_some()).find_map(
                    |node| {
                        let address = self.address(&network.name, &node.name)?;
                        (!ranges::is_host(network.cidr, address)).then_some((&node.name, address))
                    },
                );
            if let Some((node, address)) = lost {
                let at = spec.networks.get(&network.name).and_then(|it| span(&it.get_ref().cidr));
                add(at, format!("in `cidr` {}, {node} loses its address {address}", network.cidr));
            }
        }
        if let Some([kept, supplied]) = tokens {
            // Under format 1, the secrets had the tokens that were last used.
            let old = self.cluster.clone().unwrap_or_else(|| Identity::of(plan, kept));
            let new = Identity::of(plan, supplied);
            if old.token != new.token {
                add(span(&spec.token), "the token changes".to_owned());
            } else if old.agent_token != new.agent_token {
                add(span(&spec.agent_token), "the agents' token changes".to_owned());
            }
        }
        conflicts
    }
}

fn compare(
    given: &Given,
    image: &ImageId,
    settings: BTreeMap<Aspect, Option<Fingerprint>>,
) -> Option<(ChangeKind, Vec<String>)> {
    let mut why = Vec::new();
    if given.image != image.profile {
        why.push(format!("{} to {}", given.image, image.profile));
    }
    why.extend(
        given
            .version
            .zip(image.version)
            .filter(|(a, b)| a != b)
            .map(|(a, b)| format!("{a} to {b}")),
    );
    if why.is_empty() && given.lock.zip(image.lock).is_some_and(|(a, b)| a != b) {
        why.push(format!("the lock of {}", image.profile));
    }
    let change = if why.is_empty() { ChangeKind::Reconfigured } else { ChangeKind::Upgraded };
    let differs = |aspect: &&Aspect| match (given.settings.get(aspect), settings.get(aspect)) {
        (Some(old), Some(new)) => new.as_ref().is_some_and(|new| new != old),
        (old, new) => old.is_some() != new.is_some(),
    };
    why.extend(Aspect::ALL.iter().filter(differs).map(Aspect::to_string));
    (!why.is_empty()).then_some((change, why))
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sign = match self.change {
            ChangeKind::Added => '+',
            ChangeKind::Removed => '-',
            ChangeKind::Reconfigured => '~',
            ChangeKind::Upgraded => '^',
        };
        write!(f, "{sign} {} is {}: {}", self.node, self.change, self.why.join(", "))
    }
}
