//! `registries.yaml`, and what would be lost on the way into it.

use std::collections::BTreeMap;

use anyhow::Result;
use nodekiln_profiles::{cluster::Registry, url};
use serde_json::{Value, json};

use super::{Rancher, config_values::is_authority, settings::Settings};
use crate::{
    Secret,
    payload::{Payloads, WriteFile},
    plan::Check,
    text::yaml,
};

/// `registries.yaml`, and the certificates that it names.
pub(super) fn files(rancher: Rancher, payloads: &Payloads) -> Result<Vec<WriteFile>> {
    let (spec, mut files, mut document) = (&payloads.plan.spec, Vec::new(), json!({}));
    for (name, registry) in &spec.registries {
        let (name, registry) = (name.trim(), registry.get_ref());
        let mut access = Vec::new();
        if let Some((user, source)) = registry.username.as_ref().zip(registry.password.as_ref()) {
            access.push(("auth", "username", json!(payloads.text(user)?)));
            access.push(("auth", "password", json!(payloads.secret(source.get_ref())?)));
        }
        for (key, stem, path) in
            [("ca_file", "ca", &registry.ca), ("cert_file", "client", &registry.cert)]
        {
            let Some(path) = path else { continue };
            let place = rancher.config_path(&format!("registry-{stem}-{}.crt", files.len() + 1));
            access.push(("tls", key, json!(place)));
            files.push(WriteFile::public(place, payloads.certificate(path)?));
        }
        if let Some(source) = &registry.key {
            let place = rancher.config_path(&format!("registry-client-{}.key", files.len()));
            access.push(("tls", "key_file", json!(place)));
            let key = Secret::new(format!("{}\n", payloads.secret(source.get_ref())?));
            files.push(WriteFile::private(place, &key));
        }
        access.extend(registry.insecure.then_some(("tls", "insecure_skip_verify", json!(true))));

        // The embedded registry shares only those that are listed.
        let is_shared = Settings::of_cluster(spec).is_on("embedded-registry");
        if is_shared || access.is_empty() {
            document["mirrors"][name] = json!({});
        }
        if !registry.mirrors.is_empty() {
            document["mirrors"][name]["endpoint"] =
                Value::from_iter(registry.mirrors.iter().map(|it| it.trim()));
        }
        if !registry.rewrite.is_empty() {
            document["mirrors"][name]["rewrite"] = json!(registry.rewrite);
        }
        for host in contacted(name, registry) {
            for (section, key, value) in &access {
                document["configs"][&host][section][key] = value.clone();
            }
        }
    }
    if document != json!({}) {
        let path = rancher.config_path("registries.yaml");
        files.push(WriteFile::private(path, &Secret::new(yaml(&document)?)));
    }
    Ok(files)
}

/// Access is looked up by the host that is contacted, which is a mirror if there is one.
fn contacted(name: &str, registry: &Registry) -> Vec<String> {
    match registry.mirrors.as_slice() {
        [] => vec![name.to_owned()],
        mirrors => mirrors.iter().map(|mirror| url::authority(mirror)).collect(),
    }
}

pub(super) fn check(check: &mut Check) {
    let mut earlier = BTreeMap::<String, Vec<(&str, &Registry)>>::new();
    for (name, registry) in &check.spec().registries {
        let (name, at, stated) = (name.trim(), registry.span(), registry.get_ref());
        if name != "*" && !is_authority(name) {
            let hint = "name it as an image does, by its host and any port alone";
            check.refuse(at.clone(), format!("no image is from `{name}`"), hint);
        }
        if name == "*" && stated.mirrors.is_empty() && stated.username.is_some() {
            let cause = "containerd looks a login up by its host, and so never uses one for `*`";
            check.refuse(
                at.clone(),
                cause,
                "give the login under each registry's name, or add `mirrors`",
            );
        }
        for (what, keys, is_half) in [
            (
                "login",
                "`username` and `password`",
                stated.username.is_some() != stated.password.is_some(),
            ),
            (
                "client certificate",
                "`cert` and `key`",
                stated.cert.is_some() != stated.key.is_some(),
            ),
        ] {
            if is_half {
                check.fail(
                    at.clone(),
                    format!("`{name}` has half a {what}"),
                    format!("give both {keys}"),
                );
            }
        }
        for (fault, hint) in stated.mirrors.iter().filter_map(|mirror| url::fault(mirror)) {
            check.refuse(at.clone(), format!("a mirror of `{name}` {fault}"), hint);
        }
        for pattern in stated.rewrite.keys().filter(|it| regex_syntax::parse(it).is_err()) {
            let cause = format!("`{pattern}` is not a regular expression");
            check.refuse(at.clone(), cause, "write it as Go does, without look-around");
        }
        for host in contacted(name, stated) {
            let others = earlier.entry(host.clone()).or_default();
            if let Some((other, _)) = others.iter().find(|(_, other)| clash(stated, other)) {
                let cause =
                    format!("`{other}` and `{name}` give {host} different logins or certificates");
                check.refuse(at.clone(), cause, "give them the same, since a host has only one");
            }
            others.push((name, stated));
        }
    }
}

fn clash(one: &Registry, other: &Registry) -> bool {
    fn differ<T: PartialEq>(one: &Option<T>, other: &Option<T>) -> bool {
        one.is_some() && other.is_some() && one != other
    }

    differ(&one.username, &other.username)
        || differ(&one.password, &other.password)
        || differ(&one.ca, &other.ca)
        || differ(&one.cert, &other.cert)
}
