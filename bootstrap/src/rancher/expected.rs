//! What a healthy K3s or RKE2 cluster runs.

use super::Rancher;
use crate::{Plan, expected::ExpectedPods};

pub(super) fn pods(rancher: Rancher, plan: &Plan) -> Vec<ExpectedPods> {
    let servers = plan.servers().count();
    // Each is the word that `disable` knows it by, if any, then its pods' name and count.
    let pods: &[_] = match rancher {
        Rancher::K3s => &[
            ("coredns", "coredns", 1),
            ("local-storage", "local-path-provisioner", 1),
            ("metrics-server", "metrics-server", 1),
            ("traefik", "traefik", 1),
        ],
        Rancher::Rke2 => &[
            ("", "etcd", servers),
            ("", "kube-apiserver", servers),
            ("", "kube-controller-manager", servers),
            ("", "kube-scheduler", servers),
            ("rke2-coredns", "rke2-coredns-rke2-coredns", 1),
            ("rke2-metrics-server", "rke2-metrics-server", 1),
        ],
    };
    let enabled = pods
        .iter()
        .filter(|(word, ..)| plan.spec.disable.iter().all(|off| off.get_ref().trim() != *word));
    enabled.map(|&(_, name, count)| ExpectedPods { name, count }).collect()
}
