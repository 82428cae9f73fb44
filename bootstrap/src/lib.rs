//! What each Kubernetes distribution needs, as data: image contents, node plans, cloud-init, and
//! the commands of an upgrade. Nothing here touches a file or the network.

mod kubeadm;
pub mod recipe;
