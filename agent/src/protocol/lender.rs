//! The workers' receive segments, and the peers that they are lent to.
//!
//! A write cannot be called back. So a segment is lent again only after its borrower has returned it,
//! and one whose borrower is lost is quarantined: it is never used again, and another takes its place.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Instant;

use kvferry::limits::{DEVICE_SEGMENTS, HOST_SEGMENTS};
use kvferry::wire::SegmentId;
use kvferry::wire::local::{Slot, ToWorker};
use kvferry::{ErrorKind, Result};

use super::action::{Place, Purpose, Segment, Stage};
use super::context::{Context, violation};
use super::peer::ToSource;
use super::pump::LaneId;
use super::{Action, LinkId, OrderId, RingId, WorkerId, limits};

#[derive(Debug, Default)]
pub(super) struct Lender {
    rings: BTreeMap<RingId, Ring>,
    segments: BTreeMap<SegmentId, Held>,
    /// The lanes that have open legs, and how many.
    legs: BTreeMap<LaneId, usize>,
    loans: BTreeMap<LaneId, SegmentId>,
}

#[derive(Debug)]
struct Ring {
    place: Place,
    /// Those that are not quarantined.
    segments: BTreeSet<SegmentId>,
    /// How many of its lanes have open legs.
    lanes: usize,
    waiting: VecDeque<LaneId>,
    order: Option<OrderId>,
    /// Set by a failed order, so that the next waits for a tick.
    short_of_memory: bool,
}

#[derive(Debug)]
struct Held {
    /// `None` once the ring is closed.
    owner: Option<(WorkerId, RingId)>,
    segment: Segment,
    state: State,
    /// The slots that the worker has been given, and when.
    scattering: BTreeMap<u32, Instant>,
}

#[derive(Debug, PartialEq, Eq)]
enum State {
    Free,
    Lent { lane: LaneId, since: Instant, recalled: Option<Instant> },
    Quarantined,
}

impl Lender {
    pub fn slots_in_use(&self) -> usize {
        self.segments.values().map(|held| held.scattering.len()).sum()
    }

    pub fn lent(&self) -> usize {
        self.loans.len()
    }

    pub fn quarantined(&self) -> usize {
        self.segments.values().filter(|held| held.state == State::Quarantined).count()
    }

    pub fn segments_of(&self, ring: RingId) -> impl Iterator<Item = &Segment> {
        let ids = self.rings.get(&ring).into_iter().flat_map(|ring| &ring.segments);
        ids.map(|id| &self.segments[id].segment)
    }

    pub fn add_ring(&mut self, id: RingId, place: Place, first: Segment, cx: &mut Context) {
        let (segments, lanes, waiting, order, short_of_memory) = Default::default();
        self.rings.insert(id, Ring { place, segments, lanes, waiting, order, short_of_memory });
        self.add_segment(id, first, cx);
    }

    /// The ring that waits for this order.
    pub fn take_order(&mut self, order: OrderId) -> Option<RingId> {
        let (&id, ring) = self.rings.iter_mut().find(|(_, ring)| ring.order == Some(order))?;
        ring.order = None;
        Some(id)
    }

    pub fn add_segment(&mut self, id: RingId, segment: Segment, cx: &mut Context) {
        let ring = self.rings.get_mut(&id).expect("the ring is open");
        let (worker, scattering) = (ring.place.worker, BTreeMap::new());
        cx.tell_worker(worker, segment.announcement(&ring.place));
        ring.segments.insert(segment.remote.id);
        let held = Held { owner: Some((worker, id)), segment, state: State::Free, scattering };
        self.segments.insert(held.segment.remote.id, held);
        self.serve(id, cx);
    }

    /// Says whether the ring can go on, by taking turns with the segments that it has.
    pub fn order_failed(&mut self, id: RingId, cx: &mut Context) -> bool {
        let ring = self.rings.get_mut(&id).expect("the ring is open");
        ring.short_of_memory = true;
        let usable = !ring.segments.is_empty();
        self.serve(id, cx);
        usable
    }

    pub fn close_ring(&mut self, id: RingId, cx: &mut Context) {
        self.rings.remove(&id);
        let of_ring = |held: &Held| held.owner.is_some_and(|(_, ring)| ring == id);
        let ids = self.segments.iter().filter(|(_, held)| of_ring(held)).map(|(id, _)| *id);
        for id in ids.collect::<Vec<_>>() {
            let held = self.segments.get_mut(&id).expect("it was just seen");
            if let Some((worker, _)) = held.owner.take() {
                cx.tell_worker(worker, ToWorker::Unmap { id });
            }
            held.scattering.clear();
            held.recall(cx);
            self.free_if_done(id, cx);
        }
    }

