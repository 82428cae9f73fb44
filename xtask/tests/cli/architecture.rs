//! Holds the source to the table of crates and modules in `docs/architecture.md`.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Result, anyhow};
use proc_macro2::{Delimiter, TokenStream, TokenTree};

/// The one reader of the environment, and the search for programs on the PATH.
const MAY_READ_THE_ENVIRONMENT: [&str; 2] = ["xtask/src/main.rs", "host/src/programs.rs"];

fn root() -> &'static Path {
    Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/.."))
}

/// Each crate with its modules, both in the order in which they may use each other.
fn table() -> Result<Vec<(String, Vec<String>)>> {
    let page = fs::read_to_string(root().join("docs/architecture.md"))?;
    let row = |line: &str| {
        let (name, rest) = line.strip_prefix("| `")?.split_once("/` |")?;
        let modules = rest.split('|').nth(1)?.split('`').skip(1).step_by(2);
        Some((name.to_owned(), modules.map(str::to_owned).collect()))
    };
    Ok(page.lines().filter_map(row).collect())
}

/// Every path in the product's part of a file, with `use` trees flattened.
fn paths(source: &str) -> Result<Vec<Vec<String>>> {
    let mut found = Vec::new();
    collect(source.parse().map_err(|error| anyhow!("{error}"))?, &[], &mut found);
    Ok(found)
}

fn collect(tokens: TokenStream, prefix: &[String], found: &mut Vec<Vec<String>>) {
    let (mut path, mut goes_on, mut is_for_tests) = (prefix.to_vec(), false, false);
    for token in tokens {
        match &token {
            TokenTree::Group(group) if group.to_string().replace(' ', "") == "[cfg(test)]" => {
                is_for_tests = true
            }
            TokenTree::Group(group) if is_for_tests => {
                is_for_tests = group.delimiter() != Delimiter::Brace
            }
            TokenTree::Punct(punct) if is_for_tests => is_for_tests = punct.as_char() != ';',
            _ if is_for_tests => {}
            TokenTree::Group(group) => {
                collect(group.stream(), if goes_on { &path } else { &[] }, found)
            }
            TokenTree::Ident(word) => {
                path.truncate(if goes_on { path.len() } else { prefix.len() });
                path.push(word.to_string());
                found.push(path.clone());
            }
            _ => {}
        }
        goes_on = matches!(&token, TokenTree::Punct(it) if it.as_char() == ':' && (goes_on || it.spacing() == proc_macro2::Spacing::Joint));
    }
}

/// The files that are compiled into the product, by their paths from `src`.
fn sources(name: &str) -> Result<Vec<(PathBuf, String)>> {
    let folder = root().join(name).join("src");
    let mut sources = Vec::new();
    for path in
        glob::glob(&format!("{}/**/*.rs", glob::Pattern::escape(&folder.to_string_lossy())))?
    {
        let path = path?;
        let own = path.strip_prefix(&folder)?.to_owned();
        let only_tests = ["tests", "testing", "properties", "reference", "fake_node"];
        if !own.with_extension("").iter().any(|part| only_tests.iter().any(|it| part == *it)) {
            sources.push((own, fs::read_to_string(path)?));
        }
    }
    Ok(sources)
}

/// The imports in `sources` that run against `order`.
fn offences(order: &[String], sources: &[(PathBuf, String)]) -> Result<Vec<String>> {
    let is_root = |file: &Path| file == Path::new("lib.rs") || file == Path::new("main.rs");
    let rank = |module: &str| order.iter().position(|it| it == module);
    // The module behind each name that the crate's root passes on.
    let mut homes = BTreeMap::new();
    for (_, source) in sources.iter().filter(|(file, _)| is_root(file)) {
        for path in paths(source)?.into_iter().filter(|it| it.len() > 1 && rank(&it[0]).is_some()) {
            homes.insert(path[path.len() - 1].clone(), path[0].clone());
        }
    }
    let mut offences = Vec::new();
    for (file, source) in sources.iter().filter(|(file, _)| !is_root(file)) {
        let stem = file.with_extension("");
        let own =
            Vec::from_iter(stem.iter().map(|it| it.to_string_lossy()).filter(|it| it != "mod"));
        let Some(own_rank) = rank(&own[0]) else {
            offences.push(format!("{} is in no module of the table", file.display()));
            continue;
        };
        for path in paths(source)? {
            let (Some(name), above) = (path.last(), &path[..path.len() - 1]) else { continue };
            let is_at_root = above == ["crate"]
                || above.len() == own.len() && above.iter().all(|it| it == "super");
            let module = homes.get(name).filter(|_| rank(name).is_none()).unwrap_or(name);
            if is_at_root && rank(module).is_some_and(|it| it > own_rank) {
                offences.push(format!("{} uses `{name}` of `{module}`", file.display()));
            }
        }
    }
    Ok(offences)
}

#[test]
fn each_crate_uses_only_those_above_it() {
    let manifest = |folder: &str| -> toml::Table {
        fs::read_to_string(root().join(folder).join("Cargo.toml")).unwrap().parse().unwrap()
    };
    let crates = Vec::from_iter(table().unwrap().into_iter().map(|(name, _)| name));
    let mut listed = crates.clone();
    listed.sort();
    assert_eq!(manifest("")["workspace"]["members"], listed.into());
    for (index, name) in crates.iter().enumerate() {
        let manifest = manifest(name);
        let sections = manifest.iter().filter(|(key, _)| key.ends_with("dependencies"));
        let used = sections.flat_map(|(_, section)| section.as_table().unwrap().keys());
        for used in used.filter_map(|it| it.strip_prefix("nodekiln-")) {
            assert!(crates[..index].iter().any(|it| it == used), "{name} uses {used}");
        }
    }
}

#[test]
fn each_module_uses_only_those_before_it() {
    for (name, modules) in table().unwrap() {
        let sources = sources(&name).unwrap();
        assert_eq!(offences(&modules, &sources).unwrap(), [""; 0], "in {name}");
        for module in &modules {
            let exists =
                sources.iter().any(|(file, _)| file.with_extension("").starts_with(module));
            assert!(exists, "{name} has no module {module}");
        }
    }
}

#[test]
fn an_import_against_the_order_is_found_however_it_is_spelt() {
    let found = |file: &str, source: &str| {
        let sources = [("lib.rs", "pub use high::{deep::Thing, Other};"), (file, source)];
        let sources = sources.map(|(file, source)| (file.into(), source.to_owned()));
        offences(&["low".into(), "high".into()], &sources).unwrap().len()
    };
    for source in [
        "use crate::high;",
        "use crate::{low::a, high::{b, c}};",
        "fn f(_: crate::Thing) {}",
        "use super::Other;",
    ] {
        assert_eq!(found("low.rs", source), 1, "{source}");
    }
    assert_eq!(found("low/a.rs", "use super::{high, super::high};"), 1);
    assert_eq!(found("low.rs", "#[cfg(test)] mod tests { use crate::high; } // crate::high"), 0);
    assert_eq!(found("high/mod.rs", "use crate::low;"), 0);
    assert_eq!(found("new.rs", ""), 1);
}

#[test]
fn the_environment_is_read_in_one_place() {
    for (name, _) in table().unwrap() {
        for (file, source) in sources(&name).unwrap() {
            let file = format!("{name}/src/{}", file.display());
            let reads = |path: &Vec<String>| matches!(&path[..], [.., module, function] if module == "env" && function.starts_with("var"));
            let is_allowed = MAY_READ_THE_ENVIRONMENT.contains(&&*file);
            assert_eq!(paths(&source).unwrap().iter().any(reads), is_allowed, "{file}");
        }
    }
}
