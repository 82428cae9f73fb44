//! Nodes' addresses, as NetBox hands them out.
//!
//! An address is ours by its description, which has the cluster's id, the network and the node.

mod api;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use anyhow::{Context, Result, bail};
use ipnet::IpNet;
use nodekiln_bootstrap::{ByNetwork, ClusterId, Network, Node, Plan};
use nodekiln_host::Settings;
use nodekiln_profiles::Name;
use nodekiln_project::Project;
use serde::Deserialize;
use serde_json::json;

use self::api::Api;
use crate::http::{fields, persevere};

const ADDRESSES: &str = "ipam/ip-addresses";
/// In place of a node's name, which cannot be the same.
const RESERVED: &str = "(reserved)";

/// A cluster's networks that have `netbox`.
pub struct Ipam(Vec<Pool>);

struct Pool {
    api: Api,
    network: Network,
    vrf: Option<String>,
    /// What our descriptions start with.
    mark: String,
    /// The routers' addresses and the API's, which NetBox would otherwise hand out.
    reserved: BTreeSet<IpAddr>,
}

struct Want {
    full_name: String,
    /// The one that it has, or was given outright.
    fixed: Option<IpAddr>,
}

#[derive(Deserialize)]
struct Entry {
    id: u64,
    address: IpNet,
    description: String,
}

impl Ipam {
    /// Reads the tokens, and calls nobody.
    pub fn of(project: &Project, cluster: &ClusterId, settings: &Settings) -> Result<Self> {
        let pool = |network: &Network| {
            let stated = project.netbox_of(&network.name)?;
            let routers = network.routes.iter().map(|it| it.via.0).chain(network.gateway);
            let reserved = routers.chain(project.plan.api_ip());
            Some(Api::new(&project.file, stated, settings).map(|api| Pool {
                api,
                network: network.clone(),
                vrf: stated.vrf.as_ref().map(ToString::to_string),
                mark: format!("nodekiln {cluster} {} ", network.name),
                reserved: reserved.filter(|it| network.cidr.contains(it)).collect(),
            }))
        };
        project.plan.networks().iter().filter_map(pool).collect::<Result<_>>().map(Self)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Gives every node of `plans` one address on each network, or finds the one that it was given.
    /// `fixed` tells that of a node which must keep it, as the first plan to have it has it.
    pub fn claim(
        &self,
        plans: &[&Plan],
        fixed: impl Fn(&Name, &Node) -> Option<IpAddr>,
    ) -> Result<ByNetwork<IpAddr>> {
        let claim = |pool: &Pool| {
            let name = &pool.network.name;
            let nodes =
                plans.iter().rev().flat_map(|it| it.nodes()).filter(|it| it.nic(name).is_some());
            let wants = nodes
                .map(|it| {
                    (it.name.clone(), Want { full_name: it.full_name(), fixed: fixed(name, it) })
                })
                .collect();
            let addresses =
                persevere(|| pool.claim(&wants)).with_context(|| format!("network `{name}`"))?;
            Ok((name.clone(), addresses))
        };
        self.0.iter().map(claim).collect()
    }

    /// Gives back those of the nodes that `plan` lacks, or without one, all. Returns a line for each.
    pub fn release(&self, plan: Option<&Plan>) -> Result<Vec<String>> {
        let mut lines = Vec::new();
        for pool in &self.0 {
            let nodes = plan
                .iter()
                .flat_map(|it| it.nodes())
                .filter(|it| it.nic(&pool.network.name).is_some());
            let staying = BTreeSet::from_iter(nodes.map(|it| it.name.as_str()));
            for (holder, entry) in persevere(|| pool.own())? {
                let is_needed = staying.contains(&*holder)
                    || plan.is_some()
                        && holder == RESERVED
                        && pool.reserved.contains(&entry.address.addr());
                if !is_needed {
                    persevere(|| pool.api.delete(ADDRESSES, entry.id))?;
                    lines.push(format!("released {} of {holder} in NetBox", entry.address.addr()));
                }
            }
        }
        Ok(lines)
    }
}

impl Pool {
    fn claim(&self, wants: &BTreeMap<Name, Want>) -> Result<BTreeMap<Name, IpAddr>> {
        let mut held = self.held(wants)?;
        if held.len() == wants.len() {
            return Ok(held);
        }
        let (source, vrf) = self.source()?;
        let describe = |holder: &str, full_name: &str| json!({"description": format!("{}{holder}", self.mark), "dns_name": full_name, "status": "active"});
        let lacking = || wants.iter().filter(|(node, _)| !held.contains_key(*node));
        let fixed = lacking().filter_map(|(node, it)| Some((it.fixed?, Some((node, it)))));
        for (address, owner) in self.reserved.iter().map(|it| (*it, None)).chain(fixed) {
            let filter = fields!["address" => address, "vrf_id" => json!(vrf)];
            let found = self
                .api
                .list::<Entry>(ADDRESSES, filter)?
                .into_iter()
                .find(|it| it.address.addr() == address);
            let mut entry = owner.map_or_else(
                || describe(RESERVED, ""),
                |(node, it)| describe(node.as_str(), &it.full_name),
            );
            match (found, owner) {
                (None, _) => {
                    (entry["address"], entry["vrf"]) =
                        (json!(IpNet::new(address, self.network.cidr.prefix_len())?), json!(vrf));
                    self.api.create(ADDRESSES, &entry)?;
                }
                (Some(other), Some((node, _))) if entry["description"] != other.description => {
                    bail!(
                        "{node} has {address}, which NetBox has given to another (address {}, `{}`)\n\
                     hint: if that entry is this node's, set its description to {}; or give the node another address",
                        other.id,
                        other.description,
                        entry["description"]
                    )
                }
                _ => {}
            }
        }
        // Another run may have got further meanwhile.
        held = self.held(wants)?;
        let open =
            wants.iter().filter(|(node, it)| it.fixed.is_none() && !held.contains_key(*node));
        let open = Vec::from_iter(open.map(|(node, it)| describe(node.as_str(), &it.full_name)));
        if !open.is_empty() {
            self.api.create(&format!("{source}/available-ips"), &open.into())?;
            held = self.held(wants)?;
        }
        match wants.keys().find(|it| !held.contains_key(*it)) {
            Some(node) => bail!(
                "NetBox does not show the address that it gave {node}\nhint: let the token view IP addresses"
            ),
            None => Ok(held),
        }
    }

