//! What each server keeps of its cluster: what was applied, and how far an operation has come.

use anyhow::{Result, ensure};
use nodekiln_bootstrap::{ClusterId, hosts::HOME, record::Applied, text::quote};
use nodekiln_cluster::State;
use nodekiln_profiles::Sha256Digest;
use serde::{Deserialize, Serialize};

use super::lock::RUN;

pub(super) const FORMAT: u32 = 1;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Ledger {
    #[serde(flatten)]
    pub(crate) head: Head,
    pub(crate) state: State,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Head {
    pub(crate) cluster: ClusterId,
    /// Rises with every save, so that the newest copy is known.
    pub(crate) revision: u64,
    /// How many operations have been finished. The record copies it.
    pub(crate) serial: u64,
    /// The goal of one that has not.
    pub(crate) begun: Option<Sha256Digest>,
}

pub(super) fn path() -> String {
    format!("{HOME}/ledger.json")
}

impl Ledger {
    /// A script that fails unless `holder` still has the lock.
    pub(super) fn saving(&self, holder: &str) -> Result<String> {
        let (path, text) =
            (path(), serde_json::json!({"format": FORMAT, "ledger": self}).to_string());
        Ok(format!(
            "read -r holder <{RUN}/holder\n[ \"$holder\" = {} ] || {{ echo \"the lock has gone to $holder\"; exit 1; }}\n\
             umask 077\n[ -d {HOME} ] || mkdir {HOME}\nprintf '%s\\n' {} >{path}.new\nsync {path}.new\nmv {path}.new {path}\n",
            quote(holder)?,
            quote(text)?,
        ))
    }
}

impl Head {
    /// A cluster that was recovered or made anew counts its revisions from the start again.
    pub(crate) fn age(&self) -> (u64, u64) {
        (self.serial, self.revision)
    }

    /// Anyone may finish what another has begun, and only that one may turn it elsewhere.
    pub(crate) fn must_admit(&self, record: &Applied, goal: Sha256Digest) -> Result<()> {
        let hint = "hint: pull the newest record and cluster file. If they are lost, check the plan, and give --catch-up";
        ensure!(
            record.serial >= self.serial,
            "the record is behind: it knows of {} operations on the cluster, and there have been {}\n{hint}",
            record.serial,
            self.serial
        );
        ensure!(
            self.begun.is_none_or(|begun| begun == goal || record.begun == Some(begun)),
            "the record is behind: an operation was begun from another cluster file, and has not finished\n{hint}"
        );
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_colleague_may_finish_an_operation_and_only_its_author_change_it() {
        let [theirs, other] = ["a", "b"].map(Sha256Digest::of);
        let admits = |begun, (serial, own), goal| {
            let (head, mut record) = (
                Head { cluster: ClusterId::known("0"), revision: 9, serial: 3, begun },
                Applied::default(),
            );
            (record.serial, record.begun) = (serial, own);
            head.must_admit(&record, goal).is_ok()
        };
        assert_eq!(
            [2, 3, 4].map(|serial| admits(None, (serial, None), other)),
            [false, true, true]
        );
        assert!(
            admits(Some(theirs), (3, None), theirs)
                && admits(Some(theirs), (3, Some(theirs)), other)
        );
        assert!(
            !admits(Some(theirs), (3, None), other) && !admits(Some(theirs), (2, None), theirs)
        );
    }
}
