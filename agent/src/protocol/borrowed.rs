//! The segments that sinks have lent to this agent, and which of their slots it may write.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use kvferry::wire::SegmentId;
use kvferry::wire::local::Slot;
use kvferry::{Result, limits::SMALLEST_SLOT_BYTES};

use super::context::{Context, require};
use super::peer::{Remote, ToSink};
use super::pump::LaneId;
use super::{LinkId, limits};

#[derive(Debug, Default)]
pub(super) struct Borrowed {
    loans: BTreeMap<LaneId, Loan>,
    lanes: BTreeMap<(LinkId, SegmentId), LaneId>,
    recalled: BTreeSet<LaneId>,
    /// Lanes whose sinks have been told that they need a segment.
    asked: BTreeSet<LaneId>,
}

#[derive(Debug)]
struct Loan {
    segment: Arc<Remote>,
    slots: u32,
    slot_len: usize,
    /// One bit for each slot that is granted and unused.
    free: u32,
    /// One bit for each slot that is kept for a gather or a write.
    busy: u32,
    since: Instant,
    used: Instant,
}

impl Loan {
    fn has_had_its_turn(&self, now: Instant) -> bool {
        now >= self.since + limits::LOAN_TURN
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
        let loan = Loan { segment, slots, slot_len, free, busy: 0, since: now, used: now };
        self.loans.insert(lane, loan);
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

    pub fn has_credit(&self, lane: &LaneId, now: Instant) -> bool {
        self.loans.get(lane).is_some_and(|loan| {
            loan.free != 0 && !(self.recalled.contains(lane) && loan.has_had_its_turn(now))
        })
    }

    /// Takes a granted slot of a lane that has credit, and returns its index and length.
    pub fn reserve(&mut self, lane: &LaneId) -> (u32, usize) {
        let loan = self.loans.get_mut(lane).expect("the lane has credit");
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
            loan.busy == 0 && (!wants(lane) || loan.has_had_its_turn(cx.now))
        };
        for lane in self.recalled.iter().filter(done).copied().collect::<Vec<_>>() {
            self.give_back(lane, cx);
        }
    }

    /// Marks the segments that have been unused for `idle` as recalled.
    pub fn expire(&mut self, idle: Duration, now: Instant) {
        let unused =
            self.loans.iter().filter(|(_, loan)| loan.busy == 0 && now >= loan.used + idle);
        self.recalled.extend(unused.map(|(lane, _)| *lane));
        // A sink ignores the need of a lane whose legs it has closed, so old needs must be forgotten.
        self.asked.clear();
    }

    fn give_back(&mut self, lane: LaneId, cx: &mut Context) {
        self.recalled.remove(&lane);
        if let Some(loan) = self.loans.remove(&lane) {
            self.lanes.remove(&(lane.0, loan.segment.id));
            cx.tell_sink(lane.0, ToSink::Return { segment: loan.segment.id });
        }
    }

    pub fn link_down(&mut self, link: LinkId) {
        self.loans.retain(|lane, _| lane.0 != link);
        self.lanes.retain(|key, _| key.0 != link);
        self.recalled.retain(|lane| lane.0 != link);
        self.asked.retain(|lane| lane.0 != link);
    }
}
