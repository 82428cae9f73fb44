//! `profiles`: lists the built-in profiles.

use anyhow::Result;
use nodekiln_profiles::{Builtin, ProfileSource};
use serde_json::json;

use crate::output::{self, Output};

#[derive(clap::Args)]
#[command(after_help = "Example: nodekiln profiles --output json")]
pub(crate) struct Args {
    #[command(flatten)]
    output: Output,
}

pub(crate) fn run(args: Args) -> Result<()> {
    let mut rows = vec![["NAME", "KUBERNETES", "LOCK"].map(String::from)];
    let mut profiles = Vec::new();
    for builtin in Builtin::ALL {
        let profile = ProfileSource::Builtin(builtin).load()?;
        let lock = if builtin.lock.is_some() { "included" } else { "made on first use" };
        rows.push([builtin.name.into(), profile.kubernetes.version.to_string(), lock.into()]);
        profiles.push(json!({
            "name": builtin.name,
            "os": profile.os,
            "distribution": profile.kubernetes.distribution,
            "version": profile.kubernetes.version,
            "locked": builtin.lock.is_some(),
        }));
    }
    args.output.print(output::table(rows), &json!({"profiles": profiles}))
}
