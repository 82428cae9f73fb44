//! `init`: writes a project of one's own.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use nodekiln_host::files;

use super::schema::Kind;

/// With these two in the working folder, `e2e` takes them as its defaults.
pub(super) const CLUSTER: &str = "cluster.toml";
pub(super) const SCENARIOS: &str = "scenarios";

const FILES: [(&str, &str); 4] = [
    ("node.toml", include_str!("init/node.toml")),
    (CLUSTER, include_str!("init/cluster.toml")),
    ("scenarios/hello.toml", include_str!("init/hello.toml")),
    ("scenarios/hello.yaml", include_str!("init/hello.yaml")),
];

/// Each of those files points an editor at one of these.
const SCHEMAS: [(&str, Kind); 3] = [
    (".schemas/profile.json", Kind::Profile),
    (".schemas/cluster.json", Kind::Cluster),
    (".schemas/scenario.json", Kind::Scenario),
];

#[derive(clap::Args)]
#[command(after_help = "Example: nodekiln init && nodekiln e2e")]
pub(crate) struct Args {
    /// The project's folder
    #[arg(default_value = ".")]
    folder: PathBuf,
}

pub(crate) fn run(Args { folder }: Args) -> Result<()> {
    let schemas = SCHEMAS.map(|(name, kind)| (name, format!("{:#}\n", kind.schema())));
    let all = Vec::from_iter(
        FILES.into_iter().chain(schemas.iter().map(|(name, text)| (*name, &**text))),
    );
    for (name, _) in &all {
        ensure!(
            folder.join(name).symlink_metadata().is_err(),
            "{} exists, so nothing was written\nhint: name an empty folder",
            folder.join(name).display()
        );
    }
    for (name, text) in all {
        files::write(&folder.join(name), text)?;
        crate::output::line(&format!("wrote {name}"))?;
    }
    crate::output::line(
        "`nodekiln e2e` in that folder bakes the image, boots it and runs the scenario",
    )
}
