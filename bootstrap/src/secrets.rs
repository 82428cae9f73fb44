//! A cluster's identity. The host makes and keeps it, and it reaches nodes through cloud-init.

pub(crate) mod pki;

use std::{collections::BTreeMap, fmt, time::SystemTime};

use anyhow::{Context, Result};
use base64::{Engine, engine::general_purpose::STANDARD};
use nodekiln_profiles::{
    Name, Spanned,
    cluster::{Inputs, SecretSource},
};
use russh::keys::{
    PrivateKey,
    ssh_key::{LineEnding, private::Ed25519Keypair},
};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::{
    Plan,
    secrets::pki::{Certified, Pki},
    text::yaml,
};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Secrets {
    /// Tells this cluster from an earlier one of the same name. It is not secret.
    pub(crate) id: String,
    /// kubeadm's, in the form of a bootstrap token.
    pub(crate) bootstrap_token: Secret,
    /// Joins servers of K3s and RKE2, and unlocks their backups.
    pub(crate) token: Secret,
    /// Joins agents, and gives no access to the authorities' keys.
    pub(crate) agent_token: Secret,
    pub(crate) pki: Pki,
    host_keys: BTreeMap<Name, SshKey>,
}

/// Text that debug output does not show.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Secret(String);

/// An Ed25519 key pair in OpenSSH's formats.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SshKey {
    pub public: String,
    pub private: Secret,
}

impl Secrets {
    pub fn generate(now: SystemTime) -> Result<Self> {
        Ok(Self {
            id: hex::encode(random::<8>()?),
            // A public id of 6 characters, then 16 that are secret.
            bootstrap_token: Secret(format!("{}.{}", random_word(6)?, random_word(16)?)),
            token: Secret(random_word(48)?),
            agent_token: Secret(random_word(48)?),
            pki: Pki::generate(now.into())?,
            host_keys: BTreeMap::new(),
        })
    }

    /// Takes in the tokens that the cluster file supplies, and makes the host keys that are lacking.
    pub fn cover(&mut self, plan: &Plan, inputs: &Inputs) -> Result<()> {
        let supplied = |source: &Spanned<SecretSource>| {
            let value = inputs
                .secret(source.get_ref())
                .with_context(|| format!("{source} was not read"))?;
            anyhow::Ok(Secret(value.to_owned()))
        };
        if let Some(source) = &plan.spec.token {
            let token = supplied(source)?;
            (self.bootstrap_token, self.agent_token, self.token) =
                (token.clone(), token.clone(), token);
        }
        if let Some(source) = &plan.spec.agent_token {
            self.agent_token = supplied(source)?;
        }
        for node in plan.nodes() {
            if !self.host_keys.contains_key(&node.name) {
                self.host_keys.insert(node.name.clone(), SshKey::generate()?);
            }
        }
        Ok(())
    }

    pub fn host_key(&self, node: &Name) -> Result<&SshKey> {
        self.host_keys.get(node).with_context(|| format!("{node} has no SSH host key"))
    }

    pub(crate) fn kubeconfig_trusting(
        &self,
        ca: &Certified,
        plan: &Plan,
        authority: &str,
    ) -> Result<String> {
        let (name, admin) = (&plan.name, &self.pki.admin);
        yaml(&json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": name,
            "contexts": [{"name": name, "context": {"cluster": name, "user": name}}],
            "clusters": [{"name": name, "cluster": {
                "server": format!("https://{authority}"),
                // Every API server's certificate has this name, so a forwarded port works too.
                "tls-server-name": "kubernetes",
                "certificate-authority-data": STANDARD.encode(&ca.certificate),
            }}],
            "users": [{"name": name, "user": {
                "client-certificate-data": STANDARD.encode(&admin.certificate),
                "client-key-data": STANDARD.encode(admin.key.expose()),
            }}],
        }))
    }

    /// Hides the tokens, and the secrets among `inputs`, in text that comes from a guest.
    pub fn redact(&self, inputs: &Inputs, text: &str) -> String {
        let tokens = [&self.bootstrap_token, &self.token, &self.agent_token].map(Secret::expose);
        let secrets = tokens.into_iter().chain(inputs.secrets());
        secrets.fold(text.to_owned(), |text, secret| text.replace(secret, "[secret]"))
    }
}

/// Whether `token` has the form of a Kubernetes bootstrap token.
pub(crate) fn is_bootstrap_token(token: &str) -> bool {
    let word = |text: &str, length| {
        text.len() == length && text.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit())
    };
    token.split_once('.').is_some_and(|(id, secret)| word(id, 6) && word(secret, 16))
}

impl SshKey {
    pub fn generate() -> Result<Self> {
        let key = PrivateKey::from(Ed25519Keypair::from_seed(&random()?));
        Ok(Self {
            public: key.public_key().to_openssh()?,
            private: Secret(key.to_openssh(LineEnding::LF)?.to_string()),
        })
    }
}

impl Secret {
    pub(crate) fn new(text: String) -> Self {
        Self(text)
    }

    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("[secret]")
    }
}

fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map_err(|error| anyhow::anyhow!("no random numbers: {error}"))?;
    Ok(bytes)
}

/// Lower-case letters and digits, each equally likely.
fn random_word(length: usize) -> Result<String> {
    let mut word = String::new();
    while word.len() < length {
        word.extend(
            random::<32>()?.iter().filter_map(|byte| char::from_digit((byte & 63).into(), 36)),
        );
    }
    word.truncate(length);
    Ok(word)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{Fixture, SMALL};

    #[test]
    fn growing_a_cluster_keeps_the_old_host_keys() {
        let Fixture { mut secrets, inputs, .. } = Fixture::new("k3s", SMALL);
        let before = secrets.host_keys.clone();
        secrets.cover(&Fixture::new("k3s", &format!("{SMALL}count = 2")).plan, &inputs).unwrap();
        assert!(secrets.host_keys.remove(&"edge-work-2".parse().unwrap()).is_some());
        assert_eq!(secrets.host_keys, before);
    }

    #[test]
    fn debug_output_shows_no_secret() {
        let Fixture { secrets, inputs, .. } = Fixture::new("k3s", SMALL);
        let shown = format!("{secrets:?}");
        assert!(secrets.redact(&inputs, &shown) == shown && !shown.contains("PRIVATE KEY"));
        assert!(is_bootstrap_token(secrets.bootstrap_token.expose()));
    }
}
