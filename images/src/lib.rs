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
mod digest;
mod export;
mod family;
mod fetch;
mod gc;
mod gpu;
mod hold;
mod host;
mod http;
mod libraries;
mod locked;
mod mirrors;
mod network;
mod notes;
mod oci;
mod parallel;
mod preference;
mod publish;
mod registry;
mod release;
mod resolve;
mod rpm;
mod sandbox;
mod store;
mod system;
#[cfg(test)]
mod testing;
mod url;

pub use bake::{
    DiskFormat, Image, StageRun, Verdict, build, build_all, bundle, check_payloads, programs,
    verify,
};
pub use export::{Exported, Imported, export, import};
pub use fetch::DroppedFile;
pub use gc::{Collection, collect_garbage};
pub use gpu::{caveat, proof::GpuProof};
pub use host::{HostNeed, PackageManager, host_needs};
pub use locked::{LockMode, Locked, lock, open, relock_scratch};
pub use mirrors::mirror_of;
pub use notes::{Notes, notes};
pub use publish::{Manifest, OtherMaker, SIGNER, Shipped, publish};
pub use resolve::{Pending, Update, check_profile};
pub use sandbox::check_sandbox;
pub use store::{Garbage, Store, Sweep};

/// Where the library reports. It prints nothing itself.
pub trait Progress: Send + Sync {
    /// A line worth keeping.
    fn note(&self, line: &str);
    /// What is going on now, replacing the last activity. May be called often.
    fn activity(&self, what: &str);
    /// An activity that has moved `done` of `total` bytes.
    fn transfer(&self, what: &str, done: u64, total: u64) {
        self.activity(&format!("{what} ({} of {} MiB)", done / MIB, total.div_ceil(MIB)));
    }
}

const MIB: u64 = 1 << 20;
