//! The folder that payloads are written to, in which only this cluster's files are touched.
//!
//! Each is known by what it holds, so there is no list of them to lose.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use anyhow::{Result, bail};
use nodekiln_bootstrap::{Plan, Secrets, emit, payload::Payload, seed_disk};
use nodekiln_host::files;
use nodekiln_profiles::{
    Name,
    read::{Kind, Text},
};

/// It names the cluster, and so is the first of a node's files to be written and the last to go.
const META_DATA: &str = "meta-data";
const SEED: &str = "seed.img";
const OF_A_NODE: [&str; 5] =
    ["user-data", "network-config", SEED, emit::CLOUDSTACK_USER_DATA, META_DATA];

pub struct OutFolder<'a> {
    path: &'a Path,
    plan: &'a Plan,
    secrets: &'a Secrets,
}

impl<'a> OutFolder<'a> {
    /// Fails if anything that would be written over is not this cluster's.
    pub fn open(path: &'a Path, plan: &'a Plan, secrets: &'a Secrets) -> Result<Self> {
        let folder = Self { path, plan, secrets };
        let is_own: [&dyn Fn(&str) -> bool; 4] = [
            &|text| secrets.is_own_kubeconfig(text),
            &|text| emit::is_written_for(&plan.name, text),
            &|text| emit::is_written_for(&plan.name, text),
            &|text| text.starts_with(&secrets.known_hosts_head()),
        ];
        let shared = folder.shared_files().into_iter().zip(is_own);
        let shared = shared.filter(|(path, is_own)| !holds(path, is_own)).map(|(path, _)| path);
        let nodes = plan.nodes().iter().filter(|node| !folder.is_own(&node.name));
        let of_nodes = nodes.flat_map(|node| OF_A_NODE.map(|it| folder.of(&node.name).join(it)));
        must_be_absent(shared.chain(of_nodes))?;
        Ok(folder)
    }

    /// The kubeconfig, the script for Proxmox, the variables for Terraform, and `known_hosts`.
    pub fn shared_files(&self) -> [PathBuf; 4] {
        ["kubeconfig", "proxmox.sh", "nodekiln.tfvars.json", "known_hosts"]
            .map(|it| self.path.join(it))
    }

    pub fn of(&self, node: &Name) -> PathBuf {
        self.path.join(node.as_str())
    }

    /// The nodes that have left, and whose payloads here could still join.
    pub fn departed(&self) -> Result<Vec<Name>> {
        let mut names = BTreeSet::<Name>::from_iter(files::names_in(self.path)?);
        for node in self.plan.nodes() {
            names.remove(&node.name);
        }
        Ok(names.into_iter().filter(|node| self.is_own(node)).collect())
    }

    pub(crate) fn write(
        &self,
        payloads: &[(Name, Payload)],
        for_cloudstack: &BTreeMap<Name, String>,
    ) -> Result<()> {
        for (node, payload) in payloads {
            let (folder, mut parts) = (self.of(node), payload.files());
            let seed = seed_disk(&parts)?;
            parts.sort_by_key(|(name, _)| *name != META_DATA);
            parts
                .iter()
                .try_for_each(|(name, text)| files::write_private(&folder.join(name), text))?;
            files::write_private(&folder.join(SEED), seed)?;
            match (folder.join(emit::CLOUDSTACK_USER_DATA), for_cloudstack.get(node)) {
                (path, Some(text)) => files::write_private(&path, text)?,
                (path, None) => files::remove_if_there(&path)?,
            }
        }
        let (Self { plan, secrets, .. }, [kubeconfig, proxmox, terraform, known_hosts]) =
            (self, self.shared_files());
        files::write_private(&kubeconfig, secrets.kubeconfig_for(plan, None, None)?)?;
        files::write_script(&proxmox, emit::proxmox_script(plan)?)?;
        files::write(&terraform, emit::terraform_variables(plan)?)?;
        files::write(&known_hosts, secrets.known_hosts(plan)?)?;
        for folder in self.departed()?.iter().map(|node| self.of(node)) {
            OF_A_NODE.iter().try_for_each(|it| files::remove_if_there(&folder.join(it)))?;
            if files::list(&folder)?.is_empty() {
                files::remove_if_there(&folder)?;
            }
        }
        Ok(())
    }

    fn is_own(&self, node: &Name) -> bool {
        let id = self.secrets.instance_id(node.as_str());
        holds(&self.of(node).join(META_DATA), |text| text.contains(&id))
    }
}

/// Refuses to write over `paths`, which are not this cluster's.
pub(crate) fn must_be_absent(mut paths: impl Iterator<Item = PathBuf>) -> Result<()> {
    if let Some(other) = paths.find(|path| path.symlink_metadata().is_ok()) {
        bail!(
            "{} is not a file that nodekiln wrote for this cluster, so nothing was written\n\
             hint: give each cluster an --out of its own, or move that file away",
            other.display()
        );
    }
    Ok(())
}

fn holds(path: &Path, is_own: impl Fn(&str) -> bool) -> bool {
    Text::load_as(path, Kind::Generated).is_ok_and(|text| is_own(text.as_str()))
}
