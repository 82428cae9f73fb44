//! The patches that name an object by its version. kustomize skips one that matches nothing, in silence.

use std::{collections::BTreeSet, path::Path};

use serde_json::Value as Json;

use crate::{Finding, table::join_api_version, text::Text, yaml};

pub(super) struct Patches(Vec<(String, Json)>);

impl Patches {
    /// One that cannot be read has been reported already.
    pub(super) fn read(files: &[String]) -> Self {
        let mut all = Vec::new();
        for file in BTreeSet::from_iter(files) {
            let Ok(text) = Text::open(Path::new(file)) else { continue };
            let roots = yaml::documents(&text.content).flat_map(|it| it.parse(|_| true)).flatten();
            all.extend(roots.map(|root| (file.clone(), root.to_json())));
        }
        Self(all)
    }

    /// A file with a patch that would no longer find the object.
    pub(super) fn naming(&self, finding: &Finding) -> Option<&str> {
        let names_it = |root: &Json| {
            root.as_object().into_iter().flat_map(|it| it.values()).any(|it| names(it, finding))
        };
        self.0.iter().find(|(_, root)| names_it(root)).map(|it| &*it.0)
    }
}

fn names(value: &Json, finding: &Finding) -> bool {
    match value {
        // A patch that is written inline.
        Json::String(text) => {
            text.contains("apiVersion")
                && text.contains(&finding.api_version)
                && text.contains(&finding.kind)
        }
        Json::Array(items) => items.iter().any(|it| names(it, finding)),
        Json::Object(entries) => {
            let is_version = |version: &str| match value["group"].as_str() {
                Some(group) => join_api_version(group, version) == finding.api_version,
                None => finding.api_version.rsplit('/').next() == Some(version),
            };
            let is_target = value["version"].as_str().is_some_and(is_version)
                || value["apiVersion"] == *finding.api_version;
            is_target && value["kind"].as_str().is_none_or(|it| it == finding.kind)
                || entries.values().any(|it| names(it, finding))
        }
        _ => false,
    }
}
