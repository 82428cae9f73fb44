//! Where a real cluster runs, and what is done to it there.
//!
//! A [`RealCluster`] is a cluster file's `[provider]`, as it was found just now. It keeps the record
//! in step with what the servers hold, around each operation of `nodekiln-cluster`.

mod real;
mod report;
mod ssh;

pub use real::{Options, Proposal, RealCluster, Status};
pub use report::RunLog;
pub use ssh::{Login, read_log};
