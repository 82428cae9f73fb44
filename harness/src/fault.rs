//! Errors that point at a node, and at the log that best explains them.

use nodekiln_profiles::Name;

#[derive(Debug, thiserror::Error)]
#[error("{cause}")]
pub(crate) struct Fault {
    pub(crate) node: Name,
    pub(crate) log: Log,
    cause: String,
    /// Whether waiting longer is of no use.
    fatal: bool,
}

/// The logs kept for each node.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Log {
    Console,
    Qemu,
    Journal,
    Containers,
    /// The output of the scripts that upgrade a node or take one out.
    Scripts,
}

impl Fault {
    pub(crate) fn fatal(node: &Name, log: Log, cause: impl Into<String>) -> anyhow::Error {
        Self { node: node.clone(), log, cause: cause.into(), fatal: true }.into()
    }

    /// A state that may yet mend itself, and fails a wait only at its deadline.
    pub(crate) fn pending(node: &Name, log: Log, cause: impl Into<String>) -> anyhow::Error {
        Self { node: node.clone(), log, cause: cause.into(), fatal: false }.into()
    }

    pub(crate) fn is_fatal(error: &anyhow::Error) -> bool {
        error.downcast_ref::<Self>().is_some_and(|fault| fault.fatal)
    }
}

impl Log {
    pub(crate) fn file_name(self) -> &'static str {
        match self {
            Self::Console => "console.log",
            Self::Qemu => "qemu.log",
            Self::Journal => "journal.log",
            Self::Containers => "containers.log",
            Self::Scripts => "scripts.log",
        }
    }
}
