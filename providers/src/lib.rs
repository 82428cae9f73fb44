//! Where a real cluster runs, and what is done to it there.
//!
//! A [`RealCluster`] is a cluster file's `[provider]`, as it was found just now. It keeps the record
//! in step with what the servers hold, around each operation of `nodekiln-cluster`.

mod cloudstack;
mod http;
mod netbox;
mod platform;
mod proxmox;
mod real;
mod report;
mod ssh;
#[cfg(test)]
mod testing;

pub use netbox::Ipam;
pub use real::{Options, Proposal, RealCluster, Status};
pub use report::RunLog;
pub use ssh::{Login, read_log};
