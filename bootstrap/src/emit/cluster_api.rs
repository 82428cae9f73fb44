//! A cluster as the objects of Cluster API.

mod cloudstack;
mod proxmox;

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};
use base64::{Engine, prelude::BASE64_STANDARD};
use nodekiln_profiles::{
    Name, Sha256Digest, VersionRequest,
    cluster::{ByPool, Platform},
    url,
};
use serde_json::{Value, json};

use super::{Handoff, image_name};
use crate::{
    API_PORT, Node, Plan,
    distribution::{
        self,
        cluster_api::{ClusterApi, Parts, Reference},
    },
    payload::{ANCHORS, Payloads, WriteFile},
    record::ImageId,
    text::yaml_documents,
};

/// Stands for every secret in the inputs that objects are made from.
pub const SECRET_MARK: &str = "nodekiln-keeps-this-out-of-git";
const CORE: &str = "cluster.x-k8s.io";
const CLUSTER_LABEL: &str = "cluster.x-k8s.io/cluster-name";

/// What a platform's provider is told.
trait Infrastructure {
    /// What its kinds start with, and their stored version.
    fn kind(&self) -> (&'static str, &'static str);
    fn provider_id(&self) -> &'static str;
    fn cluster(&self, plan: &Plan, out: &mut Handoff) -> Value;
    fn machine(&self, plan: &Plan, node: &Node, image: &str, out: &mut Handoff) -> Value;
}

struct Writer<'a> {
    payloads: &'a Payloads<'a>,
    images: &'a ByPool<ImageId>,
    bootstrap: &'a dyn ClusterApi,
    platform: &'a dyn Infrastructure,
    objects: Vec<Value>,
    out: Handoff,
}

/// `sample` has one node of each pool, and [`SECRET_MARK`] for its secrets. `plan` gives the sizes.
pub fn objects(plan: &Plan, sample: &Payloads, images: &ByPool<ImageId>) -> Result<Handoff> {
    let bootstrap = distribution::of(plan.distribution).cluster_api();
    let bootstrap = bootstrap.context(
        "only a K3s or RKE2 cluster can be handed to Cluster API\nhint: name such a profile",
    )?;
    let platform: &dyn Infrastructure = match super::platform(plan)? {
        Platform::Proxmox(it) => it,
        Platform::CloudStack(it) => it,
    };
    let mut sizes = BTreeMap::<&Name, usize>::new();
    plan.nodes().iter().for_each(|node| *sizes.entry(&node.pool).or_default() += 1);
    let servers = Vec::from_iter(sample.plan.servers().filter(|it| sizes.contains_key(&it.pool)));
    let [server] = servers.as_slice() else {
        bail!(
            "Cluster API has one control plane, and the file {} pools of servers\nhint: join them",
            servers.len()
        );
    };

    let mut writer = Writer {
        payloads: sample,
        images,
        bootstrap,
        platform,
        objects: Vec::new(),
        out: Handoff::default(),
    };
    writer.cluster(server, sizes[&server.pool])?;
    for node in sample.plan.agents() {
        writer.deployment(node, sizes.get(&node.pool).copied().unwrap_or(0))?;
    }
    let Writer { objects, mut out, .. } = writer;
    warn_of_the_rest(plan, &mut out);
    out.add(format!("{}.yaml", plan.name), yaml_documents(&objects)?);
    Ok(out)
}

