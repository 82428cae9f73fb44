//! Locks a profile, fetches what the lock pins, and bakes it into a node image.
//!
//! [`lock`] and [`open`] give a [`Locked`] profile, which [`build`] and [`bundle`] take. Only
//! locking looks anything up. Everything else fetches by digest and works in the [`Store`].

pub mod addons;
mod archive;
mod bake;
mod bolt;
mod command;
mod conda;
mod deb;
mod family;
mod fetch;
mod hold;
mod host;
mod http;
mod libraries;
mod locked;
mod mirrors;
mod oci;
mod parallel;
pub mod registry;
mod release;
mod resolve;
mod sandbox;
mod store;
#[cfg(test)]
mod testing;

pub use bake::{
    DiskFormat, Image, StageRun, Verdict, build, build_all, bundle, check_payloads, programs,
    verify,
};
pub use fetch::DroppedFile;
pub use host::{HostNeed, host_needs};
pub use locked::{LockMode, Locked, lock, open, relock_scratch};
pub use resolve::{Update, check_profile};
pub use sandbox::check_sandbox;
pub use store::Store;

/// Where the library reports. It prints nothing itself.
pub trait Progress: Send + Sync {
    /// A line worth keeping.
    fn note(&self, line: &str);
    /// What is going on now, replacing the last activity. May be called often.
    fn activity(&self, what: &str);
}

const MIB: u64 = 1 << 20;
