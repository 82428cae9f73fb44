//! `[env.NAME]` tables, by which one file serves several clusters.

use toml::de::{DeTable, DeValue};

use crate::{
    FileError, Name,
    read::{self, Text},
};

/// Takes the `env` table out of `document`, and lays the `chosen` entry of it over the rest.
pub(super) fn apply(
    document: &mut DeTable,
    chosen: Option<&str>,
    text: &Text,
) -> Result<(), FileError> {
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
            environments.push((name, span, overrides));
        }
    }
    let Some(chosen) = chosen else { return Ok(()) };
    let Some(index) = environments.iter().position(|(name, ..)| name.as_str() == chosen) else {
        let known: Vec<&str> = environments.iter().map(|(name, ..)| name.as_str()).collect();
        let hint = match known.as_slice() {
            [] => format!("add an `[env.{chosen}]` table, or leave out --env"),
            known => read::suggestion(chosen, known),
        };
        return Err(text.error(format!("there is no environment `{chosen}`")).with_hint(hint));
    };
    let (_, _, overrides) = environments.swap_remove(index);
    // Secrets are kept by cluster name, so each environment must have its own.
    if !overrides.contains_key("name")
        && let Some(DeValue::String(name)) = document.get_mut("name").map(|name| name.get_mut())
    {
        *name = format!("{}-{chosen}", name.trim()).into();
    }
    merge(document, overrides);
    Ok(())
}

/// Tables merge key by key. Lists and single values replace, and so does a secret's source.
fn merge<'a>(base: &mut DeTable<'a>, overrides: DeTable<'a>) {
    for (key, value) in overrides {
        let is_secret = ["token", "agent_token", "password"].contains(&key.get_ref().as_ref())
            && ["env", "file"].iter().any(|source| value.get_ref().get(*source).is_some());
        match (base.get_mut(key.get_ref().as_ref()).map(|old| old.get_mut()), value.get_ref()) {
            (Some(DeValue::Table(old)), DeValue::Table(new)) if !is_secret => {
                merge(old, new.clone())
            }
            _ => drop(base.insert(key, value)),
        }
    }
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
