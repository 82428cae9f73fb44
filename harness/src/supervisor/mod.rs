//! The process that owns a cluster's QEMUs and its switch.
//!
//! It reads its standard input only to learn that its parent is gone, however that came about.
//! Unless it was detached first, it then ends the QEMUs and deletes the cluster. Should it be
//! killed itself, the kernel ends the QEMUs.

mod client;
mod server;
mod switch;

use std::{collections::BTreeMap, path::PathBuf};

pub use client::Supervisor;
use nodekiln_profiles::Name;
use serde::{Deserialize, Serialize};
pub use server::serve;

/// The hidden command of the `nodekiln` binary that calls [`serve`].
pub const COMMAND: &str = "supervise";

const SOCKET: &str = "supervisor.sock";

/// One line of JSON on a connection of its own, answered by a `Result<Status, String>`.
#[derive(Debug, Serialize, Deserialize)]
enum Request {
    Status,
    Start { node: Name, command: Vec<String>, log: PathBuf },
    Stop { node: Name },
    Partition { cut_off: Vec<Name> },
    Detach,
    Shutdown,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Status {
    pub pid: u32,
    pub nodes: BTreeMap<Name, Process>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Process {
    Running { pid: u32 },
    Ended { how: String },
}

impl Status {
    /// The supervisor's process id, and that of each running QEMU.
    pub fn pids(&self) -> Vec<u32> {
        let running = self.nodes.values().filter_map(|process| match process {
            Process::Running { pid } => Some(*pid),
            Process::Ended { .. } => None,
        });
        running.chain([self.pid]).collect()
    }
}

/// Whether a process exists and has not ended. One that nobody has reaped yet has ended.
pub fn is_running(pid: u32) -> bool {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
    stat.rsplit_once(") ").is_some_and(|(_, rest)| !rest.starts_with(['Z', 'X']))
}
