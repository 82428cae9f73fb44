//! What servers apply when they start: the CNI's settings, kube-vip, the GPUs' and the add-ons.

use anyhow::{Context, Result};
use nodekiln_profiles::{Cni, OciReference};
use serde_json::{Value, json};

use super::{Rancher, cni, helm};
use crate::{
    API_PORT, Contents, Plan, Secret,
    distribution::gpu_manifest,
    payload::{Payloads, WriteFile},
    text::{yaml, yaml_documents},
};

/// Used where the profile bakes no kube-vip image.
pub(super) const KUBE_VIP_IMAGE: &str = "ghcr.io/kube-vip/kube-vip:v0.8.9";

/// Every server has them all, since servers do not share this folder.
pub(super) fn files(rancher: Rancher, payloads: &Payloads) -> Result<Vec<WriteFile>> {
    all(rancher, payloads, true)
}

/// For machines whose NICs others name. kube-vip and the CNI then take the default route's.
pub(super) fn for_any_nic(rancher: Rancher, payloads: &Payloads) -> Result<Vec<WriteFile>> {
    all(rancher, payloads, false)
}

/// The manifests that follow from the cluster file, add-ons apart, each with its name.
pub(super) fn own(
    rancher: Rancher,
    plan: &Plan,
    contents: &Contents,
    names_nics: bool,
) -> Result<Vec<(String, String)>> {
    let mut manifests = Vec::new();
    if let Some(values) = rke2_cni_values(plan, names_nics)?.filter(|_| rancher == Rancher::Rke2) {
        // A config without a policy gets `reinstall`, which overrules the chart's own.
        let policy = helm::controller(rancher, contents).failure_policy;
        let config = json!({
            "apiVersion": "helm.cattle.io/v1",
            "kind": "HelmChartConfig",
            "metadata": {"name": format!("rke2-{}", plan.cni), "namespace": "kube-system"},
            "spec": {"failurePolicy": policy, "valuesContent": yaml(&values)?},
        });
        manifests.push(("cni".to_owned(), yaml(&config)?));
    }
    if plan.kube_vip {
        manifests.push(("kube-vip".to_owned(), kube_vip(plan, contents, names_nics)?));
    }
    // K3s and RKE2 bring NVIDIA's RuntimeClass.
    manifests.extend(gpu_manifest::manifest(plan, true)?.map(|text| ("gpu".to_owned(), text)));
    Ok(manifests)
}

/// `None` if RKE2's chart for the CNI is left as it is.
pub(super) fn rke2_cni_values(plan: &Plan, names_nics: bool) -> Result<Option<Value>> {
    let is_told = names_nics || !matches!(plan.cni, Cni::Canal | Cni::Flannel);
    let ours = cni::rke2_values(plan).filter(|_| is_told).unwrap_or_default();
    let values = cni::with_stated_values(plan, ours);
    (!values.is_empty()).then(|| plan.addon_context().values(&values)).transpose()
}

fn all(rancher: Rancher, payloads: &Payloads, names_nics: bool) -> Result<Vec<WriteFile>> {
    let mut manifests = own(rancher, payloads.plan, payloads.contents, names_nics)?;
    let context = payloads.plan.addon_context();
    let controller = helm::controller(rancher, payloads.contents);
    for addon in payloads.addons {
        manifests.push((format!("addon-{}", addon.name), addon.manifest(&context, controller)?));
    }
    // The prefix keeps clear of the packaged manifests' names. An add-on may hold a Secret.
    let file = |(name, text)| {
        WriteFile::private(
            rancher.data_path(&format!("server/manifests/nodekiln-{name}.yaml")),
            &Secret::new(text),
        )
    };
    Ok(manifests.into_iter().map(file).collect())
}

pub(super) fn baked_kube_vip(contents: &Contents) -> Option<&OciReference> {
    contents.image_called("kube-vip")
}

fn kube_vip(plan: &Plan, contents: &Contents, names_nic: bool) -> Result<String> {
    let network = plan.kube_vip_network().context("the servers cannot hold the API address")?;
    let image = baked_kube_vip(contents).map_or(KUBE_VIP_IMAGE.to_owned(), ToString::to_string);
    let settings = [
        ("address", plan.addon_context().api_host),
        ("port", API_PORT.to_string()),
        (
            "vip_interface",
            if names_nic { plan.interface(plan.first_server(), network) } else { String::new() },
        ),
        ("vip_arp", "true".into()),
        // v0.8 needs this, and would append a `vip_subnet` to the address. Later versions need neither.
        ("vip_cidr", network.cidr.max_prefix_len().to_string()),
        ("vip_leaderelection", "true".into()),
        // Before v1.1.0 a renewal has 3 s by default, and etcd takes 5 s to elect a leader.
        ("vip_leaseduration", "15".into()),
        ("vip_renewdeadline", "10".into()),
        ("vip_retryperiod", "2".into()),
        ("cp_enable", "true".into()),
        ("cp_namespace", "kube-system".into()),
        // It asks its own server, since the API's Service works only once kube-proxy or Cilium does.
        ("KUBERNETES_SERVICE_HOST", "127.0.0.1".into()),
        ("KUBERNETES_SERVICE_PORT", API_PORT.to_string()),
    ];
    let env = settings.map(|(name, value)| json!({"name": name, "value": value}));
    let (rbac, labels) =
        ("rbac.authorization.k8s.io", json!({"app.kubernetes.io/name": "kube-vip"}));
    let object = |api_version: &str, kind: &str, mut rest: Value| {
        rest["apiVersion"] = json!(api_version);
        rest["kind"] = json!(kind);
        rest["metadata"] = json!({"name": "kube-vip", "namespace": "kube-system"});
        rest
    };
    let pod = json!({
        "serviceAccountName": "kube-vip",
        "priorityClassName": "system-node-critical",
        "hostNetwork": true,
        "nodeSelector": {"node-role.kubernetes.io/control-plane": "true"},
        "tolerations": [{"operator": "Exists"}],
        "containers": [{
            "name": "kube-vip",
            "image": image,
            "args": ["manager"],
            "env": env,
            "securityContext": {"capabilities": {"add": ["NET_ADMIN", "NET_RAW"]}},
        }],
    });
    let leases = json!({"apiGroups": ["coordination.k8s.io"], "resources": ["leases"], "verbs": ["create", "get", "list", "update", "watch"]});
    let binding = json!({
        "roleRef": {"apiGroup": rbac, "kind": "Role", "name": "kube-vip"},
        "subjects": [{"kind": "ServiceAccount", "name": "kube-vip", "namespace": "kube-system"}],
    });
    let set = json!({"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}});
    yaml_documents(&[
        object("v1", "ServiceAccount", json!({})),
        object(&format!("{rbac}/v1"), "Role", json!({"rules": [leases]})),
        object(&format!("{rbac}/v1"), "RoleBinding", binding),
        object("apps/v1", "DaemonSet", json!({"spec": set})),
    ])
}
