//! Upstream Kubernetes, set up by kubeadm.

pub(crate) mod image;
