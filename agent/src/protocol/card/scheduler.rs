//! Decides which leg fills which send slot next, and where that slot is written.
//!
//! A leg gets a send slot only together with a granted slot at its sink, and only for bytes that are
//! ready. So no send slot ever waits for a peer's worker or for a prefill.
//!
//! Legs go in the [order](kvferry_core::order) that finishes most. Lanes that share a rail are given
//! only as many slots as keep it busy, since the network would otherwise serve them all side by side.

mod stalls;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use kvferry::Result;
use kvferry_core::order::{self, Line, Turn, Waits};
use kvferry_core::wire::local::{Chunk, Slot, ToWorker};
use kvferry_core::wire::{LegId, SegmentId};

use self::stalls::{Room, Spoiled};
use super::borrowed::Borrowed;
use super::context::{Context, Report};
use super::flow::Flow;
use super::send_rings::SendRings;
use crate::protocol::action::{Action, Stage, Write};
use crate::protocol::ids::{RailId, RingId, WorkerId};
use crate::protocol::limits;
use crate::protocol::peer::{LaneId, ToSink};
use crate::protocol::placement::Location;
use crate::protocol::refusal::{relayable, require, violation};

/// However slow a rail is, one slot is gathered while another is written.
const FEWEST_FLIGHTS: usize = 2;

#[derive(Debug, Default)]
pub(crate) struct Scheduler {
    pub rings: SendRings,
    /// Each with a number of its own, since a leg may leave this card and come back.
    flows: BTreeMap<LegId, (u64, Flow)>,
    /// The legs that want a slot. No line is empty.
    queues: BTreeMap<LaneId, Line>,
    /// A striped leg counts on its fastest rail.
    pub waits: Waits,
    flights: BTreeMap<Slot, Flight>,
    spoiled: BTreeMap<(RailId, Slot), Spoiled>,
    pub borrowed: Borrowed,
    last_flow: u64,
}

/// A send slot in use, and the slot at the sink that is kept for it.
#[derive(Debug)]
struct Flight {
    ring: RingId,
    leg: LegId,
    /// The sink's name for the leg.
    theirs: LegId,
    /// Which of the leg's flows it belongs to.
    added: u64,
    lane: LaneId,
    grant: Slot,
    /// Whether its rail has a connection of its own.
    wired: bool,
    /// Whether its worker can gather the bytes again.
    repeatable: bool,
    /// Whether its rail was known to be slow when it was handed out.
    slow: bool,
    capacity: usize,
    /// How much of that the leg is thought to need.
    expected: u64,
    /// What was ready when the worker was asked.
    ready: Option<u64>,
    since: Instant,
    /// `None` while the worker fills the slot.
    chunk: Option<Chunk>,
}

/// A lane that could send now, with the segments to write from and to.
#[derive(Clone, Copy)]
struct Way {
    lane: LaneId,
    from: SegmentId,
    to: SegmentId,
    room: Room,
}

impl Scheduler {
    pub fn slots_in_use(&self) -> usize {
        self.flights.len()
    }

    /// The ring's legs must have been removed.
    pub fn close_ring(&mut self, id: RingId, cx: &mut Context) {
        self.rings.close(id, cx);
        self.land_where(|flight| flight.ring == id && flight.chunk.is_none(), cx);
    }

    /// The ring's legs that have a segment at their sink, and no send slots to suit it.
    pub fn legs_awaiting_slots(&self, ring: RingId) -> Vec<LegId> {
        let waits = |flow: &Flow| flow.ring == ring && self.borrowed.awaits_slots(&flow.lane);
        self.flows.iter().filter(|(_, (_, flow))| waits(flow)).map(|(leg, _)| *leg).collect()
    }

    pub fn add(&mut self, leg: LegId, flow: Flow, now: Instant) {
        self.borrowed.check_ring(flow.lane, flow.ring);
        self.last_flow += 1;
        self.flows.insert(leg, (self.last_flow, flow));
        self.update(leg, now, |_| {});
    }

    pub fn remove(&mut self, leg: LegId, now: Instant) {
        self.update(leg, now, |flow| flow.started = false);
        self.flows.remove(&leg);
    }

    /// Changes a flow, and puts it in or out of its queue.
    pub fn update(&mut self, leg: LegId, now: Instant, change: impl FnOnce(&mut Flow)) {
        let Some((_, flow)) = self.flows.get_mut(&leg) else { return };
        change(flow);
        let place = flow.due_place(leg);
        let old = std::mem::replace(&mut flow.place, place);
        if old != place {
            let line = self.queues.entry(flow.lane).or_default();
            old.into_iter().for_each(|old| line.remove(old));
            place.into_iter().for_each(|place| line.insert(place));
            if line.is_empty() {
                self.queues.remove(&flow.lane);
            }
        }
        self.waits.set(now, leg, place.is_some() && flow.assigned == 0 && flow.share.rank == 0);
    }

    /// The flow that a slot was handed out for, unless it has been removed.
    fn flow_of(&self, flight: &Flight) -> Option<&Flow> {
        self.flows
            .get(&flight.leg)
            .filter(|(added, _)| *added == flight.added)
            .map(|(_, flow)| flow)
    }