    /// Whether a leg of the lane would take its ring past [`limits::LANES`].
    pub fn is_crowded(&self, lane: &LaneId) -> bool {
        let full = self.rings.get(&lane.1.ring).is_some_and(|ring| ring.lanes >= limits::LANES);
        full && !self.legs.contains_key(lane)
    }

    pub fn leg_opened(&mut self, lane: LaneId) {
        let legs = self.legs.entry(lane).or_default();
        *legs += 1;
        if let Some(ring) = self.rings.get_mut(&lane.1.ring).filter(|_| *legs == 1) {
            ring.lanes += 1;
        }
    }

    pub fn leg_closed(&mut self, lane: LaneId) {
        let last = |_: &LaneId, legs: &mut usize| {
            *legs -= 1;
            *legs == 0
        };
        if self.legs.extract_if(lane..=lane, last).next().is_some()
            && let Some(ring) = self.rings.get_mut(&lane.1.ring)
        {
            ring.lanes -= 1;
            ring.waiting.retain(|waiting| *waiting != lane);
        }
    }

    pub fn has_legs(&self, link: LinkId) -> bool {
        let from_link = self.legs.range((link, Default::default())..).next();
        from_link.is_some_and(|(lane, _)| lane.0 == link)
    }

    /// Gets the lane a segment, if it has legs and no segment.
    pub fn want(&mut self, lane: LaneId, cx: &mut Context) {
        if self.legs.contains_key(&lane)
            && !self.loans.contains_key(&lane)
            && let Some(ring) = self.rings.get_mut(&lane.1.ring)
            && !ring.waiting.contains(&lane)
        {
            ring.waiting.push_back(lane);
            self.serve(lane.1.ring, cx);
        }
    }

    /// Lends the ring's free segments to the lanes that wait, and finds more for the rest.
    fn serve(&mut self, id: RingId, cx: &mut Context) {
        let Some(ring) = self.rings.get_mut(&id) else { return };
        let most = if ring.place.gpu.is_some() { DEVICE_SEGMENTS } else { HOST_SEGMENTS };
        let can_grow = ring.segments.len() < most && !ring.short_of_memory;
        // Each recall that is under way will serve one lane.
        let mut spoken_for = BTreeSet::new();
        // A link with nothing for one lane has nothing for its next, so a long queue costs little.
        let mut unserved = BTreeSet::new();
        for lane in std::mem::take(&mut ring.waiting) {
            if unserved.contains(&lane.0) || !cx.is_up(lane.0) {
                ring.waiting.push_back(lane);
                continue;
            }
            let held = || ring.segments.iter().map(|id| (*id, &self.segments[id]));
            let of_peer = |held: &Held| held.borrower().is_some_and(|(link, _)| link == lane.0);
            // Half for each peer, so that a frozen one starves no other.
            let within_share = 2 * held().filter(|(_, held)| of_peer(held)).count() < most;
            let free = held().filter(|(_, held)| within_share && held.state == State::Free);
            let free = free.min_by_key(|(_, held)| held.scattering.len()).map(|(id, _)| id);
            let next_to_go = held().filter_map(|(id, held)| match held.state {
                State::Lent { since, recalled, .. } if within_share || of_peer(held) => {
                    let answering = recalled.is_none_or(|at| cx.now < at + limits::TICK);
                    (!spoken_for.contains(&id) && answering).then_some((
                        recalled.is_none(),
                        since,
                        id,
                    ))
                }
                _ => None,
            });
            let next_to_go = next_to_go.min().map(|(_, _, id)| id);
            match (free, next_to_go) {
                (Some(id), _) => {
                    self.segments.get_mut(&id).expect("it is the ring's").lend(lane, cx);
                    self.loans.insert(lane, id);
                    continue;
                }
                _ if within_share && can_grow => {
                    ring.order.get_or_insert_with(|| cx.order(&ring.place, [Purpose::Receive]));
                    unserved.insert(lane.0);
                }
                (_, Some(id)) => {
                    spoken_for.insert(id);
                    self.segments.get_mut(&id).expect("it is the ring's").recall(cx);
                }
                _ => drop(unserved.insert(lane.0)),
            }
            ring.waiting.push_back(lane);
        }
    }

    pub fn serve_all(&mut self, cx: &mut Context) {
        let waiting = self.rings.iter().filter(|(_, ring)| !ring.waiting.is_empty());
        for id in waiting.map(|(id, _)| *id).collect::<Vec<_>>() {
            self.serve(id, cx);
        }
    }

    /// The lane that may now write `len` bytes to the slot, if it is one of this link's.
    pub fn granted(&self, link: LinkId, slot: Slot, len: usize) -> Result<LaneId> {
        let open = |held: &&Held| {
            let Segment { slots, slot_len, .. } = held.segment;
            slot.index < slots && len <= slot_len && !held.scattering.contains_key(&slot.index)
        };
        let lane = self.segments.get(&slot.segment).filter(open).and_then(Held::borrower);
        lane.filter(|lane| lane.0 == link).ok_or_else(|| violation("a slot was not granted"))
    }