impl Writer<'_> {
    fn cluster(&mut self, server: &Node, size: usize) -> Result<()> {
        let plan = self.payloads.plan;
        let spec = self.platform.cluster(plan, &mut self.out);
        let infrastructure = self.add(self.infrastructure("Cluster", plan.name.to_string()), spec);

        let (machines, settings) = (self.machines(server), self.settings(server)?);
        let mut spec = self.bootstrap.control_plane(plan, settings, &machines);
        (spec["replicas"], spec["version"]) = (json!(size), json!(self.version(server)?));
        let (kind, name) = (format!("{}ControlPlane", self.bootstrap.kind()), self.name_of(server));
        let control_plane = self.add(
            Reference { group: "controlplane.cluster.x-k8s.io", version: "v1beta2", kind, name },
            spec,
        );

        let blocks = |first, second: Option<_>| json!({"cidrBlocks": Vec::from_iter([first].into_iter().chain(second))});
        let spec = json!({
            "clusterNetwork": {"pods": blocks(plan.pod_cidr, plan.pod_cidr6), "services": blocks(plan.service_cidr, plan.service_cidr6)},
            "controlPlaneRef": control_plane.by_group(),
            "infrastructureRef": infrastructure.by_group(),
        });
        self.add(core("Cluster", plan.name.to_string()), spec);
        // Fleet selects the cluster by these.
        if let Some(cluster) = self.objects.last_mut() {
            plan.spec
                .labels
                .iter()
                .for_each(|(key, value)| cluster["metadata"]["labels"][key] = json!(value));
        }
        self.objects.rotate_right(1);
        Ok(())
    }

    fn deployment(&mut self, node: &Node, size: usize) -> Result<()> {
        let (plan, name) = (self.payloads.plan, self.name_of(node));
        let (machines, spec) =
            (self.machines(node), json!({"template": {"spec": self.settings(node)?}}));
        let kind = format!("{}ConfigTemplate", self.bootstrap.kind());
        let reference = Reference {
            group: "bootstrap.cluster.x-k8s.io",
            version: "v1beta2",
            kind,
            name: stamped(&name, &spec),
        };
        let settings = self.add(reference, spec);
        let labels = json!({CLUSTER_LABEL: plan.name, "cluster.x-k8s.io/deployment-name": name});
        let machine = json!({
            "clusterName": plan.name,
            "version": self.version(node)?,
            "bootstrap": {"configRef": settings.by_group()},
            "infrastructureRef": machines.by_group(),
        });
        let rollout = plan.spec.max_unavailable.map(|most| json!({"strategy": {"type": "RollingUpdate", "rollingUpdate": {"maxUnavailable": most}}}));
        let spec = json!({
            "clusterName": plan.name,
            "replicas": size,
            "rollout": rollout,
            "selector": {"matchLabels": labels},
            "template": {"metadata": {"labels": labels}, "spec": machine},
        });
        self.add(core("MachineDeployment", name), spec);
        Ok(())
    }

    fn machines(&mut self, node: &Node) -> Reference {
        let image = image_name(self.images.of(&node.pool));
        let spec = json!({"template": {"spec": self.platform.machine(self.payloads.plan, node, &image, &mut self.out)}});
        self.add(self.infrastructure("MachineTemplate", stamped(&self.name_of(node), &spec)), spec)
    }

    fn settings(&mut self, node: &Node) -> Result<Value> {
        let (mut files, mut commands) = (self.bootstrap.files(self.payloads, node)?, Vec::new());
        files.extend(self.payloads.own_files(node)?);
        let trusted = self.payloads.trusted()?.concat();
        if !trusted.is_empty() {
            files.extend(ANCHORS.map(|path| WriteFile::public(path, &trusted)));
            commands.push("update-ca-trust || update-ca-certificates");
        }
        let files = files.into_iter().map(|file| self.file(node, file)).collect();
        Ok(self.bootstrap.settings(
            self.payloads.plan,
            node,
            Parts { files, commands, provider_id: self.platform.provider_id() },
        ))
    }

    fn file(
        &mut self,
        node: &Node,
        WriteFile { path, permissions, content, owner, .. }: WriteFile,
    ) -> Value {
        let mut file = json!({"path": path, "permissions": permissions, "owner": owner.map_or("root:root".into(), |it| it.to_string())});
        let has_login = |word: &str| url::without_credentials(word) != word;
        if content.contains(SECRET_MARK) || content.split_whitespace().any(has_login) {
            let name = format!("{}-files", self.name_of(node));
            let key = path
                .trim_start_matches('/')
                .replace(|c: char| !c.is_ascii_alphanumeric() && !"-._".contains(c), "_");
            self.out.warn(
                format!("{path} holds a secret, and is left out"),
                format!("put the file in the Secret `{name}`, as `{key}`"),
            );
            file["contentFrom"] = json!({"secret": {"name": name, "key": key}});
        } else if ["{{", "{%", "{#"].iter().any(|it| content.contains(it)) {
            // The providers' user-data is a Jinja template.
            (file["encoding"], file["content"]) =
                (json!("base64"), json!(BASE64_STANDARD.encode(content)));
        } else {
            file["content"] = json!(content);
        }
        file
    }

    fn version(&mut self, node: &Node) -> Result<String> {
        let ImageId { profile, version, .. } = self.images.of(&node.pool);
        let requested = self.payloads.plan.images.of(&node.pool).kubernetes.version;
        let hint = "`nodekiln lock` the profile, and emit again";
        Ok(match (version, requested, requested.minor()) {
            (Some(exact), ..) => exact.to_string(),
            (_, VersionRequest::Exact(exact), _) => exact.to_string(),
            (.., Some(minor)) => {
                let first = self.bootstrap.first_release(minor);
                self.out.warn(
                    format!("{profile} has no lock, so {first} stands in for its release"),
                    hint,
                );
                first
            }
            _ => bail!(
                "{profile} follows a channel, and has no lock to tell its release\nhint: {hint}"
            ),
        })
    }

    fn name_of(&self, node: &Node) -> String {
        format!("{}-{}", self.payloads.plan.name, node.pool)
    }

    fn infrastructure(&self, what: &str, name: String) -> Reference {
        let (prefix, version) = self.platform.kind();
        Reference {
            group: "infrastructure.cluster.x-k8s.io",
            version,
            kind: format!("{prefix}{what}"),
            name,
        }
    }

    fn add(&mut self, reference: Reference, mut spec: Value) -> Reference {
        let plan = self.payloads.plan;
        prune(&mut spec);
        self.objects.push(json!({
            "apiVersion": reference.api_version(),
            "kind": reference.kind,
            "metadata": {"name": reference.name, "namespace": namespace(plan), "labels": {CLUSTER_LABEL: plan.name}},
            "spec": spec,
        }));
        reference
    }
}

