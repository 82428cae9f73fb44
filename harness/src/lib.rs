//! Boots clusters in QEMU and runs scenarios on them.
//!
//! A [`LocalCluster`] is state on disk plus a supervisor process that owns its QEMUs. A
//! [`scenario::Runner`] takes one through steps, and yields a [`report::Report`].

pub mod cache_limit;
pub mod host;
mod local;
mod qemu;
pub mod report;
pub mod scenario;
mod ssh;
pub mod supervisor;
#[cfg(test)]
mod testing;

pub use local::{
    Checkpoint, ClusterFolder, LocalCluster, NodeLog, Qemu, Rehearsal, Status, held_files,
};
pub use qemu::{Accelerator, Aid};
