//! Makes authorities and node certificates.

use std::fs::{self, DirBuilder, OpenOptions};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    Issuer, KeyPair, KeyUsagePurpose, PublicKeyData, SignatureAlgorithm,
};
use rustls::SignatureScheme;
use rustls::sign::Signer;

use super::check::{self, Credentials};
use super::files::{self, CA_CRT, CA_KEY, Files, TLS_CRT, TLS_KEY};

const YEAR: Duration = Duration::from_secs(31_557_600);
/// Long, because nothing renews these certificates, and an expiry stops a cluster.
const DEFAULT_VALIDITY: Duration = YEAR.saturating_mul(10);
const MAX_VALIDITY: Duration = YEAR.saturating_mul(100);
/// Covers a node whose clock is set to the wrong time zone.
const BACKDATING: Duration = Duration::from_secs(24 * 60 * 60);
/// RFC 5280's bound on a common name.
const MAX_NAME_CHARS: usize = 64;

/// What a new node certificate says.
#[derive(Clone, Debug)]
pub struct Request {
    /// Its common name, which is for people to read.
    pub name: String,
    /// How long it lasts, unless its authority ends sooner.
    pub valid_for: Duration,
}

impl Default for Request {
    fn default() -> Self {
        Self { name: "kvferry node".to_owned(), valid_for: DEFAULT_VALIDITY }
    }
}

/// Makes a new cluster in `dir`: an authority, and one certificate that any number of nodes may use.
pub fn create(dir: &Path) -> Result<()> {
    create_with(dir, &Request::default())
}

/// Like [`create`], with a chosen name and lifetime for the node certificate.
pub fn create_with(dir: &Path, request: &Request) -> Result<()> {
    let now = SystemTime::now();
    request.check()?;
    // Distinct names let an error, or a bundle during a change of authority, tell two clusters apart.
    let name = format!("kvferry cluster {:08x}", fastrand::u32(..));
    let mut params = params(&name, now, request.valid_for.max(DEFAULT_VALIDITY));
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    let key = KeyPair::generate()?;
    let authority = params.self_signed(&key)?.pem();
    let key = key.serialize_pem();
    let node = sign(authority, &key, request, now)?;
    write_new(dir, &node, Some(&key))
}

/// Writes an identity for one more node to `dir`, signed with `ca.crt` and `ca.key` from the folder `authority`.
pub fn issue(authority: &Path, dir: &Path, request: &Request) -> Result<()> {
    request.check()?;
    let read = |name| {
        files::read(authority, name)?
            .with_context(|| format!("{name} is missing; name the folder that `kvferry certs` first made for this cluster"))
    };
    let node = read(CA_CRT)
        .and_then(|authorities| sign(authorities, &read(CA_KEY)?, request, SystemTime::now()))
        .with_context(|| format!("cannot issue from the authority in {}", authority.display()))?;
    write_new(dir, &node, None)
}

impl Request {
    fn check(&self) -> Result<()> {
        ensure!(
            (1..=MAX_NAME_CHARS).contains(&self.name.chars().count())
                && !self.name.contains(char::is_control),
            "a certificate's name must have 1 to {MAX_NAME_CHARS} printable characters, unlike {:?}",
            self.name
        );
        ensure!(
            (Duration::from_secs(1)..=MAX_VALIDITY).contains(&self.valid_for),
            "a certificate must be valid for between a second and 100 years, not {}",
            humantime::format_duration(self.valid_for)
        );
        Ok(())
    }
}

fn params(name: &str, now: SystemTime, valid_for: Duration) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, name);
    params.not_before = (now - BACKDATING).into();
    params.not_after = (now + valid_for).into();
    params
}

