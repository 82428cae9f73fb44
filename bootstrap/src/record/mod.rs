//! `edge.nodes.toml`: which cluster a file stands for, and what its nodes were last given. It holds
//! no secret.

mod changes;
mod settings;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use anyhow::Result;
use ipnet::IpNet;
use nodekiln_profiles::{
    Cni, Distribution, FileError, KubernetesVersion, Name, Sha256Digest, Spanned,
    cluster::{ByPool, Host},
    read::{self, Text},
};
use serde::{Deserialize, Serialize};

pub use self::{
    changes::{Change, ChangeKind},
    settings::{Aspect, Fingerprint, Sources},
};
use crate::{Assignments, ClusterId, Plan, Secrets, plan::ByNetwork};

const FORMAT: u32 = 2;
const HEADER: &str = "# Written by nodekiln. Commit it with the cluster file.\n";

/// Format 1 has only the founder and the addresses.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NodeRecord {
    format: u32,
    founder: Option<Name>,
    #[serde(default)]
    founded: bool,
    #[serde(default)]
    addresses: ByNetwork<IpAddr>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    former_addresses: ByNetwork<Vec<IpAddr>>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    emitted: BTreeMap<Name, Given>,
    pub applied: Option<Applied>,
    // These two hardly change. Standing last, they keep git from joining a change to the last node
    // and the adding of another into one conflict.
    fixed: Option<Fixed>,
    pub cluster: Option<Identity>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Identity {
    pub name: Name,
    pub id: ClusterId,
    authorities: Sha256Digest,
    token: Fingerprint,
    agent_token: Fingerprint,
}

/// A copy of what the cluster's servers keep.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Applied {
    /// How many operations have been finished.
    pub serial: u64,
    /// The goal of one that was begun from this copy.
    pub begun: Option<Sha256Digest>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    nodes: BTreeMap<Name, Given>,
}

/// What a founded cluster cannot change.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Fixed {
    distribution: Distribution,
    cni: Cni,
    pod_cidr: IpNet,
    service_cidr: IpNet,
    pod_cidr6: Option<IpNet>,
    service_cidr6: Option<IpNet>,
    domain: Option<Host>,
    cluster_domain: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Given {
    image: String,
    /// These two are known once the profile has a lock.
    version: Option<KubernetesVersion>,
    lock: Option<Sha256Digest>,
    settings: BTreeMap<Aspect, Fingerprint>,
}

/// The image of a pool.
#[derive(Debug, Clone)]
pub struct ImageId {
    pub profile: String,
    pub version: Option<KubernetesVersion>,
    pub lock: Option<Sha256Digest>,
}

impl NodeRecord {
    pub fn parse(text: &Text) -> Result<Self, FileError> {
        #[derive(Deserialize)]
        struct Lines {
            #[serde(default)]
            addresses: ByNetwork<Spanned<IpAddr>>,
        }

        let record = read::parse(text, FORMAT)?;
        for nodes in read::parse::<Lines>(text, FORMAT)?.addresses.values() {
            let mut owners = BTreeMap::new();
            for (name, address) in nodes {
                if let Some(other) = owners.insert(address.get_ref(), name) {
                    let cause = format!("{other} and {name} both have the address {address}");
                    let hint =
                        "remove the line of a node that has not booted, and it is given a free one";
                    return Err(text.error_at(address.span(), cause).with_hint(hint));
                }
            }
        }
        Ok(record)
    }

    pub fn to_toml(&self) -> Result<String> {
        Ok(format!("{HEADER}{}", toml::to_string(self)?))
    }

    pub fn assignments(&self) -> Assignments {
        let mut assignments = Assignments::default();
        (assignments.founder, assignments.founded) = (self.founder.clone(), self.founded);
        (assignments.addresses, assignments.former) =
            (self.addresses.clone(), self.former_addresses.clone());
        assignments
    }

    /// This record with the identity and addresses of `plan`, and what was emitted left as it is.
    /// `secrets` have the supplied tokens in them.
    pub fn adopting(self, plan: &Plan, assignments: &Assignments, secrets: &Secrets) -> Self {
        Self {
            format: FORMAT,
            founder: assignments.founder.clone(),
            founded: assignments.founded,
            addresses: assignments.addresses.clone(),
            former_addresses: assignments.former.clone(),
            fixed: Some(Fixed::of(plan)),
            cluster: Some(Identity::of(plan, secrets)),
            ..self
        }
    }

    /// This record once every node of the plan has had its payload written.
    pub fn emitting(self, sources: &Sources, images: &ByPool<ImageId>) -> Self {
        Self { emitted: Given::to_each(sources, images, |_| true), ..self }
    }

