//! Turns the digest that an index gives for a package into the SHA-256 that a lock holds.

use std::{
    cell::RefCell,
    collections::BTreeMap,
    io::{BufRead, BufReader},
    path::Path,
};

use anyhow::{Result, bail, ensure};
use fs_err as fs;
use nodekiln_profiles::{
    Sha256Digest,
    lock::{Repository, RepositoryPath},
};
use nodekiln_store::{
    http::{Client, Download},
    mirrors,
};
use ring::digest::{Context, SHA512};
use serde::Deserialize;

use crate::os::Lookup;

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Checksum {
    Sha256(Sha256Digest),
    /// As in NVIDIA's repository for its toolkit.
    Sha512(Sha512Digest),
}

/// In lower-case hexadecimal.
#[derive(PartialEq, Eq, PartialOrd, Ord, Deserialize)]
pub(super) struct Sha512Digest(String);

/// Downloads each package that needs it once, and leaves it in the store for the bake.
pub(super) struct Pinner<'a> {
    lookup: &'a Lookup<'a>,
    known: RefCell<BTreeMap<Sha512Digest, Sha256Digest>>,
}

impl<'a> Pinner<'a> {
    pub(super) fn new(lookup: &'a Lookup<'a>) -> Self {
        Self { lookup, known: RefCell::default() }
    }

    /// The arguments are what the index says of one package.
    pub(super) fn sha256(
        &self,
        checksum: Checksum,
        repository: &Repository,
        path: &RepositoryPath,
        size: u64,
    ) -> Result<Sha256Digest> {
        let listed = match checksum {
            Checksum::Sha256(sha256) => return Ok(sha256),
            Checksum::Sha512(listed) => listed,
        };
        if let Some(sha256) = self.known.borrow().get(&listed) {
            return Ok(*sha256);
        }
        let Lookup { mirrors, now, store, progress, .. } = *self.lookup;
        progress.activity(&format!("downloading {}", path.file_name()));
        let (url, work) = (mirrors.root(repository, now)?.join(path.as_str()), store.work("pin")?);
        let hint = format!("try again, or set {} to another mirror", mirrors::setting(repository));
        let download = Client::new(store.settings()).reporting_to(progress).download(
            &url,
            &work.out(),
            size,
            drop,
        );
        let Download::Saved { sha256, .. } =
            download.map_err(|it| nodekiln_host::with_hint(it, &hint))?
        else {
            bail!("{url} is in its repository's index, and does not exist\nhint: {hint}");
        };
        ensure!(
            Sha512Digest::of_file(&work.out())? == listed,
            "{url} does not have the SHA-512 digest that its index gives\nhint: {hint}"
        );
        store.add_file(sha256, |place| Ok(fs::rename(work.out(), place)?))?;
        self.known.borrow_mut().insert(listed, sha256);
        Ok(sha256)
    }
}

impl Sha512Digest {
    fn of_file(path: &Path) -> Result<Self> {
        let (mut file, mut hasher) = (BufReader::new(fs::File::open(path)?), Context::new(&SHA512));
        while let block @ [_, ..] = file.fill_buf()? {
            hasher.update(block);
            let length = block.len();
            file.consume(length);
        }
        Ok(Self(hasher.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect()))
    }
}

#[cfg(test)]
mod tests {
    use jiff::Timestamp;

    use super::*;
    use crate::testing::{Mirror, Quiet, Reply, store, store_contents};

    const ABC: &str = "ddaf35a193617abacc417349ae20413112e6fa4e89a97ea20a9eeee64b55d39a\
                       2192992a274fc1a836ba3c23a3feebbd454d4423643ce80e2a9ac94fa54ca49f";

    #[test]
    fn a_package_listed_by_sha512_is_checked_fetched_once_and_pinned_by_sha256() {
        let body = |text: &str| vec![Reply::Body(text.into())];
        let mirror = Mirror::serve([("good.rpm", body("abc")), ("bad.rpm", body("abd"))]);
        let ((home, store), mirrors) = (store(), mirror.mirrors());
        let (scratch, now) = (home.path(), Timestamp::UNIX_EPOCH);
        let lookup = Lookup { scratch, mirrors: &mirrors, now, store: &store, progress: &Quiet };
        let pinner = Pinner::new(&lookup);
        let pin = |path: &str| {
            let checksum = Checksum::Sha512(Sha512Digest(ABC.into()));
            pinner.sha256(checksum, &Repository::Rocky, &path.parse().unwrap(), 3)
        };

        for (path, cause) in [("bad.rpm", "does not have the SHA-512"), ("no.rpm", "not exist")] {
            let error = pin(path).unwrap_err().to_string();
            assert!(error.contains(path) && error.contains(cause), "{error}");
        }
        assert_eq!(store_contents(&home), [""; 0]);

        let abc = Sha256Digest::of("abc");
        assert_eq!([pin("good.rpm").unwrap(), pin("good.rpm").unwrap()], [abc; 2]);
        assert!(store.has_file(abc));
        assert_eq!(mirror.requests(), ["/bad.rpm", "/no.rpm", "/good.rpm"]);
    }
}
