//! The checks on a running cluster.

mod discovery;
mod metric;
mod objects;
mod server;

use std::path::PathBuf;

use anyhow::{Context, Result};
use serde::Deserialize;

use self::{discovery::Discovery, server::Server};
use crate::{Minor, Report, Table, finding::Judge};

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
    _options: &GateOptions,
) -> Result<Report> {
    let server = Server(client);
    let mut report = Report::new(table, target);
    let version: Version = server.json("/version").await.context("cannot reach the API server")?;
    let release = version.git_version.parse()?;

    // The metric comes before any list, so that it cannot count this scan's own calls.
    let calls = metric::read(server).await;
    let calls = report.attempt("the metric of deprecated calls", calls).unwrap_or_default();

    let wanted = |group: &str| {
        table.rows().any(|row| row.group == group) || calls.iter().any(|it| it.group() == group)
    };
    let discovery = Discovery::read(server, wanted, &mut report).await;
    let discovery = report.attempt("the server's list of APIs", discovery).unwrap_or_default();
    let cluster = Cluster { server, release, discovery };

    let judge = Judge { table, target };
    objects::check(&cluster, judge, &mut report).await;
    report.findings.extend(calls.into_iter().filter_map(|it| it.judge(&cluster.discovery, judge)));
    Ok(report)
}