    /// The worker has been given this granted slot.
    pub fn hand_over(&mut self, slot: Slot, now: Instant) {
        if let Some(held) = self.segments.get_mut(&slot.segment) {
            held.scattering.insert(slot.index, now);
        }
    }

    pub fn emptied(&mut self, worker: WorkerId, slot: Slot, cx: &mut Context) -> Result<()> {
        let theirs = |held: &&mut Held| held.owner.is_some_and(|(owner, _)| owner == worker);
        let held = self.segments.get_mut(&slot.segment).filter(theirs);
        let found = held.and_then(|held| Some((held.scattering.remove(&slot.index)?, held)));
        let (since, held) =
            found.ok_or_else(|| violation("a slot was emptied that was not handed out"))?;
        cx.took(Stage::Scatter, since);
        if let Some((link, _)) = held.borrower() {
            cx.tell_source(link, ToSource::Credit { slot });
        }
        self.free_if_done(slot.segment, cx);
        Ok(())
    }

    pub fn returned(&mut self, link: LinkId, id: SegmentId, cx: &mut Context) -> Result<()> {
        let lane = self.segments.get(&id).and_then(Held::borrower).filter(|lane| lane.0 == link);
        let lane = lane.ok_or_else(|| violation("a segment was returned that was not lent"))?;
        self.loans.remove(&lane);
        self.segments.get_mut(&id).expect("it was lent").state = State::Free;
        self.free_if_done(id, cx);
        self.serve(lane.1.ring, cx);
        Ok(())
    }

    /// The link's legs must have been closed, though their direct reads may keep their lanes open.
    pub fn link_down(&mut self, link: LinkId, cx: &mut Context) {
        self.rings.values_mut().for_each(|ring| ring.waiting.retain(|lane| lane.0 != link));
        let lost = self.loans.extract_if(.., |lane, _| lane.0 == link);
        for (lane, id) in lost.collect::<Vec<_>>() {
            self.segments.get_mut(&id).expect("it was lent").state = State::Quarantined;
            if let Some(ring) = self.rings.get_mut(&lane.1.ring) {
                ring.segments.remove(&id);
            }
            self.free_if_done(id, cx);
        }
        self.serve_all(cx);
    }

    fn free_if_done(&mut self, id: SegmentId, cx: &mut Context) {
        let done = |_: &SegmentId, held: &mut Held| match held.state {
            State::Free => held.owner.is_none(),
            State::Lent { .. } => false,
            State::Quarantined => held.scattering.is_empty(),
        };
        for (_, held) in self.segments.extract_if(id..=id, done) {
            if let Some((worker, _)) = held.owner {
                cx.tell_worker(worker, ToWorker::Unmap { id });
            }
            cx.act(Action::Free { segment: id, quarantined: held.state == State::Quarantined });
        }
    }

    /// Asks for every segment back, so that none is quarantined when this agent leaves.
    pub fn recall_all(&mut self, cx: &mut Context) {
        self.segments.values_mut().for_each(|held| held.recall(cx));
    }

    pub fn tick(&mut self, cx: &mut Context) {
        self.rings.values_mut().for_each(|ring| ring.short_of_memory = false);
        self.serve_all(cx);
        for held in self.segments.values() {
            if let State::Lent { lane, recalled: Some(at), .. } = held.state
                && cx.now >= at + limits::RECALL_STALL
            {
                let why = format!("a segment was not returned within {:?}", limits::RECALL_STALL);
                cx.doomed.push_back((lane.0, ErrorKind::PeerUnavailable.because(why)));
            }
        }
    }
}

impl Held {
    fn borrower(&self) -> Option<LaneId> {
        match self.state {
            State::Lent { lane, .. } => Some(lane),
            _ => None,
        }
    }

    fn lend(&mut self, lane: LaneId, cx: &mut Context) {
        let Segment { ref remote, slots, slot_len, .. } = self.segment;
        let free = (0..slots).filter(|index| !self.scattering.contains_key(index));
        let (segment, free) = (remote.clone(), free.map(|index| 1 << index).sum());
        cx.tell_source(lane.0, ToSource::Lend { lane: lane.1, segment, slots, slot_len, free });
        self.state = State::Lent { lane, since: cx.now, recalled: None };
    }

    fn recall(&mut self, cx: &mut Context) {
        if let State::Lent { lane, recalled: recalled @ None, .. } = &mut self.state {
            *recalled = Some(cx.now);
            cx.tell_source(lane.0, ToSource::Recall { segment: self.segment.remote.id });
        }
    }
}
