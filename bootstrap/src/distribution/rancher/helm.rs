//! What a release's Helm controller can do about a chart that has failed.

use nodekiln_profiles::{KubernetesVersion, Minor, VersionRequest};

use super::Rancher;
use crate::{
    Contents,
    addons::{FailurePolicy, HelmController},
};

/// The first patch and build of each minor whose controller knows `retry` and `forceConflicts`.
/// Earlier ones refuse the whole object for that word.
const RETRIES_FROM: [(Minor, (u16, u16)); 4] = [
    (Minor::new(1, 33), (13, 2)),
    (Minor::new(1, 34), (10, 1)),
    (Minor::new(1, 35), (7, 1)),
    (Minor::new(1, 36), (3, 1)),
];

pub(super) fn controller(rancher: Rancher, contents: &Contents) -> HelmController {
    HelmController {
        failure_policy: failure_policy(contents.kubernetes.version),
        injects_cluster_config: rancher == Rancher::Rke2,
    }
}

/// A release that is not known exactly is taken to be the newest that fits.
fn failure_policy(version: VersionRequest) -> FailurePolicy {
    let reached = match version {
        VersionRequest::Exact(KubernetesVersion { minor, patch, build, .. }) => {
            (minor, (patch, build.map_or(1, |(_, number)| number)))
        }
        VersionRequest::Minor(minor) => (minor, (u16::MAX, u16::MAX)),
        VersionRequest::Channel(_) => return FailurePolicy::Retry,
    };
    match RETRIES_FROM.iter().rfind(|(minor, _)| *minor <= reached.0) {
        Some(first) if reached >= *first => FailurePolicy::Retry,
        _ => FailurePolicy::Abort,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_releases_that_know_the_word_retry() {
        for (policy, versions) in [
            (FailurePolicy::Abort, "1.33.13+rke2r1 1.34.9+k3s1 1.35.6+rke2r3 1.36.2+k3s1"),
            (FailurePolicy::Retry, "1.33.13+rke2r2 1.35.7+k3s1 1.36.3+rke2r1 1.37.0+k3s1"),
            (FailurePolicy::Retry, "1.33 1.35 1.38 stable"),
        ] {
            for version in versions.split(' ') {
                assert_eq!(failure_policy(version.parse().unwrap()), policy, "{version}");
            }
        }
    }
}
