//! Finds all that would keep hosts from being nodes, each with its fix.

use std::collections::BTreeMap;

use nodekiln_bootstrap::{Node, Plan, Software, hosts};
use nodekiln_images::Prerequisites;
use nodekiln_profiles::{
    ByteSize, Minor, Name,
    cluster::{HostCheck, SshProvider},
};

use super::survey::{Disk, Facts, System};

/// For the programs, their archive and their images.
const LEAST_DISK: ByteSize = ByteSize::gib(4);
/// A host holds the bundle and its archives, then their layers and their snapshots, which are each
/// about three times as large.
const BUNDLE_GROWTH: u64 = 8;
/// In seconds. Beyond it, one node's new certificate is not yet valid on another.
const SKEW: i64 = 60;
/// In seconds. The authorities are dated 30 days back.
const LAG: i64 = 7 * 24 * 3600;

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Problem {
    pub(crate) node: Name,
    /// `None` if it cannot be skipped.
    check: Option<HostCheck>,
    cause: String,
    fix: String,
}

/// How a host stands to the cluster.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Standing {
    Member,
    /// It has a failed install of ours on it, or a node that is to be adopted.
    Occupied,
    /// It has our mark, and the cluster has forgotten it.
    Removed,
    Stranger,
}

pub(crate) struct Subject<'a> {
    pub(crate) node: &'a Node,
    pub(crate) facts: &'a Facts,
    pub(crate) standing: Standing,
    pub(crate) software: &'a Software,
    pub(crate) needs: &'a Prerequisites,
}

impl Problem {
    pub(crate) fn new(node: &Name, cause: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { node: node.clone(), check: None, cause: cause.into(), fix: fix.into() }
    }
}

impl std::fmt::Display for Problem {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let check = self.check.map(|it| format!(" [{it}]")).unwrap_or_default();
        write!(f, "{}: {}{check}\n  fix: {}", self.node, self.cause, self.fix)
    }
}

pub(crate) fn all(plan: &Plan, provider: &SshProvider, subjects: &[Subject]) -> Vec<Problem> {
    let mut problems = together(plan, subjects);
    for subject in subjects {
        let mut add = |check, cause, fix: &str| {
            problems.push(Problem { check, ..Problem::new(&subject.node.name, cause, fix) })
        };
        identity(subject, &mut add);
        if let Some(system) =
            subject.facts.system.as_ref().filter(|_| subject.standing != Standing::Member)
        {
            machine(subject, system, &mut add);
            network(subject, system, &mut add);
            mounts(subject, system, &mut add);
            packages(subject, system, provider, &mut add);
        }
    }
    problems.retain(|it| it.check.is_none_or(|check| !provider.skip_checks.contains(&check)));
    problems
}

fn identity(
    Subject { node, facts, standing, .. }: &Subject,
    add: &mut impl FnMut(Option<HostCheck>, String, &str),
) {
    for address in node
        .nics
        .iter()
        .flat_map(|nic| nic.addresses())
        .filter(|it| !facts.addresses.contains_key(it))
    {
        let own = facts
            .addresses
            .keys()
            .filter(|it| !it.is_loopback() && it.is_ipv4() == address.is_ipv4());
        let fix = format!(
            "give the node an address that the host has: {}",
            Vec::from_iter(own.map(ToString::to_string)).join(", ")
        );
        add(None, format!("no NIC has {address}"), &fix);
    }
    let uninstall = format!("run {} there, which deletes that node's data", hosts::UNINSTALLER);
    match (standing, &facts.mark, facts.traces.first()) {
        (Standing::Removed, ..) => add(
            None,
            "it still runs the node that was removed while it did not answer".into(),
            &uninstall,
        ),
        (Standing::Stranger, Some(mark), _) => {
            add(
                None,
                format!("it is another node already: {mark}"),
                &format!("take it out of its cluster with `apply`, or {uninstall}"),
            );
        }
        (Standing::Stranger, _, Some(trace)) => {
            add(
                None,
                format!("another cluster is there, as {trace} shows"),
                "uninstall that, or take a K3s or RKE2 cluster over with --adopt",
            );
        }
        _ => {}
    }
}

