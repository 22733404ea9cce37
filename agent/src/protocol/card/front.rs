//! What the front thread does to a card, with its lock held.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use kvferry::{ErrorKind, Result, Transport};
use kvferry_core::wire::local::{Backlog, Slot};
use kvferry_core::wire::{LegId, SegmentId};

use super::context::{Moved, Rail, Report};
use super::flow::Flow;
use super::{Card, Pulled};
use crate::protocol::action::{Action, Place, Segment};
use crate::protocol::ids::{LinkId, OrderId, RailId, RingId, WorkerId};
use crate::protocol::limits;
use crate::protocol::link::Link;
use crate::protocol::peer::{LaneId, Remote, ToSink};
use crate::protocol::placement::Traffic;

/// What a card holds now, and has moved.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Counts {
    pub slots_in_use: usize,
    pub lent: usize,
    pub borrows: bool,
    pub quarantined: usize,
    pub stranded_bytes: u64,
    pub moved: Moved,
    pub carried: Moved,
    pub moved_through: Traffic,
}

/// What an order of the card's own was for.
pub(crate) enum Ordered {
    Send(RingId),
    Receive(RingId),
}

impl Card {
    pub(crate) fn begin_on_front(&mut self, now: Instant) {
        self.begin(now);
        self.cx.on_front = true;
    }

    pub(crate) fn schedule(&mut self) {
        self.scheduler.run(&mut self.cx);
    }

    pub(crate) fn poll_report(&mut self) -> Option<Report> {
        self.cx.for_front.pop_front().or_else(|| {
            let due = !self.cx.for_card.is_empty() && !std::mem::replace(&mut self.woken, true);
            due.then_some(Report::Act(Action::Wake(self.cx.id)))
        })
    }

    pub(crate) fn counts(&self) -> Counts {
        Counts {
            slots_in_use: self.scheduler.slots_in_use() + self.lender.slots_in_use(),
            lent: self.lender.lent(),
            borrows: !self.scheduler.borrowed.is_empty(),
            quarantined: self.lender.quarantined(),
            stranded_bytes: self.lender.stranded_bytes(),
            moved: self.cx.moved,
            carried: self.cx.carried,
            moved_through: self.cx.moved_through,
        }
    }

    pub(crate) fn backlog(&self, now: Instant) -> Backlog {
        self.scheduler.waits.backlog(now)
    }

    /// Gives back the loans that have been unused for `idle`, and looks at every time limit.
    pub(crate) fn tick(&mut self, idle: Duration) {
        let now = self.cx.now;
        self.scheduler.borrowed.expire(idle, now);
        self.lender.tick(&mut self.cx);
        self.lender.quarantine.tick(&mut self.cx);
        for id in self.cx.rails.keys().copied().collect::<Vec<_>>() {
            self.ping(id, true);
            self.watch_writes(id);
        }
    }

    /// Gives a rail up once its writes have stopped. One that is only slow may take any time.
    fn watch_writes(&mut self, id: RailId) {
        let Some(rail) = self.cx.rails.get_mut(&id) else { return };
        let (now, link, address) = (self.cx.now, rail.link, rail.address);
        if rail.pace.stuck_for(now) >= limits::WRITE_STALL {
            let error = ErrorKind::Transport.because(format!(
                "a write did not finish, and has not moved for {:?}, although the agents reach each \
                 other; check the data network with `kvferry doctor --peer`",
                limits::WRITE_STALL
            ));
            if self.cx.is_wired(id) { self.fail_rail(id, error) } else { self.cx.doom(id, error) }
        } else if rail.pace.inspect(now) {
            match rail.transport {
                Some(Transport::Tcp) => self.cx.act(Action::Inspect(link, address)),
                // These writes travel on the link itself, which ends if nothing gets through.
                Some(Transport::Quic) => self.cx.report(Report::Moving(link)),
                _ => {}
            }
        }
    }

    pub(crate) fn writes_move(&mut self, link: LinkId) {
        let rails = self.cx.rails.values_mut().filter(|rail| rail.link == link);
        rails.for_each(|rail| rail.pace.moves(self.cx.now));
    }

    /// The link's source says the same of its own writes.
    pub(crate) fn source_writes(&mut self, link: LinkId) {
        let rails = self.cx.rails.values_mut().filter(|rail| rail.link == link);
        rails.for_each(|rail| rail.progressed = Some(self.cx.now));
    }

