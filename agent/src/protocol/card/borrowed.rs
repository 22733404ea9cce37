//! The segments that sinks have lent to this card, and which of their slots it may write.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use kvferry::Result;
use kvferry_core::limits::SMALLEST_SLOT_BYTES;
use kvferry_core::wire::SegmentId;
use kvferry_core::wire::local::Slot;

use super::context::Context;
use super::send_rings::{Pairing, SendRings, over_rdma};
use crate::protocol::action::{Action, Reach};
use crate::protocol::ids::{RailId, RingId};
use crate::protocol::limits;
use crate::protocol::peer::{LaneId, Lent, Remote, ToSink};
use crate::protocol::placement::{Cause, Fallback};
use crate::protocol::refusal::require;

/// A loan goes by its rail, and by the sink's name for the segment.
type LoanId = (RailId, SegmentId);

#[derive(Debug, Default)]
pub(crate) struct Borrowed {
    loans: BTreeMap<LoanId, Loan>,
    lanes: BTreeSet<(LaneId, SegmentId)>,
    recalled: BTreeSet<LoanId>,
    /// Loans that have no send slots chosen yet.
    unpaired: BTreeSet<LoanId>,
    /// How many segments each lane's sink has been asked for.
    asked: BTreeMap<LaneId, u32>,
}

#[derive(Debug)]
struct Loan {
    lane: LaneId,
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

    pub fn has(&self, rail: RailId, segment: SegmentId) -> bool {
        self.loans.contains_key(&(rail, segment))
    }

    fn of_lane(&self, lane: &LaneId) -> impl Iterator<Item = (LoanId, &Loan)> {
        let ids = self.lanes.range((*lane, SegmentId(0))..=(*lane, SegmentId(u64::MAX)));
        ids.map(|&((rail, _), segment)| ((rail, segment), &self.loans[&(rail, segment)]))
    }

    pub fn lend(
        &mut self,
        lane: LaneId,
        segment: Remote,
        lent: Lent,
        (slots, slot_len, free): (u32, usize, u32),
        cx: &Context,
    ) -> Result<()> {
        let id = (lane.0, segment.id);
        let fits =
            (slot_len as u64).checked_mul(slots.into()).is_some_and(|len| len <= segment.len);
        let sound = (1..u32::BITS).contains(&slots) && free >> slots == 0;
        require(
            fits && sound && slot_len >= SMALLEST_SLOT_BYTES,
            "a segment has impossible slots",
        )?;
        let most = if cx.is_wired(lane.0) { limits::SEGMENTS_PER_LANE } else { 1 };
        let new = !self.loans.contains_key(&id) && self.of_lane(&lane).count() < most as usize;
        require(new, "a segment was lent twice")?;
        let of_rail = self.loans.range((lane.0, SegmentId(0))..=(lane.0, SegmentId(u64::MAX)));
        require(of_rail.count() < limits::LOANS_PER_LINK, "too many segments were lent")?;

        let loan = Loan {
            lane,
            segment: Arc::new(segment),
            lent,
            from: None,
            way: Way::Unneeded,
            awaits_slots: false,
            slots,
            slot_len,
            free,
            busy: 0,
            since: Some(cx.now),
            used: cx.now,
        };
        self.loans.insert(id, loan);
        self.unpaired.insert(id);
        self.lanes.insert((lane, id.1));
        Ok(())
    }

    /// A credit or a recall may cross its segment's return, and then means nothing.
    pub fn credit(&mut self, rail: RailId, slot: Slot) -> Result<()> {
        let Some(loan) = self.loans.get_mut(&(rail, slot.segment)) else { return Ok(()) };
        let away = slot.index < loan.slots && (loan.free | loan.busy) & 1 << slot.index == 0;
        require(away, "a slot was granted twice")?;
        loan.free |= 1 << slot.index;
        Ok(())
    }

    pub fn recall(&mut self, rail: RailId, segment: SegmentId) {
        self.recalled.extend(self.has(rail, segment).then_some((rail, segment)));
    }

    /// Asks for a first segment, or for as many as keep the rail busy, unless the lane has asked.
    pub fn need(&mut self, lane: LaneId, cx: &mut Context) {
        let held = self.of_lane(&lane).count() as u32;
        let segments = if held == 0 { 1 } else { cx.rails[&lane.0].pace.segments() };
        if held < segments && self.asked.get(&lane).is_none_or(|asked| *asked < segments) {
            self.asked.insert(lane, segments);
            let message = match held {
                0 => ToSink::Need { lane: lane.1 },
                _ => ToSink::Widen { lane: lane.1, segments },
            };
            cx.tell_sink(lane.0, message);
        }
    }

    /// The lane has a new leg. Its sink may have ignored an earlier one's need, as that had closed.
    pub fn ask_anew(&mut self, lane: LaneId) {
        if self.of_lane(&lane).next().is_none() {
            self.asked.remove(&lane);
        }
    }

    /// Chooses the send slots for each new loan whose lane has a `ring` with bytes to send.
    pub fn pair(
        &mut self,
        ring: impl Fn(&LaneId) -> Option<RingId>,
        rings: &mut SendRings,
        cx: &mut Context,
    ) {
        let wanted = self.unpaired.iter().filter_map(|id| Some((*id, ring(&self.loans[id].lane)?)));
        for (id, ring) in wanted.collect::<Vec<_>>() {
            let loan = self.loans.get_mut(&id).expect("it is lent");
            let pairing = rings.pair(ring, id.0, &loan.lent, cx);
            loan.awaits_slots = matches!(pairing, Pairing::Wait);
            match (pairing, &loan.lent) {
                (Pairing::Check(from), &Lent::Device { handle: Some(handle), .. }) => {
                    (loan.from, loan.way, loan.since) = (Some((ring, from)), Way::Opening, None);
                    let to = loan.segment.clone();
                    cx.act(Action::Reach(Reach { link: id.0, from, to, handle }));
                }
                (Pairing::From(from) | Pairing::Check(from), _) => loan.from = Some((ring, from)),
                (Pairing::Refuse(why), _) => self.give_back(id, Some(why), cx),
                (Pairing::Wait, _) => continue,
            }
            self.unpaired.remove(&id);
        }
    }

