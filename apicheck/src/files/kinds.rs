//! What a file in a folder may hold, by its name.

use std::path::Path;

const MANIFESTS: [&str; 3] = ["json", "yaml", "yml"];
const TEMPLATES: [&str; 10] =
    ["envsubst", "erb", "gotmpl", "in", "j2", "jinja", "jinja2", "template", "tmpl", "tpl"];
/// Languages that must be run before there is an object.
const PROGRAMS: [&str; 6] = ["cue", "dhall", "jsonnet", "libsonnet", "tf", "tftpl"];

fn ends_in(path: &Path, extensions: &[&str]) -> bool {
    path.extension().is_some_and(|own| extensions.iter().any(|it| own.eq_ignore_ascii_case(it)))
}

pub(super) fn is_manifest(path: &Path) -> bool {
    ends_in(path, &MANIFESTS) || is_kustomization(path)
}

pub(super) fn is_template(path: &Path) -> bool {
    ends_in(path, &TEMPLATES)
}

pub(super) fn is_program(path: &Path) -> bool {
    ends_in(path, &PROGRAMS)
}

pub(super) fn is_kustomization(path: &Path) -> bool {
    path.file_name().is_some_and(|name| {
        ["kustomization.yaml", "kustomization.yml", "Kustomization"].iter().any(|it| name == *it)
    })
}

/// Whether text that cannot be parsed may be an object, or the part of one that is left.
pub(super) fn may_be_an_object(text: &str) -> bool {
    ["apiVersion", "\"kind\"", "a\0p\0i\0V"].iter().any(|it| text.contains(it))
        || text.lines().any(|line| line.starts_with("kind:"))
}