    /// Hands out every slot that can be handed out, and gives back what was recalled.
    pub fn run(&mut self, cx: &mut Context) {
        let ring = |lane: &LaneId| Some(self.flows[&self.queues.get(lane)?.first()?.leg].1.ring);
        self.borrowed.pair(ring, &mut self.rings, cx);
        while let Some(turn) = self.next(cx) {
            self.fill(turn, cx);
        }
        self.borrowed.settle(|lane| self.queues.contains_key(lane), cx);
        for &lane in self.queues.keys() {
            self.borrowed.need(lane, cx);
        }
    }

    fn next(&self, cx: &Context) -> Option<Turn<Way>> {
        let busy = self.busy_rails(cx);
        let lines = self.queues.iter().filter(|(lane, _)| !busy.contains(&lane.0));
        order::next(lines.filter_map(|(&lane, line)| {
            let ring = self.flows[&line.first()?.leg].1.ring;
            let (from, to) = self.borrowed.with_credit(&lane, ring, cx)?;
            Some((Way { lane, from, to, room: self.room(from, lane.0, cx)? }, line))
        }))
    }

    /// The rails that several lanes wait for, and that have enough in flight. The slots of a worker
    /// that is slow to fill them keep no rail busy.
    fn busy_rails(&self, cx: &Context) -> BTreeSet<RailId> {
        let pairs = self.queues.keys().zip(self.queues.keys().skip(1));
        let mut loads: BTreeMap<_, _> =
            pairs.filter(|(a, b)| a.0 == b.0).map(|(lane, _)| (lane.0, (0, 0))).collect();
        if loads.is_empty() {
            return BTreeSet::new();
        }
        for flight in self.flights.values() {
            if let Some((count, bytes)) = loads.get_mut(&flight.lane.0)
                && (flight.chunk.is_some() || cx.now < flight.since + limits::PROMPT)
            {
                *count += 1;
                *bytes += flight.chunk.as_ref().map_or(flight.expected, |chunk| chunk.len as u64);
            }
        }
        let busy = loads.into_iter().filter(|(rail, (count, bytes))| {
            *count >= FEWEST_FLIGHTS && *bytes >= cx.rails[rail].pace.window()
        });
        busy.map(|(rail, _)| rail).collect()
    }

    fn fill(&mut self, turn: Turn<Way>, cx: &mut Context) {
        let Turn { leg, line: Way { from, to, room, .. }, .. } = turn;
        if let Room::Stalled(slot) = room {
            self.spoil(slot, cx);
        }
        let &(added, ref flow) = &self.flows[&leg];
        let Flow { ring, theirs, lane, ready, repeatable, .. } = *flow;
        let slot = self.rings.take(from, lane.0);
        let slots = self.rings.slots(from);
        let worker = slots.worker.expect("a leg's ring is open");
        let (grant, slot_len) = self.borrowed.reserve(lane.0, to, cx.now);
        // Other legs that wait for the lane overlap with this one as its own parts would.
        // A device slot costs a switch between processes on the GPU, whatever it holds.
        let whole = self.queues[&lane].len() > 1 || slots.location == Location::Device;
        let capacity =
            flow.portion(slot_len.min(slots.slot_len), whole).min(cx.settings.fill_bytes);
        let expected = flow.left().min(capacity as u64);
        let (wired, since) = (cx.is_wired(lane.0), cx.now);
        let flight = Flight {
            ring,
            leg,
            theirs,
            added,
            lane,
            grant,
            wired,
            repeatable,
            slow: cx.rails[&lane.0].pace.is_slow(),
            capacity,
            expected,
            ready,
            since,
            chunk: None,
        };
        self.flights.insert(slot, flight);
        cx.tell_worker_by(wired, worker, ToWorker::Fill { leg, slot, capacity });
        let first = self.queues.get_mut(&turn.first.lane).expect("it has the first leg");
        first.charge(turn.passes, expected as usize);
        self.update(leg, cx.now, |flow| flow.assigned += capacity as u64);
    }

    pub fn filled(
        &mut self,
        worker: WorkerId,
        slot: Slot,
        chunk: Option<Chunk>,
        cx: &mut Context,
    ) -> Result<()> {
        let theirs = |flight: &&mut Flight| {
            flight.chunk.is_none() && self.rings.slots(slot.segment).worker == Some(worker)
        };
        let flight = self.flights.get_mut(&slot).filter(theirs);
        let flight =
            flight.ok_or_else(|| violation("a slot was filled that was not handed out"))?;
        if let Some(Chunk { len, payload, contents }) = &chunk {
            require((1..=*len).contains(payload) && *len <= flight.capacity, "a slot overflows")?;
            relayable(contents.0.len())?;
            cx.took(Stage::Gather, std::mem::replace(&mut flight.since, cx.now));
        }
        let spare = (flight.capacity - chunk.as_ref().map_or(0, |chunk| chunk.payload)) as u64;
        let len = chunk.as_ref().map(|chunk| chunk.len);
        flight.chunk = chunk;
        self.rings.note_fill(slot.segment, cx.now);

        let flight = &self.flights[&slot];
        let &Flight { leg, ready, lane: (rail, _), grant, .. } = flight;
        let wanted = self.flow_of(flight).is_some();
        match len.filter(|_| wanted) {
            Some(len) => {
                let (to, offset) = self.borrowed.target(rail, grant);
                let (to, index, transport) = (Arc::clone(to), grant.index, cx.ring_transport(rail));
                cx.pace(rail, |pace, now| pace.write_began(now));
                let write = Write { link: rail, transport, from: slot, to, index, offset, len };
                cx.act_on(rail, Action::Write(write));
            }
            None => drop(self.land(slot, false, cx)),
        }
        if wanted {
            self.update(leg, cx.now, |flow| {
                flow.assigned -= spare;
                flow.dry |= len.is_none() && flow.ready == ready;
            });
        }
        Ok(())
    }