fn core(kind: &str, name: String) -> Reference {
    Reference { group: CORE, version: "v1beta2", kind: kind.to_owned(), name }
}

fn namespace(plan: &Plan) -> &str {
    plan.spec.cluster_api.namespace.as_ref().map_or("default", Name::as_str)
}

fn endpoint(host: String) -> Value {
    json!({"host": host, "port": API_PORT})
}

/// Machines are replaced when their template's name changes, and not when the template does.
fn stamped(name: &str, spec: &Value) -> String {
    let mut spec = spec.clone();
    spec.sort_all_objects();
    format!("{name}-{}", hex::encode(&Sha256Digest::of(spec.to_string()).as_bytes()[..4]))
}

/// Leaves out the keys that have no value, which then get the provider's default.
fn prune(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(prune),
        Value::Object(entries) => {
            entries.retain(|_, it| !it.is_null() && it.as_array().is_none_or(|it| !it.is_empty()));
            entries.values_mut().for_each(prune);
        }
        _ => {}
    }
}

fn warn_of_the_rest(plan: &Plan, out: &mut Handoff) {
    let (spec, networks) = (&plan.spec, plan.networks());
    let pools = || spec.pools.values().map(|it| it.get_ref());
    let stated = [
        ("bond", networks.iter().any(|it| it.bond.is_some())),
        ("data_dir", spec.data_dir.is_some() || pools().any(|it| it.data_dir.is_some())),
        ("domain", spec.domain.is_some()),
        ("netbox", spec.networks.values().any(|it| it.get_ref().netbox.is_some())),
        ("nodes", pools().any(|it| !it.nodes.is_empty())),
        ("ntp", networks.iter().any(|it| !it.ntp.is_empty())),
        ("search", networks.iter().any(|it| !it.search.is_empty())),
        ("ssh_keys", !spec.ssh_keys.is_empty()),
        ("token", spec.token.is_some() || spec.agent_token.is_some()),
        ("users", !spec.users.is_empty() || pools().any(|it| !it.users.is_empty())),
    ];
    let keys = Vec::from_iter(stated.iter().filter(|it| it.1).map(|it| it.0));
    if !keys.is_empty() {
        out.warn(
            format!("the objects have no place for `{}`", keys.join("`, `")),
            "bake what the nodes need of those into the profile",
        );
    }
    if !plan.addons().is_empty() {
        out.warn("the add-ons are not among the objects", "`emit fleet` delivers them");
    }
}
