//! Brings the table up to date from Kubernetes' own Go source.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use walkdir::WalkDir;

use crate::{Gvk, Minor, Role, Row, Table, text::Text};

/// Each of these comes from its own module, so together they show that no module was left out.
const REQUIRED_GROUPS: [&str; 3] = ["apps", "apiextensions.k8s.io", "apiregistration.k8s.io"];

/// What the source says about one type.
#[derive(Default)]
struct Declared {
    /// It has a generated client, as every resource does.
    is_resource: bool,
    introduced: Option<Minor>,
    deprecated: Option<Minor>,
    removed: Option<Minor>,
    successor: Option<Gvk>,
}

impl Table {
    /// The table as of `release`, whose source is in `folders`, and a line for each change.
    ///
    /// Plans follow the source. Dates in releases the table has already seen stay, because some
    /// of them come from real servers, which the source's annotations contradict.
    pub fn refreshed(&self, release: Minor, folders: &[PathBuf]) -> Result<(Self, Vec<String>)> {
        let seen = self.newest();
        ensure!(release >= seen, "the table is already at {seen}, which is newer than {release}");
        let mut declared = read_source(folders)?;
        for group in REQUIRED_GROUPS {
            ensure!(
                declared.keys().any(|gvk| gvk.group == group),
                "the source has no {group} types; give the folders of k8s.io/api, \
                 k8s.io/apiextensions-apiserver and k8s.io/kube-aggregator"
            );
        }
        let stamp = format!("refreshed@{release}");
        let (mut rows, mut changes) = (BTreeMap::new(), Vec::new());
        for old in self.rows() {
            let gvk = Gvk::new(&old.api_version(), &old.kind);
            let mut row = old.clone();
            match declared.remove(&gvk) {
                Some(source) => {
                    let settle = |known: Option<Minor>, said: Option<Minor>| match known {
                        Some(date) if self.is_settled(date) => known,
                        _ => said.or(known),
                    };
                    row.deprecated = settle(row.deprecated, source.deprecated);
                    row.removed = settle(row.removed, source.removed);
                    row.successor =
                        row.successor.or(source.successor.filter(|it| self.get(it).is_some()));
                }
                None if row.role == Role::Resource && row.is_served(release) => {
                    row.removed = Some(release);
                    row.deprecated = row.deprecated.filter(|&date| date <= release);
                }
                None => {}
            }
            if row != *old {
                changes.push(format!("changed {gvk}: {} -> {}", dates(old), dates(&row)));
                row.source = format!("{}; {stamp}", row.source);
            }
            rows.insert(gvk, row);
        }
        for (gvk, source) in declared.into_iter().filter(|(_, source)| source.is_resource) {
            let Declared { introduced, deprecated, removed, successor, .. } = source;
            let introduced = introduced.or(Some(release));
            let source = stamp.clone();
            let new = Row::new(gvk.clone(), Role::Resource);
            let row = Row { introduced, deprecated, removed, successor, source, ..new };
            changes.push(format!("added {gvk}: {}", dates(&row)));
            rows.insert(gvk, row);
        }
        Ok((Self::new(rows.into_values(), release), changes))
    }
}

fn dates(row: &Row) -> String {
    let date = |date: Option<Minor>| date.map_or_else(|| "never".to_owned(), |it| it.to_string());
    let successor = row.successor.as_ref().map(|it| format!(", then {it}")).unwrap_or_default();
    format!("deprecated {}, removed {}{successor}", date(row.deprecated), date(row.removed))
}

fn read_source(folders: &[PathBuf]) -> Result<BTreeMap<Gvk, Declared>> {
    let mut declared = BTreeMap::new();
    let is_own = |entry: &walkdir::DirEntry| {
        !["vendor", "examples", "testdata", ".git"].iter().any(|name| entry.file_name() == *name)
    };
    for entry in folders.iter().flat_map(|it| WalkDir::new(it).into_iter().filter_entry(is_own)) {
        let entry = entry?;
        if let Some(package) = entry.path().parent().filter(|_| entry.file_name() == "register.go")
        {
            declared.extend(read_package(package).with_context(|| package.display().to_string())?);
        }
    }
    Ok(declared)
}

/// The types that one Go package registers, if it is a version of an API group.
fn read_package(package: &Path) -> Result<BTreeMap<Gvk, Declared>> {
    let mut code = String::new();
    for entry in std::fs::read_dir(package)? {
        let path = entry?.path();
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let is_wanted = ["register", "types", "lifecycle"].iter().any(|word| name.contains(word));
        if is_wanted && name.ends_with(".go") && !name.ends_with("_test.go") {
            code += &Text::open(&path)?.content;
        }
    }
    let version = between(&code, "Group: GroupName, Version: \"", "\"");
    let Some((group, version)) = between(&code, "const GroupName = \"", "\"").zip(version) else {
        return Ok(BTreeMap::new());
    };
    let resources: BTreeSet<&str> = code
        .split("\n// +genclient\n")
        .skip(1)
        .filter_map(|it| between(it, "\ntype ", " "))
        .collect();
    let calls = code.split("AddKnownTypes(").skip(1).filter_map(|call| call.split(')').next());
    let kinds = calls.flat_map(|call| call.split('&').filter_map(|it| it.split_once("{}")));

    let declare = |(kind, _): (&str, &str)| {
        let body = |method: &str| {
            let function = format!("*{kind}) APILifecycle{method}()");
            between(&code, &function, "\n}")
                .and_then(|body| body.split_once("return "))
                .map(|it| it.1)
        };
        let date = |method| body(method)?.replace(", ", ".").parse().ok();
        let successor = body("Replacement").and_then(|body| {
            let field = |name| between(body, name, "\"").map(String::from);
            Some(Gvk {
                group: field("Group: \"")?,
                version: field("Version: \"")?,
                kind: field("Kind: \"")?,
            })
        });
        let declared = Declared {
            is_resource: resources.contains(kind),
            introduced: date("Introduced"),
            deprecated: date("Deprecated"),
            removed: date("Removed"),
            successor,
        };
        (
            Gvk { group: group.to_owned(), version: version.to_owned(), kind: kind.to_owned() },
            declared,
        )
    };
    Ok(kinds.map(declare).collect())
}

fn between<'a>(text: &'a str, start: &str, end: &str) -> Option<&'a str> {
    Some(text.split_once(start)?.1.split_once(end)?.0)
}
