//! What the protocol's parts share: the time, the links and the queue of actions.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::SocketAddr;
use std::time::Instant;

use kvferry::wire::SegmentId;
use kvferry::wire::local::ToWorker;
use kvferry::{Error, ErrorKind, Result, limits};

use super::action::{Action, Measure, Order, Place, Purpose, Stage};
use super::peer::{ToSink, ToSource};
use super::{LinkId, OrderId, WorkerId};

#[derive(Debug)]
pub(super) struct Context {
    pub now: Instant,
    pub actions: VecDeque<Action>,
    pub links: BTreeMap<LinkId, Link>,
    /// Workers that are not reading their sockets fast enough.
    pub congested: BTreeSet<WorkerId>,
    /// Links that must be closed, once the part that says so has returned.
    pub doomed: VecDeque<(LinkId, Error)>,
    pub bytes_sent: u64,
    pub bytes_received: u64,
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
}

impl Link {
    pub fn new(address: SocketAddr, up: bool) -> Self {
        Self { address, up, congested: false, sent: 0, received: 0 }
    }
}

impl Context {
    pub fn new(now: Instant, address: SocketAddr) -> Self {
        Self {
            now,
            actions: VecDeque::new(),
            links: BTreeMap::from([(LinkId::LOCAL, Link::new(address, true))]),
            congested: BTreeSet::new(),
            doomed: VecDeque::new(),
            bytes_sent: 0,
            bytes_received: 0,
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

    pub fn is_up(&self, link: LinkId) -> bool {
        self.links.get(&link).is_some_and(|link| link.up)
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
