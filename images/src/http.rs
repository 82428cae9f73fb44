//! HTTP downloads that are retried. Proxy variables and the host's certificates apply.

use std::{
    io::{Read, Seek, Write},
    path::Path,
    sync::Arc,
    thread,
    time::Duration,
};

use anyhow::{Result, anyhow};
use fs_err as fs;
use nodekiln_profiles::Sha256Digest;
use sha2::{Digest, Sha256};
use ureq::{
    Agent,
    tls::{RootCerts, TlsConfig},
};

use crate::mirrors::Url;

/// A mirror that is silent for this long has dropped the connection.
const SILENCE: Duration = Duration::from_secs(60);
pub(crate) const ATTEMPTS: u32 = 4;
/// Doubles after each failure.
pub(crate) const FIRST_PAUSE: Duration = Duration::from_millis(if cfg!(test) { 1 } else { 500 });

pub(crate) struct Client(pub(crate) Agent);

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Download {
    Saved {
        size: u64,
        sha256: Sha256Digest,
    },
    /// The server says that it has no such file.
    Absent,
}

pub(crate) enum Failure {
    Passing(anyhow::Error),
    Lasting(anyhow::Error),
}

impl Client {
    pub(crate) fn new() -> Self {
        #[allow(deprecated, reason = "ring lacks post-quantum key exchange; downloads are public")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(provider);
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("nodekiln/", env!("CARGO_PKG_VERSION")))
            .timeout_connect(Some(SILENCE))
            .timeout_per_read(Some(SILENCE));
        Self(config.build().into())
    }

    /// Saves `url` as `path`, stopping once it is past `limit` bytes. `progress` is told how many
    /// bytes the file holds.
    pub(crate) fn download(
        &self,
        url: &Url,
        path: &Path,
        limit: u64,
        mut progress: impl FnMut(u64),
    ) -> Result<Download> {
        let mut file = fs::File::create(path)?;
        let mut attempt = 1;
        loop {
            match self.attempt(url, &mut file, limit, &mut progress) {
                Ok(download) => return Ok(download),
                Err(Failure::Passing(_)) if attempt < ATTEMPTS => {
                    thread::sleep(FIRST_PAUSE * 2_u32.pow(attempt - 1));
                    attempt += 1;
                    file.set_len(0)?;
                    file.rewind()?;
                }
                Err(Failure::Passing(error)) => {
                    return Err(anyhow!("cannot download {url} in {ATTEMPTS} tries: {error}"));
                }
                Err(Failure::Lasting(error)) => {
                    return Err(anyhow!("cannot download {url}: {error}"));
                }
            }
        }
    }

    fn attempt(
        &self,
        url: &Url,
        file: &mut fs::File,
        limit: u64,
        progress: &mut impl FnMut(u64),
    ) -> Result<Download, Failure> {
        let response = match self.0.get(url.with_credentials()).call() {
            Ok(response) => response,
            Err(ureq::Error::StatusCode(404 | 410)) => return Ok(Download::Absent),
            Err(error @ ureq::Error::StatusCode(400..=407)) => {
                return Err(Failure::Lasting(error.into()));
            }
            Err(error) => return Err(Failure::Passing(error.into())),
        };
        let mut body = response.into_body().into_reader().take(limit.saturating_add(1));
        let (mut hasher, mut size, mut buffer) = (Sha256::new(), 0, vec![0; 1 << 16]);
        loop {
            let count = body.read(&mut buffer).map_err(|error| {
                Failure::Passing(anyhow!("the transfer broke off after {size} bytes ({error})"))
            })?;
            if count == 0 {
                return Ok(Download::Saved { size, sha256: hasher.into() });
            }
            file.write_all(&buffer[..count]).map_err(|error| Failure::Lasting(error.into()))?;
            hasher.update(&buffer[..count]);
            size += count as u64;
            progress(size);
        }
    }
}
