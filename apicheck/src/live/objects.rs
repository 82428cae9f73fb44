//! Which API versions a cluster's objects were written with.
//!
//! A server converts each object to whatever version is asked for, so a list through an old
//! version proves nothing. The traces that writers leave in an object's metadata do.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ManagedFieldsEntry;
use kube::core::ObjectMeta;
use serde::Deserialize;

use super::{Cluster, discovery::Resource, server::Detail};
use crate::{
    Evidence, Finding, Gvk, Report, Row, Status,
    finding::{Judge, ObjectName},
};

/// Annotations in which a client keeps the manifest it last sent.
const LAST_APPLIED: [&str; 2] =
    ["kubectl.kubernetes.io/last-applied-configuration", "kapp.k14s.io/original"];

/// Field managers that are upgraded with the cluster, and then move to new versions unaided.
const CONTROL_PLANE: [&str; 11] = [
    "kube-apiserver",
    "kube-controller-manager",
    "kube-scheduler",
    "kube-proxy",
    "kubelet",
    "kubeadm",
    "k3s",
    "rke2",
    "ResourceClaimController",
    "service-cidr-controller",
    "validatingadmissionpolicy-status",
];

/// The managers under which kubectl sends a whole manifest, in the version the manifest names.
const KUBECTL_MANIFESTS: [&str; 4] =
    ["kubectl", "kubectl-client-side-apply", "kubectl-create", "kubectl-replace"];

#[derive(Deserialize)]
pub(super) struct Object {
    #[serde(default)]
    pub(super) metadata: ObjectMeta,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Applied {
    api_version: String,
    kind: String,
}

pub(super) async fn check(cluster: &Cluster<'_>, judge: Judge<'_>, report: &mut Report) {
    for resource in resources_to_list(cluster, judge) {
        let each = |Object { metadata }| {
            report.scanned.objects += 1;
            report.findings.extend(judge_object(cluster, judge, resource, &metadata));
        };
        let listed = cluster.server.for_each(&resource.path(), &[], Detail::Metadata, each).await;
        report.attempt(&format!("{} objects", resource.gvk.kind), listed);
    }
}

/// One resource for each kind that has a version the target objects to.
fn resources_to_list<'a>(cluster: &'a Cluster<'_>, judge: Judge<'_>) -> Vec<&'a Resource> {
    // A kind may have changed groups, as Ingress did. Its last group names the family.
    let mut families: BTreeMap<(&str, &str), BTreeSet<&str>> = BTreeMap::new();
    for row in judge
        .table
        .rows()
        .filter(|row| row.role != crate::Role::Configuration && row.status(judge.target).is_some())
    {
        // Events are many and expire within hours, so none outlives its API version.
        if row.kind == "Event" && !row.is_served(cluster.release) {
            continue;
        }
        let successors = judge.table.successors(row);
        let home = successors.into_iter().rfind(|next| next.kind == row.kind).unwrap_or(row);
        families.entry((&home.group, &row.kind)).or_default().extend([&*row.group, &*home.group]);
    }
    let best = |((_, kind), groups): ((&str, &str), BTreeSet<&str>)| {
        let served = cluster.discovery.resources.iter().filter(|resource| {
            resource.is_stored && resource.gvk.kind == kind && groups.contains(&*resource.gvk.group)
        });
        served.min_by_key(|Resource { gvk, .. }| {
            let row = judge.table.get(gvk);
            [cluster.release, judge.target].map(|release| row.and_then(|row| row.status(release)))
        })
    };
    families.into_iter().filter_map(best).collect()
}

