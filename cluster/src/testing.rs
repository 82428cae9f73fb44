//! A site that is all in memory, and the objects that real API servers give.

mod api;
mod machines;
#[allow(dead_code, reason = "the harness's tests include this file too")]
pub(crate) mod objects;
mod shell;
mod world;

pub(crate) use self::world::{Memory, Trouble, World};
