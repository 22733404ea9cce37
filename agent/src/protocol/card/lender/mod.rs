//! The workers' receive segments, and the peers that they are lent to.
//!
//! A write cannot be called back. So a segment is lent again only after its borrower has returned it,
//! and one whose borrower is lost is quarantined. In host memory it is never used again, and another
//! takes its place. On a GPU it waits until [nothing can write to it](super::quarantine).

mod held;
mod serve;

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use kvferry::{ErrorKind, Result};
use kvferry_core::wire::SegmentId;
use kvferry_core::wire::local::{Slot, ToWorker};

use self::held::{Held, SegmentState};
use self::serve::Kind;
use super::quarantine::Quarantine;
use crate::protocol::action::{Place, Segment, Stage};
use crate::protocol::card::context::Context;
use crate::protocol::peer::{Lane, LaneId, Remote, ToSource};
use crate::protocol::placement::Fallback;
use crate::protocol::refusal::{require, violation};
use crate::protocol::{Action, LinkId, OrderId, RailId, RingId, WorkerId, limits};

#[derive(Debug, Default)]
pub(crate) struct Lender {
    rings: BTreeMap<RingId, ReceiveRing>,
    segments: BTreeMap<SegmentId, Held>,
    /// The lanes that have open legs, and how many. They go by their link, whatever rails they use.
    legs: BTreeMap<(LinkId, Lane), usize>,
    loans: BTreeSet<(LaneId, SegmentId)>,
    pub quarantine: Quarantine,
}

#[derive(Debug)]
struct ReceiveRing {
    place: Place,
    /// Whether it has device segments, which it is given all at once.
    on_device: bool,
    /// All but the host segments that are quarantined.
    segments: BTreeSet<SegmentId>,
    /// How many of its lanes have open legs.
    lanes: usize,
    waiting: VecDeque<LaneId>,
    /// The lanes that have asked for more than one segment, and for how many.
    widening: BTreeMap<LaneId, u32>,
    order: Option<OrderId>,
    /// Set by a failed order, so that the next waits for a tick.
    short_of_memory: bool,
}

impl Lender {
    pub fn slots_in_use(&self) -> usize {
        self.segments.values().map(|held| held.scattering.len()).sum()
    }

    pub fn lent(&self) -> usize {
        self.loans.len()
    }

    pub fn quarantined(&self) -> usize {
        self.out_of_use().count()
    }

    /// GPU memory that cannot be used or freed, because of a lost peer.
    pub fn stranded_bytes(&self) -> u64 {
        self.out_of_use()
            .filter(|held| held.is_on_device())
            .map(|held| held.segment.remote.len)
            .sum()
    }

    fn out_of_use(&self) -> impl Iterator<Item = &Held> {
        let out = |held: &&Held| {
            matches!(held.state, SegmentState::Quarantined | SegmentState::Rekeying { .. })
        };
        self.segments.values().filter(out)
    }

    pub fn segments_of(&self, ring: RingId) -> impl Iterator<Item = &Segment> {
        let ids = self.rings.get(&ring).into_iter().flat_map(|ring| &ring.segments);
        ids.map(|id| &self.segments[id].segment)
    }

    pub fn has_segment(&self, id: SegmentId) -> bool {
        self.segments.contains_key(&id)
    }

    fn loans_of(&self, lane: LaneId) -> usize {
        self.loans.range((lane, SegmentId(0))..=(lane, SegmentId(u64::MAX))).count()
    }

    pub fn add_ring(&mut self, id: RingId, place: Place) {
        let ring = ReceiveRing {
            place,
            on_device: false,
            segments: BTreeSet::new(),
            lanes: 0,
            waiting: VecDeque::new(),
            widening: BTreeMap::new(),
            order: None,
            short_of_memory: false,
        };
        self.rings.insert(id, ring);
    }

    /// The ring that waits for this order.
    pub fn take_order(&mut self, order: OrderId) -> Option<RingId> {
        let (&id, ring) = self.rings.iter_mut().find(|(_, ring)| ring.order == Some(order))?;
        ring.order = None;
        Some(id)
    }

    pub fn add_segments(&mut self, id: RingId, segments: Vec<Segment>, cx: &mut Context) {
        let ring = self.rings.get_mut(&id).expect("the ring is open");
        for segment in segments {
            let (worker, location) = (ring.place.worker, segment.location(&ring.place));
            cx.tell_worker(worker, segment.announcement(&ring.place));
            ring.segments.insert(segment.remote.id);
            ring.on_device |= segment.is_on_device();
            let (owner, scattering) = (Some((worker, id)), BTreeMap::new());
            let held = Held { owner, segment, location, state: SegmentState::Free, scattering };
            self.segments.insert(held.segment.remote.id, held);
        }
        self.serve(id, cx);
    }

