//! TLS that trusts one certificate, whoever signed it and whatever names it has.

use std::{
    fmt,
    io::{Read, Write},
    sync::Arc,
};

use nodekiln_profiles::Sha256Digest;
use rustls::{
    CertificateError, ClientConfig, ClientConnection, DigitallySignedStruct, SignatureScheme,
    StreamOwned,
    client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    crypto::{self, CryptoProvider, WebPkiSupportedAlgorithms},
    pki_types::{CertificateDer, ServerName, UnixTime},
};
use ureq::{
    Agent, Error,
    config::Config,
    unversioned::{
        resolver::DefaultResolver,
        transport::{
            Buffers, ConnectProxyConnector, ConnectionDetails, Connector, Either, LazyBuffers,
            NextTimeout, TcpConnector, Transport, TransportAdapter,
        },
    },
};

pub(super) fn agent(
    config: Config,
    provider: Arc<CryptoProvider>,
    digest: Sha256Digest,
) -> anyhow::Result<Agent> {
    let pin = Arc::new(Pin { digest, algorithms: provider.signature_verification_algorithms });
    let tls =
        ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
    let tls =
        Wrapper(tls.dangerous().with_custom_certificate_verifier(pin).with_no_client_auth().into());
    let connector =
        ().chain(ConnectProxyConnector::default()).chain(TcpConnector::default()).chain(tls);
    Ok(Agent::with_parts(config, connector, DefaultResolver::default()))
}

#[derive(Debug)]
struct Pin {
    digest: Sha256Digest,
    algorithms: WebPkiSupportedAlgorithms,
}

type Verdict<T> = Result<T, rustls::Error>;

impl ServerCertVerifier for Pin {
    fn verify_server_cert(
        &self,
        own: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Verdict<ServerCertVerified> {
        match Sha256Digest::of(own) == self.digest {
            true => Ok(ServerCertVerified::assertion()),
            false => Err(CertificateError::ApplicationVerificationFailure.into()),
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        own: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Verdict<HandshakeSignatureValid> {
        crypto::verify_tls12_signature(message, own, signed, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        own: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Verdict<HandshakeSignatureValid> {
        crypto::verify_tls13_signature(message, own, signed, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

/// ureq's own takes no verifier.
#[derive(Debug)]
struct Wrapper(Arc<ClientConfig>);

impl<Plain: Transport> Connector<Plain> for Wrapper {
    type Out = Either<Plain, Wrapped>;

    fn connect(
        &self,
        details: &ConnectionDetails,
        plain: Option<Plain>,
    ) -> Result<Option<Self::Out>, Error> {
        let plain = match plain {
            Some(plain) if details.needs_tls() => plain,
            other => return Ok(other.map(Either::A)),
        };
        let host = details.uri.host().unwrap_or_default().trim_matches(['[', ']']).to_owned();
        let name =
            ServerName::try_from(host).map_err(|_| Error::Tls("the host has no valid name"))?;
        let socket = TransportAdapter::new(plain.boxed(), details.current_time.clone());
        let buffers = LazyBuffers::new(
            details.config.input_buffer_size(),
            details.config.output_buffer_size(),
        );
        Ok(Some(Either::B(Wrapped(
            StreamOwned::new(ClientConnection::new(self.0.clone(), name)?, socket),
            buffers,
        ))))
    }
}

struct Wrapped(StreamOwned<ClientConnection, TransportAdapter>, LazyBuffers);

impl fmt::Debug for Wrapped {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("pinned TLS")
    }
}

impl Transport for Wrapped {
    fn buffers(&mut self) -> &mut dyn Buffers {
        &mut self.1
    }

    fn transmit_output(&mut self, amount: usize, timeout: NextTimeout) -> Result<(), Error> {
        self.0.sock.set_timeout(timeout);
        Ok(self.0.write_all(&self.1.output()[..amount])?)
    }

    fn await_input(&mut self, timeout: NextTimeout) -> Result<bool, Error> {
        self.0.sock.set_timeout(timeout);
        let size = self.0.read(self.1.input_append_buf())?;
        self.1.input_appended(size);
        Ok(size > 0)
    }

    fn is_open(&mut self) -> bool {
        self.0.sock.get_mut().is_open()
    }

    fn is_tls(&self) -> bool {
        true
    }
}
