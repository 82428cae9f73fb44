//! The Kubernetes objects in a parsed document.

use crate::{
    Evidence, Finding,
    finding::{Judge, ObjectName},
    yaml::Node,
};

pub(crate) struct Object<'n, 'a> {
    pub(crate) node: &'n Node<'a>,
    pub(crate) api_version: &'n str,
    pub(crate) kind: &'n str,
    /// The line of its `apiVersion`, or of its start if that is inherited from a list.
    pub(crate) line: usize,
}

/// The keys that say what an object is. A scan keeps no others in memory.
pub(crate) fn is_identity_key(key: &str) -> bool {
    matches!(
        key,
        "apiVersion" | "kind" | "items" | "metadata" | "name" | "generateName" | "namespace"
    ) || matches!(key, "type" | "labels" | "owner" | "data" | "release") // A stored Helm release.
}

/// The object at `root`, or those in it if it is a List or a bare array.
pub(crate) fn objects<'n, 'a>(root: &'n Node<'a>) -> Vec<Object<'n, 'a>> {
    let mut found = Vec::new();
    collect(root, None, &mut found);
    found
}

fn collect<'n, 'a>(
    node: &'n Node<'a>,
    inherited: Option<(&'n str, &'n str)>,
    found: &mut Vec<Object<'n, 'a>>,
) {
    node.items().iter().for_each(|item| collect(item, None, found));
    let api_version = node.text_at(&["apiVersion"]).or(inherited.map(|it| it.0));
    let Some(kind) = node.text_at(&["kind"]).or(inherited.map(|it| it.1)) else { return };
    if let Some((item_kind, items)) = kind.strip_suffix("List").zip(node.get("items")) {
        // The items of a typed list, as a server sends it, have no type of their own.
        let inherited = api_version.zip(Some(item_kind).filter(|kind| !kind.is_empty()));
        items.items().iter().for_each(|item| collect(item, inherited, found));
    } else if let Some(api_version) = api_version {
        let line = node.entry("apiVersion").map_or(node.line, |(key, _)| key.line);
        found.push(Object { node, api_version, kind, line });
    }
}

impl Object<'_, '_> {
    pub(crate) fn name(&self) -> ObjectName {
        let field = |key| self.node.text_at(&["metadata", key]).map(String::from);
        ObjectName {
            name: field("name").or_else(|| field("generateName")),
            namespace: field("namespace"),
        }
    }

    pub(crate) fn judge(&self, judge: Judge<'_>, evidence: Evidence) -> Option<Finding> {
        let finding = judge.api(self.api_version, self.kind, evidence)?;
        Some(Finding { line: Some(self.line), ..finding.named(self.name()) })
    }
}
