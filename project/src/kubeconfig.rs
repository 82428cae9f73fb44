//! Adds a cluster to the user's own kubeconfig.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use nodekiln_bootstrap::text::yaml;
use nodekiln_host::files;
use nodekiln_profiles::read::{Kind, Text};
use serde_json::{Map, Value};

/// Entries of the same names are replaced, if they are for the same authority. The current context is
/// set only where there is none.
pub fn merge_kubeconfig(path: &Path, new: &str) -> Result<()> {
    let old = path.exists().then(|| Text::load_as(path, Kind::Generated)).transpose()?;
    let merged = merge(old.as_ref().map_or("", Text::as_str), new);
    files::write_private(
        path,
        merged.with_context(|| format!("{} was left as it is", path.display()))?,
    )
}

fn merge(old: &str, new: &str) -> Result<String> {
    // The parser's error would quote the file, which holds keys.
    let old: Option<Map<_, _>> = serde_saphyr::from_str(old)
        .ok()
        .context("it is no kubeconfig\nhint: `kubectl config view` says where it is wrong")?;
    let (mut config, new) =
        (old.unwrap_or_default(), serde_saphyr::from_str::<Map<String, Value>>(new)?);
    for (key, value) in new {
        let own = config.entry(key).or_insert(Value::Null);
        let is_unset = own.is_null() || *own == "";
        match (own, value) {
            (Value::Array(entries), Value::Array(added)) => {
                for entry in added {
                    let authority =
                        |it: &Value| it["cluster"]["certificate-authority-data"].clone();
                    ensure!(
                        entries
                            .iter()
                            .all(|it| it["name"] != entry["name"]
                                || authority(it) == authority(&entry)),
                        "it has another cluster named {}\nhint: remove that with `kubectl config delete-cluster`",
                        entry["name"]
                    );
                    entries.retain(|it| it["name"] != entry["name"]);
                    entries.push(entry);
                }
            }
            (own, value) if is_unset => *own = value,
            _ => {}
        }
    }
    yaml(&config)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn other_clusters_and_the_current_context_stay() {
        let config = |name: &str, authority: &str, key: &str| {
            json!({
                "current-context": name,
                "clusters": [{"name": name, "cluster": {"certificate-authority-data": authority}}],
                "users": [{"name": name, "user": {"client-key-data": key}}],
            })
            .to_string()
        };
        let both = merge(&merge("", &config("work", "a", "1")).unwrap(), &config("edge", "b", "2"))
            .unwrap();
        let again: Value =
            serde_saphyr::from_str(&merge(&both, &config("edge", "b", "3")).unwrap()).unwrap();
        assert_eq!(again["current-context"], "work");
        assert_eq!(
            Vec::from_iter(
                again["users"].as_array().unwrap().iter().map(|it| &it["user"]["client-key-data"])
            ),
            ["1", "3"]
        );

        let error = merge(&both, &config("work", "c", "4")).unwrap_err().to_string();
        assert!(error.starts_with("it has another cluster named \"work\""), "{error}");
        assert!(merge("- a list", &both).is_err());
    }
}
