//! The segments that sinks have lent to this agent, and which of their slots it may write.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use kvferry::Result;
use kvferry_core::limits::SMALLEST_SLOT_BYTES;
use kvferry_core::wire::SegmentId;
use kvferry_core::wire::local::Slot;

use super::send_rings::{Pairing, SendRings, over_rdma};
use crate::protocol::context::{Context, require};
use crate::protocol::peer::{LaneId, Lent, Remote, ToSink};
use crate::protocol::placement::{Cause, Fallback};
use crate::protocol::{Action, LinkId, Reach, RingId, limits};

#[derive(Debug, Default)]
pub(crate) struct Borrowed {
    loans: BTreeMap<LaneId, Loan>,
    lanes: BTreeMap<(LinkId, SegmentId), LaneId>,
    recalled: BTreeSet<LaneId>,
    /// Lanes whose loans have no send slots chosen yet.
    unpaired: BTreeSet<LaneId>,
    /// Lanes whose sinks have been told that they need a segment.
    asked: BTreeSet<LaneId>,
}

#[derive(Debug)]
struct Loan {
    segment: Arc<Remote>,
    /// A reason for host memory is already in this agent's own words, and cut to length.
    lent: Lent,
    /// The ring that writes to it, and from which of its segments.
    from: Option<(RingId, SegmentId)>,
    way: Way,
    /// Whether its ring has ordered host slots for its sake, and has none yet.
    awaits_slots: bool,
    slots: u32,
    slot_len: usize,
    /// One bit for each slot that is granted and unused.
    free: u32,
    /// One bit for each slot that is kept for a gather or a write.
    busy: u32,
    /// When its turn began. Opening the way can take longer than a turn, so a loan that needs one
    /// starts its turn afterwards. Lanes that take turns might otherwise never send a byte.
    since: Option<Instant>,
    used: Instant,
}

/// The way from a device ring to a device segment on this machine.
#[derive(Debug, PartialEq, Eq)]
enum Way {
    Unneeded,
    Opening,
    Open,
}

impl Loan {
    fn has_had_its_turn(&self, now: Instant) -> bool {
        self.since.is_some_and(|since| now >= since + limits::LOAN_TURN)
    }
}

impl Borrowed {
    pub fn is_empty(&self) -> bool {
        self.loans.is_empty()
    }

    pub fn lend(
        &mut self,
        lane: LaneId,
        segment: Remote,
        lent: Lent,
        (slots, slot_len, free): (u32, usize, u32),
        now: Instant,
    ) -> Result<()> {
        let key = (lane.0, segment.id);
        let fits =
            (slot_len as u64).checked_mul(slots.into()).is_some_and(|len| len <= segment.len);
        let sound = (1..u32::BITS).contains(&slots) && free >> slots == 0;
        require(
            fits && sound && slot_len >= SMALLEST_SLOT_BYTES,
            "a segment has impossible slots",
        )?;
        let new = !self.loans.contains_key(&lane) && !self.lanes.contains_key(&key);
        require(new, "a segment was lent twice")?;
        let of_link = self.lanes.range((lane.0, SegmentId(0))..=(lane.0, SegmentId(u64::MAX)));
        require(of_link.count() < limits::LOANS_PER_LINK, "too many segments were lent")?;

        let segment = Arc::new(segment);
        let (from, way) = (None, Way::Unneeded);
        let loan = Loan {
            segment,
            lent,
            from,
            way,
            awaits_slots: false,
            slots,
            slot_len,
            free,
            busy: 0,
            since: Some(now),
            used: now,
        };
        self.loans.insert(lane, loan);
        self.unpaired.insert(lane);
        self.lanes.insert(key, lane);
        self.asked.remove(&lane);
        Ok(())
    }

    /// A credit or a recall may cross its segment's return, and then means nothing.
    pub fn credit(&mut self, link: LinkId, slot: Slot) -> Result<()> {
        let lane = self.lanes.get(&(link, slot.segment));
        let Some(loan) = lane.and_then(|lane| self.loans.get_mut(lane)) else { return Ok(()) };
        let away = slot.index < loan.slots && (loan.free | loan.busy) & 1 << slot.index == 0;
        require(away, "a slot was granted twice")?;
        loan.free |= 1 << slot.index;
        Ok(())
    }

    pub fn recall(&mut self, link: LinkId, segment: SegmentId) {
        self.recalled.extend(self.lanes.get(&(link, segment)));
    }

    /// Asks for a segment, unless the lane has one or has asked.
    pub fn need(&mut self, lane: LaneId, cx: &mut Context) {
        if !self.loans.contains_key(&lane) && self.asked.insert(lane) {
            cx.tell_sink(lane.0, ToSink::Need { lane: lane.1 });
        }
    }

    /// Chooses the send slots for each new loan whose lane has a `ring` with bytes to send.
    pub fn pair(
        &mut self,
        ring: impl Fn(&LaneId) -> Option<RingId>,
        rings: &mut SendRings,
        cx: &mut Context,
    ) {
        let wanted = self.unpaired.iter().filter_map(|lane| Some((*lane, ring(lane)?)));
        for (lane, ring) in wanted.collect::<Vec<_>>() {
            let loan = self.loans.get_mut(&lane).expect("it is lent");
            let pairing = rings.pair(ring, lane.0, &loan.lent, cx);
            loan.awaits_slots = matches!(pairing, Pairing::Wait);
            match (pairing, &loan.lent) {
                (Pairing::Check(from), &Lent::Device { handle: Some(handle), .. }) => {
                    (loan.from, loan.way, loan.since) = (Some((ring, from)), Way::Opening, None);
                    let to = loan.segment.clone();
                    cx.act(Action::Reach(Reach { link: lane.0, from, to, handle }));
                }
                (Pairing::From(from) | Pairing::Check(from), _) => loan.from = Some((ring, from)),
                (Pairing::Refuse(why), _) => self.give_back(lane, Some(why), cx),
                (Pairing::Wait, _) => continue,
            }
            self.unpaired.remove(&lane);
        }
    }

