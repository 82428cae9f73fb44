//! What a healthy K3s or RKE2 cluster runs.

use nodekiln_profiles::{Cni, Minor, Role, cluster::TaintEffect};

use super::Rancher;
use crate::{
    Node, Plan,
    expected::{Expected, ExpectedPods, Helm, RoleLabels},
};

/// From this minor on, a new RKE2 cluster gets Traefik, and an upgraded one keeps what it has.
const TRAEFIK_FROM: Minor = Minor::new(1, 36);

/// Each of RKE2's ingresses: its word in `ingress-controller`, its chart and its DaemonSet.
type Ingress = (&'static str, &'static str, &'static str);
const NGINX: Ingress = ("ingress-nginx", "rke2-ingress-nginx", "rke2-ingress-nginx-controller");
const TRAEFIK: Ingress = ("traefik", "rke2-traefik", "rke2-traefik");

const CALICO_NAMESPACES: [&str; 3] = ["tigera-operator", "calico-system", "calico-apiserver"];

pub(super) fn system(rancher: Rancher, plan: &Plan) -> Expected {
    // Each is the word that `disable` knows it by, its pods' name, and whether it is a chart.
    let packaged: &[_] = match rancher {
        Rancher::K3s => &[
            ("coredns", "coredns", false),
            ("local-storage", "local-path-provisioner", false),
            ("metrics-server", "metrics-server", false),
            ("traefik", "traefik", true),
        ],
        Rancher::Rke2 => &[
            ("rke2-coredns", "rke2-coredns-rke2-coredns", true),
            ("rke2-metrics-server", "rke2-metrics-server", true),
        ],
    };
    let mut expected = Expected::new(plan, Vec::new());
    let mut helm = Helm { charts: [].into(), needs_every_server: rancher == Rancher::Rke2 };
    if rancher == Rancher::Rke2 {
        expected.pods.extend(static_pods(plan).into_iter().chain(ingress(plan)));
    }
    for &(word, name, is_chart) in packaged.iter().filter(|(word, ..)| !is_disabled(plan, word)) {
        expected.pods.push(ExpectedPods::at_least(1, name));
        helm.charts.extend(is_chart.then(|| word.to_owned()));
    }
    // On K3s the CNI's chart is an add-on, which may be the user's own and in any namespace.
    let chart = (rancher == Rancher::Rke2).then(|| format!("rke2-{}", plan.cni));
    let is_on = chart.as_ref().is_none_or(|chart| !is_disabled(plan, chart));
    if let Some(name) = cni_pods(rancher, plan.cni).filter(|_| is_on) {
        let pods = ExpectedPods::on_each(plan.nodes(), name);
        expected.pods.push(ExpectedPods { namespace: None, ..pods });
        helm.charts.extend(chart);
    }
    if plan.cni == Cni::Calico {
        expected.namespaces.extend(CALICO_NAMESPACES.map(str::to_owned));
    }
    expected.pods.extend(plan.kube_vip.then(|| ExpectedPods::on_each(plan.servers(), "kube-vip")));
    let has_controller = !plan.servers().any(|it| is_set(plan, it, "disable-helm-controller"));
    expected.helm = has_controller.then_some(helm);
    expected.applier_prefix = Some("deploy@");
    expected.chart_prefixes = match rancher {
        Rancher::K3s => &["traefik", "gateway-api-crd"],
        Rancher::Rke2 => &["rke2-"],
    };
    expected
}

pub(super) fn role_labels(plan: &Plan, node: &Node) -> RoleLabels {
    if node.role == Role::Agent {
        return RoleLabels::default();
    }
    let has_api = !is_set(plan, node, "disable-apiserver");
    let has_etcd =
        !is_set(plan, node, "disable-etcd") && setting(plan, node, "datastore-endpoint").is_none();
    let required = [has_api.then_some("control-plane"), has_etcd.then_some("etcd")];
    RoleLabels { required: required.into_iter().flatten().collect(), optional: vec!["master"] }
}

/// What RKE2 runs as pods, and K3s within its own process.
fn static_pods(plan: &Plan) -> Vec<ExpectedPods> {
    let control_plane = ["etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler"];
    let mut pods = Vec::from(control_plane.map(|name| ExpectedPods::on_each(plan.servers(), name)));
    let has_cloud_controller = |server: &&Node| {
        !is_set(plan, server, "disable-cloud-controller")
            && setting(plan, server, "cloud-provider-name").is_none()
    };
    let servers = plan.servers().filter(has_cloud_controller);
    pods.push(ExpectedPods::on_each(servers, "cloud-controller-manager"));
    if plan.cni != Cni::Cilium && !is_set(plan, plan.first_server(), "disable-kube-proxy") {
        pods.push(ExpectedPods::on_each(plan.nodes(), "kube-proxy"));
    }
    pods
}

/// The DaemonSet's name. K3s's flannel is no pod.
fn cni_pods(rancher: Rancher, cni: Cni) -> Option<&'static str> {
    match cni {
        Cni::Calico => Some("calico-node"),
        Cni::Canal => Some("rke2-canal"),
        Cni::Cilium => Some("cilium"),
        Cni::Flannel => (rancher == Rancher::Rke2).then_some("kube-flannel-ds"),
        Cni::Bridge | Cni::None => None,
    }
}

/// RKE2's ingresses tolerate no taint, so a cluster of tainted nodes runs none.
fn ingress(plan: &Plan) -> Vec<ExpectedPods> {
    let is_open =
        |node: &Node| node.taints.iter().all(|taint| taint.effect == TaintEffect::PreferNoSchedule);
    if !plan.nodes().iter().any(is_open) {
        return Vec::new();
    }
    let is_on = |(_, chart, _): &Ingress| !is_disabled(plan, chart);
    let pods = |(.., name): Ingress| ExpectedPods::at_least(1, name);
    let minor = plan.images.cluster.kubernetes.version.minor();
    let chosen = match setting(plan, plan.first_server(), "ingress-controller") {
        Some(value) => {
            let items = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
            let lists = items.iter().filter_map(toml::Value::as_str);
            let words = Vec::from_iter(lists.flat_map(|list| list.split(',')).map(str::trim));
            [NGINX, TRAEFIK].into_iter().filter(|(word, ..)| words.contains(word)).collect()
        }
        None if minor.is_some_and(|minor| minor < TRAEFIK_FROM) => vec![NGINX],
        None if is_on(&NGINX) && is_on(&TRAEFIK) => {
            return vec![ExpectedPods { names: vec![TRAEFIK.2, NGINX.2], ..pods(TRAEFIK) }];
        }
        None => vec![TRAEFIK],
    };
    chosen.into_iter().filter(is_on).map(pods).collect()
}

fn is_disabled(plan: &Plan, component: &str) -> bool {
    plan.spec.disable.iter().any(|off| off.get_ref().trim() == component)
}

/// What the cluster file passes through to `server` for `key`. Its pool's value wins.
fn setting<'a>(plan: &'a Plan, server: &Node, key: &str) -> Option<&'a toml::Value> {
    let own = plan.spec.pools.get(&server.pool).map(|pool| &pool.get_ref().config);
    let mut entries = own.into_iter().flatten().chain(&plan.spec.config);
    entries.find(|(known, _)| known.get_ref() == key).map(|(_, value)| value)
}

fn is_set(plan: &Plan, server: &Node, key: &str) -> bool {
    setting(plan, server, key)
        .is_some_and(|value| value.as_bool() == Some(true) || value.as_str() == Some("true"))
}
