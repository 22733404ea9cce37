//! What the protocol's parts share: the time, the links and the queue of actions.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::SocketAddr;
use std::time::Instant;

use kvferry::{Error, ErrorKind, Result, Transport};
use kvferry_core::limits;
use kvferry_core::wire::local::{ToWorker, Welcome};
use kvferry_core::wire::{ChannelId, SegmentId};

use super::action::{Action, Measure, Order, Place, Purpose, Stage};
use super::link::Link;
use super::negotiation::{Agreement, StepDown, first_over_rings};
use super::peer::{Process, ToSink, ToSource};
use super::placement::{Cause, DeviceRings, Fallback, Traffic};
use super::{LinkId, OrderId, RingId, WorkerId};

#[derive(Debug)]
pub(super) struct Context {
    pub now: Instant,
    /// This agent's transports, in order of preference.
    pub transports: Vec<Transport>,
    /// How many connections each of its pulling channels has.
    pub connections: usize,
    /// The protocol version of each worker.
    pub versions: BTreeMap<WorkerId, u16>,
    pub device_rings: DeviceRings,
    pub process: Process,
    pub actions: VecDeque<Action>,
    pub links: BTreeMap<LinkId, Link>,
    /// Workers that are not reading their sockets fast enough.
    pub congested: BTreeSet<WorkerId>,
    /// Links that must be closed, once the part that says so has returned.
    pub doomed: VecDeque<(LinkId, Error)>,
    pub bytes_sent: u64,
    pub bytes_received: u64,
    pub moved_through: Traffic,
    /// For each ring of a GPU, why it last used host memory, and the causes that have been logged.
    fallbacks: BTreeMap<RingId, (Fallback, BTreeSet<Cause>)>,
    pub last_link: LinkId,
    pub last_channel: ChannelId,
    last_order: OrderId,
    last_segment: SegmentId,
}

impl Context {
    pub fn new(now: Instant, welcome: &Welcome) -> Self {
        let mut cx = Self {
            now,
            transports: Vec::new(),
            connections: 1,
            versions: BTreeMap::new(),
            device_rings: DeviceRings::default(),
            process: Process::default(),
            actions: VecDeque::new(),
            links: BTreeMap::new(),
            congested: BTreeSet::new(),
            doomed: VecDeque::new(),
            bytes_sent: 0,
            bytes_received: 0,
            moved_through: Traffic::default(),
            fallbacks: BTreeMap::new(),
            last_link: LinkId::LOCAL,
            last_order: OrderId::default(),
            last_segment: SegmentId::default(),
            last_channel: ChannelId::default(),
        };
        cx.set_transports(welcome.address, vec![welcome.transport]);
        cx
    }

    pub fn set_transports(&mut self, own: SocketAddr, transports: Vec<Transport>) {
        self.transports = transports;
        // The local link's legs always go between rings.
        let transports = vec![self.nixl_transport().unwrap_or(Transport::Quic)];
        let local = Link::accepted(own, Agreement { transports, device_loans: true });
        self.links.insert(LinkId::LOCAL, Link { introduced: true, ..local });
    }

    /// `rdma` or `tcp`, of which an agent has at most one.
    pub fn nixl_transport(&self) -> Option<Transport> {
        self.transports.iter().copied().find(|it| matches!(it, Transport::Rdma | Transport::Tcp))
    }

    /// What writes between the rings of a link's agents. `None` for the local link.
    pub fn ring_transport(&self, link: LinkId) -> Option<Transport> {
        self.links.get(&link).filter(|_| link != LinkId::LOCAL)?.ring_transport()
    }

    pub fn version_of(&self, worker: WorkerId) -> u16 {
        self.versions.get(&worker).copied().unwrap_or(1)
    }

    /// The transport in the `Welcome` of a worker, which must be one that its version knows.
    pub fn welcome_transport(&self, worker: WorkerId) -> Transport {
        match self.version_of(worker) {
            1 => first_over_rings(&self.transports).unwrap_or(Transport::Quic),
            _ => self.transports[0],
        }
    }

    /// Notes what the link's latest leg or channel uses.
    pub fn used(&mut self, link: LinkId, transport: Transport) {
        self.links.entry(link).and_modify(|link| link.latest = Some((transport, self.now)));
    }

    pub fn stepped_down(&mut self, peer: SocketAddr, StepDown { from, why }: &StepDown) {
        tracing::warn!(%peer, %from, ?why, "stepping down to the next transport");
        self.act(Action::Measured(Measure::SteppedDown(*from)));
    }

    pub fn act(&mut self, action: Action) {
        self.actions.push_back(action);
    }

