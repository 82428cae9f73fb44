//! `[env.NAME]` tables, by which one file serves several clusters.

use toml::de::{DeTable, DeValue};

use crate::{
    FileError, Name,
    read::{self, Text},
};

/// The keys of a node's file, of which one replaces another.
const CONTENTS: [&str; 3] = ["secret", "source", "text"];
/// Likewise, of `provider`.
const PROVIDERS: [&str; 3] = ["cloudstack", "proxmox", "ssh"];

/// Takes the `env` table out of `document`, and lays the `chosen` entry of it over the rest.
/// Returns the names of all.
pub(super) fn apply(
    document: &mut DeTable,
    chosen: Option<&str>,
    text: &Text,
) -> Result<Vec<Name>, FileError> {
    let mut environments = Vec::new();
    if let Some(table) = document.remove("env") {
        let misshapen = |span| text.error_at(span, "`env` must hold tables such as `[env.prod]`");
        let span = table.span();
        let DeValue::Table(table) = table.into_inner() else { return Err(misshapen(span)) };
        for (name, overrides) in table {
            let span = name.span();
            let name: Name = name
                .get_ref()
                .parse()
                .map_err(|error| text.error_at(span.clone(), format!("{error}")))?;
            let DeValue::Table(overrides) = overrides.into_inner() else {
                return Err(misshapen(span));
            };
            environments.push((name, overrides));
        }
    }
    let names = Vec::from_iter(environments.iter().map(|(name, ..)| name.clone()));
    let Some(chosen) = chosen else { return Ok(names) };
    let Some(index) = environments.iter().position(|(name, ..)| name.as_str() == chosen) else {
        let known: Vec<&str> = environments.iter().map(|(name, ..)| name.as_str()).collect();
        let hint = match known.as_slice() {
            [] => format!("add an `[env.{chosen}]` table, or leave out --env"),
            known => read::suggestion(chosen, known),
        };
        return Err(text.error(format!("there is no environment `{chosen}`")).with_hint(hint));
    };
    let (_, overrides) = environments.swap_remove(index);
    // Secrets are kept by cluster name, so each environment must have its own.
    if !overrides.contains_key("name")
        && let Some(DeValue::String(name)) = document.get_mut("name").map(|name| name.get_mut())
    {
        *name = format!("{}-{chosen}", name.trim()).into();
    }
    merge(document, overrides);
    Ok(names)
}

/// Tables merge key by key. Lists and single values replace, and so does a secret's source.
pub(super) fn merge<'a>(base: &mut DeTable<'a>, overrides: DeTable<'a>) {
    merge_within(base, overrides, "", false);
}

fn merge_within<'a>(base: &mut DeTable<'a>, overrides: DeTable<'a>, parent: &str, is_plain: bool) {
    for (key, value) in overrides {
        let name = key.get_ref().as_ref();
        let is_plain = is_plain || holds_no_secret(parent, name);
        match (base.get_mut(name).map(|old| old.get_mut()), value.get_ref()) {
            (Some(DeValue::Table(old)), DeValue::Table(new)) if is_plain || !is_source(new) => {
                if !is_plain
                    && CONTENTS.iter().any(|it| new.contains_key(*it))
                    && name.starts_with('/')
                {
                    CONTENTS.iter().for_each(|it| drop(old.remove(*it)));
                }
                if !is_plain
                    && name == "provider"
                    && PROVIDERS.iter().any(|it| new.contains_key(*it))
                {
                    PROVIDERS
                        .iter()
                        .filter(|it| !new.contains_key(**it))
                        .for_each(|it| drop(old.remove(*it)));
                }
                merge_within(old, new.clone(), name, is_plain)
            }
            _ => drop(base.insert(key, value)),
        }
    }
}

/// Whether `env` and `file` are keys like any other beneath the table `name` of the table `parent`.
pub(super) fn holds_no_secret(parent: &str, name: &str) -> bool {
    matches!(
        (parent, name),
        (_, "labels" | "rewrite" | "selector" | "values") | ("cloudstack", "networks")
    )
}

pub(super) fn is_source(table: &DeTable) -> bool {
    let gives = |key: &str| table.get(key).is_some_and(|it| !it.get_ref().is_table());
    table.len() == 1 && ["env", "file", "command"].into_iter().any(gives)
}

#[cfg(test)]
mod tests {
    use crate::{ClusterFile, cluster::SecretSource, read::Text};

    const FILE: &str = "name = 'edge'
        profile = 'p'
        token = { file = 'token' }
        tls_names = ['a', 'b']
        [pools.cp]
        role = 'server'
        [env.prod]
        token = { env = 'TOKEN' }
        tls_names = ['c']
        pools.cp.count = 3
        [env.typo]
        pools.cp.cuont = 3";

    fn parse(environment: Option<&str>) -> Result<ClusterFile, String> {
        ClusterFile::parse(Text::new("x", FILE), environment).map_err(|error| error.to_string())
    }

    #[test]
    fn tables_merge_lists_replace_and_the_name_is_the_environments_own() {
        assert_eq!(parse(None).unwrap().spec.name.as_str(), "edge");
        let spec = parse(Some("prod")).unwrap().spec;
        assert_eq!(spec.name.as_str(), "edge-prod");
        assert_eq!(spec.tls_names.iter().map(ToString::to_string).collect::<Vec<_>>(), ["c"]);
        assert_eq!(spec.token.unwrap().into_inner(), SecretSource::Env("TOKEN".into()));
        assert_eq!(spec.pools.values().next().unwrap().get_ref().count, Some(3));
    }

    #[test]
    fn any_secret_is_replaced_whole_and_a_label_is_none() {
        let text = "name = 'e'\nprofile = 'p'\npools = {}\nlabels = { env = 'dev', site = 'a' }
            config.etcd-s3-secret-key.file = 'key'
            files.'/a' = { text = 'a', mode = '0600' }
            [env.prod]
            labels.env = 'prod'
            config.etcd-s3-secret-key.command = ['get']
            files.'/a'.source = 'a'";
        let spec = ClusterFile::parse(Text::new("x", text), Some("prod")).unwrap().spec;
        assert_eq!(Vec::from_iter(spec.labels.values()), ["prod", "a"]);
        let source = SecretSource::of(spec.config.values().next().unwrap());
        assert_eq!(source, Some(SecretSource::Command(vec!["get".into()])));
        let file = spec.files.values().next().unwrap().get_ref();
        assert!(file.text.is_none() && file.source.is_some() && file.mode.is_some());
    }

    #[test]
    fn an_environment_or_a_network_may_be_called_like_a_secrets_source() {
        let text = "name = 'e'\nprofile = 'p'\npools = {}
            provider.cloudstack.networks = { cluster = 'a', file = 'b' }
            env.file.provider.cloudstack.networks.file = 'c'";
        let spec = ClusterFile::parse(Text::new("x", text), Some("file")).unwrap().spec;
        let networks = spec.provider.unwrap().cloudstack.unwrap().into_inner().networks;
        assert_eq!(Vec::from_iter(networks.values().map(|it| it.as_str())), ["a", "c"]);
    }

    #[test]
    fn errors_point_into_the_environment() {
        assert_eq!(
            parse(Some("typo")).unwrap_err(),
            "x:12: unknown key `cuont`\nhint: did you mean `count`?"
        );
        assert_eq!(
            parse(Some("prdo")).unwrap_err(),
            "x: there is no environment `prdo`\nhint: did you mean `prod`?"
        );
    }
}
