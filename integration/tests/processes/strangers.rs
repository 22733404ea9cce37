//! Garbage and well-formed nonsense, on the socket and on the port of an agent that the test started.

use std::io::{ErrorKind as Io, Read, Write};
use std::net::{SocketAddr, UdpSocket};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use kvferry::Error;
use kvferry::ErrorKind::*;
use kvferry_core::limits;
use kvferry_core::wire::codec::{Frames, push_frame};
use kvferry_core::wire::local::{Slot, ToAgent, ToWorker};
use kvferry_core::wire::{Hello, PoolId, SegmentId};
use kvferry_integration::{Agent, Geometry, PATIENCE};

use crate::fixture::{Pair, assert_fails, assert_mentions, transfer};

fn on_loopback() -> Pair {
    Pair::on_loopback("quic", [&Geometry::default(); 2], |agent| agent)
}

/// The worker's end of the socket, with no library in between.
struct RawWorker {
    socket: UnixStream,
    frames: Frames,
}

impl RawWorker {
    fn connect(agent: &Agent) -> Self {
        let socket = UnixStream::connect(&agent.command.socket).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        Self { socket, frames: Frames::default() }
    }

    fn greet(agent: &Agent) -> Self {
        let mut worker = Self::connect(agent);
        worker.send(&Hello::default());
        worker.receive::<Hello>().unwrap();
        worker.send(&ToAgent::Heartbeat);
        worker
    }

    fn send(&mut self, message: &impl serde::Serialize) {
        let mut bytes = Vec::new();
        push_frame(message, &mut bytes);
        self.write(&bytes);
    }

    /// The agent may hang up before it has read everything.
    fn write(&mut self, bytes: &[u8]) {
        let _ = self.socket.write_all(bytes);
    }

    fn receive<T: serde::de::DeserializeOwned>(&mut self) -> Option<T> {
        loop {
            if let Some(message) = self.frames.pop().unwrap() {
                return Some(message);
            }
            let mut bytes = [0; 4096];
            match self.socket.read(&mut bytes) {
                Ok(0) => return None,
                Ok(len) => self.frames.extend(&bytes[..len]),
                Err(error) if error.kind() == Io::ConnectionReset => return None,
                Err(error) => panic!("the agent neither speaks nor hangs up: {error}"),
            }
        }
    }

    /// Reads until the agent hangs up, and returns the reason that it gave.
    fn goodbye(mut self) -> Result<(), Error> {
        match std::iter::from_fn(|| self.receive()).last() {
            Some(ToWorker::Goodbye(error)) => Err(error),
            _ => Ok(()),
        }
    }
}

#[test]
fn the_socket_is_private_to_its_user() {
    let pair = Pair::on_loopback("local", [&Geometry::default(); 2], |mut agent| {
        agent.wrapper = "sh -c 'umask 0; exec \"$0\" \"$@\"'".into();
        agent
    });
    let mode = std::fs::metadata(&pair.prefill().command.socket).unwrap().permissions().mode();
    assert_eq!(mode & 0o077, 0, "{mode:o}");
}

