//! Real handshakes over loopback, between identities in real folders.

mod issuing;
mod openssl;
mod renewal;

use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use quinn::crypto::rustls::HandshakeData;
use quinn::{ClientConfig, Connection, ConnectionError, Endpoint, ServerConfig};
use rustls::sign::CertifiedKey;
use tempfile::TempDir;

use super::files::{self, CA_CRT, CA_KEY, TLS_CRT, TLS_KEY};
use super::tls::{Configs, Membership};
use super::{Identity, Request, SERVER_NAME, create, issue};

const DAY: Duration = Duration::from_secs(24 * 60 * 60);

fn cluster() -> TempDir {
    let dir = TempDir::new().unwrap();
    create(dir.path()).unwrap();
    dir
}

fn node(cluster: impl AsRef<Path>, name: &str) -> TempDir {
    let dir = TempDir::new().unwrap();
    issue(cluster.as_ref(), dir.path(), &Request { name: name.into(), valid_for: DAY }).unwrap();
    dir
}

fn load(dir: impl AsRef<Path>) -> Identity {
    Identity::load(dir.as_ref()).unwrap()
}

fn read(dir: impl AsRef<Path>, name: &str) -> String {
    fs::read_to_string(dir.as_ref().join(name)).unwrap()
}

fn write(dir: impl AsRef<Path>, name: &str, text: impl AsRef<[u8]>) {
    fs::write(dir.as_ref().join(name), text).unwrap();
}

#[track_caller]
fn assert_says<T: std::fmt::Debug>(result: anyhow::Result<T>, cause: &str) {
    let message = format!("{:#}", result.unwrap_err());
    assert!(message.contains(cause), "{message:?} does not say {cause:?}");
}

fn listen(config: ServerConfig) -> Endpoint {
    Endpoint::server(config, "127.0.0.1:0".parse().unwrap()).unwrap()
}

/// The dialling and the accepting end of one handshake.
type Ends = (Result<Connection, ConnectionError>, Result<Connection, ConnectionError>);

async fn dial(config: ClientConfig, server: &Endpoint) -> Ends {
    let client = Endpoint::client("127.0.0.1:0".parse().unwrap()).unwrap();
    let connecting =
        client.connect_with(config, server.local_addr().unwrap(), SERVER_NAME).unwrap();
    tokio::join!(connecting, async { server.accept().await.unwrap().await })
}

async fn handshake(client: &Identity, server: &Identity) -> Ends {
    dial(
        ClientConfig::new(client.client_config()),
        &listen(ServerConfig::with_crypto(server.server_config())),
    )
    .await
}

async fn assert_carries_bytes(from: &Connection, to: &Connection) {
    let mut stream = from.open_uni().await.unwrap();
    stream.write_all(b"blocks").await.unwrap();
    stream.finish().unwrap();
    assert_eq!(to.accept_uni().await.unwrap().read_to_end(64).await.unwrap(), b"blocks");
}

async fn assert_peers(a: &Identity, b: &Identity) {
    for (client, server) in [(a, b), (b, a)] {
        let (dialled, accepted) = handshake(client, server).await;
        assert_carries_bytes(&dialled.unwrap(), &accepted.unwrap()).await;
    }
}

/// Shows a member a certificate and key that `Identity::load` would not take, in each role.
async fn assert_refused(member_dir: &Path, chain: &str, key: &str, cause: &str) {
    let mut roots = rustls::RootCertStore::empty();
    roots
        .add_parsable_certificates(files::certificates(CA_CRT, &read(member_dir, CA_CRT)).unwrap());
    let own = CertifiedKey::new(
        files::certificates(TLS_CRT, chain).unwrap(),
        files::key(TLS_KEY, key).unwrap(),
    );
    let Configs { link_server: server, link_client: client, .. } =
        Membership::new(roots).unwrap().configs(own).unwrap();
    let member = load(member_dir);

    let (_, accepted) =
        dial(ClientConfig::new(client), &listen(ServerConfig::with_crypto(member.server_config())))
            .await;
    let (dialled, _) =
        dial(ClientConfig::new(member.client_config()), &listen(ServerConfig::with_crypto(server)))
            .await;
    for error in [accepted.unwrap_err(), dialled.unwrap_err()] {
        assert!(error.to_string().contains(cause), "{error} does not say {cause:?}");
    }
}