    pub(crate) fn filling_for(&self, time: Duration) -> Vec<WorkerId> {
        self.scheduler.stuck_workers(self.cx.now, time).collect()
    }
}

// Links and rails.
impl Card {
    /// The link is new, or has come up.
    pub(crate) fn meet(&mut self, id: LinkId, link: &Link) {
        self.cx.rails.insert(id, Rail::of(id, link));
        if link.up && link.dialled {
            self.lender.quarantine.met(id, &mut self.cx);
            self.lender.serve_all(&mut self.cx);
        }
    }

    pub(crate) fn knows(&self, rail: RailId) -> bool {
        self.cx.rails.contains_key(&rail)
    }

    /// `theirs` is the source's name for a rail of which this agent is the sink.
    pub(crate) fn add_rail(
        &mut self,
        id: RailId,
        (link, state): (LinkId, &Link),
        theirs: Option<RailId>,
    ) {
        let mut rail = Rail::of(link, state);
        rail.source.iter_mut().zip(theirs).for_each(|(source, name)| source.link = name);
        self.cx.rails.insert(id, rail);
    }

    /// Measures the round trip of a rail that this card writes on: for the first time, or `again`.
    fn ping(&mut self, id: RailId, again: bool) {
        let ours = |rail: &&mut Rail| rail.link != id && rail.source.is_none();
        if self
            .cx
            .rails
            .get_mut(&id)
            .filter(ours)
            .is_some_and(|rail| rail.pace.ping(self.cx.now, again))
        {
            self.cx.tell_sink(id, ToSink::Ping);
        }
    }

    /// The link's legs must have been closed.
    pub(crate) fn link_down(&mut self, link: LinkId) {
        let rails = self.cx.rails.iter().filter(|(_, rail)| rail.link == link).map(|(id, _)| *id);
        // The link itself is the oldest, and goes last.
        for rail in rails.rev().collect::<Vec<_>>() {
            self.remove_rail(rail);
        }
    }

    /// Asks the link's source to say when the writes of its lost rails have ended.
    pub(crate) fn ask_to_settle(&mut self, link: LinkId) {
        self.lender.quarantine.met(link, &mut self.cx);
    }

    pub(crate) fn settled(&mut self, link: LinkId, lost: RailId) {
        self.lender.quarantine.settled(link, lost, &self.cx);
    }

    pub(crate) fn peer_exited(&mut self, incarnation: u64) {
        self.lender.quarantine.exited(incarnation, self.cx.now);
    }

    pub(crate) fn rate(&self, rail: RailId) -> Option<f64> {
        self.cx.rails.get(&rail)?.pace.rate()
    }

    pub(crate) fn stalled_for(&self, rail: RailId) -> Duration {
        self.cx.rails.get(&rail).map_or(Duration::ZERO, |rail| rail.pace.stalled_for(self.cx.now))
    }

    pub(crate) fn moved_on(&self, rail: RailId) -> Moved {
        self.cx.rails.get(&rail).map(|rail| rail.moved).unwrap_or_default()
    }
}

// Rings.
impl Card {
    /// With `elsewhere`, the ring is on a GPU and on another card.
    pub(crate) fn add_ring(&mut self, id: RingId, place: &Place, elsewhere: bool) {
        self.scheduler.rings.add_ring(id, place.clone());
        self.lender.add_ring(id, place.clone());
        self.cx.elsewhere.extend(elsewhere.then_some(id));
    }

    pub(crate) fn add_send_slots(&mut self, ring: RingId, segment: &Segment) {
        self.scheduler.rings.add(ring, segment);
    }

    pub(crate) fn add_segments(&mut self, ring: RingId, segments: Vec<Segment>) {
        self.lender.add_segments(ring, segments, &mut self.cx);
    }

    pub(crate) fn close_ring(&mut self, id: RingId) {
        self.lender.close_ring(id, &mut self.cx);
        self.scheduler.close_ring(id, &mut self.cx);
        self.cx.elsewhere.remove(&id);
    }

    pub(crate) fn take_order(&mut self, order: OrderId) -> Option<Ordered> {
        let receive = self.lender.take_order(order).map(Ordered::Receive);
        receive.or_else(|| self.scheduler.rings.take_order(order).map(Ordered::Send))
    }

