//! The commands that give an image a profile's users, groups, folders and owners.

use std::fmt::Write;

use anyhow::Result;
use nodekiln_bootstrap::text::quote;
use nodekiln_profiles::custom::{Custom, FileContent};

/// Runs in the image before the profile's files are there, so that homes come first.
pub(super) fn before_files(custom: &Custom) -> Result<String> {
    let mut script = String::new();
    for (name, group) in &custom.groups {
        let mut words = vec!["groupadd".to_owned()];
        words.extend(group.system.then(|| "--system".into()));
        words.extend(group.gid.map(|id| format!("--gid={id}")));
        writeln!(script, "{} {name}", words.join(" "))?;
    }
    for (name, user) in &custom.users {
        let mut words = vec!["useradd --no-log-init".to_owned()];
        words.extend(user.system.then(|| "--system".into()));
        words.extend(user.uid.map(|id| format!("--uid={id}")));
        let group = user.group.as_ref().or(custom.groups.contains_key(name).then_some(name));
        words.push(group.map_or("--user-group".into(), |it| format!("--gid={it}")));
        let groups = Vec::from_iter(user.groups.iter().map(|it| it.as_str())).join(",");
        words.extend((!groups.is_empty()).then(|| format!("--groups={groups}")));
        words.push(match &user.home {
            Some(home) => format!("--create-home --home-dir {}", quote(home)?),
            None if user.system => "--no-create-home --home-dir /nonexistent".into(),
            None => "--create-home".into(),
        });
        let usual = if user.system { "/usr/sbin/nologin" } else { "/bin/bash" };
        let shell = quote(user.shell.as_ref().map_or(usual, |it| it.as_str()))?;
        writeln!(script, "{} --shell {shell} {name}", words.join(" "))?;
    }
    for (path, file) in custom.files.iter().filter(|it| it.1.content == FileContent::Folder) {
        let (path, mode) = (quote(path)?, file.mode);
        let chown = file.owner.iter().map(|it| format!(" chown {} {path};", spec(it.as_str())));
        writeln!(
            script,
            "[ -d {path} ] || {{ mkdir -p {path};{} chmod {mode} {path}; }}",
            String::from_iter(chown)
        )?;
    }
    Ok(script)
}

/// A change of owner clears the set-id bits, so the mode is set again.
pub(super) fn after_files(custom: &Custom) -> Result<String> {
    let mut script = String::new();
    for (path, file) in custom.files.iter().filter(|it| it.1.content != FileContent::Folder) {
        let Some(owner) = &file.owner else { continue };
        let path = quote(path)?;
        writeln!(script, "chown --no-dereference {} {path}", spec(owner.as_str()))?;
        if !matches!(file.content, FileContent::Link(_)) {
            writeln!(script, "chmod {} {path}", file.mode)?;
        }
    }
    Ok(script)
}

/// A user who is named alone brings their own group.
fn spec(owner: &str) -> String {
    let is_whole = owner.contains(':') || owner.starts_with(|c: char| c.is_ascii_digit());
    format!("{owner}{}", if is_whole { "" } else { ":" })
}
