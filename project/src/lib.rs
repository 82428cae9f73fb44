//! A cluster's files as one thing: its spec, environment, add-ons, addresses and secrets, and the
//! images that it boots.

pub mod addons;
#[cfg(test)]
#[path = "../../store/src/testing.rs"]
mod testing;
