//! A cluster's identity. The host makes and keeps it, and it reaches nodes through cloud-init.

use std::{collections::BTreeMap, fmt, time::SystemTime};

use anyhow::{Context, Result};
use nodekiln_profiles::Name;
use russh::keys::{
    PrivateKey,
    ssh_key::{LineEnding, private::Ed25519Keypair},
};
use serde::{Deserialize, Serialize};

use crate::{Plan, pki::Pki};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Secrets {
    /// Tells this cluster from an earlier one of the same name. It is not secret.
    pub(crate) id: String,
    pub(crate) token: Secret,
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

/// What an administrator's kubeconfig holds, in PEM.
pub struct ApiAccess<'a> {
    pub ca_certificate: &'a str,
    pub certificate: &'a str,
    pub key: &'a Secret,
}

impl Secrets {
    pub fn generate(now: SystemTime) -> Result<Self> {
        let id = hex::encode(random::<8>()?);
        // The form of a Kubernetes bootstrap token: a public id of 6 characters, then 16 secret.
        let token = format!("{}.{}", random_word(6)?, random_word(16)?);
        let pki = Pki::generate(now.into())?;
        Ok(Self { id, token: Secret(token), pki, host_keys: BTreeMap::new() })
    }

    /// Makes a host key for each planned node that has none.
    pub fn cover(&mut self, plan: &Plan) -> Result<()> {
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

    pub fn api_access(&self) -> ApiAccess<'_> {
        ApiAccess {
            ca_certificate: &self.pki.cluster_ca.certificate,
            certificate: &self.pki.admin.certificate,
            key: &self.pki.admin.key,
        }
    }

    /// Hides the join token in text that comes from a guest.
    pub fn redact(&self, text: &str) -> String {
        text.replace(self.token.expose(), "[token]")
    }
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
    use crate::testing::{EDGE, try_plan};

    #[test]
    fn growing_a_cluster_keeps_the_old_host_keys() {
        let plan = try_plan(EDGE).unwrap();
        let mut secrets = Secrets::generate(SystemTime::now()).unwrap();
        secrets.cover(&plan).unwrap();
        let before = secrets.host_keys.clone();
        secrets.cover(&try_plan(&format!("{EDGE}count = 2")).unwrap()).unwrap();
        assert!(secrets.host_keys.remove(&"edge-work-2".parse().unwrap()).is_some());
        assert_eq!(secrets.host_keys, before);
    }

    #[test]
    fn debug_output_shows_no_secret() {
        let mut secrets = Secrets::generate(SystemTime::now()).unwrap();
        secrets.cover(&try_plan(EDGE).unwrap()).unwrap();
        let shown = format!("{secrets:?}");
        assert!(!shown.contains(secrets.token.expose()) && !shown.contains("PRIVATE KEY"));
    }
}
