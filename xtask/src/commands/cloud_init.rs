//! `cloud-init`: writes each node's NoCloud files and seed disk, and what delivers them.

use std::{collections::BTreeMap, path::PathBuf};

use anyhow::Result;
use nodekiln_bootstrap::{API_PORT, Node, emit, payload::Payloads, seed_disk};
use nodekiln_host::{Home, files};
use nodekiln_project::NeedsSecrets;
use serde_json::json;

use crate::{
    inputs::{FileArgs, LockArgs},
    output::Output,
};

#[derive(clap::Args)]
#[command(after_help = "Example: nodekiln cloud-init edge.toml --env prod --out seeds")]
pub(crate) struct Args {
    #[command(flatten)]
    file: FileArgs,
    /// Gets a folder for each node. The files in them hold secrets
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// The cluster runs already: from now on, no payload may found it, even if no server answers
    #[arg(long)]
    existing: bool,
    /// Have the image's own cloud-init check each payload first. This bakes the image's OS
    #[arg(long)]
    verify: bool,
    #[command(flatten)]
    lock: LockArgs,
    #[command(flatten)]
    output: Output,
}

pub(crate) fn run(args: Args) -> Result<()> {
    let (mut project, home) = (args.file.load(NeedsSecrets::Yes)?, Home::of(crate::settings())?);
    if args.existing {
        project.mark_founded();
    }
    let workshop = args.lock.workshop()?;
    let (contents, addons) = (workshop.contents(&project.profile)?, project.addons(&workshop)?);
    let (plan, secrets) = (&project.plan, project.commit(&home)?);
    let payloads = Payloads {
        plan,
        contents: &contents,
        secrets: &secrets,
        inputs: &project.inputs,
        addons: &addons,
    };

    let of_node = |node: &Node| Ok((node.name.clone(), payloads.of(node)?));
    let payloads: Vec<_> = plan.nodes().iter().map(of_node).collect::<Result<_>>()?;
    if args.verify {
        args.lock.ensure_installed(&nodekiln_images::host_needs())?;
        workshop.bake_or_relock(
            &project.profile,
            workshop.locked(&project.profile)?,
            |locked, store, progress| {
                nodekiln_images::check_payloads(locked, store, &payloads, progress)
            },
        )?;
    }
    drop(workshop);

    let (mut text, mut nodes, mut too_large) =
        (String::new(), Vec::new(), BTreeMap::<_, Vec<_>>::new());
    for (node, payload) in &payloads {
        let folder = args.out.join(node.as_str());
        for (name, content) in payload.files() {
            files::write_private(&folder.join(name), content)?;
        }
        files::write_private(&folder.join("seed.img"), seed_disk(&payload.files())?)?;
        for limit in emit::exceeded_limits(payload) {
            too_large.entry(limit).or_default().push(node.as_str());
        }
        text += &format!("{}\n", folder.display());
        nodes.push(
            json!({"name": node, "folder": folder, "user_data_bytes": payload.user_data.len()}),
        );
    }
    let [kubeconfig, proxmox, terraform] =
        ["kubeconfig", "proxmox.sh", "nodekiln.tfvars.json"].map(|name| args.out.join(name));
    files::write_private(
        &kubeconfig,
        secrets.kubeconfig(plan, &format!("{}:{API_PORT}", plan.admin_host()))?,
    )?;
    files::write_script(&proxmox, emit::proxmox_script(plan)?)?;
    files::write(&terraform, emit::terraform_variables(plan)?)?;
    text.extend([&kubeconfig, &proxmox, &terraform].map(|path| format!("{}\n", path.display())));

    for ((platform, limit), nodes) in too_large {
        eprintln!(
            "warning: user-data is over {platform}'s limit of {limit} bytes for: {}",
            nodes.join(", ")
        );
    }
    args.output.print(text, &json!({"nodes": nodes, "kubeconfig": kubeconfig, "proxmox": proxmox, "terraform": terraform}))
}
