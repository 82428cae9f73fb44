//! How a stage's output is named.

use anyhow::Result;
use nodekiln_profiles::Sha256Digest;
use serde::Serialize;

/// The name of a stage's output: what it is, and a hash of all that goes into it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Entry {
    kind: String,
    key: Sha256Digest,
    #[serde(skip)]
    inputs: Inputs,
}

/// The hash of each thing that goes into a stage, under a name that users can follow.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, serde::Deserialize)]
pub struct Inputs(pub std::collections::BTreeMap<String, Sha256Digest>);

impl Entry {
    pub fn new(kind: &str, inputs: &impl Serialize) -> Result<Self> {
        let key = Sha256Digest::of(serde_json::to_vec(inputs)?);
        Ok(Self { kind: kind.to_owned(), key, inputs: Inputs::default() })
    }

    pub fn of(kind: &str, inputs: Inputs) -> Result<Self> {
        let entry = Self::new(kind, &inputs)?;
        Ok(Self { inputs, ..entry })
    }

    pub fn kind(&self) -> &str {
        &self.kind
    }

    /// Empty unless it was made by [`Self::of`].
    pub fn inputs(&self) -> &Inputs {
        &self.inputs
    }

    pub fn key(&self) -> Sha256Digest {
        self.key
    }

    pub(super) fn name(&self) -> String {
        format!("{}-{:.32}", self.kind, self.key)
    }
}

impl Inputs {
    pub fn with(mut self, name: impl Into<String>, value: impl Serialize) -> Result<Self> {
        self.0.insert(name.into(), Sha256Digest::of(serde_json::to_vec(&value)?));
        Ok(self)
    }
}
