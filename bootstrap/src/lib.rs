//! What each Kubernetes distribution needs, as data: image contents, node plans, cloud-init, and
//! the commands of an upgrade. Nothing here touches a file or the network.

pub mod addons;
mod addresses;
pub mod cloud_init;
mod distribution;
mod kubeadm;
pub mod lifecycle;
mod pki;
mod plan;
pub mod recipe;
mod secrets;
mod seed;
mod software;
#[cfg(test)]
mod testing;
pub mod text;

pub use addresses::{Assignments, MacAddress};
pub use plan::{Network, Node, Plan};
pub use secrets::{ApiAccess, Secret, Secrets, SshKey};
pub use seed::seed_disk;
pub use software::Software;
