//! What a card's parts share: the time, the rails, and the two queues of actions.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::SocketAddr;
use std::time::Instant;

use kvferry::{Error, Transport};
use kvferry_core::wire::SegmentId;
use kvferry_core::wire::local::ToWorker;

use super::pace::Pace;
use crate::protocol::action::{Action, Measure, Order, Place, Purpose, Stage};
use crate::protocol::ids::{CardId, LinkId, Numbers, OrderId, RailId, RingId, WorkerId};
use crate::protocol::link::Link;
use crate::protocol::peer::{Introduction, Lane, Process, ToSink, ToSource};
use crate::protocol::placement::{Cause, DeviceRings, Fallback, Fallbacks, OTHER_CARD, Traffic};

/// What holds for every card of an agent.
#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub device_rings: DeviceRings,
    pub process: Process,
    /// Whether a write needs its segment's key, so that a new key stops it.
    pub has_keys: bool,
    /// The most that is put in a slot.
    pub fill_bytes: usize,
}

/// What a card leaves for the front thread.
#[derive(Debug)]
pub(crate) enum Report {
    Act(Action),
    /// The link must be closed.
    Doomed(LinkId, Error),
    /// The worker must be cut off.
    Dismissed(WorkerId, Error),
    /// A rail that had a connection of its own is down.
    RailDown(RailId, Ending),
    /// The rate of one of the link's rails has changed, while a leg uses several.
    Paced(LinkId),
    /// The link has a slow write that is known to be moving.
    Moving(LinkId),
    /// A lost peer still holds a device segment, and is worth dialling.
    Absent(SocketAddr),
}

#[derive(Debug)]
pub(crate) enum Ending {
    /// Its writes have failed.
    Failed(Error),
    /// Its source has said so, after its last report of a slot.
    Retired,
    /// Its connection has ended, so reports of slots may be missing.
    Lost,
}

#[derive(Debug)]
pub(super) struct Rail {
    /// A rail that is not its own link is *wired*: it has a connection that the card's thread serves.
    pub link: LinkId,
    pub address: SocketAddr,
    pub up: bool,
    /// `None` on the local link.
    pub transport: Option<Transport>,
    pub device_loans: bool,
    /// On the pulling side, what the source has said of itself, with its name for this rail.
    pub source: Option<Introduction>,
    /// The lanes whose source has turned a device segment down, and when.
    pub unsuitable: BTreeMap<Lane, (Fallback, Instant)>,
    pub pace: Pace,
    /// On the pulling side, when its source last showed that its writes move.
    pub progressed: Option<Instant>,
    /// A link's counts include those of its other rails.
    pub moved: Moved,
}

/// Payload bytes.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Moved {
    pub sent: u64,
    pub received: u64,
}

impl Rail {
    pub fn of(id: LinkId, link: &Link) -> Self {
        Self {
            link: id,
            address: link.address,
            up: link.up,
            transport: link.ring_transport().filter(|_| id != LinkId::LOCAL),
            device_loans: link.device_loans,
            source: link.source.clone(),
            unsuitable: BTreeMap::new(),
            pace: Pace::default(),
            progressed: None,
            moved: Moved::default(),
        }
    }
}

#[derive(Debug)]
pub(super) struct Context {
    pub id: CardId,
    pub now: Instant,
    pub settings: Settings,
    pub rails: BTreeMap<RailId, Rail>,
    pub for_front: VecDeque<Report>,
    pub for_card: VecDeque<Action>,
    /// Whether the front thread is the one that is calling. Each thread counts its own measures.
    pub on_front: bool,
    pub moved: Moved,
    /// The part of `moved` that has crossed the card: not that of `quic`, or of pulls on one node.
    pub carried: Moved,
    pub moved_through: Traffic,
    pub fallbacks: Fallbacks,
    /// The rings that have their slots on a GPU, and on another card.
    pub elsewhere: BTreeSet<RingId>,
    pub numbers: Numbers,
}

impl Context {
    pub fn is_up(&self, rail: RailId) -> bool {
        self.rails.get(&rail).is_some_and(|rail| rail.up)
    }

    pub fn is_wired(&self, id: RailId) -> bool {
        self.rails.get(&id).is_some_and(|rail| rail.link != id)
    }