#[test]
fn garbage_on_the_socket_is_cut_off_and_harms_nobody() {
    let (pair, mut random) = (on_loopback(), fastrand::Rng::with_seed(1));
    let agent = pair.prefill();
    pair.under_load(|| {
        let mut browser = RawWorker::connect(agent);
        browser.write(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n");
        browser.receive::<Hello>();
        assert_fails(browser.goodbye(), Protocol, "past the limit");

        let mut oversized = RawWorker::greet(agent);
        oversized.write(&(limits::FRAME_BYTES as u32 + 1).to_le_bytes());
        assert_fails(oversized.goodbye(), Protocol, "past the limit");

        for _ in 0..200 {
            // A small first byte names a real message, so that decoding gets further.
            let mut frame = vec![random.u8(..20)];
            frame.extend((0..random.usize(..40)).map(|_| random.u8(..4) * random.u8(..64)));
            let mut worker = RawWorker::greet(agent);
            worker.write(
                &[&(frame.len() as u32).to_le_bytes(), &frame[..], &[1, 0, 0, 0, 200]].concat(),
            );
            let _ = worker.goodbye();
        }
    });
    agent.wait_status("only the real worker", |status| status.is_idle() && status.workers == 1);
}

#[test]
fn a_worker_that_asks_and_never_reads_is_cut_off_and_harms_nobody() {
    let pair = on_loopback();
    let (mut deaf, mut requests) = (RawWorker::greet(pair.prefill()), Vec::new());
    (0..1000).for_each(|_| push_frame(&ToAgent::Status, &mut requests));
    // Each answer has hundreds of bytes, so a thousand such writes would ask for far too many.
    assert!((0..1000).any(|_| deaf.socket.write_all(&requests).is_err()));
    pair.prefill().wait_for_log("does not read its agent's messages");
    pair.assert_serves();
}

#[test]
fn a_worker_of_an_incompatible_version_is_told_both_versions() {
    let pair = on_loopback();
    let mut hello = Hello::default();
    (hello.oldest, hello.newest, hello.software) = (900, 901, "99.0.0".into());
    let mut worker = RawWorker::connect(pair.prefill());
    worker.send(&hello);
    let theirs: Hello = worker.receive().unwrap();
    let refusal = hello.negotiate(&theirs).unwrap_err().to_string();
    assert_mentions(&refusal, env!("CARGO_PKG_VERSION"));
    assert_fails(worker.goodbye(), Incompatible, "99.0.0");
}

#[test]
fn a_worker_cannot_touch_anothers_pool_or_slots() {
    let pair = on_loopback();
    let halfway = pair.halfway();
    // The pool's id is no secret: it follows the agent's address in every pool address.
    let address = kvferry_core::wire::codec::encode(&pair.source.address().unwrap());
    let after_agent = kvferry_core::wire::codec::encode(&pair.prefill().address).len();
    let pool: PoolId = kvferry_core::wire::codec::decode(&address[after_agent..][..9]).unwrap();

    let mut thief = RawWorker::greet(pair.prefill());
    thief.send(&ToAgent::Unregister { pool });
    thief.send(&ToAgent::Register { pool, gpu: None, host_ring: None });
    let taken = std::iter::from_fn(|| thief.receive()).find_map(|message| match message {
        ToWorker::Registered { outcome, .. } => Some(outcome.is_ok()),
        _ => None,
    });
    assert_ne!(taken, Some(true));
    drop(thief);

    for (agent, segment) in pair.agents.iter().flat_map(|agent| (0..4).map(move |id| (agent, id))) {
        let slot = Slot { segment: SegmentId(segment), index: 0 };
        for message in [ToAgent::Emptied { slot }, ToAgent::Filled { slot, chunk: None }] {
            let mut meddler = RawWorker::greet(agent);
            meddler.send(&message);
            assert_fails(meddler.goodbye(), Protocol, "slot");
        }
    }
    halfway.finish(&pair.sink);
    pair.wait_idle();
    pair.assert_serves();
}

#[test]
fn connections_that_say_nothing_are_dropped_and_delay_nobody() {
    let pair = on_loopback();
    pair.assert_serves();
    let before = pair.prefill().usage().descriptors;
    let mute: Vec<_> = (0..100).map(|_| RawWorker::connect(pair.prefill())).collect();
    pair.assert_serves();
    for mut worker in mute {
        worker.receive::<Hello>();
        let _ = worker.goodbye();
    }
    kvferry_integration::wait_until("closing them", || {
        pair.prefill().usage().descriptors <= before
    });
}

/// Starts QUIC handshakes with no certificate and no trust, and gives them `patience`.
async fn handshakes(to: SocketAddr, count: usize, patience: Duration) {
    #[expect(deprecated, reason = "the agent has only this provider too")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let mut tls = rustls::ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_root_certificates(rustls::RootCertStore::empty())
        .with_no_client_auth();
    tls.alpn_protocols = vec![b"kvferry".to_vec()];
    let tls = quinn::crypto::rustls::QuicClientConfig::try_from(tls).unwrap();
    let config = quinn::ClientConfig::new(Arc::new(tls));
    let endpoint = quinn::Endpoint::client("127.0.0.1:0".parse().unwrap()).unwrap();
    let attempts: Vec<_> =
        (0..count).map(|_| endpoint.connect_with(config.clone(), to, "kvferry").unwrap()).collect();
    let deadline = tokio::time::Instant::now() + patience;
    for attempt in attempts {
        let _ = tokio::time::timeout_at(deadline, attempt).await;
    }
}

#[test]
fn a_flood_of_unauthenticated_connections_stops_no_transfer_and_no_new_member() {
    let pair = on_loopback();
    let (agent, mut random) = (pair.prefill(), fastrand::Rng::with_seed(1));
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let relay = UdpSocket::bind("127.0.0.1:0").unwrap();
    relay.set_nonblocking(true).unwrap();
    let before = agent.usage();
    pair.under_load(|| {
        let mut bytes = [0; 2048];
        for _ in 0..20 {
            // Handshakes that fail.
            runtime.block_on(handshakes(agent.address, 25, Duration::from_millis(100)));
            // Handshakes that are never finished, since the relay passes no answer back.
            runtime.block_on(handshakes(
                relay.local_addr().unwrap(),
                50,
                Duration::from_millis(20),
            ));
            while let Ok((len, from)) = relay.recv_from(&mut bytes) {
                if from != agent.address {
                    relay.send_to(&bytes[..len], agent.address).unwrap();
                }
            }
            for _ in 0..50 {
                random.fill(&mut bytes);
                relay.send_to(&bytes[..random.usize(1..1400)], agent.address).unwrap();
            }
        }
        let member = Agent::start(agent.node(), &pair.identity, "quic");
        let pool = kvferry_integration::Worker::start(&member).register(&Geometry::default());
        transfer(&pair.source, &pool, 100);
        assert_eq!(agent.status().peers, 2);
    });
    let after = agent.usage();
    assert!(after.private_bytes < before.private_bytes + 50_000_000, "{before:?}, then {after:?}");
    assert!(agent.log().lines().count() < 100, "strangers can fill the log");
}
