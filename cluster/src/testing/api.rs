//! An API that is there only while etcd has its quorum.

use anyhow::{Result, ensure};
use k8s_openapi::{
    api::{
        batch::v1::{Job, JobCondition, JobStatus},
        core::v1::{
            Node, NodeCondition, NodeStatus, NodeSystemInfo, Pod, PodCondition, PodSpec, PodStatus,
        },
    },
    apimachinery::pkg::apis::meta::v1::OwnerReference,
};
use kube::{ResourceExt, api::ObjectMeta};
use nodekiln_apicheck::{Evidence, Finding, GateOptions, Report, Scanned, Status};
use nodekiln_bootstrap::expected::{Expected, SYSTEM_NAMESPACE, Spread};
use nodekiln_profiles::{Distribution, Minor, Name, Role};

use super::{Memory, World};
use crate::{Api, System};

impl Api for Memory {
    async fn ready(&self, server: Option<&Name>) -> Result<()> {
        self.ask(|world| server.map_or(Ok(()), |it| world.serve_from(it))).await
    }

    async fn version(&self, server: &Name) -> Result<String> {
        self.ask(|world| {
            world.serve_from(server).map(|()| world.parts.machines[server].version.to_string())
        })
        .await
    }

    async fn nodes(&self) -> Result<Vec<Node>> {
        self.ask(|world| Ok(world.parts.nodes.keys().map(|name| world.node(name)).collect())).await
    }

    async fn pods(&self) -> Result<Vec<Pod>> {
        let pod = |(name, (node, is_owned)): (&String, &(Name, bool))| {
            pod("default", name, node, is_owned.then_some("ReplicaSet"))
        };
        self.ask(|world| Ok(world.pods.iter().map(pod).collect())).await
    }

    /// Whatever is expected runs on each node that is up.
    async fn system(&self, expected: &Expected) -> Result<System> {
        self.ask(|world| {
            let mut system = System::default();
            for wanted in &expected.pods {
                let nodes = match &wanted.spread {
                    Spread::OnEach(nodes) => {
                        Vec::from_iter(nodes.iter().filter(|it| world.is_up(it)))
                    }
                    Spread::AtLeast(count) => {
                        world.parts.etcd.iter().cycle().take(*count).collect()
                    }
                };
                let pod = |node| pod(SYSTEM_NAMESPACE, wanted.names[0], node, None);
                system.pods.extend(nodes.into_iter().map(pod));
            }
            for chart in expected.helm.iter().flat_map(|helm| &helm.charts) {
                let complete = JobCondition {
                    type_: "Complete".into(),
                    status: "True".into(),
                    ..Default::default()
                };
                system.charts.push(metadata(SYSTEM_NAMESPACE, chart));
                system.jobs.push(Job {
                    metadata: metadata(SYSTEM_NAMESPACE, &format!("helm-install-{chart}")),
                    status: Some(JobStatus {
                        conditions: Some(vec![complete]),
                        ..Default::default()
                    }),
                    spec: None,
                });
            }
            Ok(system)
        })
        .await
    }

    async fn ask_kubelet(&self, node: &Name) -> Result<()> {
        self.ask(|world| {
            ensure!(world.is_up(node), "no route to the kubelet");
            Ok(())
        })
        .await
    }

    async fn gate(&self, target: Minor, _: &GateOptions) -> Result<Report> {
        self.ask(|world| {
            let findings = Vec::from_iter(world.has_old_api.then(|| old_api(target)));
            let (hazards, errors, ignored, notes) = Default::default();
            Ok(Report {
                target,
                findings,
                hazards,
                errors,
                ignored,
                notes,
                scanned: Scanned::default(),
                kustomizations: Vec::new(),
            })
        })
        .await
    }

    async fn set_schedulable(&self, node: &Name, schedulable: bool) -> Result<()> {
        self.tell(|world| {
            world.parts.nodes.get_mut(node).into_iter().for_each(|it| *it = !schedulable)
        })
        .await
    }

    async fn evict(&self, pod: &Pod) -> Result<Option<String>> {
        self.tell(|world| {
            let is_free =
                |(name, is_cordoned): &(&Name, &bool)| !**is_cordoned && world.is_up(name);
            let room = world.parts.nodes.iter().rfind(is_free).filter(|_| !world.is_pinned);
            let Some(room) = room.map(|it| it.0.clone()) else {
                return Some("the disruption budget web needs 2 healthy pods".to_owned());
            };
            if let Some((_, true)) = world.pods.remove(&pod.name_any()) {
                world.pods.insert(pod.name_any(), (room, true));
            }
            None
        })
        .await
    }

