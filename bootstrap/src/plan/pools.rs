//! Expands pools into nodes, and gives those their places on the networks.

use std::{collections::HashSet, fmt::Display, net::Ipv4Addr, ops::Range};

use nodekiln_profiles::{
    ByteSize, Name, Role, Spanned,
    cluster::{DataDisk, Host, MacAddress, Pool, StatedNode},
    read,
};

use super::{
    Assignments, Check, Network, Nic, Node, Plan, Rules, addresses::Refusal, images, span,
};

const DEFAULT_DISK: ByteSize = ByteSize::gib(16);
const SMALLEST_DISK: ByteSize = ByteSize::gib(6);

/// A disk mounted on or above one of these would hide what the image or the payload puts there.
const FILLED: [&str; 10] = [
    "/etc",
    "/etc/kubernetes",
    "/etc/rancher",
    "/usr",
    "/opt/cni",
    "/var/lib/containerd",
    "/var/lib/rancher/k3s/agent/images",
    "/var/lib/rancher/rke2/agent/images",
    "/var/lib/rancher/k3s/server/manifests",
    "/var/lib/rancher/rke2/server/manifests",
];

/// A node before it has addresses.
struct Draft<'a> {
    node: Node,
    stated: Option<&'a StatedNode>,
    networks: Vec<&'a Name>,
    at: Range<usize>,
}

/// Servers first.
pub(super) fn expand(
    rules: &dyn Rules,
    check: &mut Check,
    plan: &Plan,
    assignments: &mut Assignments,
) -> Vec<Node> {
    let mut drafts = Vec::new();
    for (name, pool) in &check.spec().pools {
        drafts.extend(pool_drafts(rules, check, plan, name, pool));
    }
    drafts.sort_by_key(|draft| draft.node.role);
    let mut names = HashSet::new();
    drafts.retain(|draft| {
        let is_first = names.insert(draft.node.name.clone());
        if !is_first {
            let cause = format!("two nodes are named `{}`", draft.node.name);
            check.fail(draft.at.clone(), cause, "rename one: only the first would register");
        }
        is_first
    });
    for network in plan.networks() {
        let mut members: Vec<&mut Draft> =
            drafts.iter_mut().filter(|draft| draft.networks.contains(&&network.name)).collect();
        attach(check, plan, network, &mut members, assignments);
    }
    let mut macs = HashSet::new();
    for draft in &mut drafts {
        draft.node.address = draft.node.nics.first().map_or(draft.node.address, |nic| nic.address);
        for mac in
            draft.node.nics.iter().flat_map(|nic| &nic.macs).filter(|mac| !macs.insert(**mac))
        {
            check.fail(draft.at.clone(), format!("two NICs have the MAC {mac}"), "change one");
        }
    }
    drafts.into_iter().map(|draft| draft.node).collect()
}

fn pool_drafts<'a>(
    rules: &dyn Rules,
    check: &mut Check,
    plan: &'a Plan,
    name: &Name,
    spanned: &'a Spanned<Pool>,
) -> Vec<Draft<'a>> {
    let pool = spanned.get_ref();
    let (least_cpus, least_memory) = rules.least_size(pool.role);
    let mut taints = pool.taints.clone();
    match pool.role {
        Role::Server => {
            taints.extend(rules.server_taint(pool.schedulable.as_ref().map(|it| *it.get_ref())))
        }
        Role::Agent if pool.schedulable.is_some() => {
            check.fail(
                span(&pool.schedulable),
                "`schedulable` is for servers",
                "give agents `taints`",
            );
        }
        Role::Agent => {}
    }
    pool.labels.iter().for_each(|(key, value)| check_label(check, key, value));
    let mut model = Node {
        name: name.clone(),
        pool: name.clone(),
        role: pool.role,
        address: Ipv4Addr::UNSPECIFIED,
        nics: Vec::new(),
        cpus: at_least(check, &pool.cpus, "cpus", least_cpus).unwrap_or(least_cpus),
        memory: at_least(check, &pool.memory, "memory", least_memory).unwrap_or(least_memory),
        disk: at_least(check, &pool.disk, "disk", SMALLEST_DISK).unwrap_or(DEFAULT_DISK),
        data_disk: pool.data_disk.as_ref().map(|disk| data_disk(check, disk)),
        labels: pool
            .labels
            .iter()
            .map(|(key, value)| (key.get_ref().clone(), value.clone()))
            .collect(),
        taints,
        vfio: Vec::new(),
    };
    images::mark(plan, pool, &mut model);
    let networks = pool_networks(check, plan, spanned);
    let count = pool.count.map_or(pool.nodes.len().max(1), usize::from);
    let mut drafts = Vec::new();
    for index in 0..count {
        let stated = pool.nodes.get(index);
        let at = stated.map_or(spanned.span(), Spanned::span);
        let stated = stated.map(Spanned::get_ref);
        let used = stated.iter().flat_map(|node| node.addresses.keys().chain(node.macs.keys()));
        for network in used.filter(|network| !networks.contains(network)) {
            let cause = format!("this node is not on a network `{network}`");
            check.fail(at.clone(), cause, suggest(network, networks.iter().copied()));
        }
        let numbered = || format!("{}-{name}-{}", plan.name, index + 1).parse();
        match stated.and_then(|node| node.name.clone()).map_or_else(numbered, Ok) {
            Ok(name) => drafts.push(Draft {
                node: Node {
                    name,
                    vfio: stated.map(|it| it.vfio.clone()).unwrap_or_default(),
                    ..model.clone()
                },
                stated,
                networks: networks.clone(),
                at,
            }),
            Err(error) => {
                check.fail(at, error.to_string(), "shorten the cluster's or the pool's name");
                break;
            }
        }
    }
    drafts
}