    /// This record once every node of the plan runs as planned.
    pub fn applying(self, serial: u64, sources: &Sources, images: &ByPool<ImageId>) -> Self {
        // A host's OS is its own, whatever the lock pins.
        let is_ours = sources.plan.spec.platform().is_some();
        let images = images.map(|it| ImageId { lock: it.lock.filter(|_| is_ours), ..it.clone() });
        let nodes = Given::to_each(sources, &images, |it| is_ours || it.is_applied());
        Self { founded: true, applied: Some(Applied { serial, begun: None, nodes }), ..self }
    }

    /// This record once its cluster is no more. The serial goes on, so that older copies stay behind.
    pub fn destroyed(self, serial: u64) -> Self {
        Self {
            founder: None,
            founded: false,
            applied: Some(Applied { serial, ..Applied::default() }),
            ..self
        }
    }

    pub fn address(&self, network: &Name, node: &Name) -> Option<IpAddr> {
        self.addresses.get(network)?.get(node).copied()
    }

    /// Whether `node` may run with the addresses that it has here.
    pub fn has_launched(&self, node: &Name) -> bool {
        self.cluster.is_none()
            || self.emitted.contains_key(node)
            || self.applied.iter().any(|it| it.nodes.contains_key(node))
    }

    /// The settings in the payload that was last written for `node`.
    pub fn emitted_settings(&self, node: &Name) -> Option<&BTreeMap<Aspect, Fingerprint>> {
        self.emitted.get(node).map(|given| &given.settings)
    }

    /// Whether this is the record of a cluster so named. Format 1 tells only by its founder's name.
    pub fn is_of(&self, name: &Name) -> bool {
        let pool_and_number =
            self.founder.as_ref().and_then(|it| it.as_str().strip_prefix(&format!("{name}-")));
        match &self.cluster {
            Some(cluster) => cluster.name == *name,
            None => pool_and_number.is_some_and(|rest| rest.matches('-').count() == 1),
        }
    }

    /// Format 1 can tell only the secrets that were made for other nodes than its own.
    pub fn belongs_to(&self, secrets: &Secrets) -> bool {
        let nodes = BTreeSet::from_iter(self.addresses.values().flat_map(BTreeMap::keys));
        match &self.cluster {
            Some(it) => it.id == secrets.id && it.authorities == secrets.authorities(),
            None => secrets.first_nodes().any(|node| nodes.contains(node)),
        }
    }
}

impl Given {
    fn to_each(
        sources: &Sources,
        images: &ByPool<ImageId>,
        counts: impl Fn(Aspect) -> bool + Copy,
    ) -> BTreeMap<Name, Self> {
        let given = |node: &crate::Node| {
            let ImageId { profile, version, lock } = images.of(&node.pool).clone();
            let settings = sources.known(node, counts);
            (node.name.clone(), Self { image: profile, version, lock, settings })
        };
        sources.plan.nodes().iter().map(given).collect()
    }
}

impl Identity {
    fn of(plan: &Plan, secrets: &Secrets) -> Self {
        let [token, agent_token] = [&secrets.token, &secrets.agent_token]
            .map(|it| Fingerprint::of(secrets, "token", it.expose()));
        let (name, id) = (plan.name.clone(), secrets.id.clone());
        Self { name, id, authorities: secrets.authorities(), token, agent_token }
    }
}

impl Fixed {
    fn of(plan: &Plan) -> Self {
        let mut config = plan.spec.config.iter();
        let cluster_domain = config.find(|(key, _)| key.get_ref() == "cluster-domain");
        Self {
            distribution: plan.distribution,
            cni: plan.cni,
            pod_cidr: plan.pod_cidr,
            service_cidr: plan.service_cidr,
            pod_cidr6: plan.pod_cidr6,
            service_cidr6: plan.service_cidr6,
            domain: plan.first_server().domain.clone(),
            cluster_domain: (cluster_domain.and_then(|(_, value)| value.as_str()))
                .filter(|domain| *domain != "cluster.local")
                .map(str::to_owned),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_address_may_be_two_nodes_on_two_networks_and_not_on_one() {
        let parse = |rest: &str| {
            NodeRecord::parse(&Text::new(
                "x",
                &format!("format = 1\naddresses.cluster.a = '10.0.0.9'\n{rest}"),
            ))
        };
        assert!(parse("addresses.storage.b = '10.0.0.9'").is_ok());
        assert_eq!(
            parse("addresses.cluster.b = '10.0.0.9'").unwrap_err().cause,
            "a and b both have the address 10.0.0.9"
        );
    }
}
