//! The digest of a file of any size.

use std::{io, path::Path};

use anyhow::Result;
use fs_err as fs;
use nodekiln_profiles::Sha256Digest;
use sha2::{Digest, Sha256};

const BUFFER: usize = 1 << 20;

pub(crate) fn sha256_of_file(path: &Path) -> Result<Sha256Digest> {
    let (mut file, mut hasher, mut buffer) =
        (fs::File::open(path)?, Sha256::new(), vec![0; BUFFER]);
    loop {
        match io::Read::read(&mut file, &mut buffer)? {
            0 => return Ok(hasher.into()),
            count => hasher.update(&buffer[..count]),
        }
    }
}
