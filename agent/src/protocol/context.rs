//! What the protocol's parts share: the time, the links and the queue of actions.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::SocketAddr;
use std::time::Instant;

use kvferry::{Error, ErrorKind, Result, Transport};
use kvferry_core::limits;
use kvferry_core::wire::SegmentId;
use kvferry_core::wire::local::{ToWorker, Welcome};

use super::action::{Action, Measure, Order, Place, Purpose, Stage};
use super::peer::{Introduction, Lane, Process, ToSink, ToSource};
use super::placement::{Cause, DeviceRings, Fallback, Traffic};
use super::{LinkId, OrderId, RingId, WorkerId};

#[derive(Debug)]
pub(super) struct Context {
    pub now: Instant,
    pub transport: Transport,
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
    last_order: OrderId,
    last_segment: SegmentId,
}

#[derive(Debug)]
pub(super) struct Link {
    pub address: SocketAddr,
    /// Whether the peer has been authenticated and has greeted.
    pub up: bool,
    pub congested: bool,
    pub sent: u64,
    pub received: u64,
    /// Whether the source has introduced itself, as it does unless either side is of the first release.
    pub introduced: bool,
    /// What it said, on a link that this agent has dialled.
    pub source: Option<Introduction>,
    /// The lanes whose source has turned a device segment down, and when.
    pub unsuitable: BTreeMap<Lane, (Fallback, Instant)>,
}

impl Link {
    pub fn new(address: SocketAddr, up: bool) -> Self {
        Self {
            address,
            up,
            congested: false,
            sent: 0,
            received: 0,
            introduced: false,
            source: None,
            unsuitable: BTreeMap::new(),
        }
    }
}

impl Context {
    pub fn new(now: Instant, welcome: &Welcome) -> Self {
        let local = Link { introduced: true, ..Link::new(welcome.address, true) };
        Self {
            now,
            transport: welcome.transport,
            device_rings: DeviceRings::default(),
            process: Process::default(),
            actions: VecDeque::new(),
            links: BTreeMap::from([(LinkId::LOCAL, local)]),
            congested: BTreeSet::new(),
            doomed: VecDeque::new(),
            bytes_sent: 0,
            bytes_received: 0,
            moved_through: Traffic::default(),
            fallbacks: BTreeMap::new(),
            last_link: LinkId::LOCAL,
            last_order: OrderId::default(),
            last_segment: SegmentId::default(),
        }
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
        let peer = link.and_then(|id| self.links.get(&id)).filter(|link| link.up);
        self.act(Action::Measured(Measure::Failed(peer.map(|link| link.address), error.kind())));
    }

    pub fn sent(&mut self, link: LinkId, bytes: u64) {
        self.bytes_sent += bytes;
        if let Some(link) = self.links.get_mut(&link) {
            link.sent += bytes;
            self.actions.push_back(Action::Measured(Measure::Sent(link.address, bytes)));
        }
    }

    pub fn received(&mut self, link: LinkId, bytes: u64) {
        self.bytes_received += bytes;
        if let Some(link) = self.links.get_mut(&link) {
            link.received += bytes;
            self.actions.push_back(Action::Measured(Measure::Received(link.address, bytes)));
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