/// A node's files, signed by whichever of `authorities` owns `authority_key`.
fn sign(
    authorities: String,
    authority_key: &str,
    request: &Request,
    now: SystemTime,
) -> Result<Files> {
    let authority_key = files::key(CA_KEY, authority_key)?;
    let bundle = files::certificates(CA_CRT, &authorities)?;
    let parsed = bundle
        .iter()
        .map(|der| Ok((der, check::parse(CA_CRT, der)?)))
        .collect::<Result<Vec<_>>>()?;
    let (der, authority) = parsed
        .iter()
        .filter(|(_, certificate)| check::belongs_to(&*authority_key, certificate))
        .max_by_key(|(_, certificate)| certificate.validity().not_after)
        .with_context(|| format!("{CA_KEY} does not match any certificate in {CA_CRT}"))?;
    let signer =
        AuthorityKey::new(&*authority_key, &authority.public_key().subject_public_key.data)?;

    let mut params = params(&request.name, now, request.valid_for);
    params.not_after =
        params.not_after.min(check::system_time(authority.validity().not_after).into());
    params.is_ca = IsCa::ExplicitNoCa;
    params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    params.extended_key_usages =
        vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
    params.use_authority_key_identifier_extension = true;
    let key = KeyPair::generate()?;
    let chain = params.signed_by(&key, &Issuer::from_ca_cert_der(der, signer)?)?.pem();

    let files = Files { authorities, chain, key: key.serialize_pem() };
    Credentials::new(&files, now)?;
    Ok(files)
}

/// Writes all of the files or none, and replaces nothing.
fn write_new(dir: &Path, node: &Files, authority_key: Option<&str>) -> Result<()> {
    let mut files = vec![
        (CA_CRT, &*node.authorities, 0o644),
        (TLS_CRT, &node.chain, 0o644),
        (TLS_KEY, &node.key, 0o600),
    ];
    files.extend(authority_key.map(|key| (CA_KEY, key, 0o600)));
    for (name, ..) in &files {
        let path = dir.join(name);
        ensure!(
            path.symlink_metadata().is_err(),
            "{} already exists, and an identity is never overwritten; name a new folder",
            path.display()
        );
    }
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(dir)
        .with_context(|| format!("cannot make the folder {}", dir.display()))?;

    let mut created = Vec::new();
    let written = files.iter().try_for_each(|&(name, text, mode)| {
        let path = dir.join(name);
        let mut write = || {
            let mut file =
                OpenOptions::new().write(true).create_new(true).mode(mode).open(&path)?;
            created.push(path.clone());
            file.write_all(text.as_bytes())?;
            file.sync_all()
        };
        write().with_context(|| format!("cannot write {}", path.display()))
    });
    if written.is_err() {
        for path in created {
            // The failed write is the error worth reporting.
            let _ = fs::remove_file(path);
        }
    }
    written
}

/// Lets rcgen sign with a key that rustls read. On its own it reads only PKCS#8, and openssl often writes SEC1 or PKCS#1.
struct AuthorityKey<'a> {
    signer: Box<dyn Signer>,
    algorithm: &'static SignatureAlgorithm,
    public: &'a [u8],
}

impl<'a> AuthorityKey<'a> {
    fn new(key: &dyn rustls::sign::SigningKey, public: &'a [u8]) -> Result<Self> {
        [
            (SignatureScheme::ECDSA_NISTP256_SHA256, &rcgen::PKCS_ECDSA_P256_SHA256),
            (SignatureScheme::ECDSA_NISTP384_SHA384, &rcgen::PKCS_ECDSA_P384_SHA384),
            (SignatureScheme::ED25519, &rcgen::PKCS_ED25519),
            (SignatureScheme::RSA_PKCS1_SHA256, &rcgen::PKCS_RSA_SHA256),
        ]
        .into_iter()
        .find_map(|(scheme, algorithm)| {
            Some(Self { signer: key.choose_scheme(&[scheme])?, algorithm, public })
        })
        .with_context(|| format!("{CA_KEY} is of a kind that cannot sign certificates"))
    }
}

impl rcgen::SigningKey for AuthorityKey<'_> {
    fn sign(&self, message: &[u8]) -> Result<Vec<u8>, rcgen::Error> {
        self.signer.sign(message).map_err(|_| rcgen::Error::RemoteKeyError)
    }
}

impl PublicKeyData for AuthorityKey<'_> {
    fn der_bytes(&self) -> &[u8] {
        self.public
    }

    fn algorithm(&self) -> &'static SignatureAlgorithm {
        self.algorithm
    }
}
