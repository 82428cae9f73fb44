//! Scenarios: lists of steps, run in turn on one shared cluster.

mod file;
mod gpu;
mod identity;
mod markers;
mod observe;
mod planted;
mod runner;
mod snapshot;
mod steps;
mod workload;

pub use file::{Catalogue, Scenario};
pub use runner::{Runner, largest_plan};
pub use snapshot::Snapshots;