/// Every node is on the cluster network, and on whichever carries a VLAN that it is on.
fn pool_networks<'a>(check: &mut Check, plan: &'a Plan, pool: &Spanned<Pool>) -> Vec<&'a Name> {
    let all = || plan.networks().iter().map(|network| &network.name);
    let mut chosen = vec![&plan.cluster_network().name];
    match &pool.get_ref().networks {
        None if pool.get_ref().role == Role::Server => return all().collect(),
        None => {}
        Some(names) => {
            for name in names {
                match all().find(|known| *known == name.get_ref()) {
                    Some(known) => chosen.push(known),
                    None => check.fail(
                        name.span(),
                        format!("there is no network `{name}`"),
                        suggest(name.get_ref(), all()),
                    ),
                }
            }
        }
    }
    let carriers = plan.networks().iter().filter(|network| chosen.contains(&&network.name));
    let carriers: Vec<&Name> = carriers.flat_map(|network| &network.on).collect();
    all().filter(|name| chosen.contains(name) || carriers.contains(name)).collect()
}

fn attach(
    check: &mut Check,
    plan: &Plan,
    network: &Network,
    members: &mut [&mut Draft],
    assignments: &mut Assignments,
) {
    let api = match plan.api_address {
        Some(Host::Address(address)) => Some(address),
        _ => None,
    };
    let reserved: Vec<Ipv4Addr> = network.gateway.into_iter().chain(api).collect();
    let mut taken: HashSet<Ipv4Addr> = reserved.iter().copied().collect();
    let mut wanted = Vec::new();
    for draft in members.iter() {
        let stated =
            draft.stated.and_then(|node| node.addresses.get(&network.name)).and_then(|stated| {
                let address = stated.get_ref().0;
                let cause = if !network.cidr.contains(&address) {
                    format!("{address} is outside {}", network.cidr)
                } else if network.cidr.prefix_len() < 31
                    && [network.cidr.network(), network.cidr.broadcast()].contains(&address)
                {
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
    let stated = check.spec().networks.get(&network.name);
    let at = stated.and_then(|stated| span(&stated.get_ref().cidr));
    let addresses = match assignments.assign(network, &wanted, &reserved) {
        Ok(addresses) => addresses,
        Err(Refusal::Full) => {
            let cause = format!("{} has no room for {} nodes", network.cidr, wanted.len());
            return check.fail(at, cause, format!("widen `networks.{}.cidr`", network.name));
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
    for (draft, address) in members.iter_mut().zip(addresses) {
        let macs = macs(check, network, address, draft.stated);
        draft.node.nics.push(Nic { network: network.name.clone(), address, macs });
    }
}

/// Unless they are stated, they are locally administered, and unique wherever `address` is.
fn macs(
    check: &mut Check,
    network: &Network,
    address: Ipv4Addr,
    node: Option<&StatedNode>,
) -> Vec<MacAddress> {
    let Some(stated) = node.and_then(|node| node.macs.get(&network.name)) else {
        let [a, b, c, d] = address.octets();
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

fn at_least<T: Copy + Ord + Display>(
    check: &mut Check,
    value: &Option<Spanned<T>>,
    key: &str,
    least: T,
) -> Option<T> {
    let stated = *value.as_ref()?.get_ref();
    if stated < least {
        let cause = format!("`{key}` is {stated}, too little for this node");
        check.fail(span(value), cause, format!("raise it to at least {least}"));
    }
    Some(stated)
}

fn data_disk(check: &mut Check, disk: &Spanned<DataDisk>) -> DataDisk {
    let DataDisk { mount, device, .. } = disk.get_ref();
    if device
        .iter()
        .chain([mount])
        .any(|path| !path.starts_with('/') || path.contains(char::is_whitespace))
    {
        check.fail(
            disk.span(),
            "the data disk has a path that fstab cannot hold",
            "use absolute paths without spaces",
        );
    } else if let Some(hidden) =
        FILLED.iter().find(|filled| std::path::Path::new(filled).starts_with(mount))
    {
        let cause = format!("a disk on {mount} would hide {hidden}, which nodekiln fills");
        check.fail(disk.span(), cause, "mount it on a folder of its own, such as /var/lib/data");
    }
    disk.get_ref().clone()
}

fn check_label(check: &mut Check, key: &Spanned<String>, value: &str) {
    let (domain, name) = key.get_ref().rsplit_once('/').unwrap_or(("", key.get_ref()));
    let is_in = |parent: &str| domain == parent || domain.ends_with(&format!(".{parent}"));
    let kubelet_may = is_in("node.kubernetes.io")
        || is_in("kubelet.kubernetes.io")
        || (domain == "topology.kubernetes.io" && matches!(name, "region" | "zone"));
    if (is_in("kubernetes.io") || is_in("k8s.io")) && !kubelet_may {
        let cause = format!("a kubelet may not give itself the label `{key}`, and would not start");
        check.fail(key.span(), cause, "use a domain of your own, or node.kubernetes.io");
    }
    let plain = |text: &str| {
        text.len() <= 63 && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    if name.is_empty() || !plain(name) || !plain(value) {
        let cause = format!("Kubernetes will not accept the label `{key}={value}`");
        check.warn(key.span(), cause, "use up to 63 letters, digits, `-`, `_` and `.`");
    }
}

fn suggest<'a>(name: &Name, known: impl Iterator<Item = &'a Name>) -> String {
    read::suggestion(name.as_str(), &known.map(Name::as_str).collect::<Vec<_>>())
}
