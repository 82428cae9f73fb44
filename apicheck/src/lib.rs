//! Finds deprecated and removed Kubernetes APIs in files and clusters.

mod finding;
mod live;
mod migration;
mod minor;
mod output;
mod report;
mod table;

pub use finding::{Evidence, Finding, Status};
pub use live::{GateOptions, gate};
pub use minor::{Minor, ParseMinorError};
pub use report::{Check, Hazard, Ignored, Outcome, Report, Scanned, Unchecked};
pub use table::{Gvk, Role, Row, Table};
