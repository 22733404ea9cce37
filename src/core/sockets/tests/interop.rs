//! The record layer against rustls, going on from a real handshake.

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::sync::Arc;

use fastrand::Rng;
use parking_lot::Mutex;
use rustls::crypto::CryptoProvider;
use rustls::crypto::ring::{self, cipher_suite};
use rustls::pki_types::PrivateKeyDer;
use rustls::{ClientConfig, ClientConnection, Connection, KeyLog, RootCertStore};
use rustls::{ServerConfig, ServerConnection};

use super::{CIPHERS, Frame, KEY_IS_DUE, Receiver, keys, wire};
use crate::sockets::prefix::Prefix;
use crate::sockets::records::KEY_UPDATE_BYTES;
use crate::wire::channel::Cipher;
use crate::wire::codec;

#[derive(Debug, Default)]
struct Secrets(Mutex<BTreeMap<String, Vec<u8>>>);

impl KeyLog for Secrets {
    fn log(&self, label: &str, _: &[u8], secret: &[u8]) {
        self.0.lock().insert(label.into(), secret.into());
    }
}

/// Two ends that have shaken hands. Only what the server sends is tested.
struct Session {
    client: Connection,
    server: Connection,
    /// The server's traffic secret, under which it has sent nothing yet.
    secret: Vec<u8>,
}

impl Session {
    fn new(cipher: Cipher) -> Self {
        let suite = match cipher {
            Cipher::Aes128Gcm => cipher_suite::TLS13_AES_128_GCM_SHA256,
            Cipher::Aes256Gcm => cipher_suite::TLS13_AES_256_GCM_SHA384,
            Cipher::ChaCha20Poly1305 => cipher_suite::TLS13_CHACHA20_POLY1305_SHA256,
        };
        #[expect(deprecated, reason = "the agents use this provider too")]
        let provider =
            Arc::new(CryptoProvider { cipher_suites: vec![suite], ..ring::default_provider() });
        let identity = rcgen::generate_simple_self_signed(["node".into()]).unwrap();
        let key = PrivateKeyDer::Pkcs8(identity.signing_key.serialize_der().into());
        let (mut roots, secrets) = (RootCertStore::empty(), Arc::new(Secrets::default()));
        roots.add(identity.cert.der().clone()).unwrap();

        let mut server = ServerConfig::builder_with_provider(provider.clone())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(vec![identity.cert.der().clone()], key)
            .unwrap();
        (server.send_tls13_tickets, server.key_log) = (0, secrets.clone());
        let client = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(roots)
            .with_no_client_auth();
        let mut client: Connection =
            ClientConnection::new(client.into(), "node".try_into().unwrap()).unwrap().into();
        let mut server: Connection = ServerConnection::new(server.into()).unwrap().into();
        while client.is_handshaking() || server.is_handshaking() {
            feed(&mut server, &drain(&mut client));
            feed(&mut client, &drain(&mut server));
        }
        server.set_buffer_limit(None);
        let secret = secrets.0.lock()["SERVER_TRAFFIC_SECRET_0"].clone();
        Self { client, server, secret }
    }

    /// Has the server put a `KeyUpdate` that asks for none in return before its next bytes.
    fn update_servers_key(&mut self) {
        self.client.refresh_traffic_keys().unwrap();
        feed(&mut self.server, &drain(&mut self.client));
    }

    /// What rustls sends for these units.
    fn seal(&mut self, units: &[Vec<u8>]) -> Vec<u8> {
        units.iter().for_each(|unit| self.server.writer().write_all(unit).unwrap());
        drain(&mut self.server)
    }
}

fn drain(tls: &mut Connection) -> Vec<u8> {
    let mut wire = Vec::new();
    while tls.wants_write() {
        tls.write_tls(&mut wire).unwrap();
    }
    wire
}

/// Returns the plaintext.
fn feed(tls: &mut Connection, mut wire: &[u8]) -> Vec<u8> {
    let mut plaintext = Vec::new();
    while !wire.is_empty() {
        tls.read_tls(&mut wire).unwrap();
        let start = plaintext.len();
        plaintext.resize(start + tls.process_new_packets().unwrap().plaintext_bytes_to_read(), 0);
        tls.reader().read_exact(&mut plaintext[start..]).unwrap();
    }
    plaintext
}

fn frames() -> Vec<Frame> {
    let mut rng = Rng::with_seed(0);
    (0..40).map(|_| Frame::random(&mut rng, 200_000)).collect()
}

/// Three for each frame, of which the last is empty if it has no data.
fn units(frames: &[Frame]) -> Vec<Vec<u8>> {
    let of_frame = |(number, frame): (u64, &Frame)| {
        let head = codec::encode(&frame.head);
        [Prefix::of(number, &head).to_bytes().into(), head, frame.data.clone()]
    };
    (0..).zip(frames).flat_map(of_frame).collect()
}

#[test]
fn rustls_reads_what_a_writer_sends_and_would_have_sent_the_same_bytes() {
    let frames = frames();
    for cipher in CIPHERS {
        let mut session = Session::new(cipher);
        let wire = wire(Some(&keys(cipher, &session.secret, 0)), &frames);
        assert!(feed(&mut session.client, &wire) == units(&frames).concat(), "{cipher:?}");
        assert!(session.seal(&units(&frames)) == wire, "{cipher:?}");
    }
}

/// rustls cannot be started at a high record number, so it is given its own `KeyUpdate` in place of
/// the writer's. A reader accepts only one such message, and takes both rustls's and a writer's.
#[test]
fn rustls_reads_what_a_writer_sends_under_its_next_key() {
    let frames = frames();
    for cipher in CIPHERS {
        let mut session = Session::new(cipher);
        session.update_servers_key();
        let update = &session.seal(&[vec![0]])[..KEY_UPDATE_BYTES];
        let wire = wire(Some(&keys(cipher, &session.secret, KEY_IS_DUE)), &frames);
        let wire = [update, &wire[KEY_UPDATE_BYTES..]].concat();
        assert!(feed(&mut session.client, &wire) == units(&frames).concat(), "{cipher:?}");
    }
}

#[test]
fn a_reader_reads_what_rustls_sends_across_key_updates() {
    let frames = frames();
    for cipher in CIPHERS {
        let mut session = Session::new(cipher);
        // A worker goes on after the agent's one record.
        session.seal(&[b"verdict".into()]);
        let mut wire = Vec::new();
        for ten_frames in units(&frames).chunks(30) {
            wire.extend(session.seal(ten_frames));
            session.update_servers_key();
        }
        let unchanged = super::wire(Some(&keys(cipher, &session.secret, 1)), &frames).len();
        assert_eq!(wire.len(), unchanged + 3 * KEY_UPDATE_BYTES);

        let (mut near, mut receiver) = Receiver::new(Some(&keys(cipher, &session.secret, 1)));
        let sender = std::thread::spawn(move || near.write_all(&wire).map(|()| near));
        receiver.receive(frames.len()).unwrap();
        sender.join().unwrap().unwrap();
        assert!(receiver.frames == frames, "{cipher:?}");
    }
}
