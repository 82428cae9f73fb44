//! A cluster's files as one thing: its spec, environment, add-ons, addresses and secrets, and the
//! images that it boots.

pub mod addons;
mod blueprint;
mod project;
mod route;
#[cfg(test)]
#[path = "../../store/src/testing.rs"]
mod testing;
pub mod workshop;

pub use blueprint::{Blueprint, NodeImage, UpgradeTarget};
pub use project::{NeedsSecrets, Project};
pub use route::builtins_after;
pub use workshop::Workshop;
