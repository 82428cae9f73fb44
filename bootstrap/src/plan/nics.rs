//! Gives nodes their places on a network.

use std::{collections::HashSet, net::IpAddr};

use nodekiln_profiles::{
    Sha256Digest,
    cluster::{MacAddress, StatedNode},
};

use super::{
    Assignments, Check, Network, Nic, Plan, addresses::Refusal, pools::Draft, ranges, span,
};

pub(super) fn attach(
    check: &mut Check,
    plan: &Plan,
    network: &Network,
    members: &mut [&mut Draft],
    assignments: &mut Assignments,
) {
    let api = plan.api_ip();
    let routers = network.routes.iter().map(|route| route.via.0);
    let reserved = Vec::from_iter(
        [network.gateway, network.gateway6, api].into_iter().flatten().chain(routers),
    );
    let mut taken: HashSet<IpAddr> = reserved.iter().copied().collect();
    let mut wanted = Vec::new();
    for draft in members.iter() {
        let stated =
            draft.stated.and_then(|node| node.addresses.get(&network.name)).and_then(|stated| {
                let address = stated.get_ref().0;
                let cause = if !network.cidr.contains(&address) {
                    format!("{address} is outside {}", network.cidr)
                } else if !ranges::is_host(network.cidr, address) {
                    format!("{address} is not a host's address in {}", network.cidr)
                } else if !taken.insert(address) {
                    format!("{address} is another node's, the gateway's or the API's")
                } else {
                    return Some(address);
                };
                check.fail(stated.span(), cause, "give a free address on this network");
                None
            });
        wanted.push((&draft.node.name, stated));
    }
    let stated = check.spec().networks.get(&network.name).map(|stated| stated.get_ref());
    let at = stated.and_then(|stated| span(&stated.range).or(span(&stated.cidr)));
    let addresses = match assignments.assign(network, &wanted, &reserved) {
        Ok(addresses) => addresses,
        Err(Refusal::Full) => {
            let (key, range) = network
                .range
                .map_or(("cidr", network.cidr.to_string()), |it| ("range", it.to_string()));
            let cause = format!("{range} has no room for {} nodes", wanted.len());
            return check.fail(at, cause, format!("widen `networks.{}.{key}`", network.name));
        }
        Err(Refusal::Held { address, by }) => {
            let hint = format!("use another address, or give {by} a new one outright");
            return check.fail(
                at,
                format!("{address} is asked for, but {by} already has it"),
                hint,
            );
        }
    };
    let holders =
        members.iter().map(|draft| draft.node.name.as_str()).zip(addresses.iter().copied());
    for (holder, address) in holders.chain(api.map(|it| ("the API", it))).filter(|_| network.shared)
    {
        if let Some(other) =
            assignments.neighbours.get(&address).filter(|_| network.cidr.contains(&address))
        {
            let cause = format!("{holder} has {address}, which cluster `{other}` has too");
            check.warn(at.clone(), cause, "give one of the two another address outright");
        }
    }
    for (draft, address) in members.iter_mut().zip(addresses) {
        let (macs, address6) = (macs(check, network, address, draft.stated), network.twin(address));
        if let Some(twin) = address6.filter(|it| reserved.contains(it)) {
            let cause =
                format!("{} would have {twin}, which is a router's or the API's", draft.node.name);
            check.fail(at.clone(), cause, "give it another IPv4 address outright");
        }
        draft.node.nics.push(Nic { network: network.name.clone(), address, address6, macs });
    }
}

/// Unless they are stated, they are locally administered, and differ wherever `address` does.
fn macs(
    check: &mut Check,
    network: &Network,
    address: IpAddr,
    node: Option<&StatedNode>,
) -> Vec<MacAddress> {
    let Some(stated) = node.and_then(|node| node.macs.get(&network.name)) else {
        let [a, b, c, d] = match address {
            IpAddr::V4(address) => address.octets(),
            IpAddr::V6(address) => {
                let octets = address.octets();
                let prefix = Sha256Digest::of(&octets[..12]);
                std::array::from_fn(|at| prefix.as_bytes()[at] ^ octets[12 + at])
            }
        };
        return (0..network.links())
            .map(|link| MacAddress([b'N', b'K'.wrapping_add(link), a, b, c, d]))
            .collect();
    };
    let macs = stated.get_ref().as_slice();
    if macs.len() != usize::from(network.links()) {
        let cause = format!(
            "`{}` has {} links, and {} MACs are given",
            network.name,
            network.links(),
            macs.len()
        );
        check.fail(stated.span(), cause, "give one for each link");
    }
    macs.to_vec()
}
