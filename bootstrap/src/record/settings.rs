//! A node's settings, in the parts by which a change is explained.
//!
//! They are taken from the cluster file and not from the payload, which also changes with nodekiln
//! and with the other nodes.

use std::{cell::Cell, collections::BTreeMap};

use nodekiln_profiles::{
    Role, Spanned, checked_string,
    cluster::{Inputs, MaybeSecret, Platform, SecretSource},
    keyword_enum,
};
use serde_json::{Value, json};

use crate::{Node, Plan, Secrets, addons::Addon, payload::Payloads, plan::items};

keyword_enum! {
    pub enum Aspect {
        Addons = "add-ons",
        Api = "api",
        Config = "config",
        Files = "files",
        Labels = "labels",
        Machine = "machine",
        Networks = "networks",
        Proxy = "proxy",
        Registries = "registries",
        Taints = "taints",
        Trust = "trusted_cas",
        Users = "users",
    }
}

checked_string!(
    /// A keyed digest, against which only a holder of the cluster's secrets can test a guess.
    Fingerprint,
    "a fingerprint of 16 hexadecimal digits",
    |text| text.len() == 16 && text.chars().all(|c| c.is_ascii_hexdigit())
);

/// All that nodes are given.
pub struct Sources<'a> {
    pub plan: &'a Plan,
    pub inputs: &'a Inputs,
    pub addons: &'a [Addon],
    /// Without them, no settings can be compared.
    pub secrets: Option<&'a Secrets>,
}

impl Aspect {
    /// Whether `apply` gives it to a running node. A host's size, networks and accounts are its own.
    pub fn is_applied(self) -> bool {
        !matches!(self, Self::Machine | Self::Networks | Self::Users)
    }
}

impl Payloads<'_> {
    /// Those that `apply` gives a node.
    pub(crate) fn settings(&self, node: &Node) -> BTreeMap<Aspect, Fingerprint> {
        self.sources().known(node, Aspect::is_applied)
    }

    /// Of all that only a new machine can change, but for its image.
    pub fn shape(&self, node: &Node) -> Fingerprint {
        let Self { plan, secrets, .. } = *self;
        let own = self.sources().of(node, |it| !it.is_applied());
        let (pool, platform) = (&node.pool, plan.spec.platform());
        let hardware = platform.map(|platform| match platform {
            Platform::Proxmox(it) => {
                json!([plan.cables(it, node), it.storage_of(pool), it.gpus_of(pool), it.cpu_type()])
            }
            Platform::CloudStack(it) => {
                json!([
                    it.offering_of(pool),
                    Vec::from_iter(node.nics.iter().map(|nic| it.network(&nic.network)))
                ])
            }
        });
        let mut all = json!([own, hardware]);
        all.sort_all_objects();
        Fingerprint::of(secrets, "shape", &all.to_string())
    }

    fn sources(&self) -> Sources<'_> {
        let Self { plan, secrets, inputs, addons, .. } = *self;
        Sources { plan, inputs, addons, secrets: Some(secrets) }
    }
}

impl Fingerprint {
    pub(super) fn of(secrets: &Secrets, purpose: &str, text: &str) -> Self {
        Self(hex::encode(&secrets.keyed(purpose, text.as_bytes())[..8]))
    }
}

