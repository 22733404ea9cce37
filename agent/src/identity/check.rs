//! Puts an identity through the checks that its peers will make, so that a fault is named on the node
//! that has it, instead of surfacing elsewhere as a failed handshake.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, anyhow, ensure};
use humantime::format_rfc3339_seconds;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::sign::{CertifiedKey, SigningKey};
use rustls::{CertificateError, RootCertStore};
use x509_parser::prelude::{ASN1Time, FromDer, X509Certificate, X509Name, X509Version};

use super::files::{self, CA_CRT, Files, TLS_CRT, TLS_KEY};
use super::tls::{Configs, Membership};

/// An identity that passed.
#[derive(Clone)]
pub(super) struct Credentials {
    pub configs: Configs,
    pub subject: String,
    pub not_after: SystemTime,
}

impl Credentials {
    pub fn new(files: &Files, now: SystemTime) -> Result<Self> {
        let (roots, authorities_end) = authorities(&files.authorities, now)?;
        let chain = files::certificates(TLS_CRT, &files.chain)?;
        let key = files::key(TLS_KEY, &files.key)?;
        let parsed = chain.iter().map(|der| parse(TLS_CRT, der)).collect::<Result<Vec<_>>>()?;
        let leaf = &parsed[0];

        ensure!(
            belongs_to(&*key, leaf),
            "{TLS_KEY} does not match the first certificate in {TLS_CRT} ({}); the two must come from one \
             issuance, with the node's certificate before its chain",
            printable(leaf.subject())
        );
        ensure!(
            leaf.version() == X509Version::V3,
            "{TLS_CRT} is not an X.509 version 3 certificate; issue it with extensions, such as \
             extendedKeyUsage=serverAuth,clientAuth in openssl's -extfile"
        );
        ensure!(
            !leaf.is_ca(),
            "{TLS_CRT} is an authority's certificate (CA:TRUE); a node needs one that the authority issued, with CA:FALSE"
        );
        check_usages(leaf)?;

        let membership = Membership::new(roots)?;
        let unix_now = UnixTime::since_unix_epoch(now.duration_since(UNIX_EPOCH)?);
        membership
            .verify_both_roles(&chain[0], &chain[1..], unix_now)
            .map_err(|error| explain(error, leaf, now))?;

        let subject = printable(leaf.subject());
        // The chain verified, so any part of it that has already expired is not needed.
        let ends = parsed.iter().map(|certificate| system_time(certificate.validity().not_after));
        let not_after = ends
            .filter(|end| *end + Duration::from_secs(1) > now)
            .fold(authorities_end, SystemTime::min);
        let configs = membership.configs(CertifiedKey::new(chain, key))?;
        Ok(Self { configs, subject, not_after })
    }
}

/// The authorities that have not expired, and when the last will. rustls itself ignores an authority's dates.
fn authorities(text: &str, now: SystemTime) -> Result<(RootCertStore, SystemTime)> {
    let mut roots = RootCertStore::empty();
    let mut last_end = UNIX_EPOCH;
    for der in files::certificates(CA_CRT, text)? {
        let end = system_time(parse(CA_CRT, &der)?.validity().not_after);
        last_end = last_end.max(end);
        if end >= now {
            roots.add(der).with_context(|| {
                format!("{CA_CRT} holds a certificate that cannot be an authority")
            })?;
        }
    }
    ensure!(
        !roots.is_empty(),
        "{CA_CRT} expired at {}, and it is now {}; renew the cluster's authority",
        format_rfc3339_seconds(last_end),
        format_rfc3339_seconds(now)
    );
    Ok((roots, last_end))
}

/// A certificate that lists no usages at all may be used for anything.
fn check_usages(leaf: &X509Certificate<'_>) -> Result<()> {
    let usages = leaf
        .extended_key_usage()
        .with_context(|| format!("{TLS_CRT} has a damaged list of usages"))?;
    let missing = match usages.map(|usages| (usages.value.server_auth, usages.value.client_auth)) {
        None | Some((true, true)) => return Ok(()),
        Some((true, false)) => "the client usage",
        Some((false, true)) => "the server usage",
        Some((false, false)) => "the server and client usages",
    };
    Err(anyhow!(
        "{TLS_CRT} lacks {missing}, and an agent both dials and accepts; issue it with \
         extendedKeyUsage=serverAuth,clientAuth (openssl) or usages: [server auth, client auth] (cert-manager)"
    ))
}

fn explain(error: rustls::Error, leaf: &X509Certificate<'_>, now: SystemTime) -> anyhow::Error {
    let date =
        |time: UnixTime| format_rfc3339_seconds(UNIX_EPOCH + Duration::from_secs(time.as_secs()));
    let now = format_rfc3339_seconds(now);
    let rustls::Error::InvalidCertificate(cause) = error else {
        return anyhow!("peers would refuse {TLS_CRT}: {error}");
    };
    match cause {
        CertificateError::ExpiredContext { not_after, .. } => {
            anyhow!("{TLS_CRT} expired at {}, and it is now {now}; renew it", date(not_after))
        }
        CertificateError::NotValidYetContext { not_before, .. } => {
            anyhow!(
                "{TLS_CRT} is not valid until {}, and it is now {now}; check this node's clock",
                date(not_before)
            )
        }
        CertificateError::UnknownIssuer | CertificateError::BadSignature => anyhow!(
            "{TLS_CRT} was not issued by a current authority in {CA_CRT} (its issuer is {}); take both from the same \
             cluster, and put any intermediate certificates in {TLS_CRT}, after the node's",
            printable(leaf.issuer())
        ),
        CertificateError::UnsupportedSignatureAlgorithmContext { .. }
        | CertificateError::UnsupportedSignatureAlgorithmForPublicKeyContext { .. } => anyhow!(
            "{TLS_CRT} is signed with an unsupported algorithm; use ECDSA P-256 or P-384 with SHA-256 or SHA-384, \
             Ed25519, or RSA with SHA-256 or stronger"
        ),
        cause => anyhow!("peers would refuse {TLS_CRT}: {cause}"),
    }
}

pub(super) fn parse<'a>(name: &str, der: &'a CertificateDer<'_>) -> Result<X509Certificate<'a>> {
    let (_, certificate) = X509Certificate::from_der(der)
        .with_context(|| format!("{name} holds a damaged certificate"))?;
    Ok(certificate)
}

pub(super) fn belongs_to(key: &dyn SigningKey, certificate: &X509Certificate<'_>) -> bool {
    key.public_key().is_some_and(|public| public.as_ref() == certificate.public_key().raw)
}

/// Dates before 1970 count as 1970.
pub(super) fn system_time(time: ASN1Time) -> SystemTime {
    /// The end of 9999, which a time zone offset can pass, and later dates cannot be printed.
    const LATEST: i64 = 253_402_300_799;
    UNIX_EPOCH + Duration::from_secs(time.timestamp().clamp(0, LATEST).unsigned_abs())
}

/// cert-manager leaves the subject empty unless it is given a common name.
fn printable(name: &X509Name<'_>) -> String {
    match name.to_string() {
        name if name.is_empty() => "unnamed".to_owned(),
        name => name.escape_debug().to_string(),
    }
}
