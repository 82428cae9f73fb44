//! Boots clusters in QEMU and runs scenarios on them.
//!
//! A [`Cluster`] is state on disk plus a supervisor process that owns its QEMUs. A
//! [`scenario::Runner`] takes one through steps, and yields a [`report::Report`].

mod api;
mod cluster;
mod fault;
pub mod host;
mod qemu;
pub mod report;
pub mod scenario;
mod ssh;
pub mod supervisor;
#[cfg(test)]
mod testing;

pub use cluster::{Change, Checkpoint, Cluster, ClusterFolder, NodeLog, Status, held_files};
pub use qemu::{Accelerator, Aid};
