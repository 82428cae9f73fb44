//! The flags, feature gates and admission plugins that a cluster's components run with.

use std::{
    collections::{BTreeMap, BTreeSet, btree_map::Entry},
    path::Path,
};

use anyhow::{Result, anyhow, ensure};
use kube::core::ObjectMeta;
use serde::Deserialize;

use super::{
    full_name,
    server::{Detail, Server},
    skew::Node,
};
use crate::{
    Check, Hazard, Minor, Report,
    components::{Binary, Component, Refusals, Setting},
    yaml,
};

/// Where K3s and RKE2, which pass settings through to their components, record their arguments.
const NODE_ARGUMENTS: [&str; 2] = ["k3s.io/node-args", "rke2.io/node-args"];

/// For each component's settings, the places they are made in.
#[derive(Default)]
pub(super) struct Settings(BTreeMap<Component, BTreeMap<Setting, BTreeSet<String>>>);

#[derive(Deserialize)]
struct Pod {
    metadata: ObjectMeta,
    spec: PodSpec,
}

#[derive(Deserialize)]
struct PodSpec {
    containers: Vec<Container>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Container {
    command: Vec<String>,
    args: Vec<String>,
}

#[derive(Deserialize)]
struct ConfigMap {
    #[serde(default)]
    data: BTreeMap<String, String>,
}

impl Settings {
    pub(super) async fn read(server: Server<'_>, nodes: &[Node], report: &mut Report) -> Self {
        let mut settings = Self::default();
        nodes.iter().for_each(|node| settings.add_node(&node.metadata));

        let query = [("labelSelector", "tier=control-plane")];
        let path = "/api/v1/namespaces/kube-system/pods";
        let listed =
            server.for_each(path, &query, Detail::Whole, |pod| settings.add_pod(&pod)).await;
        report.attempt("the control plane's flags", listed);

        let query = [("fieldSelector", "metadata.name=kubelet-config")];
        let path = "/api/v1/namespaces/kube-system/configmaps";
        let added =
            server.list(path, &query, Detail::Whole).await.and_then(|found: Vec<ConfigMap>| {
                let mut configs = found.iter().filter_map(|it| it.data.get("kubelet"));
                configs.try_for_each(|config| settings.add_kubelet_config(config))
            });
        report.attempt("the kubelets' feature gates", added);
        settings
    }

    fn add_pod(&mut self, pod: &Pod) {
        for Container { command, args } in &pod.spec.containers {
            let mut words = command.iter().chain(args).map(String::as_str);
            let program = |word: &str| Component::named(word.rsplit('/').next()?);
            if let Some(component) = words.by_ref().find_map(program) {
                let place = format!("Pod {}", full_name(&pod.metadata));
                self.add(component, Setting::in_arguments(words), &place);
            }
        }
    }

    fn add_node(&mut self, node: &ObjectMeta) {
        let annotations =
            NODE_ARGUMENTS.iter().filter_map(|key| node.annotations.as_ref()?.get(*key));
        for words in annotations.filter_map(|json| serde_json::from_str::<Vec<String>>(json).ok()) {
            for (index, word) in words.iter().enumerate() {
                let next = words.get(index + 1).map_or("", String::as_str);
                let (option, value) = word.split_once('=').unwrap_or((word, next));
                let name = option.strip_prefix("--").and_then(|it| it.strip_suffix("-arg"));
                if let Some(component) = name.and_then(Component::named) {
                    let flag = format!("--{}", value.trim_start_matches('-'));
                    let place = format!("Node {}", full_name(node));
                    self.add(component, Setting::in_arguments([&*flag].into_iter()), &place);
                }
            }
        }
    }

    fn add_kubelet_config(&mut self, config: &str) -> Result<()> {
        for document in yaml::documents(config) {
            let roots = document.parse(|_| true).map_err(|error| anyhow!(error.message))?;
            let gates = roots.iter().filter_map(|root| root.get("featureGates"));
            let gates = gates.flat_map(yaml::Node::entries);
            let gates =
                gates.filter_map(|(name, value)| Setting::gate(name.as_str()?, value.as_str()?));
            self.add(Component::Kubelet, gates.collect(), "ConfigMap kube-system/kubelet-config");
        }
        Ok(())
    }

    fn add(&mut self, component: Component, settings: Vec<Setting>, place: &str) {
        for setting in settings {
            let places = self.0.entry(component).or_default().entry(setting).or_default();
            places.insert(place.to_owned());
        }
    }

    /// Asks the target's binaries if there are any, and else the built-in record of their answers.
    pub(super) fn check(&self, binaries: Option<&Path>, report: &mut Report) -> Result<()> {
        let target = report.target;
        let record = Refusals::builtin()?;
        if self.0.is_empty() {
            let note = "the cluster does not show its components' flags, so none was checked";
            report.notes.push(note.to_owned());
        } else if binaries.is_none() && !record.has_asked(target) {
            report.notes.push(format!(
                "warning: flags and feature gates were checked against releases before {target} \
                 only; give its own binaries with --target-binaries"
            ));
        }
        for (&component, settings) in &self.0 {
            let asked = binaries.map(|folder| ask(folder, component, target, settings.keys()));
            let asked =
                asked.and_then(|it| report.attempt(&format!("the settings of {component}"), it));
            for (setting, places) in settings {
                let is_refused = match &asked {
                    Some(refused) => refused.contains(&setting),
                    None => record.refuses(component, setting, target),
                };
                if is_refused {
                    report
                        .hazards
                        .extend(places.iter().map(|it| hazard(component, setting, it, target)));
                }
            }
        }
        Ok(())
    }
}

/// The settings that the target's binaries refuse.
fn ask<'a>(
    folder: &Path,
    component: Component,
    target: Minor,
    settings: impl Iterator<Item = &'a Setting>,
) -> Result<Vec<&'a Setting>> {
    let mut binaries = BTreeMap::new();
    let mut refused = Vec::new();
    for setting in settings {
        let witness = setting.witness(component);
        let binary = match binaries.entry(witness) {
            Entry::Occupied(open) => open.into_mut(),
            Entry::Vacant(free) => free.insert(Binary::open(folder, witness)?),
        };
        ensure!(
            binary.release == target,
            "the given {witness} is {}, not {target}",
            binary.release
        );
        if binary.refuses(setting)? {
            refused.push(setting);
        }
    }
    Ok(refused)
}

fn hazard(component: Component, setting: &Setting, place: &str, target: Minor) -> Hazard {
    let (check, what) = match setting {
        Setting::Flag(name) => (Check::ComponentFlag, format!("the flag --{name}")),
        Setting::AdmissionPlugin(name) => {
            (Check::ComponentFlag, format!("the admission plugin {name}"))
        }
        Setting::Gate(name, value) => {
            (Check::FeatureGate, format!("the feature gate {name}={value}"))
        }
    };
    let message = format!("{component} {target} will not start with {what}; take it out");
    Hazard { check, subject: place.to_owned(), message, blocks: true }
}