    pub fn tell_worker(&mut self, worker: WorkerId, message: ToWorker) {
        self.act(Action::ToWorker(worker, message));
    }

    pub fn tell_source(&mut self, link: LinkId, message: ToSource) {
        self.act(Action::ToSource(link, message));
    }

    pub fn tell_sink(&mut self, link: LinkId, message: ToSink) {
        self.act(Action::ToSink(link, message));
    }

    pub fn order(&mut self, place: &Place, purposes: impl IntoIterator<Item = Purpose>) -> OrderId {
        let segments = purposes.into_iter().map(|what| (self.last_segment.fresh(), what)).collect();
        let id = self.last_order.fresh();
        self.act(Action::Allocate(Order { id, place: place.clone(), segments }));
        id
    }

    pub fn free(&mut self, segment: SegmentId) {
        self.act(Action::Free { segment, quarantined: false });
    }

    pub fn may_use_host_rings(&self) -> bool {
        self.device_rings != DeviceRings::Always
    }

    /// Notes that the ring of a GPU's pool uses host memory.
    pub fn fell_back(&mut self, ring: RingId, why: Fallback) {
        let mut logged = self.fallbacks.remove(&ring).map(|(_, logged)| logged).unwrap_or_default();
        if logged.insert(why.cause) && why.cause != Cause::Configured {
            let cause = why.cause.name();
            tracing::warn!(ring = ring.0, cause, why = ?why.detail, "a GPU's pool uses pinned host memory");
        }
        self.fallbacks.insert(ring, (why, logged));
    }

    pub fn fallback(&self, ring: RingId) -> Option<&Fallback> {
        self.fallbacks.get(&ring).map(|(why, _)| why)
    }

    pub fn forget_ring(&mut self, ring: RingId) {
        self.fallbacks.remove(&ring);
    }

    pub fn is_up(&self, link: LinkId) -> bool {
        self.links.get(&link).is_some_and(|link| link.up)
    }

    /// An answer to a message of version 2 is of version 2, which the first release must never be sent.
    pub fn require_version_2(&self, link: LinkId) -> Result<()> {
        require(self.links[&link].introduced, "a message of version 2 came on a link of version 1")
    }

    pub fn took(&mut self, stage: Stage, since: Instant) {
        self.act(Action::Measured(Measure::Took(stage, self.now.saturating_duration_since(since))));
    }

    pub fn failed(&mut self, link: Option<LinkId>, error: &Error) {
        self.count_failure(link, error.kind());
    }

    pub fn count_failure(&mut self, link: Option<LinkId>, kind: ErrorKind) {
        let peer = link.and_then(|id| self.links.get(&id)).filter(|link| link.up);
        self.act(Action::Measured(Measure::Failed(peer.map(|link| link.address), kind)));
    }

    /// The counts saturate, as workers report some of the bytes and may report any number.
    pub fn sent(&mut self, link: LinkId, transport: Option<Transport>, bytes: u64) {
        self.bytes_sent = self.bytes_sent.saturating_add(bytes);
        if let Some(link) = self.links.get_mut(&link) {
            link.sent = link.sent.saturating_add(bytes);
            self.actions.push_back(Action::Measured(Measure::Sent(link.address, transport, bytes)));
        }
    }

    pub fn received(&mut self, link: LinkId, transport: Option<Transport>, bytes: u64) {
        self.bytes_received = self.bytes_received.saturating_add(bytes);
        if let Some(link) = self.links.get_mut(&link) {
            link.received = link.received.saturating_add(bytes);
            let measure = Measure::Received(link.address, transport, bytes);
            self.actions.push_back(Action::Measured(measure));
        }
    }
}

/// The error for which a worker or a peer is cut off.
pub(super) fn violation(what: &str) -> Error {
    ErrorKind::Protocol.because(format!("the protocol was broken: {what}"))
}

pub(super) fn require(holds: bool, otherwise: &str) -> Result<()> {
    if holds { Ok(()) } else { Err(violation(otherwise)) }
}

/// Refuses a request that would pass a limit, unless there is `room`.
pub(super) fn within(room: bool, most: usize, what: &str) -> Result<()> {
    let refusal = || ErrorKind::Limit.because(format!("the limit is {most} {what}; retry"));
    room.then_some(()).ok_or_else(refusal)
}

/// What is relayed must fit the next hop's frame, or that hop would blame this agent.
pub(super) fn relayable(bytes: usize) -> Result<()> {
    require(bytes <= limits::PAYLOAD_BYTES, "a message is too large to relay")
}
