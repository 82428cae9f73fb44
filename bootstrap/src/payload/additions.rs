//! The files and accounts that a cluster file asks for, as cloud-init takes them.

use anyhow::{Context, Result};
use nodekiln_profiles::custom::Mode;
use serde_json::{Value, json};

use super::{OPERATOR, Payloads, WriteFile};
use crate::Node;

const SUDO: &str = "ALL=(ALL) NOPASSWD:ALL";

pub(super) fn files(payloads: &Payloads, node: &Node) -> Result<Vec<WriteFile>> {
    let mut files = Vec::new();
    for (path, file) in payloads.plan.spec.files_of(&node.pool) {
        let file = file.get_ref();
        let content =
            payloads.inputs.content(file).with_context(|| format!("{path} was not read"))?;
        let usual = Mode(if file.secret.is_some() { 0o600 } else { 0o644 });
        files.push(WriteFile {
            permissions: file.mode.unwrap_or(usual),
            owner: file.owner.clone(),
            defer: true,
            ..WriteFile::public(path.as_str(), content)
        });
    }
    Ok(files)
}

pub(super) fn users(payloads: &Payloads, node: &Node) -> Result<Option<Value>> {
    let mut users = vec![json!("default")];
    for (name, user) in payloads.plan.spec.users_of(&node.pool) {
        let user = user.get_ref();
        let shell = user.shell.as_ref().map_or("/bin/bash", |shell| shell.as_str());
        // A group of the user's own could not be made for a name such as `operator`, which has one.
        let mut entry = json!({"name": name, "primary_group": "users", "shell": shell});
        if !user.groups.is_empty() {
            entry["groups"] = json!(user.groups);
        }
        if !user.ssh_keys.is_empty() {
            entry["ssh_authorized_keys"] =
                user.ssh_keys.iter().map(|it| it.get_ref().trim()).collect();
        }
        if user.sudo {
            entry["sudo"] = json!(SUDO);
        }
        if let Some(source) = &user.password_hash {
            entry["hashed_passwd"] = json!(payloads.secret(source.get_ref())?);
            entry["lock_passwd"] = json!(false);
        }
        users.push(entry);
    }
    if payloads.plan.spec.platform().is_some() {
        let key = payloads.secrets.login_key()?.public;
        users.push(json!({"name": OPERATOR, "primary_group": "users", "shell": "/bin/bash", "sudo": SUDO, "ssh_authorized_keys": [key]}));
    }
    Ok((users.len() > 1).then(|| users.into()))
}