impl Sources<'_> {
    /// The aspects in which `node` has any setting. `None` where a secret is not at hand.
    pub(super) fn of(
        &self,
        node: &Node,
        counts: impl Fn(Aspect) -> bool,
    ) -> BTreeMap<Aspect, Option<Fingerprint>> {
        let one = |&aspect: &Aspect| {
            let is_whole = Cell::new(true);
            let mut value = self.value(aspect, node, &is_whole);
            value.sort_all_objects();
            let secrets = self.secrets.filter(|_| is_whole.get());
            let fingerprint = secrets.map(|it| Fingerprint::of(it, "settings", &value.to_string()));
            (!is_empty(&value) || !is_whole.get()).then_some((aspect, fingerprint))
        };
        Aspect::ALL.iter().filter(|it| counts(**it)).filter_map(one).collect()
    }

    /// As [`Self::of`], less those that lack a secret.
    pub(super) fn known(
        &self,
        node: &Node,
        counts: impl Fn(Aspect) -> bool,
    ) -> BTreeMap<Aspect, Fingerprint> {
        self.of(node, counts).into_iter().filter_map(|(aspect, it)| Some((aspect, it?))).collect()
    }

    fn value(&self, aspect: Aspect, node: &Node, is_whole: &Cell<bool>) -> Value {
        let (Self { plan, inputs, .. }, spec) = (self, &self.plan.spec);
        let read = |value: Option<&str>| {
            is_whole.set(is_whole.get() && value.is_some());
            json!(value)
        };
        let secret = |it: &Option<Spanned<SecretSource>>| {
            it.as_ref().map(|it| read(inputs.secret(it.get_ref())))
        };
        let text = |it: &Option<Spanned<MaybeSecret>>| {
            it.as_ref().map(|it| read(inputs.text(it.get_ref())))
        };
        let certificate = |path: &Spanned<String>| inputs.certificate(path.get_ref());
        let words =
            |all: &[Spanned<String>]| Value::from_iter(all.iter().map(|it| it.get_ref().trim()));
        let is_server = node.role == Role::Server;
        match aspect {
            Aspect::Addons if is_server && !self.addons.is_empty() => {
                let own = spec.addons.values().filter(|it| it.get_ref().selects(&spec.labels));
                let sources = own.flat_map(|it| &it.get_ref().secret_values.0);
                let values = Vec::from_iter(sources.map(|(_, it)| read(inputs.secret(it))));
                // An add-on itself names its files by paths that differ between clones.
                let context = plan.addon_context();
                let texts = self.addons.iter().map(|addon| addon.fingerprinted(&context).ok());
                json!([Vec::from_iter(texts), values])
            }
            Aspect::Addons => Value::Null,
            Aspect::Api if is_server => json!([plan.api_address, spec.tls_names, plan.kube_vip]),
            Aspect::Api => json!(plan.api_address),
            Aspect::Config => {
                let item = |it: &toml::Value| match SecretSource::of(it) {
                    Some(source) => read(inputs.secret(&source)),
                    None => json!(it.to_string()),
                };
                let config = plan.config_of(node).into_iter();
                let mut keys =
                    Vec::from_iter(config.map(|(key, value)| {
                        (key, Value::from_iter(items(&value).iter().map(item)))
                    }));
                let cni_values = spec.cni_values.as_ref().filter(|_| is_server);
                keys.extend(cni_values.map(|values| ("cni_values", json!(values.get_ref()))));
                let shared = is_server
                    .then(|| json!([words(&spec.disable), plan.has_gateway_api(), plan.multus]));
                json!([
                    Value::from_iter(keys),
                    shared,
                    spec.data_dir_of(&node.pool).map(Spanned::get_ref)
                ])
            }
            Aspect::Files => {
                Value::from_iter(spec.files_of(&node.pool).into_iter().map(|(path, file)| {
                    let file = file.get_ref();
                    json!([path, read(inputs.content(file)), file.mode, file.owner])
                }))
            }
            Aspect::Labels => json!(node.labels),
            Aspect::Machine => {
                json!([node.role, node.cpus, node.memory, node.disk, node.data_disk])
            }
            Aspect::Networks => json!(Vec::from_iter(plan.attachments(node))),
            Aspect::Proxy => json!(spec.proxy.as_ref().map(Spanned::get_ref).map(|it| (
                text(&it.http),
                text(&it.https),
                &it.no_proxy
            ))),
            Aspect::Registries => Value::from_iter(spec.registries.iter().map(|(name, it)| {
                let it = it.get_ref();
                let [ca, cert] = [&it.ca, &it.cert].map(|path| path.as_ref().map(certificate));
                let login = [text(&it.username), secret(&it.password), secret(&it.key)];
                json!([name, it.mirrors, it.rewrite, login, ca, cert, it.insecure])
            })),
            Aspect::Taints => json!(node.taints),
            Aspect::Trust => json!(Vec::from_iter(spec.trusted_cas.iter().map(certificate))),
            Aspect::Users => {
                let users = spec.users_of(&node.pool).into_iter().map(|(name, it)| {
                    let it = it.get_ref();
                    json!([
                        name,
                        words(&it.ssh_keys),
                        it.groups,
                        it.sudo,
                        it.shell,
                        secret(&it.password_hash)
                    ])
                });
                json!([words(&spec.ssh_keys), Value::from_iter(users)])
            }
        }
    }
}

fn is_empty(value: &Value) -> bool {
    match value {
        Value::Null | Value::Bool(false) => true,
        Value::Array(items) => items.iter().all(is_empty),
        Value::Object(entries) => entries.is_empty(),
        _ => false,
    }
}
