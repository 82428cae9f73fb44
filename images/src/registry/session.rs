//! Brings one repository's manifests and blobs into the store, checked against their digests.

use std::{
    io::{self, Read},
    path::{Path, PathBuf},
    thread,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use fs_err as fs;
use nodekiln_profiles::{OciReference, Sha256Digest};
use serde::Deserialize;
use ureq::{
    Body, RequestBuilder,
    http::{Response, Uri},
    typestate::WithoutBody,
};

use super::{
    endpoint::{self, Endpoint, Mirrors, SETTING},
    manifest::{Descriptor, Manifest},
};
use crate::{
    MIB, Store,
    archive::sha256_of_file,
    http::{ATTEMPTS, Client, FIRST_PAUSE, Failure},
    mirrors::Url,
};

const MANIFEST_TYPES: &str = "application/vnd.oci.image.index.v1+json, \
    application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, \
    application/vnd.docker.distribution.manifest.v2+json, */*";

/// What registries accept.
const LARGEST_MANIFEST: u64 = 4 * MIB;

pub(super) struct Session<'a> {
    image: &'a OciReference,
    endpoint: Endpoint,
    store: &'a Store,
    client: Client,
    token: Option<String>,
}

impl<'a> Session<'a> {
    pub(super) fn new(image: &'a OciReference, mirrors: &Mirrors, store: &'a Store) -> Self {
        Self { image, endpoint: mirrors.endpoint(image), store, client: Client::new(), token: None }
    }

    /// The digest is computed from the manifest, not taken from a header.
    pub(super) fn resolve(&mut self) -> Result<Sha256Digest> {
        if let Some(digest) = self.image.digest() {
            return Ok(digest);
        }
        let work = self.store.work(&format!("tag-{}", Sha256Digest::of(self.image.to_string())))?;
        let url = self.endpoint.url(&format!("manifests/{}", self.image.tag().unwrap_or_default()));
        self.download(&url, &work.out(), LARGEST_MANIFEST)?;
        Manifest::read(&work.out())?;
        let digest = sha256_of_file(&work.out())?;
        self.store.add_file(digest, |path| Ok(fs::rename(work.out(), path)?))?;
        Ok(digest)
    }

    pub(super) fn manifest(&mut self, digest: Sha256Digest) -> Result<PathBuf> {
        self.fetch("manifests", digest, LARGEST_MANIFEST)
    }

    pub(super) fn blob(&mut self, blob: &Descriptor) -> Result<PathBuf> {
        self.fetch("blobs", blob.digest, blob.size)
    }

    fn fetch(&mut self, kind: &str, digest: Sha256Digest, limit: u64) -> Result<PathBuf> {
        self.store.add_file(digest, |path| {
            let url = self.endpoint.url(&format!("{kind}/sha256:{digest}"));
            self.download(&url, path, limit)?;
            let found = sha256_of_file(path)?;
            ensure!(
                found == digest,
                "{url} has SHA-256 {found}\nhint: set {SETTING} to another mirror"
            );
            Ok(())
        })
    }

    /// Stops once it is past `limit` bytes.
    fn download(&mut self, url: &Url, path: &Path, limit: u64) -> Result<()> {
        let mut attempt = 1;
        loop {
            match self.attempt(url, path, limit) {
                Ok(()) => return Ok(()),
                Err(Failure::Passing(_)) if attempt < ATTEMPTS => {
                    thread::sleep(FIRST_PAUSE * 2_u32.pow(attempt - 1));
                    attempt += 1;
                }
                Err(Failure::Passing(error)) => bail!(
                    "cannot download {url} in {ATTEMPTS} tries: {error:#}\n\
                     hint: try again, or set {SETTING} to a mirror"
                ),
                Err(Failure::Lasting(error)) => bail!("cannot download {url}: {error:#}"),
            }
        }
    }

