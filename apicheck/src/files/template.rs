//! Reading what can be read of a document that is not YAML: a template, or a broken file.

use crate::{finding::ObjectName, yaml::Document};

/// An object as its lines spell it. A template may give several versions and kinds.
#[derive(Debug, Default)]
pub(super) struct Sketch<'a> {
    /// Each with its line.
    pub(super) api_versions: Vec<(&'a str, usize)>,
    pub(super) kinds: Vec<&'a str>,
    pub(super) name: ObjectName,
    is_complete: bool,
}

pub(super) fn has_action(text: &str) -> bool {
    text.contains("{{") || text.contains("{%")
}

/// Also by envsubst, Flux, Make, ERB or Terraform.
pub(super) fn is_computed(value: &str) -> bool {
    value.contains(['$', '{', '<', '%', '@'])
}

/// Whether template actions explain why `document` fails to parse at `error_line`.
///
/// A manifest may well hold `{{` in a string and be broken for another reason.
pub(super) fn is_template(document: Document<'_>, error_line: usize) -> bool {
    if !has_action(document.text) {
        return false;
    }
    let up_to_error = document.text.lines().take(error_line + 1 - document.first_line);
    let mut nearby = up_to_error.filter(|line| !line.trim().is_empty()).collect::<Vec<_>>();
    let nearby = nearby.split_off(nearby.len().saturating_sub(2));
    let masked = mask_actions(document.text);
    nearby.iter().any(|line| line.trim_start().starts_with("{{-"))
        || Document { text: &masked, ..document }.parse(|_| false).is_ok()
}

/// Drops the actions that stand for lines, and puts a word in place of those that stand for text.
fn mask_actions(text: &str) -> String {
    const MARK: &str = "\u{fffc}";
    let mut marked = String::new();
    let mut rest = text;
    while let Some(start) = rest.as_bytes().windows(2).position(|it| it == b"{{" || it == b"{%") {
        let close = if rest[start..].starts_with("{{") { "}}" } else { "%}" };
        let Some((_, after)) = rest[start..].split_once(close) else { break };
        marked.extend([&rest[..start], MARK]);
        rest = after;
    }
    marked.push_str(rest);
    let lines = marked.lines().filter(|line| !line.replace(MARK, "").trim().is_empty());
    lines.map(|line| line.replace(MARK, "x") + "\n").collect()
}

/// The objects whose keys start a line, or an item of a top-level `items`.
pub(super) fn sketches(document: Document<'_>) -> Vec<Sketch<'_>> {
    let mut sketches = Vec::new();
    let mut current = Sketch::default();
    let mut object_indent = Some(0);
    let mut section = "";
    let mut section_indent = None;
    for (line_number, line) in (document.first_line..).zip(document.text.lines()) {
        let content = line.trim_start_matches([' ', '-']);
        let Some((key, value)) = key_and_value(content) else { continue };
        let indent = line.len() - content.len();
        if indent == 0 {
            object_indent = Some(0);
        }
        if indent == *object_indent.get_or_insert(indent) {
            (section, section_indent) = (key, None);
            let names_type = matches!(key, "apiVersion" | "kind");
            if names_type && current.is_complete || key == "items" {
                sketches.push(std::mem::take(&mut current));
            }
            match key {
                "apiVersion" => current.api_versions.push((value, line_number)),
                "kind" => current.kinds.push(value),
                "items" if indent == 0 => object_indent = None,
                _ => {
                    current.is_complete =
                        !current.api_versions.is_empty() && !current.kinds.is_empty();
                }
            }
        } else if section == "metadata" && indent == *section_indent.get_or_insert(indent) {
            match key {
                "name" => current.name.name = Some(value.to_owned()),
                "namespace" => current.name.namespace = Some(value.to_owned()),
                _ => {}
            }
        }
    }
    sketches.push(current);
    sketches.retain(|sketch| !sketch.api_versions.is_empty() && !sketch.kinds.is_empty());
    sketches
}

fn key_and_value(line: &str) -> Option<(&str, &str)> {
    let (key, value) = line.split_once(':')?;
    let value = value.split(" #").next().unwrap_or(value).trim().trim_matches(['"', '\'']);
    let key = key.trim_end();
    key.chars().all(|it| it.is_ascii_alphanumeric()).then_some((key, value))
}
