//! What a cluster's distribution makes of its file.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use nodekiln_profiles::{
    ClusterFile, FileErrors, Name,
    addon::AddonSpec,
    cluster::{ByPool, Inputs},
};

use super::CniChart;
use crate::{
    API_PORT, Assignments, Contents, Login, Node, Plan, Secrets,
    addons::Addon,
    distribution,
    expected::{Expected, Marks},
    payload::{Payload, Payloads},
};

impl Plan {
    /// Reports every problem at once. On success, `assignments` has gained the new nodes.
    pub fn new(
        file: &ClusterFile,
        images: &ByPool<Contents>,
        inputs: &Inputs,
        assignments: &mut Assignments,
    ) -> Result<Self, FileErrors> {
        let rules = distribution::of(images.cluster.kubernetes.distribution);
        Self::under(rules, file, images, inputs, assignments)
    }

    /// The add-ons that the cluster's labels select, and those that its CNI needs in a new lock.
    pub fn addons(&self) -> BTreeMap<Name, AddonSpec> {
        self.addons_with(self.cni_chart())
    }

    pub fn addons_with(&self, cni: Option<CniChart>) -> BTreeMap<Name, AddonSpec> {
        let mut addons = cni.map(|chart| chart.addons(self)).unwrap_or_default();
        addons.extend(distribution::of(self.distribution).implied_addons(self));
        addons.extend(self.own_addons().map(|(name, addon)| (name.clone(), addon.clone())));
        addons
    }

    /// Drops an add-on of ours whose objects the user's add-ons bring. Fails if any object would
    /// still be written twice, or if the cluster cannot install one of the add-ons.
    pub fn settle_addons(&self, addons: &mut Vec<Addon>) -> Result<()> {
        distribution::of(self.distribution).settle_addons(self, addons)
    }

    /// Our chart for a CNI that the distribution lacks, unless the user has an add-on of its name.
    pub fn cni_chart(&self) -> Option<CniChart> {
        let chart = distribution::of(self.distribution).cni_chart(self);
        chart.filter(|chart| self.own_addons().all(|(name, _)| *name != chart.name()))
    }

    fn own_addons(&self) -> impl Iterator<Item = (&Name, &AddonSpec)> {
        let own = self.spec.addons.iter().map(|(name, addon)| (name, addon.get_ref()));
        own.filter(|(_, addon)| addon.selects(&self.spec.labels))
    }

    /// The OCI images that nodes would have to pull, or a word for a whole set of them.
    pub fn unbaked(&self, contents: &Contents, addons: &[Addon]) -> BTreeSet<String> {
        let wanted = addons.iter().flat_map(|addon| &addon.images);
        let lacking =
            wanted.filter(|wanted| !contents.images.iter().any(|baked| baked.covers(wanted)));
        let own = distribution::of(self.distribution).unbaked(self, contents);
        lacking.map(ToString::to_string).chain(own).collect()
    }
}

impl Payloads<'_> {
    pub fn of(&self, node: &Node) -> Result<Payload> {
        self.with(node, distribution::of(self.plan.distribution).node_setup(self, node)?)
    }

    /// User-data that does without the other two parts.
    pub fn for_cloudstack(&self, node: &Node) -> Result<String> {
        self.with_network_inside(
            node,
            distribution::of(self.plan.distribution).node_setup(self, node)?,
        )
    }
}

impl Secrets {
    /// With no `authority`, it has each of the plan's ways to the API. With no `login`, it is the
    /// administrator's.
    pub fn kubeconfig_for(
        &self,
        plan: &Plan,
        authority: Option<&str>,
        login: Option<&Login>,
    ) -> Result<String> {
        let ca = distribution::of(plan.distribution).serving_ca(&self.pki);
        let servers = match authority {
            Some(authority) => vec![(plan.name.to_string(), authority.to_owned())],
            None => Vec::from_iter(
                plan.admin_hosts().into_iter().map(|(name, host)| (name, host.with_port(API_PORT))),
            ),
        };
        self.kubeconfig_trusting(ca, plan, &servers, login)
    }
}

impl Expected {
    pub fn of(plan: &Plan, addons: &[Addon]) -> Result<Self> {
        distribution::of(plan.distribution).expected(plan).with_addons(plan, addons)
    }
}

impl Marks {
    pub fn of(plan: &Plan, node: &Node) -> Self {
        Self::with_roles(plan, node, distribution::of(plan.distribution).role_labels(plan, node))
    }
}
