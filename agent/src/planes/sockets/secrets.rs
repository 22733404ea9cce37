//! The traffic secrets of one TLS connection, for the worker that goes on with it.
//!
//! rustls gives away a connection's keys, but a worker must also be able to derive the next ones. Only
//! the key log is told the secrets that they come from.

use std::io;
use std::sync::OnceLock;

use kvferry_core::wire::channel::{Cipher, Keys, TrafficKey};
use rustls::{CipherSuite, Connection, ExtractedSecrets, KeyLog};

#[derive(Default)]
pub(super) struct Secrets {
    client: OnceLock<Vec<u8>>,
    server: OnceLock<Vec<u8>>,
}

impl KeyLog for Secrets {
    fn log(&self, label: &str, _: &[u8], secret: &[u8]) {
        match label {
            "CLIENT_TRAFFIC_SECRET_0" => _ = self.client.set(secret.into()),
            "SERVER_TRAFFIC_SECRET_0" => _ = self.server.set(secret.into()),
            _ => {}
        }
    }
}

impl std::fmt::Debug for Secrets {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Secrets").finish_non_exhaustive()
    }
}

impl Secrets {
    /// `tls` is the connection whose log this is.
    pub fn keys(&self, tls: Connection) -> io::Result<Keys> {
        let cipher = match tls.negotiated_cipher_suite().map(|suite| suite.suite()) {
            Some(CipherSuite::TLS13_AES_128_GCM_SHA256) => Cipher::Aes128Gcm,
            Some(CipherSuite::TLS13_AES_256_GCM_SHA384) => Cipher::Aes256Gcm,
            Some(CipherSuite::TLS13_CHACHA20_POLY1305_SHA256) => Cipher::ChaCha20Poly1305,
            _ => return Err(io::Error::other("the cipher is not one that workers have")),
        };
        let (ours, theirs) = match tls {
            Connection::Client(_) => (&self.client, &self.server),
            Connection::Server(_) => (&self.server, &self.client),
        };
        let ExtractedSecrets { tx, rx } =
            tls.dangerous_extract_secrets().map_err(io::Error::other)?;
        let key = |secret: &OnceLock<Vec<u8>>, sequence| {
            let secret =
                secret.get().ok_or_else(|| io::Error::other("the handshake is unfinished"));
            secret.map(|secret| TrafficKey { secret: secret.clone(), sequence })
        };
        Ok(Keys { cipher, send: key(ours, tx.0)?, receive: key(theirs, rx.0)? })
    }
}
