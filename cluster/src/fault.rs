//! Errors that point at a node, and at the log that best explains them.

use nodekiln_profiles::Name;

#[derive(Debug, thiserror::Error)]
#[error("{cause}")]
pub struct Fault {
    pub node: Name,
    pub log: Log,
    cause: String,
    /// How much of the cause is worth telling while it may yet pass.
    gist: usize,
    /// Whether waiting longer is of no use.
    fatal: bool,
}

/// The logs kept for each node.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Log {
    Console,
    Qemu,
    /// The output of the programs that run a container node.
    Runc,
    Journal,
    Containers,
    /// The output of the scripts that upgrade a node or take one out.
    Scripts,
}

impl Fault {
    pub fn fatal(node: &Name, log: Log, cause: impl Into<String>) -> anyhow::Error {
        Self { fatal: true, ..Self::new(node, log, cause.into()) }.into()
    }

    /// A state that may yet mend itself, and fails a wait only at its deadline.
    pub fn pending(node: &Name, log: Log, cause: impl Into<String>) -> anyhow::Error {
        Self::new(node, log, cause.into()).into()
    }

    /// As [`Self::pending`], for what may only be starting. `error` matters once the wait has failed.
    pub(crate) fn silent(
        node: &Name,
        log: Log,
        gist: &str,
        error: &anyhow::Error,
    ) -> anyhow::Error {
        Self { gist: gist.len(), ..Self::new(node, log, format!("{gist}: {error:#}")) }.into()
    }

    fn new(node: &Name, log: Log, cause: String) -> Self {
        Self { node: node.clone(), log, gist: cause.len(), cause, fatal: false }
    }

    /// What to say of `error` during a wait.
    pub(crate) fn gist(error: &anyhow::Error) -> String {
        match (error.downcast_ref::<Self>(), error.downcast_ref::<kube::Error>()) {
            (Some(fault), _) => fault.cause[..fault.gist].to_owned(),
            (_, None | Some(kube::Error::Api(_))) => error.to_string(),
            (_, Some(_)) => "the API does not answer".to_owned(),
        }
    }

    /// Pins `error` on `node`, unless it points at a node already.
    pub fn blame(node: &Name, log: Log, error: anyhow::Error) -> anyhow::Error {
        if error.is::<Self>() { error } else { Self::fatal(node, log, format!("{error:#}")) }
    }

    pub(crate) fn is_fatal(error: &anyhow::Error) -> bool {
        error.downcast_ref::<Self>().is_some_and(|fault| fault.fatal)
    }
}

impl Log {
    /// The scripts that print two of them.
    pub const JOURNAL: &str = "journalctl --no-pager --no-hostname -o short-precise";
    pub const CONTAINERS: &str =
        "shopt -s nullglob; tail -v -n 300 /var/log/pods/*/*/*.log /dev/null";

    pub fn file_name(self) -> &'static str {
        match self {
            Self::Console => "console.log",
            Self::Qemu => "qemu.log",
            Self::Runc => "runc.log",
            Self::Journal => "journal.log",
            Self::Containers => "containers.log",
            Self::Scripts => "scripts.log",
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_that_is_still_booting_shows_no_raw_error_until_the_deadline() {
        let (node, reset) = ("a".parse().unwrap(), anyhow::anyhow!("reset by peer"));
        let fault = Fault::silent(&node, Log::Console, "a does not answer", &reset);
        assert_eq!(Fault::gist(&fault), "a does not answer");
        assert_eq!(fault.to_string(), "a does not answer: reset by peer");
    }

    #[test]
    fn a_timeout_gains_a_node_and_a_fault_keeps_its_own() {
        let [a, b] = ["a", "b"].map(|name| name.parse::<Name>().unwrap());
        let blamed = |error| Fault::blame(&a, Log::Journal, error).downcast::<Fault>().unwrap();
        let timeout = blamed(anyhow::anyhow!("gave up"));
        assert_eq!((timeout.to_string(), timeout.node), ("gave up".to_owned(), a.clone()));
        assert_eq!(blamed(Fault::pending(&b, Log::Console, "down").context("gave up")).node, b);
    }
}