    /// Lanes take turns with the host segments that the ring has. Returns those that cannot, as it
    /// has none, by their links.
    pub fn order_failed(&mut self, id: RingId, cx: &mut Context) -> BTreeSet<LaneId> {
        self.rings.get_mut(&id).expect("the ring is open").short_of_memory = true;
        self.serve(id, cx);
        let has_none = self.segments_of(id).all(Segment::is_on_device);
        let waiting = self.rings[&id].waiting.iter().copied();
        // What a lane needs is not known until its source has introduced itself.
        let needs_host =
            |lane: &LaneId| cx.is_up(lane.0) && matches!(self.kind_for(*lane, cx), Kind::Host(_));
        let stuck = waiting.filter(|lane| has_none && needs_host(lane));
        stuck.map(|(rail, lane)| (cx.rails[&rail].link, lane)).collect()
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

    pub fn leg_closed(&mut self, lane: LaneId, cx: &Context) {
        let last = |_: &LaneId, legs: &mut usize| {
            *legs -= 1;
            *legs == 0
        };
        if self.legs.extract_if(lane..=lane, last).next().is_some()
            && let Some(ring) = self.rings.get_mut(&lane.1.ring)
        {
            ring.lanes -= 1;
            let other = |it: &LaneId| (cx.rails[&it.0].link, it.1) != lane;
            ring.waiting.retain(other);
            ring.widening.retain(|it, _| other(it));
        }
    }

    pub fn has_legs(&self, link: LinkId) -> bool {
        let from_link = self.legs.range((link, Default::default())..).next();
        from_link.is_some_and(|(lane, _)| lane.0 == link)
    }

    /// Gets the lane a segment, if it has legs and no segment.
    pub fn want(&mut self, lane: LaneId, cx: &mut Context) {
        if self.legs.contains_key(&(cx.rails[&lane.0].link, lane.1))
            && self.loans_of(lane) == 0
            && let Some(ring) = self.rings.get_mut(&lane.1.ring)
            && !ring.waiting.contains(&lane)
        {
            ring.waiting.push_back(lane);
            self.serve(lane.1.ring, cx);
        }
    }

    /// Gets the lane more segments, if no other lane has to wait for that.
    pub fn widen(&mut self, lane: LaneId, segments: u32, cx: &mut Context) {
        if self.legs.contains_key(&(cx.rails[&lane.0].link, lane.1))
            && let Some(ring) = self.rings.get_mut(&lane.1.ring)
        {
            ring.widening.insert(lane, segments.min(limits::SEGMENTS_PER_LANE));
            self.serve(lane.1.ring, cx);
        }
    }

    pub fn serve_all(&mut self, cx: &mut Context) {
        let waiting = self.rings.iter().filter(|(_, ring)| !ring.waiting.is_empty());
        for id in waiting.map(|(id, _)| *id).collect::<Vec<_>>() {
            self.serve(id, cx);
        }
    }

    /// The lane that may now write `len` bytes to the slot, if it is one of this rail's.
    pub fn granted(&self, rail: RailId, slot: Slot, len: usize) -> Result<LaneId> {
        let open = |held: &&Held| {
            let Segment { slots, slot_len, .. } = held.segment;
            slot.index < slots && len <= slot_len && !held.scattering.contains_key(&slot.index)
        };
        let lane = self.segments.get(&slot.segment).filter(open).and_then(Held::borrower);
        lane.filter(|lane| lane.0 == rail).ok_or_else(|| violation("a slot was not granted"))
    }

    pub fn is_scattering(&self, slot: Slot) -> bool {
        self.segments.get(&slot.segment).is_some_and(|it| it.scattering.contains_key(&slot.index))
    }

    /// The worker has been given this granted slot.
    pub fn hand_over(&mut self, slot: Slot, payload: usize, cx: &mut Context) {
        if let Some(held) = self.segments.get_mut(&slot.segment) {
            held.scattering.insert(slot.index, cx.now);
            *cx.moved_through.through(held.location) += payload as u64;
        }
    }

    pub fn emptied(&mut self, worker: WorkerId, slot: Slot, cx: &mut Context) -> Result<()> {
        let theirs = |held: &&mut Held| held.owner.is_some_and(|(owner, _)| owner == worker);
        let held = self.segments.get_mut(&slot.segment).filter(theirs);
        let found = held.and_then(|held| Some((held.scattering.remove(&slot.index)?, held)));
        let (since, held) =
            found.ok_or_else(|| violation("a slot was emptied that was not handed out"))?;
        cx.took(Stage::Scatter, since);
        if let Some((rail, _)) = held.borrower() {
            cx.tell_source(rail, ToSource::Credit { slot });
        }
        self.free_if_done(slot.segment, cx);
        Ok(())
    }

    /// With `unsuitable`, the lane is lent host memory for a while.
    pub fn returned(
        &mut self,
        rail: RailId,
        id: SegmentId,
        unsuitable: Option<Fallback>,
        cx: &mut Context,
    ) -> Result<()> {
        let lane = self.segments.get(&id).and_then(Held::borrower).filter(|lane| lane.0 == rail);
        let lane = lane.ok_or_else(|| violation("a segment was returned that was not lent"))?;
        let fitting = unsuitable.is_none() || self.segments[&id].is_on_device();
        require(fitting, "a segment in host memory was turned down")?;
        self.loans.remove(&(lane, id));
        if let Some((why, rail)) = unsuitable.zip(cx.rails.get_mut(&rail)) {
            if rail.unsuitable.len() >= limits::LANES {
                rail.unsuitable.pop_first();
            }
            rail.unsuitable.insert(lane.1, (why, cx.now));
        }
        self.segments.get_mut(&id).expect("it was lent").state = SegmentState::Free;
        self.free_if_done(id, cx);
        self.serve(lane.1.ring, cx);
        Ok(())
    }

    /// Quarantines all that is lent on the rail.
    pub fn rail_down(&mut self, rail: RailId, cx: &mut Context) {
        for ring in self.rings.values_mut() {
            ring.waiting.retain(|lane| lane.0 != rail);
            ring.widening.retain(|lane, _| lane.0 != rail);
        }
        let lost = self.loans.extract_if(.., |(lane, _)| lane.0 == rail);
        for (lane, id) in lost.collect::<Vec<_>>() {
            let held = self.segments.get_mut(&id).expect("it was lent");
            held.state = SegmentState::Quarantined;
            if held.is_on_device() {
                self.quarantine.admit(id, rail, cx);
            } else if let Some(ring) = self.rings.get_mut(&lane.1.ring) {
                ring.segments.remove(&id);
            }
            self.free_if_done(id, cx);
        }
        self.release(cx);
        self.serve_all(cx);
    }

    /// Takes device segments out of quarantine. Under RDMA each first gets a new key.
    fn release(&mut self, cx: &mut Context) {
        for id in self.quarantine.release(cx.now) {
            let held = self.segments.get_mut(&id).expect("quarantine keeps it");
            let keyed = cx.settings.has_keys;
            held.state =
                if keyed { SegmentState::Rekeying { ordered: false } } else { SegmentState::Free };
            self.free_if_done(id, cx);
        }
        for (&id, held) in &mut self.segments {
            if let SegmentState::Rekeying { ordered: ordered @ false } = &mut held.state {
                *ordered = true;
                cx.act(Action::Rekey(id));
            }
        }
    }

    pub fn rekeyed(&mut self, id: SegmentId, outcome: Result<Remote>, cx: &mut Context) {
        let held = self.segments.get_mut(&id).expect("it is kept until the answer");
        match outcome {
            Ok(remote) => (held.segment.remote, held.state) = (remote, SegmentState::Free),
            Err(_) => held.state = SegmentState::Rekeying { ordered: false },
        }
        self.free_if_done(id, cx);
        self.serve_all(cx);
    }

    fn free_if_done(&mut self, id: SegmentId, cx: &mut Context) {
        let done = |_: &SegmentId, held: &mut Held| match held.state {
            SegmentState::Free | SegmentState::Rekeying { ordered: false } => held.owner.is_none(),
            SegmentState::Lent { .. } | SegmentState::Rekeying { ordered: true } => false,
            SegmentState::Quarantined => !held.is_on_device() && held.scattering.is_empty(),
        };
        for (_, held) in self.segments.extract_if(id..=id, done) {
            if let Some((worker, _)) = held.owner {
                cx.tell_worker(worker, ToWorker::Unmap { id });
            }
            cx.free(id, held.state == SegmentState::Quarantined);
        }
    }

    /// Asks for every segment back, so that none is quarantined when this agent leaves.
    pub fn recall_all(&mut self, cx: &mut Context) {
        self.segments.values_mut().for_each(|held| held.recall(cx));
    }

    pub fn tick(&mut self, cx: &mut Context) {
        self.rings.values_mut().for_each(|ring| ring.short_of_memory = false);
        for rail in cx.rails.values_mut() {
            rail.unsuitable.retain(|_, (_, at)| cx.now < *at + limits::DEVICE_RETRY);
        }
        self.release(cx);
        self.serve_all(cx);
        self.promote(cx);
        self.trim(cx);
        for held in self.segments.values() {
            if let SegmentState::Lent { lane, recalled: Some(at), .. } = held.state
                && let progressed = cx.rails[&lane.0].progressed.unwrap_or(at)
                && cx.now >= at.max(progressed) + limits::RECALL_STALL
            {
                let why = format!(
                    "a segment was not returned, and nothing has arrived for {:?}",
                    limits::RECALL_STALL
                );
                cx.doom(lane.0, ErrorKind::PeerUnavailable.because(why));
            }
        }
    }
}
