//! The agent's *identity*: the folder of PEM files from which it sets up mutual TLS with other
//! agents.
//!
//! The agent trusts any peer that has a valid certificate from the cluster's authority. Host names
//! are not checked, because agents connect to the IP address in a ticket.

mod check;
mod files;
mod issue;
#[cfg(test)]
mod tests;
mod tls;
mod watch;

use std::fmt;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::{Context, Result};
use quinn::crypto::rustls::{QuicClientConfig, QuicServerConfig};
use ring::hmac;

use self::check::Credentials;
use self::files::Files;
pub use self::issue::{Request, create, create_with, issue};

/// A name to give quinn and rustls, which insist on one. It is neither sent nor checked.
pub const SERVER_NAME: &str = "kvferry";

/// A node's certificate and key, and the authorities whose certificates it accepts.
#[derive(Clone)]
pub struct Identity {
    dir: PathBuf,
    files: Files,
    credentials: Credentials,
    /// What `reload` last complained of: the folder's contents, or why it could not be read.
    reported: Option<Result<Files, String>>,
}

impl Identity {
    /// Reads `ca.crt`, `tls.crt` and `tls.key` from `dir`, and checks them as a peer would.
    pub fn load(dir: &Path) -> Result<Self> {
        let load = || {
            let files = Files::read(dir)?;
            let credentials = Credentials::new(&files, SystemTime::now())?;
            files::warn_if_exposed(dir);
            anyhow::Ok(Self { dir: dir.to_owned(), files, credentials, reported: None })
        };
        load().with_context(|| format!("cannot use the identity in {}", dir.display()))
    }

    /// The settings for accepting peers.
    pub fn server_config(&self) -> Arc<QuicServerConfig> {
        self.credentials.configs.link_server.clone()
    }

    /// The settings for dialling peers.
    pub fn client_config(&self) -> Arc<QuicClientConfig> {
        self.credentials.configs.link_client.clone()
    }

    /// The settings for accepting a channel's TCP connections.
    pub fn channel_server_config(&self) -> Arc<rustls::ServerConfig> {
        self.credentials.configs.channel_server.clone()
    }

    /// The settings for dialling a channel's TCP connections.
    pub fn channel_client_config(&self) -> Arc<rustls::ClientConfig> {
        self.credentials.configs.channel_client.clone()
    }

    /// When the certificate expires, or its chain or authority if that is sooner.
    pub fn not_after(&self) -> SystemTime {
        self.credentials.not_after
    }

    /// The certificate's subject, such as `CN=node-1`, with control characters escaped.
    pub fn subject(&self) -> String {
        self.credentials.subject.clone()
    }

    /// A secret that an agent with this key and address derives again after a restart.
    pub fn restart_key(&self, address: SocketAddr) -> hmac::Key {
        let key = hmac::Key::new(hmac::HMAC_SHA256, self.files.key.as_bytes());
        let derived = hmac::sign(&key, format!("stateless resets at {address}").as_bytes());
        hmac::Key::new(hmac::HMAC_SHA256, derived.as_ref())
    }

    /// Takes up renewed files, and returns whether it did. Unchanged files cost three small reads.
    ///
    /// After `true`, hand the new configurations to the endpoint; open connections are not affected. A
    /// broken renewal leaves this identity as it was, and is an error the first time that it is seen.
    pub fn reload(&mut self) -> Result<bool> {
        self.reload_at(SystemTime::now())
    }

    fn reload_at(&mut self, now: SystemTime) -> Result<bool> {
        let (seen, error) = match Files::read(&self.dir) {
            Ok(files) if files == self.files => {
                self.reported = None;
                return Ok(false);
            }
            // Files that were refused are tried again: one from an issuer whose clock is ahead becomes valid.
            Ok(files) => match Credentials::new(&files, now) {
                Ok(credentials) => {
                    files::warn_if_exposed(&self.dir);
                    (self.files, self.credentials, self.reported) = (files, credentials, None);
                    return Ok(true);
                }
                // A renewal that landed between two of the reads gave a mixture that was never on disk.
                Err(_) if Files::read(&self.dir).is_ok_and(|again| again != files) => {
                    return Ok(false);
                }
                Err(error) => (Ok(files), error),
            },
            Err(error) => (Err(format!("{error:#}")), error),
        };
        if self.reported.as_ref() == Some(&seen) {
            return Ok(false);
        }
        self.reported = Some(seen);
        Err(error.context(format!(
            "cannot use the changed identity in {}; the old one stays in use",
            self.dir.display()
        )))
    }
}

impl fmt::Debug for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Identity")
            .field("dir", &self.dir)
            .field("subject", &self.credentials.subject)
            .finish_non_exhaustive()
    }
}
