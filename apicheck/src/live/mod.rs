//! The checks on a running cluster.

mod budgets;
mod crds;
mod discovery;
mod metric;
mod objects;
mod releases;
mod server;
mod settings;
mod skew;

use std::{
    collections::HashSet,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow};
use kube::{
    config::{KubeConfigOptions, Kubeconfig, KubeconfigError},
    core::ObjectMeta,
};
use serde::Deserialize;

use self::{
    discovery::Discovery,
    server::{Detail, Server},
    settings::Settings,
};
use crate::{Evidence, Finding, Minor, Report, Table, finding::Judge};

#[derive(Debug, Clone, Default)]
pub struct GateOptions {
    /// A folder with the target's `kube-apiserver`, `kubelet` and so on, built for this host.
    /// They are asked which of the cluster's flags and feature gates they still accept.
    pub target_binaries: Option<PathBuf>,
}

struct Cluster<'a> {
    server: Server<'a>,
    release: Minor,
    discovery: Discovery,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Version {
    git_version: String,
}

/// Checks whether the cluster can move to `target`, without changing it.
///
/// Fails only if the server cannot be reached at all. Whatever else cannot be read is listed in
/// [`Report::errors`].
pub async fn gate(
    client: &kube::Client,
    table: &Table,
    target: Minor,
    options: &GateOptions,
) -> Result<Report> {
    let server = Server(client);
    let mut report = Report::new(table, target);
    let version: Version = server.json("/version").await.context("cannot reach the API server")?;
    let release = version.git_version.parse()?;

    // The metric comes before any list, so that it cannot count this scan's own calls.
    let calls = metric::read(server).await;
    let calls = report.attempt("the metric of deprecated calls", calls).unwrap_or_default();

    let crds = crds::read(server).await;
    let crds = report.attempt("CustomResourceDefinitions", crds).unwrap_or_default();
    let mut table = table.clone();
    crds.iter().for_each(|crd| crd.add_to(&mut table));
    let judge = Judge { table: &table, target };

    let wanted = |group: &str| {
        table.rows().any(|row| row.group == group && row.status(target).is_some())
            || table.rows().any(|row| row.successor.as_ref().is_some_and(|it| it.group == group))
            || calls.iter().any(|call| call.group() == group)
    };
    let discovery = Discovery::read(server, wanted, &mut report).await;
    let discovery = report.attempt("the server's list of APIs", discovery).unwrap_or_default();
    let cluster = Cluster { server, release, discovery };

    objects::check(&cluster, judge, &mut report).await;
    releases::check(server, judge, &mut report).await;
    drop_echoes_of_releases(&mut report.findings);
    report.findings.extend(crds.iter().flat_map(|crd| crd.judge(judge)));
    report.findings.extend(calls.into_iter().filter_map(|it| it.judge(&cluster.discovery, judge)));

    let nodes = server.list("/api/v1/nodes", &[], Detail::Whole).await;
    let nodes = report.attempt("the nodes' versions", nodes).unwrap_or_default();
    report.hazards.extend(skew::check(&nodes, release, target));
    let budgets = budgets::check(&cluster, &mut report).await;
    report.attempt("disruption budgets", budgets);

    let settings = Settings::read(server, &nodes, &mut report).await;
    let binaries = options.target_binaries.clone();
    let check = move || settings.check(binaries.as_deref(), &mut report).map(|()| report);
    tokio::task::spawn_blocking(check).await?
}

/// Helm's managed fields add nothing where its release already names the same object.
fn drop_echoes_of_releases(findings: &mut Vec<Finding>) {
    let key = |it: &Finding| (it.api_version.clone(), it.kind.clone(), it.name.clone());
    let in_release = |it: &&Finding| matches!(it.evidence, Evidence::HelmRelease { .. });
    let released: HashSet<_> = findings.iter().filter(in_release).map(key).collect();
    findings.retain(|finding| match &finding.evidence {
        Evidence::ManagedFields { manager, superseded: true } if manager == "helm" => {
            !released.contains(&key(finding))
        }
        _ => true,
    });
}

/// A client for a kubeconfig and context, each defaulting as it does for kubectl.
pub async fn connect(kubeconfig: Option<&Path>, context: Option<&str>) -> Result<kube::Client> {
    let options = KubeConfigOptions { context: context.map(String::from), ..Default::default() };
    let config = match kubeconfig {
        Some(path) => {
            let file = Kubeconfig::read_from(path).map_err(without_content);
            let file = file.with_context(|| path.display().to_string())?;
            kube::Config::from_custom_kubeconfig(file, &options).await.map_err(without_content)
        }
        None => match kube::Config::from_kubeconfig(&options).await {
            Err(error) if context.is_none() => kube::Config::incluster().map_err(|_| error),
            config => config,
        }
        .map_err(without_content),
    };
    Ok(config.context("cannot choose a cluster; check --kubeconfig and --context")?.try_into()?)
}

/// A parse error quotes the lines around it, and a kubeconfig's lines hold credentials.
fn without_content(error: KubeconfigError) -> anyhow::Error {
    let message = error.to_string();
    anyhow!("{}", message.lines().next().unwrap_or_default())
}

fn full_name(metadata: &ObjectMeta) -> String {
    let parts = [&metadata.namespace, &metadata.name];
    parts.into_iter().flatten().map(String::as_str).collect::<Vec<_>>().join("/")
}