fn machine(
    subject: &Subject,
    system: &System,
    add: &mut impl FnMut(Option<HostCheck>, String, &str),
) {
    let Subject { node, software, needs, facts: Facts { disk, .. }, .. } = subject;
    let ((id, version), (cpus, memory)) =
        (&system.os, hosts::least_size(software.distribution, node.role));
    if system.architecture != "x86_64" || !system.has_systemd {
        add(None, "it is no x86-64 machine with systemd".into(), "use one that is");
    }
    if !needs.accepts(id, version) {
        add(
            Some(HostCheck::Os),
            format!("it runs {id} {version}, and its profile is for {}", needs.os),
            "name a profile of the host's OS",
        );
    }
    if system.cpus < cpus {
        add(
            Some(HostCheck::Cpus),
            format!("it has {} CPU", system.cpus),
            &format!("give it {cpus}"),
        );
    }
    // The firmware and the kernel keep some for themselves.
    if system.memory / 1024 < memory.as_mib() * 85 / 100 {
        add(
            Some(HostCheck::Memory),
            format!("it has {} MiB of memory", system.memory / 1024),
            &format!("give it {memory}"),
        );
    }
    if disk.free_mib < LEAST_DISK.as_mib() {
        let cause = format!("{} has {} MiB free", disk.folder, disk.free_mib);
        add(Some(HostCheck::Disk), cause, &format!("free {LEAST_DISK}"));
    }
    if let Some(disk) = node.data_disk.as_ref().filter(|_| !system.has_mount) {
        add(
            Some(HostCheck::Disk),
            format!("no disk is mounted on {}", disk.mount),
            "mount the data disk yourself: a host's disks are never formatted",
        );
    }
    if system.swap > 0 {
        add(
            Some(HostCheck::Swap),
            "swap is on".into(),
            "run `swapoff -a`, and take it out of /etc/fstab",
        );
    }
    let lacking = Vec::from_iter(
        ["cpu", "memory", "pids"].into_iter().filter(|it| !system.controllers.contains(*it)),
    );
    if system.has_cgroups1 && software.kubernetes.minor >= Minor::new(1, 35) {
        add(
            Some(HostCheck::Cgroups),
            "it has cgroup v1, on which this kubelet does not start".into(),
            "boot it with systemd.unified_cgroup_hierarchy=1",
        );
    } else if !system.has_cgroups1 && !lacking.is_empty() {
        add(
            Some(HostCheck::Cgroups),
            format!("its cgroups lack {}", lacking.join(", ")),
            "boot it without cgroup_disable, or with cgroup_enable=memory",
        );
    }
    for module in &system.missing_modules {
        add(
            Some(HostCheck::Modules),
            format!("its kernel lacks {module}"),
            "install the running kernel's modules; Rocky 10 has it in kernel-modules-extra",
        );
    }
}

fn mounts(
    subject: &Subject,
    system: &System,
    add: &mut impl FnMut(Option<HostCheck>, String, &str),
) {
    for target in &system.noexec {
        let cause =
            format!("{target} is mounted with noexec, and Kubernetes runs programs from there");
        add(
            Some(HostCheck::Mounts),
            cause,
            "take that option out of /etc/fstab, and mount it again",
        );
    }
    for target in &system.read_only {
        add(Some(HostCheck::Mounts), format!("{target} is read-only"), "mount it with rw");
    }
    if system.mounts_usr_local_late && hosts::traces(subject.software.distribution).has_local_units
    {
        let cause = "/usr/local is mounted too late for systemd to find the units there".to_owned();
        add(
            Some(HostCheck::Mounts),
            cause,
            "add x-initrd.mount to its options in /etc/fstab, and rebuild the initramfs",
        );
    }
}

fn packages(
    subject: &Subject,
    system: &System,
    provider: &SshProvider,
    add: &mut impl FnMut(Option<HostCheck>, String, &str),
) {
    for at in &system.lacking {
        let Some(need) = subject.needs.all.get(*at) else { continue };
        let check = Some(if need.is_gpu { HostCheck::Gpu } else { HostCheck::Packages });
        if system.unavailable.contains(at) {
            let cause = format!("it lacks {}, which none of its repositories has", need.name);
            add(check, cause, "add NVIDIA's repository there, and update the package lists");
        } else if !provider.install_packages {
            let fix = format!(
                "install {} there, or set `install_packages = true`",
                need.packages.join(" ")
            );
            add(check, format!("it lacks {}", need.name), &fix);
        }
    }
}