    /// The slot's write has succeeded.
    pub fn written(&mut self, rail: RailId, slot: Slot, cx: &mut Context) {
        if self.spoiled_written(rail, slot, cx) {
            return;
        }
        let writing = |flight: &&Flight| flight.lane.0 == rail && flight.chunk.is_some();
        let Some(flight) = self.flights.get(&slot).filter(writing) else { return };
        // A write among a rail's messages may still be on its way, so its slot must not be written
        // again until the sink grants it. Hence it is reported even if its flow has been removed.
        let leg = (flight.wired || self.flow_of(flight).is_some()).then_some(flight.theirs);
        let striped = self.flow_of(flight).is_some_and(|flow| flow.share.rails > 1);
        let len = flight.chunk.as_ref().map_or(0, |chunk| chunk.len);
        let location = self.rings.slots(slot.segment).location;
        let Flight { grant, chunk, since, .. } = self.land(slot, leg.is_some(), cx);
        cx.took(Stage::Wire, since);
        cx.pace(rail, |pace, now| pace.write_ended(now, since, len));
        if striped && cx.rails.get_mut(&rail).is_some_and(|rail| rail.pace.has_news()) {
            cx.report(Report::Paced(cx.rails[&rail].link));
        }
        if let Some((leg, chunk)) = leg.zip(chunk) {
            cx.sent(rail, chunk.payload as u64);
            *cx.moved_through.through(location) += chunk.payload as u64;
            cx.tell_sink(rail, ToSink::Filled { leg, slot: grant, chunk });
        }
    }

    /// Frees a slot whose write has ended with nothing to show, and returns its leg.
    pub fn abandon(&mut self, slot: Slot, cx: &mut Context) -> Option<LegId> {
        self.flights.contains_key(&slot).then(|| self.land(slot, false, cx).leg)
    }

    /// Frees a send slot. Unless it was `delivered`, the sink's slot is granted still, and the sink
    /// never hears of its bytes. So another rail may bring them.
    fn land(&mut self, slot: Slot, delivered: bool, cx: &mut Context) -> Flight {
        let mut flight = self.flights.remove(&slot).expect("the slot is in use");
        if let Some(worker) = self.rings.slots(slot.segment).worker
            && let Some(chunk) = flight.chunk.take_if(|_| flight.wired && !delivered)
        {
            cx.tell_worker_by(true, worker, ToWorker::Unsent { leg: flight.leg, chunk });
        }
        self.borrowed.release(flight.lane.0, flight.grant, delivered, cx.now);
        self.rings.free(slot);
        self.rings.stop_using(slot.segment, flight.lane.0, cx);
        flight
    }

    fn land_where(&mut self, chosen: impl Fn(&Flight) -> bool, cx: &mut Context) {
        let slots = self.flights.iter().filter(|(_, flight)| chosen(flight)).map(|(slot, _)| *slot);
        for slot in slots.collect::<Vec<_>>() {
            self.land(slot, false, cx);
        }
    }

    /// What the rail's writes still read can only land in quarantine.
    pub fn rail_down(&mut self, rail: RailId, cx: &mut Context) {
        for (leg, _) in self.flows.extract_if(.., |_, (_, flow)| flow.lane.0 == rail) {
            self.waits.set(cx.now, leg, false);
        }
        self.queues.retain(|lane, _| lane.0 != rail);
        self.borrowed.rail_down(rail);
        self.forget_spoiled(rail, cx);
        self.land_where(|flight| flight.lane.0 == rail && flight.chunk.is_some(), cx);
    }

    /// Workers that have sat on a slot for `time`, and filled no other. Its sink would in time close the link, on everybody's pulls.
    pub fn stuck_workers(&self, now: Instant, time: Duration) -> impl Iterator<Item = WorkerId> {
        let fills = self.flights.iter().filter(|(_, flight)| flight.chunk.is_none());
        let overdue = fills.filter(move |(slot, flight)| {
            let filled = self.rings.slots(slot.segment).filled.unwrap_or(flight.since);
            now >= flight.since.max(filled) + time
        });
        overdue.filter_map(|(slot, _)| self.rings.slots(slot.segment).worker)
    }
}
