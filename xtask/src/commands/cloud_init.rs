//! `cloud-init`: writes each node's NoCloud files and seed disk.

use std::path::PathBuf;

use anyhow::Result;
use nodekiln_bootstrap::{cloud_init::Payload, seed_disk};
use nodekiln_harness::{Home, files};
use serde_json::json;

use crate::{
    fleet::Fleet,
    output::Output,
    profile::{self, LockArgs, Workshop},
};

#[derive(clap::Args)]
#[command(after_help = "Example: nodekiln cloud-init edge.toml --out seeds")]
pub(crate) struct Args {
    /// A cluster file
    file: PathBuf,
    /// Gets a folder for each node. The files in them hold secrets
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    #[command(flatten)]
    lock: LockArgs,
    #[command(flatten)]
    output: Output,
}

pub(crate) fn run(args: Args) -> Result<()> {
    let home = Home::from_env()?;
    let fleet = Fleet::load(&args.file)?;
    let locked = Workshop::open(&home, args.lock)?.locked(&fleet.file.profile()?)?;
    let software = profile::software(&locked)?;
    let secrets = fleet.commit(&home)?;

    let (mut text, mut nodes) = (String::new(), Vec::new());
    for node in fleet.plan.nodes() {
        let folder = args.out.join(node.name.as_str());
        let payload = Payload::new(&fleet.plan, node, &software, &secrets)?;
        for (name, content) in payload.files() {
            files::write_private(&folder.join(name), content)?;
        }
        files::write_private(&folder.join("seed.img"), seed_disk(&payload.files())?)?;
        text += &format!("{}\n", folder.display());
        nodes.push(json!({"name": node.name, "folder": folder}));
    }
    args.output.print(text, &json!({"nodes": nodes}))
}
