//! Which resources a server offers, in which versions.

use anyhow::Result;
use serde::Deserialize;

use super::server::Server;
use crate::{Gvk, Report};

/// Servers from 1.27 on answer with every resource at once; older ones list only their groups.
const AGGREGATED: &str = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList,\
     application/json;g=apidiscovery.k8s.io;v=v2beta1;as=APIGroupDiscoveryList,application/json";

#[derive(Default)]
pub(super) struct Discovery {
    pub(super) resources: Vec<Resource>,
}

pub(super) struct Resource {
    pub(super) gvk: Gvk,
    pub(super) plural: String,
    /// False for reviews and computed views such as ComponentStatus, which nobody writes to etcd.
    pub(super) is_stored: bool,
}

#[derive(Deserialize)]
struct Root {
    #[serde(default)]
    items: Vec<AggregatedGroup>,
    #[serde(default)]
    groups: Vec<Group>,
}

#[derive(Deserialize)]
struct AggregatedGroup {
    metadata: kube::core::ObjectMeta,
    #[serde(default)]
    versions: Vec<Version>,
}

#[derive(Deserialize)]
struct Group {
    name: String,
    versions: Vec<Version>,
}

#[derive(Deserialize)]
struct Version {
    version: String,
    #[serde(default)]
    resources: Vec<Entry>,
    freshness: Option<String>,
}

#[derive(Deserialize)]
struct ResourceList {
    resources: Option<Vec<Entry>>,
}

/// A resource in either form of discovery document.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Entry {
    #[serde(alias = "resource")]
    name: String,
    kind: Option<String>,
    response_kind: Option<ResponseKind>,
    verbs: Option<Vec<String>>,
}

#[derive(Deserialize)]
struct ResponseKind {
    kind: String,
}

impl Discovery {
    /// Reads at least the groups that `wanted` accepts. One that does not answer is reported.
    pub(super) async fn read(
        server: Server<'_>,
        wanted: impl Fn(&str) -> bool,
        report: &mut Report,
    ) -> Result<Self> {
        let root: Root = server.json_as("/apis", AGGREGATED).await?;
        let mut discovery = Self::default();
        let mut to_ask = vec![(String::new(), "v1".to_owned())];
        for AggregatedGroup { metadata, versions } in root.items {
            let group = metadata.name.unwrap_or_default();
            for Version { version, resources, freshness } in versions {
                if freshness.as_deref() == Some("Stale") {
                    to_ask.push((group.clone(), version));
                } else {
                    discovery.add(&group, &version, resources);
                }
            }
        }
        for Group { name, versions } in root.groups {
            to_ask.extend(versions.into_iter().map(|it| (name.clone(), it.version)));
        }
        for (group, version) in to_ask.iter().filter(|(group, _)| wanted(group)) {
            let path = version_path(group, version);
            let list = server.json::<ResourceList>(&path).await;
            if let Some(list) = report.attempt(&format!("the resources of {path}"), list) {
                discovery.add(group, version, list.resources.unwrap_or_default());
            }
        }
        Ok(discovery)
    }

    fn add(&mut self, group: &str, version: &str, entries: Vec<Entry>) {
        for entry in entries.into_iter().filter(|entry| !entry.name.contains('/')) {
            let Some(kind) = entry.kind.or(entry.response_kind.map(|it| it.kind)) else { continue };
            self.resources.push(Resource {
                gvk: Gvk { group: group.to_owned(), version: version.to_owned(), kind },
                plural: entry.name,
                is_stored: entry.verbs.iter().flatten().any(|verb| verb == "watch"),
            });
        }
    }

    pub(super) fn find(&self, gvk: &Gvk) -> Option<&Resource> {
        self.resources.iter().find(|resource| resource.gvk == *gvk)
    }
}

impl Resource {
    /// Where the objects of all namespaces are listed.
    pub(super) fn path(&self) -> String {
        format!("{}/{}", version_path(&self.gvk.group, &self.gvk.version), self.plural)
    }
}

fn version_path(group: &str, version: &str) -> String {
    if group.is_empty() { format!("/api/{version}") } else { format!("/apis/{group}/{version}") }
}