/// At most one finding for each API version, with the firmest evidence there is for it.
fn judge_object(
    cluster: &Cluster<'_>,
    judge: Judge<'_>,
    resource: &Resource,
    metadata: &ObjectMeta,
) -> Vec<Finding> {
    let kind = &resource.gvk.kind;
    let entries = metadata.managed_fields.as_deref().unwrap_or_default();
    let mut traces = Vec::new();

    for api_version in last_applied(metadata, kind) {
        let superseded = is_taken_over(entries, &api_version);
        traces.push((api_version, Evidence::LastApplied { superseded }));
    }
    for entry in entries.iter().filter(|entry| !is_control_plane(manager(entry))) {
        let Some(api_version) = entry.api_version.clone() else { continue };
        let is_served = cluster.discovery.find(&Gvk::new(&api_version, kind)).is_some();
        let superseded = !is_served || is_superseded(entry, metadata, judge, kind);
        let manager = manager(entry).to_owned();
        traces.push((api_version, Evidence::ManagedFields { manager, superseded }));
    }
    let listed_as = resource.gvk.api_version();
    let is_dead_end = |row: &Row| row.successor.is_none() && row.status(judge.target).is_some();
    let is_ours = !entries.is_empty() && entries.iter().all(|it| is_control_plane(manager(it)));
    if !is_ours && judge.table.find(&listed_as, kind).is_some_and(is_dead_end) {
        traces.insert(0, (listed_as, Evidence::StoredObject));
    }

    traces.sort_by_key(|(api_version, evidence)| (api_version.clone(), evidence.is_uncertain()));
    traces.dedup_by(|later, earlier| later.0 == earlier.0);
    let name = ObjectName { name: metadata.name.clone(), namespace: metadata.namespace.clone() };
    let findings = traces.into_iter().filter_map(|(api, evidence)| judge.api(&api, kind, evidence));
    findings.map(|finding| finding.named(name.clone())).collect()
}

/// Controllers copy annotations to the objects they make, so one of another kind does not count.
fn last_applied(metadata: &ObjectMeta, kind: &str) -> Vec<String> {
    LAST_APPLIED
        .iter()
        .filter_map(|key| metadata.annotations.as_ref()?.get(*key))
        .filter_map(|json| serde_json::from_str::<Applied>(json).ok())
        .filter(|applied| applied.kind == kind)
        .map(|applied| applied.api_version)
        .collect()
}

/// Whether a server-side apply has left the writers of `api_version` no field of their own.
fn is_taken_over(entries: &[ManagedFieldsEntry], api_version: &str) -> bool {
    let applies = |entry: &ManagedFieldsEntry| {
        entry.operation.as_deref() == Some("Apply")
            && entry.subresource.is_none()
            && !is_control_plane(manager(entry))
    };
    entries.iter().all(|entry| entry.api_version.as_deref() != Some(api_version))
        && entries.iter().any(applies)
}

/// Whether the writer of `entry` has moved on, or never chose the version in the first place.
fn is_superseded(
    entry: &ManagedFieldsEntry,
    metadata: &ObjectMeta,
    judge: Judge<'_>,
    kind: &str,
) -> bool {
    let writer = manager(entry);
    let sends_manifests = |manager| KUBECTL_MANIFESTS.contains(&manager);
    // `kubectl edit`, `label` and the like use whichever version the server prefers.
    if writer.starts_with("kubectl-") && !sends_manifests(writer) {
        return true;
    }
    // An upgrade that changes only the apiVersion writes nothing, so Helm's entry stays behind.
    // The stored release is the authority, and is checked itself.
    let annotations = metadata.annotations.as_ref();
    if writer == "helm"
        && annotations.is_some_and(|it| it.contains_key("meta.helm.sh/release-name"))
    {
        return true;
    }
    let status = |entry: &ManagedFieldsEntry| -> Option<Status> {
        judge.table.find(entry.api_version.as_deref()?, kind)?.status(judge.target)
    };
    metadata.managed_fields.iter().flatten().any(|other| {
        let is_same_writer =
            manager(other) == writer || sends_manifests(writer) && sends_manifests(manager(other));
        is_same_writer && other.time >= entry.time && status(other) < status(entry)
    })
}

fn manager(entry: &ManagedFieldsEntry) -> &str {
    entry.manager.as_deref().unwrap_or("an unnamed client")
}

fn is_control_plane(manager: &str) -> bool {
    CONTROL_PLANE.contains(&manager) || manager.starts_with("api-priority-and-fairness-")
}