    pub fn ring_transport(&self, rail: RailId) -> Option<Transport> {
        self.rails.get(&rail)?.transport
    }

    pub fn may_use_host_rings(&self) -> bool {
        self.settings.device_rings != DeviceRings::Always
    }

    /// Why a ring that has no slots on a GPU here has none, unless its pool is in host memory.
    pub fn why_host_memory(&self, ring: RingId, place: &Place) -> Option<Fallback> {
        match self.elsewhere.contains(&ring) {
            true => Some(Cause::OtherCard.because(OTHER_CARD)),
            false => place.gpu.as_ref().and_then(|_| self.fallbacks.latest(ring)),
        }
    }

    pub fn uses_host_memory(&self, ring: RingId, place: &Place) {
        self.why_host_memory(ring, place)
            .into_iter()
            .for_each(|why| self.fallbacks.note(ring, why));
    }

    pub fn report(&mut self, report: Report) {
        self.for_front.push_back(report);
    }

    /// Has the rail's link closed.
    pub fn doom(&mut self, rail: RailId, error: Error) {
        if let Some(rail) = self.rails.get(&rail) {
            self.report(Report::Doomed(rail.link, error));
        }
    }

    /// For the front thread.
    pub fn act(&mut self, action: Action) {
        self.report(Report::Act(action));
    }

    /// For the thread that serves the rail.
    pub fn act_on(&mut self, rail: RailId, action: Action) {
        self.act_by(self.is_wired(rail), action);
    }

    fn act_by(&mut self, card: bool, action: Action) {
        if card { self.for_card.push_back(action) } else { self.act(action) }
    }

    pub fn tell_worker(&mut self, worker: WorkerId, message: ToWorker) {
        self.tell_worker_by(false, worker, message);
    }

    /// By the worker's queue to this card, or else by its socket.
    pub fn tell_worker_by(&mut self, queue: bool, worker: WorkerId, message: ToWorker) {
        self.act_by(queue, Action::ToWorker(worker, message));
    }

    pub fn tell_source(&mut self, rail: RailId, message: ToSource) {
        self.act_on(rail, Action::ToSource(rail, message));
    }

    pub fn tell_sink(&mut self, rail: RailId, message: ToSink) {
        self.act_on(rail, Action::ToSink(rail, message));
    }

    pub fn order(&mut self, place: &Place, purposes: impl IntoIterator<Item = Purpose>) -> OrderId {
        let order = Order::new(&self.numbers, place, self.id, purposes);
        let id = order.id;
        self.act(Action::Allocate(order));
        id
    }

    pub fn free(&mut self, segment: SegmentId, quarantined: bool) {
        self.act(Action::Free { segment, quarantined });
    }

    pub fn pace(&mut self, rail: RailId, change: impl FnOnce(&mut Pace, Instant)) {
        self.rails.entry(rail).and_modify(|rail| change(&mut rail.pace, self.now));
    }

    pub fn took(&mut self, stage: Stage, since: Instant) {
        self.measured(Measure::Took(stage, self.now.saturating_duration_since(since)));
    }

    pub fn sent(&mut self, rail: RailId, bytes: u64) {
        self.count(rail, |moved| moved.sent += bytes, |peer, by| Measure::Sent(peer, by, bytes));
    }

    pub fn received(&mut self, rail: RailId, bytes: u64) {
        self.count(
            rail,
            |moved| moved.received += bytes,
            |peer, by| Measure::Received(peer, by, bytes),
        );
    }

    fn count(
        &mut self,
        id: RailId,
        add: impl Fn(&mut Moved),
        measure: impl FnOnce(SocketAddr, Option<Transport>) -> Measure,
    ) {
        add(&mut self.moved);
        let Some(rail) = self.rails.get_mut(&id) else { return };
        add(&mut rail.moved);
        if matches!(rail.transport, Some(Transport::Rdma | Transport::Tcp)) {
            add(&mut self.carried);
        }
        let (link, measure) = (rail.link, measure(rail.address, rail.transport));
        if link != id {
            self.rails.entry(link).and_modify(|link| add(&mut link.moved));
        }
        self.measured(measure);
    }

    fn measured(&mut self, measure: Measure) {
        self.act_by(!self.on_front, Action::Measured(measure));
    }
}
