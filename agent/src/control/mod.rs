//! The QUIC endpoint, and its connections to other agents, which are called *links*. Agents
//! exchange their control messages on a link, whichever transport moves the cache.

mod greeting;
mod link;
pub mod loss;
mod pauses;
mod reach;

use std::cell::{Cell, RefCell};
use std::net::{SocketAddr, UdpSocket};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result};
use kvferry::{Error, ErrorKind, Transport};
use kvferry_core::limits::HEARTBEAT;
use nix::sys::socket::{setsockopt, sockopt};
use quinn::{
    ClientConfig, Endpoint, EndpointConfig, MtuDiscoveryConfig, ServerConfig, TransportConfig,
};

pub use self::link::{Host, LinkHandle, dial};
use self::pauses::Pauses;
use crate::complaints::Complaints;
use crate::identity::Identity;

/// Handshakes at which a caller must first prove that it receives at its address.
const UNPROVEN_HANDSHAKES: usize = 32;
/// Handshakes at which callers are refused.
const HANDSHAKES: usize = 512;
/// quinn sends ten datagrams in one call, and the kernel takes 64 KiB in one.
const LARGEST_DATAGRAM: u16 = 6500;
/// Room for the bursts of a few slots. Without privilege the kernel caps it at `net.core.rmem_max`.
const SOCKET_BUFFER_BYTES: usize = 8 << 20;
/// Slots that one peer may be writing at once over `quic`.
const BULK_STREAMS: u32 = 256;

/// This agent's QUIC endpoint.
pub struct Control {
    endpoint: Endpoint,
    /// The address of its socket.
    bound: SocketAddr,
    /// The address in this agent's tickets.
    address: SocketAddr,
    /// Whether its links may carry the `quic` transport.
    carries_slots: bool,
    identity: Rc<RefCell<Identity>>,
    handshakes: Cell<usize>,
    refusals: Complaints,
    /// How long a peer may be quiet. A link takes the shorter of its two ends' settings.
    silence: Duration,
    pub pauses: Pauses,
}

impl Control {
    pub fn bind(listen: SocketAddr) -> Result<UdpSocket> {
        UdpSocket::bind(listen).with_context(|| {
            format!(
                "cannot listen on {listen}; give --listen a free port on an address of this node"
            )
        })
    }

    pub fn new(
        socket: UdpSocket,
        identity: Rc<RefCell<Identity>>,
        address: SocketAddr,
        transports: &[Transport],
        silence: Duration,
    ) -> Result<Self> {
        let carries_slots = transports.contains(&Transport::Quic);
        // A restarted agent derives the same key, so it can tell its old peers at once that their
        // connections are gone, where they would otherwise wait for a timeout.
        let mut config = EndpointConfig::new(Arc::new(identity.borrow().restart_key(address)));
        config
            .cid_generator(|| Box::new(quinn_proto::RandomConnectionIdGenerator::new(8)))
            .min_reset_interval(Duration::from_millis(1));
        if carries_slots {
            config.max_udp_payload_size(LARGEST_DATAGRAM)?;
            setsockopt(&socket, sockopt::RcvBufForce, &SOCKET_BUFFER_BYTES)
                .or_else(|_| setsockopt(&socket, sockopt::RcvBuf, &SOCKET_BUFFER_BYTES))?;
        }
        let bound = socket.local_addr()?;
        let endpoint = Endpoint::new(config, None, socket, Arc::new(quinn::TokioRuntime))?;
        let (handshakes, refusals) = (Cell::new(0), Complaints::default());
        let control = Self {
            endpoint,
            bound,
            address,
            carries_slots,
            identity,
            handshakes,
            refusals,
            silence,
            pauses: Pauses::new(Instant::now(), silence),
        };
        control.serve_identity();
        Ok(control)
    }

    /// `streams` is how many the other side may open.
    fn settings(&self, streams: u32) -> TransportConfig {
        let mut discovery = MtuDiscoveryConfig::default();
        discovery.upper_bound(LARGEST_DATAGRAM);
        let mut settings = TransportConfig::default();
        settings
            .max_idle_timeout(self.silence.try_into().ok())
            // Peers share a data centre. The default would make one lost packet cost a dial a second.
            .initial_rtt(Duration::from_millis(20))
            .max_concurrent_bidi_streams(streams.into())
            .max_concurrent_uni_streams(0u32.into())
            .datagram_receive_buffer_size(None)
            .mtu_discovery_config(self.carries_slots.then_some(discovery))
            // Credits bound the slots in flight. A shared window would let them hold up control.
            .send_window(u64::MAX)
            .stream_receive_window((4u32 << 20).into())
            .send_fairness(false);
        settings
    }

    fn client_config(&self) -> ClientConfig {
        let bulk = if self.carries_slots { BULK_STREAMS } else { 0 };
        let mut settings = self.settings(bulk);
        settings.keep_alive_interval(Some(HEARTBEAT));
        let mut config = ClientConfig::new(self.identity.borrow().client_config());
        config.transport_config(settings.into());
        config
    }

    fn serve_identity(&self) {
        let mut config = ServerConfig::with_crypto(self.identity.borrow().server_config());
        config
            .transport_config(self.settings(1).into())
            .migration(false)
            .max_incoming(HANDSHAKES)
            .incoming_buffer_size(64 << 10);
        self.endpoint.set_server_config(Some(config));
    }

    pub fn not_after(&self) -> SystemTime {
        self.identity.borrow().not_after()
    }

    /// A task that takes up renewed identities. Open links are not affected.
    pub fn follow_renewals(self: Rc<Self>) -> Result<impl Future<Output = ()>> {
        let mut renewals = self.identity.borrow().watch()?;
        Ok(async move {
            while let Some(renewed) = renewals.recv().await {
                let subject = renewed.subject();
                self.identity.replace(renewed);
                self.serve_identity();
                tracing::info!(subject, "took up a renewed identity");
            }
        })
    }

    /// Admits peers until the endpoint is closed.
    pub async fn accept(self: Rc<Self>, host: impl Host) {
        while let Some(incoming) = self.endpoint.accept().await {
            let handshakes = self.handshakes.get();
            if handshakes >= UNPROVEN_HANDSHAKES && !incoming.remote_address_validated() {
                drop(incoming.retry());
            } else if handshakes >= HANDSHAKES {
                incoming.refuse();
            } else {
                self.handshakes.set(handshakes + 1);
                tokio::task::spawn_local(link::answer(self.clone(), host.clone(), incoming));
            }
        }
    }

    fn complain(&self, error: &Error) {
        if self.refusals.is_due() {
            tracing::warn!(error = ?error.to_string(), "refused a caller");
        }
    }

    /// Tells every peer that this agent is leaving.
    pub async fn close(&self) {
        let (code, reason) = loss::farewell(&ErrorKind::Closed.because("it has shut down"));
        self.endpoint.close(code, &reason);
        // The packets leave at once. Waiting longer would only be for repeating them.
        let _ = tokio::time::timeout(Duration::from_millis(50), self.endpoint.wait_idle()).await;
    }
}