    async fn is_canary_noticed(&self) -> Result<bool> {
        self.tell(|world| std::mem::replace(&mut world.parts.has_canary, true)).await
    }

    async fn delete_canary(&self) -> Result<()> {
        self.tell(|world| world.parts.has_canary = false).await
    }

    /// A kubelet that still runs registers again.
    async fn delete_node(&self, node: &Name) -> Result<()> {
        self.tell(|world| {
            assert!(
                !world.parts.machines.contains_key(node),
                "{node} was forgotten while it had a machine"
            );
            // K3s and RKE2 take a server out of etcd when its Node is deleted.
            if world.parts.nodes.remove(node).is_some()
                && world.record().plan.distribution != Distribution::Kubeadm
            {
                world.parts.etcd.remove(node);
            }
        })
        .await
    }

    async fn delete_pod(&self, pod: &Pod) -> Result<()> {
        self.tell(|world| drop(world.pods.remove(&pod.name_any()))).await
    }

    async fn delete_secret(&self, name: &str) -> Result<()> {
        self.tell(|world| world.parts.secrets.remove(name)).await.map(drop)
    }
}

impl Memory {
    async fn ask<T>(&self, look: impl FnOnce(&World) -> Result<T>) -> Result<T> {
        self.read(|world| world.serve_api().and_then(|()| look(world))).await
    }

    async fn tell<T>(&self, act: impl FnOnce(&mut World) -> T) -> Result<T> {
        self.change(|world| world.serve_api().map(|()| act(world))).await
    }
}

impl World {
    pub(super) fn serve_api(&self) -> Result<()> {
        ensure!(self.has_quorum() && self.now >= self.api_back_at, "the API is away");
        Ok(())
    }

    fn serve_from(&self, server: &Name) -> Result<()> {
        ensure!(self.is_up(server) && self.parts.etcd.contains(server), "connection refused");
        Ok(())
    }

    fn node(&self, name: &Name) -> Node {
        let machine = self.parts.machines.get(name);
        let roles = ["control-plane", "etcd"]
            .into_iter()
            .filter(|_| machine.is_some_and(|it| it.role == Role::Server));
        let labels = roles.map(|role| (format!("node-role.kubernetes.io/{role}"), "true".into()));
        let status = if self.is_up(name) { "True" } else { "Unknown" };
        let kubelet_version = machine.map(|it| it.version.to_string()).unwrap_or_default();
        Node {
            metadata: ObjectMeta {
                name: Some(name.to_string()),
                labels: Some(labels.collect()),
                ..Default::default()
            },
            status: Some(NodeStatus {
                conditions: Some(vec![NodeCondition {
                    type_: "Ready".into(),
                    status: status.into(),
                    ..Default::default()
                }]),
                node_info: Some(NodeSystemInfo { kubelet_version, ..Default::default() }),
                ..Default::default()
            }),
            spec: None,
        }
    }
}

fn metadata(namespace: &str, name: &str) -> ObjectMeta {
    ObjectMeta { name: Some(name.into()), namespace: Some(namespace.into()), ..Default::default() }
}

fn pod(namespace: &str, name: &str, node: &Name, owner: Option<&str>) -> Pod {
    let owner = owner.map(|kind| OwnerReference {
        kind: kind.into(),
        controller: Some(true),
        ..Default::default()
    });
    let ready = PodCondition { type_: "Ready".into(), status: "True".into(), ..Default::default() };
    Pod {
        metadata: ObjectMeta {
            owner_references: owner.map(|it| vec![it]),
            ..metadata(namespace, name)
        },
        spec: Some(PodSpec { node_name: Some(node.to_string()), ..Default::default() }),
        status: Some(PodStatus {
            phase: Some("Running".into()),
            conditions: Some(vec![ready]),
            ..Default::default()
        }),
    }
}

fn old_api(removed_in: Minor) -> Finding {
    Finding {
        file: None,
        line: None,
        api_version: "flowcontrol.apiserver.k8s.io/v1beta3".into(),
        kind: "FlowSchema".into(),
        name: Some("old".into()),
        namespace: None,
        status: Status::Removed,
        deprecated_in: None,
        removed_in: Some(removed_in),
        planned: false,
        replacement: None,
        replacement_kind: None,
        changes: Vec::new(),
        evidence: Evidence::StoredObject,
    }
}