    /// Where two runs have each taken one for a node, both keep the earlier and give back the other.
    fn held(&self, wants: &BTreeMap<Name, Want>) -> Result<BTreeMap<Name, IpAddr>> {
        let mut held = BTreeMap::new();
        for (holder, entry) in self.own()? {
            let Some((node, want)) =
                holder.parse::<Name>().ok().and_then(|it| wants.get_key_value(&it))
            else {
                continue;
            };
            let address = entry.address.addr();
            match self.network.cidr.contains(&address)
                && want.fixed.is_none_or(|it| it == address)
                && !held.contains_key(node)
            {
                true => drop(held.insert(node.clone(), address)),
                false => self.api.delete(ADDRESSES, entry.id)?,
            }
        }
        Ok(held)
    }

    /// Oldest first. NetBox ignores a filter that it does not know, so each is checked here.
    fn own(&self) -> Result<Vec<(String, Entry)>> {
        let mut entries = self
            .api
            .list::<Entry>(ADDRESSES, fields!["description__isw" => self.mark.trim_end()])?;
        entries.sort_by_key(|it| it.id);
        entries.dedup_by_key(|it| it.id);
        Ok(entries
            .into_iter()
            .filter_map(|it| Some((it.description.strip_prefix(&self.mark)?.to_owned(), it)))
            .collect())
    }

    /// The path of the prefix or range, and the id of its VRF.
    fn source(&self) -> Result<(String, Option<u64>)> {
        #[derive(Deserialize)]
        struct Source {
            id: u64,
            prefix: Option<IpNet>,
            start_address: Option<IpNet>,
            end_address: Option<IpNet>,
            vrf: Option<Vrf>,
        }
        #[derive(Deserialize)]
        struct Vrf {
            id: u64,
            name: String,
        }

        let Network { cidr, range, .. } = self.network;
        let (path, what, filter) = match range {
            Some(range) => (
                "ipam/ip-ranges",
                format!("range {range}"),
                fields!["start_address" => range.first],
            ),
            None => ("ipam/prefixes", format!("prefix {cidr}"), fields!["prefix" => cidr]),
        };
        let mut found = self.api.list::<Source>(path, filter)?;
        found.retain(|it| {
            let ends = it
                .start_address
                .zip(it.end_address)
                .map(|(first, last)| (first.addr(), last.addr()));
            it.vrf.as_ref().map(|it| &it.name) == self.vrf.as_ref()
                && range.map_or(it.prefix == Some(cidr), |it| ends == Some((it.first, it.last)))
        });
        let table =
            self.vrf.as_ref().map_or("the global table".to_owned(), |it| format!("the VRF `{it}`"));
        match found.as_slice() {
            [one] => Ok((format!("{path}/{}", one.id), one.vrf.as_ref().map(|it| it.id))),
            [] => bail!(
                "NetBox has no {what} in {table}\nhint: make it there, or name its VRF as `netbox.vrf`"
            ),
            _ => bail!("NetBox has the {what} {} times in {table}\nhint: keep one", found.len()),
        }
    }
}
