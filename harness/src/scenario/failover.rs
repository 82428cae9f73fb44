//! Shows that kube-vip moves the API's address when the server that holds it loses power.

use std::{
    net::SocketAddr,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use nodekiln_bootstrap::{API_PORT, operations};
use nodekiln_cluster::{Machines, Shell};

use super::pods::DEADLINE;
use crate::LocalCluster;

/// kube-vip's lease lasts 15 seconds, and etcd may first have to elect a leader.
const LONGEST_OUTAGE: Duration = Duration::from_secs(30);

/// The server gets its power back afterwards.
pub(super) async fn cut_power_of_holder(cluster: &mut LocalCluster) -> Result<String> {
    let address = cluster.plan().api_ip().context("the API has no address of its own")?;
    let find_holder = async || {
        let mut holders = Vec::new();
        for server in cluster.plan().servers() {
            let found = cluster
                .site()
                .run(&server.name, &format!("ip -o address show to {address}"))
                .await?;
            holders.extend((!found.text.trim().is_empty()).then(|| server.name.clone()));
        }
        ensure!(holders.len() == 1, "{} servers hold it", holders.len());
        Ok(holders.remove(0))
    };
    let holder =
        cluster.until(&format!("one server to hold {address}"), DEADLINE, find_holder).await?;
    let witness = cluster.plan().servers().find(|server| server.name != holder);
    let witness = &witness.context("the cluster has no second server")?.name;

    cluster.site().cut_power(&holder).await?;
    let cut = Instant::now();
    // Reading a namespace takes etcd's quorum, and the certificate must name the address.
    let ask = format!(
        "until {} --server https://{} --request-timeout 2s get namespace default; do sleep 0.2; done",
        operations::kubectl(cluster.software()),
        SocketAddr::new(address, API_PORT)
    );
    cluster
        .within(&format!("the API to answer at {address}"), DEADLINE, cluster.run(witness, &ask))
        .await?;
    let (outage, limit) = (cut.elapsed(), cluster.site().on_host(LONGEST_OUTAGE));
    let seconds = outage.as_secs();
    ensure!(
        outage <= limit,
        "the API was silent for {seconds} s, and may be for {}",
        limit.as_secs()
    );
    cluster.restore_power(&holder).await?;
    Ok(format!("without {holder}, the API answered at {address} after {seconds} s"))
}
