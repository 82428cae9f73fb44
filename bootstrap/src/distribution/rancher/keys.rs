//! The keys of `config.yaml`, as of K3s and RKE2 1.37. Both only warn of one that they don't know.

use nodekiln_profiles::Role;

use super::Rancher;

const K3S_ANY_ROLE: &str = "\
    airgap-extra-registry alsologtostderr bind-address config container-runtime-endpoint \
    data-dir debug default-runtime disable-default-registry-endpoint docker enable-pprof \
    flannel-cni-conf flannel-conf flannel-iface image-credential-provider-bin-dir \
    image-credential-provider-config image-service-endpoint kube-proxy-arg kubelet-arg \
    lb-server-port log node-external-dns node-external-ip node-internal-dns node-ip \
    node-label node-name node-taint nonroot-devices pause-image prefer-bundled-bin \
    private-registry protect-kernel-defaults resolv-conf rootless selinux server snapshotter \
    token token-file v vmodule vpn-auth vpn-auth-file with-node-id";

const K3S_AGENT_ONLY: &str = "\
    disable-apiserver-lb";

const K3S_SERVER_ONLY: &str = "\
    advertise-address advertise-port agent-token agent-token-file apiserver-bind-address \
    apiserver-port cluster-cidr cluster-dns cluster-domain cluster-init cluster-reset \
    cluster-reset-restore-path datastore-cafile datastore-certfile datastore-endpoint \
    datastore-keyfile default-local-storage-path disable disable-agent disable-apiserver \
    disable-cloud-controller disable-controller-manager disable-etcd disable-helm-controller \
    disable-kube-proxy disable-network-policy disable-scheduler egress-selector-mode \
    embedded-registry etcd-arg etcd-disable-snapshots etcd-expose-metrics etcd-s3 \
    etcd-s3-access-key etcd-s3-bucket etcd-s3-bucket-lookup-type etcd-s3-config-secret \
    etcd-s3-endpoint etcd-s3-endpoint-ca etcd-s3-folder etcd-s3-insecure etcd-s3-proxy \
    etcd-s3-region etcd-s3-retention etcd-s3-secret-key etcd-s3-session-token \
    etcd-s3-skip-ssl-verify etcd-s3-timeout etcd-snapshot-compress etcd-snapshot-dir \
    etcd-snapshot-name etcd-snapshot-reconcile-interval etcd-snapshot-retention \
    etcd-snapshot-schedule-cron flannel-backend flannel-external-ip flannel-ipv6-masq \
    helm-controller-arg helm-job-image https-listen-port kine-tls kube-apiserver-arg \
    kube-cloud-controller-arg kube-cloud-controller-manager-arg kube-controller-arg \
    kube-controller-manager-arg kube-scheduler-arg secrets-encryption \
    secrets-encryption-provider service-cidr service-node-port-range servicelb-namespace \
    supervisor-metrics supervisor-port system-default-registry tls-san tls-san-security \
    write-kubeconfig write-kubeconfig-group write-kubeconfig-mode write-kubeconfig-name";

const RKE2_ANY_ROLE: &str = "\
    airgap-extra-registry alsologtostderr audit-policy-file bind-address \
    cloud-controller-manager-extra-env cloud-controller-manager-extra-mount \
    cloud-controller-manager-image cloud-provider-config cloud-provider-name config \
    container-runtime-endpoint control-plane-probe-configuration \
    control-plane-resource-limits control-plane-resource-requests data-dir debug \
    default-runtime disable-default-registry-endpoint enable-pprof etcd-extra-env \
    etcd-extra-mount etcd-image image-credential-provider-bin-dir \
    image-credential-provider-config kube-apiserver-extra-env kube-apiserver-extra-mount \
    kube-apiserver-image kube-controller-manager-extra-env \
    kube-controller-manager-extra-mount kube-controller-manager-image kube-proxy-arg \
    kube-proxy-extra-env kube-proxy-extra-mount kube-proxy-image kube-scheduler-extra-env \
    kube-scheduler-extra-mount kube-scheduler-image kubelet-arg kubelet-path lb-server-port \
    log node-external-dns node-external-ip node-internal-dns node-ip node-label node-name \
    node-name-from-cloud-provider-metadata node-taint nonroot-devices pause-image \
    pod-security-admission-config-file private-registry profile protect-kernel-defaults \
    resolv-conf runtime-image selinux server snapshotter system-default-registry token \
    token-file v vmodule with-node-id";

