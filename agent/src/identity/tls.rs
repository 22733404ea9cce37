//! The TLS settings of both ends of a connection between agents.

use std::sync::Arc;

use anyhow::Result;
use quinn::crypto::rustls::{QuicClientConfig, QuicServerConfig};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{Resumption, verify_server_cert_signed_by_trust_anchor};
use rustls::crypto::ring::cipher_suite::{
    TLS13_AES_128_GCM_SHA256, TLS13_AES_256_GCM_SHA384, TLS13_CHACHA20_POLY1305_SHA256,
};
use rustls::crypto::{CryptoProvider, ring, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::danger::ClientCertVerifier;
use rustls::server::{NoServerSessionStorage, ParsedCertificate, WebPkiClientVerifier};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::version::TLS13;
use rustls::{
    ClientConfig, DigitallySignedStruct, Error, PeerIncompatible, RootCertStore, ServerConfig,
    SignatureScheme,
};

const LINK_ALPN: &[u8] = b"kvferry";
const CHANNEL_ALPN: &[u8] = b"kvferry-channel";

/// The settings for both ends of a link, which is QUIC, and of a channel's connections, which are TCP.
#[derive(Clone)]
pub(super) struct Configs {
    pub link_server: Arc<QuicServerConfig>,
    pub link_client: Arc<QuicClientConfig>,
    pub channel_server: Arc<ServerConfig>,
    pub channel_client: Arc<ClientConfig>,
}

/// Accepts a peer, in either role, whose certificate is valid and comes from one of the cluster's authorities.
#[derive(Debug)]
pub(super) struct Membership {
    provider: Arc<CryptoProvider>,
    roots: Arc<RootCertStore>,
    clients: Arc<dyn ClientCertVerifier>,
}

impl Membership {
    pub fn new(roots: RootCertStore) -> Result<Self> {
        // With `tls` and `quic` every byte of a cache passes through the cipher, and AES-128 has the fewest rounds.
        let cipher_suites = vec![
            TLS13_AES_128_GCM_SHA256,
            TLS13_AES_256_GCM_SHA384,
            TLS13_CHACHA20_POLY1305_SHA256,
        ];
        #[expect(
            deprecated,
            reason = "ring has no post-quantum key exchange, which docs/security.md states"
        )]
        let provider = Arc::new(CryptoProvider { cipher_suites, ..ring::default_provider() });
        let roots = Arc::new(roots);
        // An agent has one certificate to offer, so a list of authorities would only swell the handshake.
        let clients = WebPkiClientVerifier::builder_with_provider(roots.clone(), provider.clone())
            .clear_root_hint_subjects()
            .build()?;
        Ok(Self { provider, roots, clients })
    }

    pub fn verify_both_roles(
        &self,
        leaf: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<(), Error> {
        self.clients.verify_client_cert(leaf, chain, now)?;
        self.verify_server(leaf, chain, now)
    }

    /// Resumption is off at both ends, so that every connection proves membership afresh.
    pub fn configs(self, own: CertifiedKey) -> Result<Configs> {
        let own = Arc::new(SingleCertAndKey::from(own));

        let mut server = ServerConfig::builder_with_provider(self.provider.clone())
            .with_protocol_versions(&[&TLS13])?
            .with_client_cert_verifier(self.clients.clone())
            .with_cert_resolver(own.clone());
        server.alpn_protocols = vec![LINK_ALPN.to_vec()];
        server.ignore_client_order = true;
        server.session_storage = Arc::new(NoServerSessionStorage {});
        server.send_tls13_tickets = 0;

        let mut client = ClientConfig::builder_with_provider(self.provider.clone())
            .with_protocol_versions(&[&TLS13])?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(self))
            .with_client_cert_resolver(own);
        client.alpn_protocols = vec![LINK_ALPN.to_vec()];
        client.enable_sni = false;
        client.resumption = Resumption::disabled();

        // Workers go on from the handshake of a channel's connection, with its traffic keys.
        let (mut channel_server, mut channel_client) = (server.clone(), client.clone());
        channel_server.alpn_protocols = vec![CHANNEL_ALPN.to_vec()];
        channel_server.enable_secret_extraction = true;
        channel_client.alpn_protocols = vec![CHANNEL_ALPN.to_vec()];
        channel_client.enable_secret_extraction = true;

        Ok(Configs {
            link_server: Arc::new(server.try_into()?),
            link_client: Arc::new(client.try_into()?),
            channel_server: Arc::new(channel_server),
            channel_client: Arc::new(channel_client),
        })
    }

    fn verify_server(
        &self,
        leaf: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<(), Error> {
        let algorithms = self.provider.signature_verification_algorithms.all;
        verify_server_cert_signed_by_trust_anchor(
            &ParsedCertificate::try_from(leaf)?,
            &self.roots,
            chain,
            now,
            algorithms,
        )
    }
}

/// The standard verifier, less its comparison of host names.
impl ServerCertVerifier for Membership {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        _name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.verify_server(leaf, chain, now).map(|()| ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _message: &[u8],
        _certificate: &CertificateDer<'_>,
        _signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Err(PeerIncompatible::Tls13RequiredForQuic.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(
            message,
            certificate,
            signature,
            &self.provider.signature_verification_algorithms,
        )
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.provider.signature_verification_algorithms.supported_schemes()
    }
}
