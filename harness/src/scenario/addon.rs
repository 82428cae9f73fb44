//! The life of a chart add-on, whose changes reach the cluster as those of `apply` do.

use std::{io::Write, time::Duration};

use anyhow::{Result, bail, ensure};
use flate2::{Compression, write::GzEncoder};
use k8s_openapi::api::core::v1::{ConfigMap, Pod};
use kube::{
    Api, Client, ResourceExt,
    api::{ListParams, Patch, PatchParams},
};
use nodekiln_bootstrap::addons::{Addon, Content, Release};
use nodekiln_cluster::{
    Machines,
    api::{PodExt, SYSTEM_NAMESPACE},
};
use nodekiln_profiles::{Name, addon::AddonSpec};
use serde_json::json;

use super::pods::DEADLINE;
use crate::LocalCluster;

/// The add-on's, its namespace's and its ConfigMap's.
const NAME: &str = "nodekiln-addon";
/// Set on the installed ConfigMap, and so lost if the release is ever uninstalled.
const MARK: &str = "nodekiln.test/first-install";

/// RKE2 would overrule `global.clusterDomain` if it rewrote the chart's file.
const TEMPLATE: &str = r#"apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}
data:
  {{ .Values.key | quote }}: {{ .Values.global.clusterDomain | quote }}
"#;
const OWN_DOMAIN: &str = "own.test";

pub(super) async fn install(cluster: &mut LocalCluster) -> Result<String> {
    let client = cluster.api().await?;
    change(cluster, "installed").await?;
    let mark = Patch::Merge(json!({"metadata": {"annotations": {MARK: "true"}}}));
    config_maps(&client).patch(NAME, &PatchParams::default(), &mark).await?;
    Ok("it has its own values".to_owned())
}

pub(super) async fn upgrade(cluster: &mut LocalCluster) -> Result<String> {
    change(cluster, "upgraded").await?;
    check_never_uninstalled(&cluster.api().await?).await?;
    Ok("it has its new values".to_owned())
}

/// The API server refuses the new ConfigMap, so Helm marks the release as failed. The controller's
/// next try would by default uninstall it.
pub(super) async fn fail_upgrade(cluster: &mut LocalCluster) -> Result<String> {
    let (client, limit) = (cluster.api().await?, cluster.site().on_host(DEADLINE));
    let earlier = Vec::from_iter(job_pods(&client).await?.iter().map(Pod::uid));
    let addons = with_addon(cluster, Some("not a valid key"))?;
    let second_try = async {
        let has_ended_twice =
            |pod: &Pod| pod.restarts() >= 2 || pod.restarts() == 1 && pod.phase() == "Succeeded";
        while !job_pods(&client)
            .await?
            .iter()
            .any(|pod| !earlier.contains(&pod.uid()) && has_ended_twice(pod))
        {
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
        anyhow::Ok(())
    };
    // The change itself would wait for a healthy cluster until its deadline.
    tokio::select! {
        result = tokio::time::timeout(limit, second_try) => match result {
            Ok(result) => result?,
            Err(_) => bail!("the Job did not try the upgrade twice"),
        },
        Err(error) = cluster.set_addons(addons) => return Err(error),
    }
    check_never_uninstalled(&client).await?;
    let Err(report) = cluster.look_at_health().await else {
        bail!("the cluster passes for healthy")
    };
    Ok(format!("the release is kept, and the health check says: {report:#}"))
}

pub(super) async fn remove(cluster: &mut LocalCluster) -> Result<String> {
    let addons = with_addon(cluster, None)?;
    cluster.set_addons(addons).await?;
    let is_gone = async || {
        ensure!(
            config_maps(&cluster.api().await?).get_opt(NAME).await?.is_none(),
            "it is still there"
        );
        Ok("its objects are gone".to_owned())
    };
    cluster.until("the add-on to be uninstalled", DEADLINE, is_gone).await
}

/// The change must have arrived by the time that it is reported as done.
async fn change(cluster: &mut LocalCluster, key: &str) -> Result<()> {
    let addons = with_addon(cluster, Some(key))?;
    cluster.set_addons(addons).await?;
    let data = config_maps(&cluster.api().await?).get(NAME).await?.data.unwrap_or_default();
    ensure!(
        data.get(key).is_some_and(|domain| domain == OWN_DOMAIN),
        "the chart's ConfigMap holds {data:?}"
    );
    Ok(())
}

async fn check_never_uninstalled(client: &Client) -> Result<()> {
    let found = config_maps(client).get_opt(NAME).await?;
    ensure!(
        found.is_some_and(|object| object.annotations().contains_key(MARK)),
        "the release was uninstalled"
    );
    Ok(())
}

/// The cluster's own add-ons, and ours if its ConfigMap has a `key`.
fn with_addon(cluster: &LocalCluster, key: Option<&str>) -> Result<Vec<Addon>> {
    let mut addons = cluster.record().keys.addons.clone();
    addons.retain(|addon| addon.name.as_str() != NAME);
    if let Some(key) = key {
        let mut spec = AddonSpec::default();
        spec.namespace = Some(Name::known(NAME));
        spec.values = toml::toml! { key = key  global.clusterDomain = OWN_DOMAIN };
        let content = Content::Chart(Release::new(&chart()?, &spec)?);
        addons.push(Addon { name: Name::known(NAME), images: [].into(), content });
    }
    Ok(addons)
}

fn chart() -> Result<Vec<u8>> {
    let description = json!({"apiVersion": "v2", "name": NAME, "version": "1.0.0"}).to_string();
    let mut archive = tar::Builder::new(Vec::new());
    for (path, text) in [("Chart.yaml", description.as_str()), ("templates/data.yaml", TEMPLATE)] {
        let mut header = tar::Header::new_ustar();
        header.set_size(text.len().try_into()?);
        header.set_mode(0o644);
        archive.append_data(&mut header, format!("{NAME}/{path}"), text.as_bytes())?;
    }
    let mut packed = GzEncoder::new(Vec::new(), Compression::fast());
    packed.write_all(&archive.into_inner()?)?;
    Ok(packed.finish()?)
}

async fn job_pods(client: &Client) -> Result<Vec<Pod>> {
    let own = ListParams::default().labels(&format!("job-name=helm-install-{NAME}"));
    Ok(Api::<Pod>::namespaced(client.clone(), SYSTEM_NAMESPACE).list(&own).await?.items)
}

fn config_maps(client: &Client) -> Api<ConfigMap> {
    Api::namespaced(client.clone(), NAME)
}
