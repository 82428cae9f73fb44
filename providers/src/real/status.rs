//! What really runs, and how that has drifted from the record.

use std::{collections::BTreeMap, time::Duration};

use anyhow::Result;
use futures_util::future::join_all;
use jiff::{SignedDuration, Timestamp};
use kube::ResourceExt;
use nodekiln_bootstrap::{Node, hosts, record::Change};
use nodekiln_cluster::{Api, Machines, api};
use nodekiln_profiles::{Name, Role};
use serde::Serialize;
use x509_parser::pem::Pem;

use super::RealCluster;

const PATIENCE: Duration = Duration::from_secs(20);
const NOTICE: SignedDuration = SignedDuration::from_hours(30 * 24);

#[derive(Serialize)]
pub struct Status {
    pub name: Name,
    pub profile: String,
    /// How many operations have been finished.
    pub serial: u64,
    /// The run that is changing it now.
    pub held_by: Option<String>,
    pub nodes: Vec<NodeStatus>,
    /// What `apply` would do.
    pub unapplied: Vec<Change>,
    pub warnings: Vec<String>,
    /// What is wrong or has drifted, each with what to do about it.
    pub problems: Vec<String>,
}

#[derive(Serialize)]
pub struct NodeStatus {
    pub name: Name,
    pub role: Role,
    pub answers: bool,
    pub ready: Option<bool>,
    pub kubelet: Option<String>,
    /// When the first of its certificates does.
    pub certificates_end: Option<Timestamp>,
}