    fn attempt(&mut self, url: &Url, path: &Path, limit: u64) -> Result<(), Failure> {
        let mut response = self.get(url).map_err(Failure::Passing)?;
        // A token lasts minutes, so a long pull is challenged more than once.
        let challenge = response.headers().get("www-authenticate").and_then(|it| it.to_str().ok());
        if let Some(challenge) = challenge.filter(|_| response.status() == 401) {
            self.token = self.new_token(challenge)?;
            response = self.get(url).map_err(Failure::Passing)?;
        }
        let mut body = accept(response)?.into_reader().take(limit.saturating_add(1));
        let mut file = fs::File::create(path).map_err(|error| Failure::Lasting(error.into()))?;
        io::copy(&mut body, &mut file).map_err(|error| Failure::Passing(error.into()))?;
        Ok(())
    }

    fn get(&self, url: &Url) -> Result<Response<Body>> {
        let mut request =
            self.request(url.with_credentials().parse()?).header("accept", MANIFEST_TYPES);
        if let Some(token) = &self.token {
            // The client drops this header on a redirect, which usually leads to an object store.
            request = request.header("authorization", format!("Bearer {token}"));
        }
        Ok(request.call()?)
    }

    /// An anonymous token, or none if the challenge is of another kind.
    fn new_token(&self, challenge: &str) -> Result<Option<String>, Failure> {
        #[derive(Deserialize)]
        struct Grant {
            token: Option<String>,
            access_token: Option<String>,
        }

        let Some(realm) = bearer_parameter(challenge, "realm") else { return Ok(None) };
        let realm = (realm.parse().ok().filter(endpoint::is_safe))
            .with_context(|| format!("its tokens come from `{realm}`, which is not HTTPS"))
            .map_err(Failure::Lasting)?;
        let service = bearer_parameter(challenge, "service").map(|service| ("service", service));
        let own_scope = format!("repository:{}:pull", self.endpoint.name);
        let scope = bearer_parameter(challenge, "scope").unwrap_or(&own_scope);
        let request = self.request(realm).query_pairs(service).query("scope", scope);
        let passing = |error: ureq::Error| Failure::Passing(error.into());
        let body = accept(request.call().map_err(passing)?)?.read_to_vec().map_err(passing)?;
        let grant: Grant = (serde_json::from_slice(&body))
            .map_err(|_| Failure::Lasting(anyhow!("its token service gave no token")))?;
        Ok(grant.token.or(grant.access_token))
    }

    fn request(&self, uri: Uri) -> RequestBuilder<WithoutBody> {
        let is_loopback = endpoint::is_loopback(&uri);
        let config = self.client.0.get(uri).config().http_status_as_error(false);
        if is_loopback { config.proxy(None) } else { config.https_only(true) }.build()
    }
}

fn accept(response: Response<Body>) -> Result<Body, Failure> {
    let status = response.status();
    let lasting = |hint: &str| Err(Failure::Lasting(anyhow!("{status}\nhint: {hint}")));
    match status.as_u16() {
        200 => Ok(response.into_body()),
        401 | 403 => lasting(&format!(
            "check the name; a private image needs a mirror in {SETTING}, since pulls are anonymous"
        )),
        408 | 429 | 500.. => Err(Failure::Passing(anyhow!("{status}"))),
        _ => lasting("check the image's name, tag and digest"),
    }
}

/// One value of `Bearer realm="…",service="…"`. A quoted value may hold commas.
fn bearer_parameter<'a>(challenge: &'a str, name: &str) -> Option<&'a str> {
    let (_, mut rest) =
        challenge.split_once(' ').filter(|it| it.0.eq_ignore_ascii_case("bearer"))?;
    loop {
        let (key, after) = rest.split_once('=')?;
        let (value, after) = match after.strip_prefix('"') {
            Some(quoted) => quoted.split_once('"')?,
            None => after.split_once(',').unwrap_or((after, "")),
        };
        if key.trim_matches([' ', ',']).eq_ignore_ascii_case(name) {
            return Some(value);
        }
        rest = after;
    }
}
