//! Checks certificates and keys as a TLS client reads them.

use rustls::{
    Error, InconsistentKeys, RootCertStore,
    crypto::ring,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    sign::CertifiedKey,
};

/// What is wrong with a file of certificates, in words that follow its name.
pub(super) fn fault(pem: &str) -> Option<&'static str> {
    let is_whole = |it: CertificateDer| RootCertStore::empty().add(it).is_ok();
    match CertificateDer::pem_slice_iter(pem.as_bytes()).collect::<Result<Vec<_>, _>>() {
        _ if pem.contains("PRIVATE KEY") => Some("holds a private key"),
        _ if !pem.contains("-----BEGIN CERTIFICATE-----") => Some("holds no PEM certificate"),
        Ok(all)
            if all.len() == pem.matches("BEGIN CERT").count()
                && all.iter().cloned().all(is_whole) =>
        {
            None
        }
        _ => Some("holds a certificate that is cut short or damaged"),
    }
}

/// What is wrong with `key` as that of `certificate`, likewise.
pub(super) fn key_fault(key: &str, certificate: &str) -> Option<&'static str> {
    let Ok(key) = PrivateKeyDer::from_pem_slice(key.as_bytes()) else {
        return Some("gives no private key in PEM, or one with a passphrase");
    };
    let chain = vec![CertificateDer::from_pem_slice(certificate.as_bytes()).ok()?];
    let pair = CertifiedKey::new(chain, ring::sign::any_supported_type(&key).ok()?).keys_match();
    matches!(pair, Err(Error::InconsistentKeys(InconsistentKeys::KeyMismatch)))
        .then_some("gives the key of another certificate")
}
