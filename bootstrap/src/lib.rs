//! What each Kubernetes distribution needs, as data: image contents, node plans, cloud-init, and
//! the commands of an upgrade. Nothing here touches a file or the network.

pub mod addons;
mod backup;
pub mod cloud_init;
mod common_image;
mod distribution;
pub mod expected;
pub mod firewall;
pub mod gpu;
mod join_unit;
mod kubeadm;
pub mod lifecycle;
mod netplan;
mod pki;
mod plan;
pub mod platform;
mod rancher;
pub mod recipe;
mod secrets;
mod seed;
mod software;
#[cfg(test)]
mod testing;
pub mod text;

pub use plan::{Assignments, Network, Nic, Node, Plan};
pub use secrets::{Secret, Secrets, SshKey};
pub use seed::seed_disk;
pub use software::{Contents, Software};
