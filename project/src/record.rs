//! Finds a cluster file's record, and those of the clusters around it.

use std::{
    collections::BTreeMap,
    net::IpAddr,
    path::{Path, PathBuf},
};

use anyhow::Result;
use nodekiln_bootstrap::{Plan, record::NodeRecord};
use nodekiln_host::files;
use nodekiln_profiles::{
    ClusterFile, Name,
    cluster::Host,
    read::{Kind, Text},
};

/// `X.nodes.toml` beside `X.toml` exists once payloads have been emitted.
pub(crate) const EXTENSION: &str = "nodes.toml";

/// Addresses, each with the cluster that holds it.
pub(crate) type Claims = BTreeMap<IpAddr, Name>;

pub(crate) fn of(file: &ClusterFile) -> Result<Option<NodeRecord>> {
    file.companion(EXTENSION).filter(|path| path.exists()).map(|path| load(&path)).transpose()
}

fn load(path: &Path) -> Result<NodeRecord> {
    Ok(NodeRecord::parse(&Text::load_as(path, Kind::Generated)?)?)
}

/// A record in the folder of `own`, which does not exist, for a cluster of this name.
pub(crate) fn namesake(own: &Path, name: &Name) -> Result<Option<PathBuf>> {
    let is_record =
        |path: &PathBuf| path.as_os_str().as_encoded_bytes().ends_with(EXTENSION.as_bytes());
    let records = files::list(&own.with_file_name(".").join("."))?.into_iter().filter(is_record);
    let mut records = records.filter_map(|path| Some(own.with_file_name(path.file_name()?)));
    Ok(records.find(|path| load(path).is_ok_and(|record| record.is_of(name))))
}

/// What the file's other environments hold on shared networks. One that has no record yet is taken
/// to get its addresses in turn, by name, so that two people who each emit one don't collide.
pub(crate) fn neighbours(
    file: &ClusterFile,
    plan: impl Fn(&ClusterFile, &Claims) -> Option<Plan>,
) -> Result<Claims> {
    let (mut claims, mut unrecorded) = (Claims::new(), Vec::new());
    if shared(file).next().is_none() {
        return Ok(claims);
    }
    for other in file.variants().flatten().filter(|it| it.environment != file.environment) {
        let record = of(&other)?;
        // Without an environment, the file may stand for no cluster at all.
        if record.is_some() || other.environment.is_some() {
            claims.extend(settled(&other, record.as_ref()));
            unrecorded.extend(record.is_none().then_some(other));
        }
    }
    if of(file)?.is_some() {
        return Ok(claims);
    }
    unrecorded.retain(|other| file.environment.is_none() || other.environment < file.environment);
    unrecorded.sort_by(|a, b| a.environment.cmp(&b.environment));
    let mut taken = claims.clone();
    taken.extend(settled(file, None));
    for other in &unrecorded {
        let Some(plan) = plan(other, &taken) else { continue };
        let nics = plan.nodes().iter().flat_map(|node| plan.attachments(node));
        for (_, nic) in nics.filter(|(network, _)| network.shared) {
            taken.insert(nic.address, plan.name.clone());
            claims.insert(nic.address, plan.name.clone());
        }
    }
    Ok(claims)
}

fn shared(file: &ClusterFile) -> impl Iterator<Item = &Name> {
    file.spec.networks.iter().filter(|(_, network)| network.get_ref().shared).map(|(name, _)| name)
}

/// The addresses on shared networks that are recorded, or given outright.
fn settled(file: &ClusterFile, record: Option<&NodeRecord>) -> Claims {
    let (spec, mut addresses) = (&file.spec, Vec::new());
    let assignments = record.map(NodeRecord::assignments).unwrap_or_default();
    for network in shared(file) {
        let nodes = spec.pools.values().flat_map(|pool| &pool.get_ref().nodes);
        let stated = nodes.filter_map(|node| node.get_ref().addresses.get(network));
        addresses.extend(assignments.on(network).chain(stated.map(|it| it.get_ref().0)));
        if let Some(Host::Address(api)) = spec.api.as_ref().map(|api| &api.get_ref().address) {
            addresses.push(*api);
        }
    }
    addresses.into_iter().map(|address| (address, spec.name.clone())).collect()
}