/// For a host that is to get a bundle of this many bytes, in an install or an upgrade.
pub(crate) fn room_for_bundle(node: &Name, facts: &Facts, bundle_size: u64) -> Option<Problem> {
    let (Disk { folder, free_mib }, needed) = (&facts.disk, (bundle_size >> 20) * BUNDLE_GROWTH);
    (*free_mib < needed).then(|| Problem {
        check: Some(HostCheck::Disk),
        ..Problem::new(
            node,
            format!("{folder} has {free_mib} MiB free"),
            format!("free {needed} MiB"),
        )
    })
}

fn network(
    subject: &Subject,
    system: &System,
    add: &mut impl FnMut(Option<HostCheck>, String, &str),
) {
    let mut ports = hosts::ports(subject.software.distribution, subject.node.role);
    ports.retain(|it| {
        system.ports.contains(it)
            && subject.facts.traces.is_empty()
            && subject.standing == Standing::Stranger
    });
    for port in ports {
        add(
            Some(HostCheck::Ports),
            format!("port {port} is taken"),
            "stop what `ss -ltnp` shows on it",
        );
    }
    if !system.has_route {
        add(
            Some(HostCheck::Route),
            "it has no default route, which Kubernetes needs".into(),
            "add one, even if it leads nowhere",
        );
    }
    for firewall in &system.firewalls {
        let fix = "turn it off; or open the ports that `plan` lists and the pods' and Services' ranges, and skip this check";
        add(Some(HostCheck::Firewall), format!("{firewall} is on"), fix);
    }
    if system.manages_all_links {
        let fix = "put `[keyfile]` and `unmanaged-devices=interface-name:cali*;interface-name:cilium*;interface-name:cni0;\
                   interface-name:flannel*;interface-name:vxlan*` in /etc/NetworkManager/conf.d/90-kubernetes.conf, and reload it";
        add(
            Some(HostCheck::NetworkManager),
            "NetworkManager would take the pods' links over".into(),
            fix,
        );
    }
}

/// What no host shows by itself.
fn together(plan: &Plan, subjects: &[Subject]) -> Vec<Problem> {
    let mut clocks = Vec::from_iter(subjects.iter().map(|it| it.facts.clock));
    clocks.sort_by_key(|it| it.abs());
    let usual = clocks.get(clocks.len().saturating_sub(1) / 2).copied().unwrap_or_default();
    let (mut problems, mut seen, mut vip_nic) = (Vec::new(), BTreeMap::new(), None);
    for Subject { node, facts, .. } in subjects {
        let mut add = |check, cause, fix: &str| {
            problems.push(Problem { check, ..Problem::new(&node.name, cause, fix) })
        };
        for (check, value, fix) in [
            (HostCheck::Hostname, &facts.hostname, "give it another with `hostnamectl`"),
            (
                HostCheck::MachineId,
                &facts.machine_id,
                "it is a clone: delete /etc/machine-id, run `systemd-machine-id-setup`, and reboot",
            ),
        ] {
            let first = *seen.entry((check, value)).or_insert(&node.name);
            if *first != node.name {
                add(Some(check), format!("it has the same {check} as {first}: {value}"), fix);
            }
        }
        if (facts.clock - usual).abs() > SKEW {
            add(
                Some(HostCheck::Clock),
                format!("its clock is {:+} s from the other hosts'", facts.clock - usual),
                "turn NTP on",
            );
        } else if facts.clock.abs() > LAG {
            add(
                Some(HostCheck::Clock),
                format!("its clock is {:+} s from this machine's", facts.clock),
                "turn NTP on",
            );
        }
        let network = plan
            .kube_vip_network()
            .filter(|_| plan.kube_vip && node.role == nodekiln_profiles::Role::Server);
        if let Some(nic) = network.and_then(|it| facts.addresses.get(&node.nic(&it.name)?.address))
            && let first = *vip_nic.get_or_insert(nic)
            && first != nic
        {
            add(
                None,
                format!(
                    "kube-vip takes one NIC's name, and this is {nic} where another server's is {first}"
                ),
                "use an outside balancer",
            );
        }
    }
    problems
}
