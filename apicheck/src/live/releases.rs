//! The Helm releases stored in a cluster.

use anyhow::Context;
use kube::core::ObjectMeta;
use serde::Deserialize;

use super::server::{Detail, Server};
use crate::{
    Report,
    finding::Judge,
    helm::{Driver, Releases},
};

/// Leaves the history on the server: it is large, and no upgrade builds on it.
const CURRENT: (&str, &str) = ("labelSelector", "owner=helm,status notin (superseded,uninstalled)");

#[derive(Deserialize)]
struct Stored {
    metadata: ObjectMeta,
    data: Option<Data>,
}

#[derive(Deserialize)]
struct Data {
    release: Option<String>,
}

pub(super) async fn check(server: Server<'_>, judge: Judge<'_>, report: &mut Report) {
    let mut releases = Releases::default();
    for (kind, path, driver) in [
        ("Secret", "/api/v1/secrets", Driver::Secret),
        ("ConfigMap", "/api/v1/configmaps", Driver::ConfigMap),
    ] {
        let each = |Stored { metadata, data }| {
            let payload = data.and_then(|data| data.release).context("it has no payload");
            let added = payload.and_then(|payload| releases.add(&payload, driver, None, judge));
            report.attempt(
                &format!("the Helm release in {kind} {}", super::full_name(&metadata)),
                added,
            );
        };
        let listed = server.for_each(path, &[CURRENT], Detail::Large, each).await;
        report.attempt(&format!("Helm releases stored in {kind}s"), listed);
    }
    releases.report(report);
}
