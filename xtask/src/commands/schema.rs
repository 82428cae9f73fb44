//! `schema`: prints the JSON Schema of a kind of file.

use anyhow::Result;
use nodekiln_harness::scenario::Scenario;
use nodekiln_profiles::schema;
use serde_json::Value;

#[derive(clap::Args)]
#[command(after_help = "Example: nodekiln schema cluster > cluster.schema.json")]
pub(crate) struct Args {
    /// The kind of file
    kind: Kind,
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub(crate) enum Kind {
    Profile,
    Cluster,
    Scenario,
}

pub(crate) fn run(Args { kind }: Args) -> Result<()> {
    crate::output::line(&format!("{:#}", kind.schema()))
}

impl Kind {
    pub(crate) fn schema(self) -> Value {
        Value::from(match self {
            Self::Profile => schema::profile(),
            Self::Cluster => schema::cluster(),
            Self::Scenario => Scenario::schema(),
        })
    }
}