impl RealCluster<'_> {
    pub async fn status(&self) -> Result<Status> {
        self.must_exist()?;
        let (record, hosts) = (self.record(), self.hosts());
        let mut status = Status {
            name: record.plan.name.clone(),
            profile: record.profile().to_owned(),
            serial: hosts.head.borrow().serial,
            held_by: hosts.held_by().cloned(),
            nodes: Vec::new(),
            unapplied: Vec::new(),
            warnings: Vec::new(),
            problems: Vec::new(),
        };
        let (registered, ends) = tokio::join!(
            self.soon(hosts.nodes()),
            join_all(record.plan.nodes().iter().map(|node| self.soon(self.first_end(node))))
        );
        let mut registered = match registered {
            Ok(nodes) => Some(BTreeMap::from_iter(nodes.into_iter().map(|it| (it.name_any(), it)))),
            Err(error) => {
                status.problems.push(format!(
                    "the API does not answer through SSH, which must allow forwarding: {error:#}"
                ));
                None
            }
        };
        let software = record.state.software_by_pool();
        for (node, end) in record.plan.nodes().iter().zip(ends) {
            let (name, host, end) = (&node.name, hosts.host(&node.name)?, end.ok().flatten());
            let found = registered.as_mut().and_then(|it| it.remove(name.as_str()));
            let (kubelet, wanted) = (
                found.as_ref().map(|it| api::kubelet_version(it).to_owned()),
                software.of(&node.pool).kubernetes,
            );
            let mut add = |problem: String| status.problems.push(format!("{name}: {problem}"));
            match &host.facts {
                Err(cause) => add(format!("it does not answer at {}: {cause}", host.login)),
                Ok(_) if !hosts.is_on(name) => {
                    add("it is not installed: `apply` installs it".into())
                }
                Ok(facts) => facts
                    .edited
                    .iter()
                    .for_each(|it| add(format!("{it} has been edited: `apply` writes it again"))),
            }
            if let Some(kubelet) = kubelet
                .as_ref()
                .filter(|it| **it != wanted.to_string() && record.state.upgrading.is_none())
            {
                add(format!("it runs {kubelet}, and {wanted} was applied"));
            }
            if let Some((time, path)) = end.as_ref().filter(|it| it.0 < Timestamp::now() + NOTICE) {
                let list = if *time < Timestamp::now() {
                    &mut status.problems
                } else {
                    &mut status.warnings
                };
                list.push(format!(
                    "{name}: {path} ends at {time}: `rotate certificates` renews it"
                ));
            }
            let (ready, certificates_end) = (found.as_ref().map(api::is_ready), end.map(|it| it.0));
            status.nodes.push(NodeStatus {
                name: name.clone(),
                role: node.role,
                answers: host.facts.is_ok(),
                ready,
                kubelet,
                certificates_end,
            });
        }
        if let Some(strangers) = registered {
            status.problems.extend(strangers.keys().map(|it| {
                format!("{it} is a node that was never applied: add it to the file, or delete it")
            }));
            status.problems.extend(
                self.soon(self.cluster.look_at_health()).await.err().map(|it| format!("{it:#}")),
            );
        }
        if let Some(vms) = &hosts.vms {
            let strays =
                Vec::from_iter(vms.all().keys().filter(|it| !record.plan.has(it)).cloned());
            status.problems.extend(strays.iter().map(|it| {
                format!(
                    "{it} has a VM, and is no node of the cluster: add it to the file, or delete it"
                )
            }));
        }
        self.compare_with_files(&mut status).await;
        Ok(status)
    }

    async fn compare_with_files(&self, status: &mut Status) {
        let one_line = |error: anyhow::Error| format!("{error:#}").replace("\nhint: ", ": ");
        if status.held_by.is_none() {
            status.problems.extend(self.must_be_current().err().map(one_line));
            status.problems.extend(
                self.record()
                    .state
                    .unfinished()
                    .map(|it| format!("a run has stopped midway through {it}")),
            );
        }
        match self.cluster.changes(&self.blueprint).await {
            Ok(changes) => status.unapplied = changes,
            Err(error) => {
                status.warnings.push(format!("the file cannot be applied: {}", one_line(error)))
            }
        }
    }

    /// A status must come promptly even from a cluster that does not answer.
    async fn soon<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::time::timeout(self.hosts().on_host(PATIENCE), work).await?
    }

    /// One of the files holds a key too, which stays on the node.
    async fn first_end(&self, node: &Node) -> Result<Option<(Timestamp, String)>> {
        if self.hosts().host(&node.name)?.facts.is_err() {
            return Ok(None);
        }
        let script = format!(
            "for path in {}; do [ ! -f \"$path\" ] || {{ echo \"=== $path\"; sed -n '/BEGIN CERT/,/END CERT/p' \"$path\"; }}; done",
            hosts::traces(self.record().plan.distribution).certificates
        );
        Ok(first_end(&self.cluster.run(&node.name, &script).await?))
    }
}

/// `listing` has a line of `===` and a path before each file's certificates.
fn first_end(listing: &str) -> Option<(Timestamp, String)> {
    let files = listing.split("=== /").filter_map(|it| it.split_once('\n'));
    let ends = files.flat_map(|(path, text)| {
        Pem::iter_from_buffer(text.as_bytes()).map_while(Result::ok).filter_map(move |pem| {
            let end = pem.parse_x509().ok()?.validity().not_after.timestamp();
            Some((Timestamp::from_second(end).ok()?, format!("/{path}")))
        })
    });
    ends.min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_certificate_that_ends_first_is_named_even_within_a_chain() {
        let ending = |year| {
            let mut parameters = rcgen::CertificateParams::default();
            parameters.not_after = rcgen::date_time_ymd(year, 1, 2);
            parameters.self_signed(&rcgen::KeyPair::generate().unwrap()).unwrap().pem()
        };
        let listing = format!(
            "=== /a.crt\n{}=== /empty.crt\n=== /b.crt\n{}{}",
            ending(2031),
            ending(2040),
            ending(2030)
        );
        assert_eq!(
            first_end(&listing),
            Some(("2030-01-02T00:00Z".parse().unwrap(), "/b.crt".into()))
        );
        assert_eq!(first_end(""), None);
    }
}
