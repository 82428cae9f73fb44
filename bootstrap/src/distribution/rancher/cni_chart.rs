//! Calico and Cilium as add-ons, since K3s packages neither.

use std::{collections::BTreeMap, fmt};

use nodekiln_profiles::{Cni, Minor, Name, addon::AddonSpec};

use super::{
    Rancher,
    cni::{self, ApiRoute},
};
use crate::Plan;

/// Calico's and Cilium's charts from each minor on: those that RKE2 ships with it.
const PAIRINGS: [(Minor, ChartVersion, ChartVersion); 2] = [
    (Minor::new(1, 33), ChartVersion([3, 32, 1]), ChartVersion([1, 19, 6])),
    (Minor::new(1, 37), ChartVersion([3, 32, 1]), ChartVersion([1, 20, 1])),
];

/// From this version on, Calico's CRDs are a chart of their own.
const CRDS_APART_FROM: ChartVersion = ChartVersion([3, 32, 0]);

const CALICO_REPOSITORY: &str = "https://docs.tigera.io/calico/charts";
const CILIUM_REPOSITORY: &str = "https://helm.cilium.io";

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct ChartVersion([u16; 3]);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Product {
    Calico,
    Cilium(ApiRoute),
}

/// One way to install a cluster's CNI.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct CniChart {
    product: Product,
    version: ChartVersion,
}

impl CniChart {
    /// What a new lock gets. Without a minor, it is the newest pairing.
    pub(super) fn of(plan: &Plan) -> Option<Self> {
        let minor = plan.images.cluster.kubernetes.version.minor();
        let &(_, calico, cilium) =
            PAIRINGS.iter().rfind(|(first, ..)| minor.is_none_or(|minor| *first <= minor))?;
        let (product, version) = match plan.cni {
            Cni::Calico => (Product::Calico, calico),
            Cni::Cilium => (Product::Cilium(ApiRoute::of(Rancher::K3s, plan)), cilium),
            _ => return None,
        };
        Some(Self { product, version })
    }

    /// The name of the add-on that holds the CNI itself.
    pub fn name(self) -> Name {
        Name::known(match self.product {
            Product::Calico => "calico",
            Product::Cilium(_) => "cilium",
        })
    }

    /// The same at the version that a lock holds, if what it holds is this chart.
    pub fn at(self, chart: &str, version: &str) -> Option<Self> {
        let numbers = version.trim_start_matches('v').split('.').map(|number| number.parse().ok());
        let version = ChartVersion(numbers.collect::<Option<Vec<_>>>()?.try_into().ok()?);
        (chart == self.chart()).then_some(Self { version, ..self })
    }

    /// The same as an earlier nodekiln set it up: Cilium asked the cluster's fixed address.
    pub fn as_first_locked(self, plan: &Plan) -> Option<Self> {
        let applies = matches!(self.product, Product::Cilium(_)) && plan.api_address.is_some();
        applies.then_some(Self { product: Product::Cilium(ApiRoute::FixedAddress), ..self })
    }

    /// What it takes to get from this to `newer`, as phrases that follow "would".
    pub fn changes_to(self, newer: Self) -> Vec<String> {
        let name = self.name();
        let mut changes = Vec::new();
        if self.version != newer.version {
            let (old, new) = (self.version_text(), newer.version_text());
            changes.push(format!("move `{name}` from {old} to {new}"));
        }
        if newer.has_crds_apart() && !self.has_crds_apart() {
            changes.push(format!("add `{name}-crds`"));
        }
        if self.product != newer.product {
            changes.push(format!("have `{name}` reach the API on each node's loopback"));
        }
        changes
    }

    pub(crate) fn addons(self, plan: &Plan) -> BTreeMap<Name, AddonSpec> {
        let (pods, version) = (plan.pod_cidr.to_string(), self.version_text());
        let pods6 = plan.pod_cidr6.map(|range| range.to_string());
        let (repository, namespace, mut values) = match self.product {
            Product::Calico => {
                let ranges = [pods].into_iter().chain(pods6.clone());
                let pools = Vec::from_iter(
                    ranges.map(|it| toml::toml! { cidr = it encapsulation = "VXLAN" }),
                );
                let mut network = toml::toml! {
                    containerIPForwarding = "Enabled"
                    nodeAddressAutodetectionV4.kubernetes = "NodeInternalIP"
                    ipPools = pools
                };
                if pods6.is_some() {
                    network.extend(
                        toml::toml! { nodeAddressAutodetectionV6.kubernetes = "NodeInternalIP" },
                    );
                }
                let values = toml::toml! { installation.calicoNetwork = network };
                (CALICO_REPOSITORY, "tigera-operator", values)
            }
            Product::Cilium(route) => {
                let mut values = cni::cilium_values(plan, route);
                let mut pools = toml::toml! { clusterPoolIPv4PodCIDRList = [pods] };
                if let Some(pods6) = pods6 {
                    pools.extend(toml::toml! { clusterPoolIPv6PodCIDRList = [pods6] clusterPoolIPv6MaskSize = 64 });
                    values.extend(toml::toml! { ipv6.enabled = true });
                }
                values.extend(toml::toml! { ipam.operator = pools });
                (CILIUM_REPOSITORY, "kube-system", values)
            }
        };
        let spec = |chart, values| {
            AddonSpec::chart(repository, chart, &version, Name::known(namespace), values, true)
        };
        let mut addons = BTreeMap::new();
        if self.has_crds_apart() {
            // The operator's job fails before it changes anything until these are in, and is run
            // again. A cluster that had an earlier Calico has them already, from no release.
            let mut crds = spec("crd.projectcalico.org.v1", toml::Table::new());
            crds.adopts = true;
            addons.insert(Name::known("calico-crds"), crds);
            // The last two are flow logs and their web page, which the chart turns on by default.
            values.extend(toml::toml! {
                manageCRDs = false
                goldmane.enabled = false
                whisker.enabled = false
            });
        }
        addons.insert(self.name(), spec(self.chart(), cni::with_stated_values(plan, values)));
        addons
    }

    fn chart(self) -> &'static str {
        match self.product {
            Product::Calico => "tigera-operator",
            Product::Cilium(_) => "cilium",
        }
    }

    fn has_crds_apart(self) -> bool {
        self.product == Product::Calico && self.version >= CRDS_APART_FROM
    }

    /// As its repository spells it.
    fn version_text(self) -> String {
        format!("{}{}", if self.product == Product::Calico { "v" } else { "" }, self.version)
    }
}

impl fmt::Display for ChartVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [major, minor, patch] = self.0;
        write!(f, "{major}.{minor}.{patch}")
    }
}
