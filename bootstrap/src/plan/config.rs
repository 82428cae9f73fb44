//! The keys that a node's `config.yaml` takes from the cluster file.

use std::collections::BTreeMap;

use nodekiln_profiles::Role;
use toml::Value;

use super::{Node, Plan};

/// A key of `config` takes one value or a list.
pub(crate) fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

impl Plan {
    /// `[config]`, if the node is a server, with its pool's `config` laid over that.
    pub(crate) fn config_of(&self, node: &Node) -> BTreeMap<&str, Value> {
        let shared = (node.role == Role::Server).then_some(&self.spec.config);
        let own = self.spec.pool(&node.pool).map(|pool| &pool.config);
        let mut config = BTreeMap::new();
        for (key, value) in shared.into_iter().chain(own).flatten() {
            let key = key.get_ref().as_str();
            let value = match config.get(key) {
                Some(earlier) if adds_up(key) => {
                    Value::Array([items(earlier), items(value)].concat())
                }
                _ => value.clone(),
            };
            config.insert(key, value);
        }
        config
    }
}

/// Whether the key is a list of a component's flags, variables, mounts or resources.
fn adds_up(key: &str) -> bool {
    key.starts_with("control-plane-")
        || ["-arg", "-extra-env", "-extra-mount"].iter().any(|suffix| key.ends_with(suffix))
}