    /// Returns the lanes that cannot do without the receive segment that was not made.
    pub(crate) fn no_segment(&mut self, ring: RingId) -> BTreeSet<LaneId> {
        self.lender.order_failed(ring, &mut self.cx)
    }

    pub(crate) fn legs_awaiting_slots(&self, ring: RingId) -> Vec<LegId> {
        self.scheduler.legs_awaiting_slots(ring)
    }

    pub(crate) fn segments_of(&self, ring: RingId) -> Vec<Segment> {
        self.lender.segments_of(ring).cloned().collect()
    }

    /// Whether it is one of this card's own.
    pub(crate) fn has_segment(&self, id: SegmentId) -> bool {
        self.lender.has_segment(id) || self.scheduler.rings.has_segment(id)
    }

    pub(crate) fn rekeyed(&mut self, segment: SegmentId, outcome: Result<Remote>) {
        self.lender.rekeyed(segment, outcome, &mut self.cx);
    }
}

// The offering side.
impl Card {
    pub(crate) fn add_flow(&mut self, leg: LegId, flow: Flow) {
        // The card's thread may have lost the rail since the front thread last looked.
        if self.knows(flow.lane.0) {
            self.ping(flow.lane.0, false);
            if self.cx.is_wired(flow.lane.0) {
                self.scheduler.borrowed.ask_anew(flow.lane);
            }
            self.scheduler.add(leg, flow, self.cx.now);
        }
    }

    pub(crate) fn change_flow(&mut self, leg: LegId, change: impl FnOnce(&mut Flow)) {
        self.scheduler.update(leg, self.cx.now, change);
    }

    pub(crate) fn remove_flow(&mut self, leg: LegId) {
        self.scheduler.remove(leg, self.cx.now);
    }

    pub(crate) fn has_borrowed(&self, rail: RailId, segment: SegmentId) -> bool {
        self.scheduler.borrowed.has(rail, segment)
    }

    pub(crate) fn reached(&mut self, rail: RailId, segment: SegmentId, outcome: Result<()>) {
        self.scheduler.borrowed.reached((rail, segment), outcome, &mut self.cx);
    }

    /// Frees a slot whose copy has failed, and returns its leg.
    pub(crate) fn abandon(&mut self, slot: Slot) -> Option<LegId> {
        self.cx.pace(LinkId::LOCAL, |pace, now| pace.write_ended(now, now, 0));
        self.scheduler.abandon(slot, &mut self.cx)
    }
}

// The pulling side.
impl Card {
    pub(crate) fn open_pull(&mut self, leg: LegId, pulled: Pulled) {
        self.lender.leg_opened(pulled.lane);
        self.pulls.insert(leg, pulled);
    }

    /// Lends the leg a segment before its source asks, if it is clear on which rail.
    pub(crate) fn lend_early(&mut self, leg: LegId) {
        let Some(&Pulled { lane: (link, lane), striped, .. }) = self.pulls.get(&leg) else {
            return;
        };
        let mut wired =
            self.cx.rails.range(link..).filter(|(id, rail)| rail.link == link && **id != link);
        let rail = match striped {
            true => wired.next().filter(|_| wired.next().is_none()).map(|(id, _)| *id),
            false => Some(link),
        };
        rail.into_iter().for_each(|rail| self.lender.want((rail, lane), &mut self.cx));
    }

    /// The worker wants no more of the leg's slots. Says whether this card has given it any.
    pub(crate) fn close_pull(&mut self, leg: LegId) -> bool {
        self.pulls.remove(&leg).is_some_and(|pulled| pulled.fed)
    }

    /// A closed leg of the lane has no direct reads left.
    pub(crate) fn forget_pull(&mut self, lane: LaneId) {
        self.lender.leg_closed(lane, &self.cx);
    }

    pub(crate) fn is_crowded(&self, lane: &LaneId) -> bool {
        self.lender.is_crowded(lane)
    }

    pub(crate) fn has_pulls(&self, link: LinkId) -> bool {
        self.lender.has_legs(link)
    }

    pub(crate) fn check_write(&self, rail: RailId, slot: Slot, len: usize) -> Result<()> {
        self.lender.granted(rail, slot, len).map(drop)
    }

    /// Asks for every segment back, so that none is quarantined when this agent leaves.
    pub(crate) fn recall_all(&mut self) {
        self.lender.recall_all(&mut self.cx);
    }
}