#[tokio::test]
async fn one_folder_serves_every_node() {
    let dir = cluster();
    let (dialled, accepted) = handshake(&load(&dir), &load(&dir)).await;
    let (dialled, accepted) = (dialled.unwrap(), accepted.unwrap());
    assert_carries_bytes(&dialled, &accepted).await;
    let agreed = accepted.handshake_data().unwrap().downcast::<HandshakeData>().unwrap();
    assert_eq!(agreed.protocol.as_deref(), Some(&b"kvferry"[..]));
}

#[tokio::test]
async fn a_node_of_another_cluster_is_refused_in_both_roles() {
    let (ours, theirs) = (cluster(), cluster());
    assert_refused(ours.path(), &read(&theirs, TLS_CRT), &read(&theirs, TLS_KEY), "UnknownIssuer")
        .await;
}

#[tokio::test]
async fn a_members_certificate_is_useless_without_its_key() {
    let (ours, theirs) = (cluster(), cluster());
    assert_refused(ours.path(), &read(&ours, TLS_CRT), &read(&theirs, TLS_KEY), "BadSignature")
        .await;
}

#[tokio::test]
async fn a_client_without_a_certificate_is_refused() {
    let dir = cluster();
    let mut roots = rustls::RootCertStore::empty();
    roots.add_parsable_certificates(files::certificates(CA_CRT, &read(&dir, CA_CRT)).unwrap());
    #[expect(deprecated, reason = "any provider will do for a stranger")]
    let mut anonymous = rustls::ClientConfig::builder()
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(Membership::new(roots).unwrap()))
        .with_no_client_auth();
    anonymous.alpn_protocols = vec![b"kvferry".to_vec()];
    let anonymous = quinn::crypto::rustls::QuicClientConfig::try_from(anonymous).unwrap();
    let server = listen(ServerConfig::with_crypto(load(&dir).server_config()));
    let (_, accepted) = dial(ClientConfig::new(Arc::new(anonymous)), &server).await;
    assert_says(accepted.map_err(Into::into), "no certificates");
}

#[test]
fn a_missing_file_is_named() {
    for name in [CA_CRT, TLS_CRT, TLS_KEY] {
        let dir = cluster();
        fs::remove_file(dir.path().join(name)).unwrap();
        assert_says(Identity::load(dir.path()), &format!("{name} is missing"));
    }
    assert_says(Identity::load(&cluster().path().join(TLS_CRT)), "name the folder");
}

#[test]
fn files_from_two_clusters_are_named() {
    for (name, cause) in [
        (CA_CRT, "not issued by"),
        (TLS_KEY, "tls.key does not match"),
        (TLS_CRT, "does not match"),
    ] {
        let dir = cluster();
        write(&dir, name, read(cluster(), name));
        assert_says(Identity::load(dir.path()), cause);
    }
}

#[test]
fn dates_are_checked_and_named() {
    let node = node(cluster(), "node");
    let files = files::Files::read(node.path()).unwrap();
    let at = |time| super::Credentials::new(&files, time).map(drop);
    let now = SystemTime::now();
    assert_says(at(now + 2 * DAY), "tls.crt expired at");
    assert_says(at(now - 2 * DAY), "tls.crt is not valid until");
    assert_says(at(now + 4000 * DAY), "ca.crt expired at");
}

#[test]
fn files_may_be_saved_on_windows_or_pasted_from_yaml() {
    let dir = cluster();
    let expected = load(&dir).not_after();
    for name in [CA_CRT, TLS_CRT, TLS_KEY] {
        write(&dir, name, format!("\u{feff}  {}", read(&dir, name).replace('\n', " \r\n  ")));
    }
    assert_eq!(load(&dir).not_after(), expected);
}

#[test]
fn a_file_cut_anywhere_is_an_error_that_quotes_none_of_it() {
    let dir = cluster();
    for name in [CA_CRT, TLS_CRT, TLS_KEY] {
        let whole = read(&dir, name);
        let body = &whole.lines().nth(1).unwrap()[..16];
        for damaged in (0..whole.trim_end().len())
            .map(|end| whole[..end].to_owned())
            .chain([whole.replace('\n', " ")])
        {
            write(&dir, name, damaged);
            let message = format!("{:#}", Identity::load(dir.path()).unwrap_err());
            assert!(message.contains(name) && !message.contains(body), "{message}");
        }
        write(&dir, name, whole);
    }
}

#[test]
fn an_oversized_file_is_refused() {
    let dir = cluster();
    write(&dir, CA_CRT, vec![b'\n'; 2 << 20]);
    assert_says(Identity::load(dir.path()), "ca.crt has 2097152 bytes");
}