    pub fn awaits_slots(&self, lane: &LaneId) -> bool {
        self.of_lane(lane).any(|(_, loan)| loan.awaits_slots)
    }

    pub fn reached(&mut self, id: LoanId, outcome: Result<()>, cx: &mut Context) {
        let Some(loan) = self.loans.get_mut(&id) else { return };
        loan.way = if outcome.is_ok() { Way::Open } else { Way::Unneeded };
        if let (Err(error), Lent::Device { insist: false, .. }) = (outcome, &loan.lent)
            && !over_rdma(id.0, cx)
        {
            let why = format!("the offering GPU cannot reach the pulling one's memory: {error}");
            self.give_back(id, Some(Cause::NoPeerAccess.because(why)), cx);
        }
    }

    /// A lane's pool may have been registered again, on another ring than its loans are paired with.
    pub fn check_ring(&mut self, lane: LaneId, ring: RingId) {
        let stale =
            self.of_lane(&lane).filter(|(_, loan)| loan.from.is_some_and(|it| it.0 != ring));
        let stale: Vec<_> = stale.map(|(id, _)| id).collect();
        self.recalled.extend(stale);
    }

    /// The segment that the ring sends from and a lent one with a granted slot, if the lane has one.
    /// Segments that the rail has stopped needing are left alone, and so go back when they are idle.
    pub fn with_credit(
        &self,
        lane: &LaneId,
        ring: RingId,
        cx: &Context,
    ) -> Option<(SegmentId, SegmentId)> {
        let over =
            |id: &LoanId, loan: &Loan| self.recalled.contains(id) && loan.has_had_its_turn(cx.now);
        let usable =
            self.of_lane(lane).filter(|(id, loan)| loan.way != Way::Opening && !over(id, loan));
        let mut needed = usable.take(cx.rails[&lane.0].pace.segments() as usize);
        needed.find_map(|(id, loan)| {
            loan.from.filter(|from| from.0 == ring && loan.free != 0).map(|from| (from.1, id.1))
        })
    }

    /// Takes a granted slot of a segment that has one, and returns it with its length.
    pub fn reserve(&mut self, rail: RailId, segment: SegmentId, now: Instant) -> (Slot, usize) {
        let loan = self.loans.get_mut(&(rail, segment)).expect("it has credit");
        loan.since.get_or_insert(now);
        let index = loan.free.trailing_zeros();
        loan.free &= !(1 << index);
        loan.busy |= 1 << index;
        (Slot { segment, index }, loan.slot_len)
    }

    /// A reserved slot's segment, and its offset there.
    pub fn target(&self, rail: RailId, slot: Slot) -> (&Arc<Remote>, usize) {
        let loan = &self.loans[&(rail, slot.segment)];
        (&loan.segment, slot.index as usize * loan.slot_len)
    }

    pub fn release(&mut self, rail: RailId, slot: Slot, delivered: bool, now: Instant) {
        if let Some(loan) = self.loans.get_mut(&(rail, slot.segment)) {
            loan.busy &= !(1 << slot.index);
            loan.free |= u32::from(!delivered) << slot.index;
            loan.used = now;
        }
    }

    /// Returns the recalled segments whose lanes have nothing to send, or have had their turn.
    pub fn settle(&mut self, wants: impl Fn(&LaneId) -> bool, cx: &mut Context) {
        let done = |id: &&LoanId| {
            let loan = &self.loans[*id];
            loan.busy == 0
                && loan.way != Way::Opening
                && (!wants(&loan.lane) || loan.has_had_its_turn(cx.now))
        };
        for id in self.recalled.iter().filter(done).copied().collect::<Vec<_>>() {
            self.give_back(id, None, cx);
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
        self.recalled.extend(unused.map(|(id, _)| *id));
        // A sink ignores the need of a lane whose legs it has closed, so old needs must be forgotten.
        self.asked.clear();
    }

    fn give_back(&mut self, id: LoanId, unsuitable: Option<Fallback>, cx: &mut Context) {
        self.recalled.remove(&id);
        self.unpaired.remove(&id);
        if let Some(loan) = self.loans.remove(&id) {
            let (rail, segment) = id;
            self.lanes.remove(&(loan.lane, segment));
            if self.of_lane(&loan.lane).next().is_none() {
                self.asked.remove(&loan.lane);
            }
            if loan.way == Way::Open {
                cx.act(Action::Leave(rail, segment));
            }
            let message = match unsuitable {
                Some(why) => ToSink::Unsuitable { segment, why },
                None => ToSink::Return { segment },
            };
            cx.tell_sink(rail, message);
        }
    }

    pub fn rail_down(&mut self, rail: RailId) {
        self.loans.retain(|id, _| id.0 != rail);
        self.lanes.retain(|(lane, _)| lane.0 != rail);
        self.recalled.retain(|id| id.0 != rail);
        self.unpaired.retain(|id| id.0 != rail);
        self.asked.retain(|lane, _| lane.0 != rail);
    }
}