const RKE2_SERVER_ONLY: &str = "\
    advertise-address agent-token agent-token-file cluster-cidr cluster-dns cluster-domain \
    cluster-reset cluster-reset-restore-path cni datastore-cafile datastore-certfile \
    datastore-endpoint datastore-keyfile disable disable-agent disable-apiserver \
    disable-cloud-controller disable-controller-manager disable-etcd disable-kube-proxy \
    disable-scheduler egress-selector-mode embedded-registry enable-servicelb etcd-arg \
    etcd-disable-snapshots etcd-expose-metrics etcd-s3 etcd-s3-access-key etcd-s3-bucket \
    etcd-s3-bucket-lookup-type etcd-s3-config-secret etcd-s3-endpoint etcd-s3-endpoint-ca \
    etcd-s3-folder etcd-s3-insecure etcd-s3-proxy etcd-s3-region etcd-s3-retention \
    etcd-s3-secret-key etcd-s3-session-token etcd-s3-skip-ssl-verify etcd-s3-timeout \
    etcd-snapshot-compress etcd-snapshot-dir etcd-snapshot-name \
    etcd-snapshot-reconcile-interval etcd-snapshot-retention etcd-snapshot-schedule-cron \
    helm-controller-arg helm-job-image ingress-controller kube-apiserver-arg \
    kube-cloud-controller-manager-arg kube-controller-manager-arg kube-scheduler-arg prime \
    secrets-encryption secrets-encryption-provider service-cidr service-node-port-range \
    servicelb-namespace supervisor-metrics tls-san tls-san-security write-kubeconfig \
    write-kubeconfig-group write-kubeconfig-mode write-kubeconfig-name";

/// A server that differs from the others in one of these cannot join.
const SAME_ON_ALL_SERVERS: &str = "\
    cluster-domain disable-cloud-controller disable-helm-controller disable-kube-proxy \
    disable-network-policy egress-selector-mode embedded-registry enable-servicelb \
    flannel-backend flannel-external-ip flannel-ipv6-masq ingress-controller \
    secrets-encryption secrets-encryption-provider supervisor-metrics";

/// Keys that follow from the cluster file, each with what sets it.
const DERIVED: [(&str, &str); 19] = [
    ("agent-token", "`agent_token`"),
    ("agent-token-file", "`agent_token`"),
    ("cluster-cidr", "`pod_cidr`"),
    ("cluster-dns", "`service_cidr`"),
    ("cluster-init", "the order of the servers"),
    ("cni", "`cni`, and for Multus by `multus = true`"),
    ("data-dir", "`data_dir`"),
    ("disable", "`disable`"),
    ("flannel-iface", "`networks.cluster`"),
    ("node-ip", "`networks.cluster`"),
    ("node-label", "a pool's `labels`"),
    ("node-name", "a pool's `nodes`"),
    ("node-taint", "a pool's `taints`"),
    ("profile", "`kubernetes.cis` in the profile"),
    ("server", "`[api]`"),
    ("service-cidr", "`service_cidr`"),
    ("tls-san", "`tls_names`"),
    ("token", "`token`"),
    ("token-file", "`token`"),
];

/// K3s's keys that move the port on which nodes join.
pub(super) const JOIN_PORTS: [&str; 2] = ["https-listen-port", "supervisor-port"];

pub(super) fn known(rancher: Rancher, role: Role) -> impl Iterator<Item = &'static str> {
    let lists = match (rancher, role) {
        (Rancher::K3s, Role::Server) => [K3S_ANY_ROLE, K3S_SERVER_ONLY],
        (Rancher::K3s, Role::Agent) => [K3S_ANY_ROLE, K3S_AGENT_ONLY],
        (Rancher::Rke2, Role::Server) => [RKE2_ANY_ROLE, RKE2_SERVER_ONLY],
        (Rancher::Rke2, Role::Agent) => [RKE2_ANY_ROLE, ""],
    };
    lists.into_iter().flat_map(str::split_whitespace)
}

pub(super) fn must_match(key: &str) -> bool {
    SAME_ON_ALL_SERVERS.split_whitespace().any(|critical| critical == key)
}

pub(super) fn set_by(key: &str) -> Option<&'static str> {
    DERIVED.iter().find(|(derived, _)| *derived == key).map(|(_, setter)| *setter)
}

/// The packaged components that `disable` is usually given. Any manifest's name works.
pub(super) fn components(rancher: Rancher) -> &'static [&'static str] {
    match rancher {
        Rancher::K3s => &[
            "coredns",
            "gateway-api-crd",
            "local-storage",
            "metrics-server",
            "runtimes",
            "servicelb",
            "traefik",
        ],
        Rancher::Rke2 => &[
            "rke2-coredns",
            "rke2-gateway-api-crd",
            "rke2-ingress-nginx",
            "rke2-metrics-server",
            "rke2-runtimeclasses",
            "rke2-security-responder",
            "rke2-snapshot-controller",
            "rke2-snapshot-controller-crd",
            "rke2-snapshot-validation-webhook",
            "rke2-traefik",
            "rke2-traefik-crd",
        ],
    }
}
