//! Bytes by digest: downloads from mirrors and registries, the outputs of stages, and what keeps
//! each of them.

#[cfg(test)]
extern crate self as nodekiln_store;

pub mod archive;
pub mod digest;
pub mod export;
pub mod fetch;
pub mod gc;
pub mod http;
pub mod locks;
pub mod mirrors;
pub mod network;
pub mod oci;
pub mod registry;
mod store;
#[cfg(test)]
mod testing;
pub mod url;

pub use store::{Entry, Garbage, Inputs, Owner, Store, Sweep, Work, cache};
