//! Writes the manual's reference from the command line's definition and the files' schemas.

use std::{fs, path::Path};

use clap::{Arg, Command, CommandFactory};
use serde_json::Value;

use crate::{Cli, commands::schema::Kind};

const HEAD: &str = "# Reference

This page is generated from the code: `UPDATE_REFERENCE=1 cargo test reference` writes it.

Data goes to stdout, and progress to stderr. An error exits 1. Only `--help` and usage errors are in
colour, and not when `NO_COLOR` is set. A path in a file starts from that file's folder. The steps of
a scenario are in [Writing scenarios](writing-scenarios.md).
";

fn page() -> String {
    let mut page = HEAD.to_owned();
    for (title, kind) in [("Profile", Kind::Profile), ("Cluster file", Kind::Cluster)] {
        page += &format!("\n## {title}\n\n| Key | Type | Meaning |\n|---|---|---|\n");
        keys("", &kind.schema(), &mut page);
    }
    let program = Cli::command();
    for (job, names) in crate::help::GROUPS {
        page += &format!("\n## Commands: {}{}\n", job[..1].to_lowercase(), &job[1..]);
        page.extend(names.iter().filter_map(|name| program.find_subcommand(name)).map(command));
    }
    page
}

/// A row for each key beneath `prefix` that says what it is for.
fn keys(prefix: &str, schema: &Value, page: &mut String) {
    for (name, key) in schema["properties"].as_object().into_iter().flatten() {
        let Some(meaning) = key["description"].as_str() else { continue };
        let is_required =
            schema["required"].as_array().is_some_and(|it| it.contains(&(**name).into()));
        let required = if is_required { ", required" } else { "" };
        let meaning = meaning.trim_end_matches('.').replace('\n', " ");
        *page += &format!("| `{prefix}{name}` | {}{required} | {meaning} |\n", kind(key));
        keys(&format!("{prefix}{name}."), key, page);
        keys(&format!("{prefix}{name}.*."), &key["additionalProperties"], page);
        keys(&format!("{prefix}{name}[]."), &key["items"], page);
    }
}

fn kind(schema: &Value) -> String {
    let words = |value: &Value| match value {
        Value::Array(items) => {
            Vec::from_iter(items.iter().filter_map(|it| Some(it.as_str()?.to_owned())))
        }
        one => Vec::from_iter(one.as_str().map(str::to_owned)),
    };
    if schema["enum"].is_array() {
        return format!("`{}`", words(&schema["enum"]).join("`, `"));
    }
    let values = &schema["additionalProperties"];
    if values["enum"].is_array() {
        return format!("table of {}", kind(values));
    }
    words(&schema["type"]).join(" or ").replace("object", "table").replace("array", "list")
}

fn command(command: &Command) -> String {
    let (name, about) = (command.get_name(), command.get_about().expect("a summary"));
    let after = command.get_after_help().map(ToString::to_string).unwrap_or_default();
    assert!(after.contains("Example"), "`{name} --help` has no example");
    let after = after.lines().filter(|line| !line.is_empty()).map(|line| format!("    {line}\n"));
    let rows =
        String::from_iter(command.get_arguments().filter(|it| !it.is_hide_set()).map(argument));
    let table =
        if rows.is_empty() { rows } else { format!("\n| Argument | Meaning |\n|---|---|\n{rows}") };
    format!("\n### {name}\n\n{about}.\n\n{}{table}", String::from_iter(after))
}

fn argument(argument: &Arg) -> String {
    let id = argument.get_id().as_str().to_uppercase();
    let value = argument.get_value_names().map_or(id, |names| names[0].to_string());
    let choices =
        Vec::from_iter(argument.get_possible_values().iter().map(|it| it.get_name().to_owned()));
    let value = if choices.is_empty() { value } else { choices.join("\\|") };
    let usage = match (argument.get_long(), argument.get_action().takes_values()) {
        (Some(long), true) => format!("--{long} {value}"),
        (Some(long), false) => format!("--{long}"),
        (None, _) => value,
    };
    let help = argument.get_help().unwrap_or_else(|| panic!("`{usage}` has no help"));
    let default =
        argument.get_default_values().iter().map(|it| format!(" [default: {}]", it.display()));
    format!("| `{usage}` | {help}{} |\n", String::from_iter(default))
}

fn manual(name: &str) -> std::path::PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../docs").join(name)
}

#[test]
fn the_reference_is_current() {
    let path = manual("reference.md");
    if std::env::var_os("UPDATE_REFERENCE").is_some() {
        fs::write(&path, page()).unwrap();
    }
    let is_current = fs::read_to_string(path).unwrap() == page();
    assert!(is_current, "run `UPDATE_REFERENCE=1 cargo test reference`");
}

#[test]
fn the_manual_names_every_step_and_its_keys() {
    let page = fs::read_to_string(manual("writing-scenarios.md")).unwrap();
    let schema = Kind::Scenario.schema();
    for step in schema["properties"]["steps"]["items"]["oneOf"].as_array().unwrap() {
        let name = format!("`{}`", step["properties"]["do"]["const"].as_str().unwrap());
        let heads = |line: &&str| line.split('|').nth(1).is_some_and(|cell| cell.contains(&name));
        let row = page.lines().find(heads).unwrap_or_else(|| panic!("no row for {name}"));
        for key in step["properties"].as_object().unwrap().keys().filter(|key| *key != "do") {
            assert!(row.contains(&format!("`{key}`")), "the row for {name} lacks `{key}`");
        }
    }
}