    pub fn awaits_slots(&self, lane: &LaneId) -> bool {
        self.loans.get(lane).is_some_and(|loan| loan.awaits_slots)
    }

    pub fn reached(
        &mut self,
        link: LinkId,
        segment: SegmentId,
        outcome: Result<()>,
        cx: &mut Context,
    ) {
        let Some(&lane) = self.lanes.get(&(link, segment)) else { return };
        let loan = self.loans.get_mut(&lane).expect("it is lent");
        loan.way = if outcome.is_ok() { Way::Open } else { Way::Unneeded };
        if let (Err(error), Lent::Device { insist: false, .. }) = (outcome, &loan.lent)
            && !over_rdma(link, cx)
        {
            let why = format!("the offering GPU cannot reach the pulling one's memory: {error}");
            self.give_back(lane, Some(Cause::NoPeerAccess.because(why)), cx);
        }
    }

    /// A lane's pool may have been registered again, on another ring than its loan is paired with.
    pub fn check_ring(&mut self, lane: LaneId, ring: RingId) {
        if self.loans.get(&lane).and_then(|loan| loan.from).is_some_and(|from| from.0 != ring) {
            self.recalled.insert(lane);
        }
    }

    /// The segment that the ring sends from, if the lane has credit.
    pub fn send_segment(&self, lane: &LaneId, ring: RingId, now: Instant) -> Option<SegmentId> {
        let loan =
            self.loans.get(lane).filter(|loan| loan.free != 0 && loan.way != Way::Opening)?;
        let over = self.recalled.contains(lane) && loan.has_had_its_turn(now);
        loan.from.filter(|from| from.0 == ring && !over).map(|from| from.1)
    }

    /// Takes a granted slot of a lane that has credit, and returns its index and length.
    pub fn reserve(&mut self, lane: &LaneId, now: Instant) -> (u32, usize) {
        let loan = self.loans.get_mut(lane).expect("the lane has credit");
        loan.since.get_or_insert(now);
        let index = loan.free.trailing_zeros();
        loan.free &= !(1 << index);
        loan.busy |= 1 << index;
        (index, loan.slot_len)
    }

    /// A reserved slot's segment, and its offset there.
    pub fn target(&self, lane: &LaneId, index: u32) -> (&Arc<Remote>, usize) {
        let loan = &self.loans[lane];
        (&loan.segment, index as usize * loan.slot_len)
    }

    pub fn release(&mut self, lane: &LaneId, index: u32, delivered: bool, now: Instant) {
        if let Some(loan) = self.loans.get_mut(lane) {
            loan.busy &= !(1 << index);
            loan.free |= u32::from(!delivered) << index;
            loan.used = now;
        }
    }

    /// Returns the recalled segments whose lanes have nothing to send, or have had their turn.
    pub fn settle(&mut self, wants: impl Fn(&LaneId) -> bool, cx: &mut Context) {
        let done = |lane: &&LaneId| {
            let loan = &self.loans[*lane];
            loan.busy == 0
                && loan.way != Way::Opening
                && (!wants(lane) || loan.has_had_its_turn(cx.now))
        };
        for lane in self.recalled.iter().filter(done).copied().collect::<Vec<_>>() {
            self.give_back(lane, None, cx);
        }
    }

    /// Marks the segments that have been unused for `idle` as recalled.
    pub fn expire(&mut self, idle: Duration, now: Instant) {
        // A lane that gets no send slot must not keep its segment for good.
        for loan in self.loans.values_mut().filter(|loan| loan.way != Way::Opening) {
            loan.since.get_or_insert(now);
        }
        let unused =
            self.loans.iter().filter(|(_, loan)| loan.busy == 0 && now >= loan.used + idle);
        self.recalled.extend(unused.map(|(lane, _)| *lane));
        // A sink ignores the need of a lane whose legs it has closed, so old needs must be forgotten.
        self.asked.clear();
    }

    fn give_back(&mut self, lane: LaneId, unsuitable: Option<Fallback>, cx: &mut Context) {
        self.recalled.remove(&lane);
        self.unpaired.remove(&lane);
        if let Some(loan) = self.loans.remove(&lane) {
            let segment = loan.segment.id;
            self.lanes.remove(&(lane.0, segment));
            if loan.way == Way::Open {
                cx.act(Action::Leave(lane.0, segment));
            }
            let message = match unsuitable {
                Some(why) => ToSink::Unsuitable { segment, why },
                None => ToSink::Return { segment },
            };
            cx.tell_sink(lane.0, message);
        }
    }

    pub fn link_down(&mut self, link: LinkId) {
        self.loans.retain(|lane, _| lane.0 != link);
        self.lanes.retain(|key, _| key.0 != link);
        self.recalled.retain(|lane| lane.0 != link);
        self.unpaired.retain(|lane| lane.0 != link);
        self.asked.retain(|lane| lane.0 != link);
    }
}
