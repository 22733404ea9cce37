//! The files of an identity folder, and their PEM.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use rustls::crypto::ring::sign::any_supported_type;
use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::SigningKey;

pub(super) const CA_CRT: &str = "ca.crt";
pub(super) const CA_KEY: &str = "ca.key";
pub(super) const TLS_CRT: &str = "tls.crt";
pub(super) const TLS_KEY: &str = "tls.key";

/// Several times a bundle of every public authority.
const MAX_FILE_BYTES: u64 = 1 << 20;

/// The text of the three files that an agent needs. Holds a secret, so it is not `Debug`.
#[derive(Clone, PartialEq)]
pub(super) struct Files {
    pub authorities: String,
    pub chain: String,
    pub key: String,
}

impl Files {
    /// Goes by path each time, since Kubernetes renews a secret by swapping a link.
    pub fn read(dir: &Path) -> Result<Self> {
        ensure!(
            !dir.is_file(),
            "it is a file; name the folder that holds {CA_CRT}, {TLS_CRT} and {TLS_KEY}"
        );
        let read = |name| {
            read(dir, name)?.with_context(|| {
                format!(
                    "{name} is missing; an identity is a folder with {CA_CRT}, {TLS_CRT} and {TLS_KEY}, \
                     such as `kvferry certs DIR` makes"
                )
            })
        };
        Ok(Self { authorities: read(CA_CRT)?, chain: read(TLS_CRT)?, key: read(TLS_KEY)? })
    }
}

/// A file's text, or `None` if there is no such file.
pub(super) fn read(dir: &Path, name: &str) -> Result<Option<String>> {
    let path = dir.join(name);
    let metadata = match fs::metadata(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        other => other.with_context(|| format!("cannot read {name}"))?,
    };
    ensure!(metadata.is_file(), "{name} is not a regular file");
    ensure!(
        metadata.len() <= MAX_FILE_BYTES,
        "{name} has {} bytes; the limit is {MAX_FILE_BYTES}",
        metadata.len()
    );
    let bytes = fs::read(&path).with_context(|| format!("cannot read {name}"))?;
    // PEM is ASCII, and whatever stands around its sections is ignored. Joining files with `cat` puts
    // byte order marks in the middle, and pasting from YAML leaves indentation.
    let text = String::from_utf8_lossy(&bytes).replace('\u{feff}', "");
    Ok(Some(text.lines().flat_map(|line| [line.trim(), "\n"]).collect()))
}

/// Group access is not reported: it is how Kubernetes hands a secret to a pod that is not root.
pub(super) fn warn_if_exposed(dir: &Path) {
    let path = dir.join(TLS_KEY);
    if fs::metadata(&path).is_ok_and(|metadata| metadata.permissions().mode() & 0o004 != 0) {
        tracing::warn!(?path, "the private key is readable by other users; run chmod 600 on it");
    }
}

/// Every certificate in the file called `name`: at least one.
pub(super) fn certificates(name: &str, text: &str) -> Result<Vec<CertificateDer<'static>>> {
    let certificates: Vec<_> = CertificateDer::pem_slice_iter(text.as_bytes())
        .collect::<Result<_, _>>()
        .map_err(|error| damaged(name, error))?;
    ensure!(
        !certificates.is_empty(),
        "{name} holds no certificate; it must be PEM, in ASCII or UTF-8, with a line -----BEGIN CERTIFICATE-----"
    );
    Ok(certificates)
}

/// The first private key in the file called `name`.
pub(super) fn key(name: &str, text: &str) -> Result<Arc<dyn SigningKey>> {
    ensure!(
        !text.contains("BEGIN ENCRYPTED PRIVATE KEY") && !text.contains("Proc-Type: 4,ENCRYPTED"),
        "{name} is encrypted; write it without a passphrase, with `openssl pkey -in {name} -out NEW`"
    );
    let der = match PrivateKeyDer::from_pem_slice(text.as_bytes()) {
        Err(pem::Error::NoItemsFound) => {
            bail!(
                "{name} holds no private key; it must be PEM (PKCS#8, PKCS#1 or SEC1), in ASCII or UTF-8"
            )
        }
        other => other.map_err(|error| damaged(name, error))?,
    };
    any_supported_type(&der).map_err(|_| {
        anyhow!("{name} is damaged, or not of a supported kind: ECDSA P-256 or P-384, Ed25519, or RSA of 2048 to 4096 bits")
    })
}

/// The parser's own messages quote the file, which may be a key.
fn damaged(name: &str, error: pem::Error) -> anyhow::Error {
    match error {
        pem::Error::MissingSectionEnd { .. } => {
            anyhow!("{name} is cut short: a BEGIN line has no END line")
        }
        pem::Error::IllegalSectionStart { .. } => {
            anyhow!("{name} is damaged: a BEGIN line does not end in five dashes")
        }
        _ => anyhow!("{name} is damaged: the text between BEGIN and END is not base64"),
    }
}
