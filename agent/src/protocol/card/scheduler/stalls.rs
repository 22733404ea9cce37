//! Keeps frozen, unreachable and slow peers, however many, from holding all of a worker's send slots.
//!
//! A write cannot be called back, but its send slot can be used again if the sink is never told that
//! the write holds anything. Such a write is *spoiled*, and its bytes are gathered anew. A rail that
//! has proved slow keeps what it is given, or it might never finish a write. So slow rails together
//! get only half of the slots.

use std::time::Instant;

use kvferry_core::wire::leg::Payload;
use kvferry_core::wire::local::{Chunk, Slot, ToWorker};
use kvferry_core::wire::{LegId, SegmentId};

use super::{Flight, Scheduler};
use crate::protocol::card::context::Context;
use crate::protocol::ids::RailId;
use crate::protocol::limits::PROMPT;
use crate::protocol::peer::ToSink;

/// Sinks number their legs from 1, and grant a slot again that is reported for a leg they do not have.
const NO_LEG: LegId = LegId(0);

/// A write that is still running, and has lost its send slot.
#[derive(Debug)]
pub(super) struct Spoiled {
    grant: Slot,
    len: usize,
    since: Instant,
}

/// Where a rail's next send slot comes from.
#[derive(Clone, Copy)]
pub(super) enum Room {
    Free,
    Stalled(Slot),
}

impl Scheduler {
    /// `None` if the rail may not have one of the segment's slots now.
    pub(super) fn room(&self, segment: SegmentId, rail: RailId, cx: &Context) -> Option<Room> {
        let has_stalled = |rail: RailId| cx.rails[&rail].pace.stalled_for(cx.now) >= PROMPT;
        let (slots, pace) = (self.rings.within_share(segment, rail)?, &cx.rails[&rail].pace);
        let any = |segment, index| (rail, Slot { segment: SegmentId(segment), index });
        // A write is known by its rail and send slot, so the rail waits until its spoiled ones have ended.
        let has_spoiled = self.spoiled.range(any(0, 0)..=any(u64::MAX, u32::MAX)).next().is_some();
        let flights = || self.flights.range(any(segment.0, 0).1..=any(segment.0, u32::MAX).1);
        let slow_ones_are_full = || 2 * flights().filter(|(_, it)| it.slow).count() >= slots.count;
        if has_spoiled || has_stalled(rail) || (pace.is_slow() && slow_ones_are_full()) {
            return None;
        }
        if slots.has_free() {
            return Some(Room::Free);
        }
        // This rail may be one more that has stopped, so it takes a single slot until that is written.
        if slots.is_used_by(rail) && !pace.has_just_written(cx.now) {
            return None;
        }
        let yields = |flight: &Flight| {
            flight.chunk.is_some()
                && cx.now >= flight.since + PROMPT
                && flight.repeatable
                && !flight.slow
                && has_stalled(flight.lane.0)
        };
        flights().find(|(_, flight)| yields(flight)).map(|(slot, _)| Room::Stalled(*slot))
    }

    /// Frees the send slot of a write that has stalled.
    pub(super) fn spoil(&mut self, slot: Slot, cx: &mut Context) {
        let Flight { leg, lane: (rail, _), grant, wired, since, chunk, .. } =
            self.flights.remove(&slot).expect("the slot is in use");
        let chunk = chunk.expect("it is being written");
        self.spoiled.insert((rail, slot), Spoiled { grant, len: chunk.len, since });
        let worker = self.rings.slots(slot.segment).worker.expect("another leg wants its slots");
        cx.tell_worker_by(wired, worker, ToWorker::Unsent { leg, chunk });
        self.rings.free(slot);
    }

    /// Says whether the write that has succeeded was a spoiled one.
    pub(super) fn spoiled_written(&mut self, rail: RailId, slot: Slot, cx: &mut Context) -> bool {
        let Some(Spoiled { grant, len, since }) = self.spoiled.remove(&(rail, slot)) else {
            return false;
        };
        cx.pace(rail, |pace, now| pace.write_ended(now, since, len));
        self.borrowed.release(rail, grant, true, cx.now);
        self.rings.stop_using(slot.segment, rail, cx);
        let chunk = Chunk { len: 0, payload: 0, contents: Payload(Vec::new()) };
        cx.tell_sink(rail, ToSink::Filled { leg: NO_LEG, slot: grant, chunk });
        true
    }

    pub(super) fn forget_spoiled(&mut self, rail: RailId, cx: &mut Context) {
        for ((_, slot), _) in self.spoiled.extract_if(.., |(of, _), _| *of == rail) {
            self.rings.stop_using(slot.segment, rail, cx);
        }
    }
}
