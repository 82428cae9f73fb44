//! The secrets and certificates that a cluster file points at.

use std::{collections::BTreeMap, path::Path};

use serde::{Deserialize, Serialize};

use super::{ClusterFile, SecretSource};
use crate::{FileError, Spanned, read::Text};

/// What could be read, by where it was read from.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Inputs {
    secrets: BTreeMap<String, String>,
    certificates: BTreeMap<String, String>,
}

impl Inputs {
    pub fn secret(&self, source: &SecretSource) -> Option<&str> {
        self.secrets.get(&source.to_string()).map(String::as_str)
    }

    /// PEM text, by its path as the cluster file has it.
    pub fn certificate(&self, path: &str) -> Option<&str> {
        self.certificates.get(path).map(String::as_str)
    }

    pub fn secrets(&self) -> impl Iterator<Item = &str> {
        self.secrets.values().map(String::as_str)
    }
}

impl std::fmt::Debug for Inputs {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_list().entries(self.secrets.keys().chain(self.certificates.keys())).finish()
    }
}

impl ClusterFile {
    /// Reads all that it can, with `variable` as the environment. Returns the faulty certificates,
    /// and apart from them the missing secrets, which only writing payloads needs.
    pub fn read_inputs(
        &self,
        variable: impl Fn(&str) -> Option<String>,
    ) -> (Inputs, Vec<FileError>, Vec<FileError>) {
        let folder = self.path.as_deref().and_then(Path::parent).unwrap_or(Path::new(""));
        let load =
            |path: &str| Text::load(&folder.join(path.trim())).map(|text| text.as_str().to_owned());
        let registries = || self.spec.registries.values().map(Spanned::get_ref);
        let (mut inputs, mut faulty, mut missing) = (Inputs::default(), Vec::new(), Vec::new());

        for path in
            self.spec.trusted_cas.iter().chain(registries().flat_map(|registry| &registry.ca))
        {
            let cause = match load(path.get_ref()) {
                Ok(pem) if pem.contains("PRIVATE KEY") => format!("{path} holds a private key"),
                Ok(pem) if pem.contains("-----BEGIN CERTIFICATE-----") => {
                    let lines = pem.trim().lines().flat_map(|line| [line.trim(), "\n"]);
                    inputs.certificates.insert(path.get_ref().clone(), lines.collect());
                    continue;
                }
                Ok(_) => format!("{path} holds no PEM certificate"),
                Err(error) => format!("{}: {}", error.file, error.cause),
            };
            let hint = "give the path, from this file, of the CA's certificate alone, in PEM";
            faulty.push(self.text.error_at(path.span(), cause).with_hint(hint));
        }

        let tokens = self.spec.token.iter().chain(&self.spec.agent_token);
        for source in tokens.chain(registries().flat_map(|registry| &registry.password)) {
            let value = match source.get_ref() {
                SecretSource::Env(name) => variable(name).ok_or("is not set".to_owned()),
                SecretSource::File(path) => load(path).map_err(|error| error.cause),
            };
            let cause = match value.as_deref().map(str::trim) {
                Ok("") => "is empty",
                Ok(value) if value.contains(char::is_control) => "holds more than one line of text",
                Ok(value) => {
                    inputs.secrets.insert(source.to_string(), value.to_owned());
                    continue;
                }
                Err(cause) => cause,
            };
            let error = self.text.error_at(source.span(), format!("{source} {cause}"));
            missing.push(error.with_hint("put the secret there; none is made up in its place"));
        }
        (inputs, faulty, missing)
    }
}
