//! Locks a profile, fetches what the lock pins, and bakes it into a node image.
//!
//! [`lock`] and [`open`] give a [`Locked`] profile, which [`build`] and [`bundle`] take. Only
//! locking looks anything up. Everything else fetches by digest and works in the store.

pub mod addons;
mod bake;
mod bolt;
mod conda;
mod deb;
mod export;
mod family;
mod gpu;
mod hold;
mod libraries;
mod locked;
mod notes;
mod preference;
mod publish;
mod release;
mod resolve;
mod rpm;
mod sandbox;
mod system;
#[cfg(test)]
mod testing;

pub use bake::{
    DiskFormat, Image, StageRun, Verdict, build, build_all, bundle, check_payloads, programs,
    verify,
};
pub use export::export;
pub use gpu::{caveat, proof::GpuProof, repositories::mirror_of};
pub use locked::{LockMode, Locked, lock, open, relock_scratch};
pub use notes::{Notes, notes};
pub use publish::{Manifest, OtherMaker, SIGNER, Shipped, publish};
pub use resolve::{Pending, Update, check_profile};
pub use sandbox::{check_sandbox, host_needs};
