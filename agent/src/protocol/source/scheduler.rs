//! Decides which leg fills which send slot next, and where that slot is written.
//!
//! A leg gets a send slot only together with a granted slot at its sink, and only for bytes that are
//! ready. So no send slot ever waits for a peer's worker or for a prefill.

use std::cmp::Reverse;
use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use kvferry::{ErrorKind, Result};
use kvferry_core::wire::local::{Chunk, Slot, ToWorker};
use kvferry_core::wire::{LegId, SegmentId};

use super::borrowed::Borrowed;
use super::send_rings::SendRings;
use crate::protocol::action::{Stage, Write};
use crate::protocol::context::{Context, relayable, require, violation};
use crate::protocol::peer::{Lane, LaneId, ToSink};
use crate::protocol::placement::Location;
use crate::protocol::{Action, LinkId, RingId, WorkerId, limits};

/// With this many parts, filling and draining the pipeline is a small share of a leg's time.
const PARTS: u64 = 16;
/// Below this, a part costs more in wake-ups than it saves by overlapping.
const SMALLEST_PART: usize = 512 << 10;
/// Slots are set larger than this only where each costs much whatever it holds.
const LARGEST_SPLIT_SLOT: usize = 8 << 20;

/// The highest priority goes first, and within it the leg that has waited longest.
type Turn = (Reverse<i8>, u64, LegId);

#[derive(Debug, Default)]
pub(crate) struct Scheduler {
    pub rings: SendRings,
    flows: BTreeMap<LegId, Flow>,
    /// How many flows each of a link's lanes has. None is zero.
    lanes: BTreeMap<LinkId, BTreeMap<Lane, usize>>,
    /// The legs that want a slot. No lane's set is empty.
    queues: BTreeMap<LaneId, BTreeSet<Turn>>,
    flights: BTreeMap<Slot, Flight>,
    pub borrowed: Borrowed,
    last_turn: u64,
}

/// How much of a leg is still to be sent.
#[derive(Debug)]
pub(crate) struct Flow {
    lane: LaneId,
    ring: RingId,
    /// The sink's name for the leg.
    theirs: LegId,
    priority: i8,
    started: bool,
    /// `None` until the worker has said. An eager leg is given one slot on the chance.
    ready: Option<u64>,
    /// Bytes that have been gathered, and room in the slots that are being filled.
    assigned: u64,
    /// Whether the worker has left a slot unused since it last said what is ready.
    dry: bool,
    turn: Option<Turn>,
}

impl Flow {
    pub fn new(lane: LaneId, ring: RingId, theirs: LegId, priority: i8, started: bool) -> Self {
        let (ready, assigned, dry, turn) = (None, 0, false, None);
        Self { lane, ring, theirs, priority, started, ready, assigned, dry, turn }
    }

    /// How much of a slot to fill. A short leg goes in several parts, so that its stages overlap.
    fn portion(&self, slot_len: usize) -> usize {
        let part = usize::try_from(self.ready.unwrap_or(0) / PARTS).unwrap_or(slot_len);
        if slot_len > LARGEST_SPLIT_SLOT { slot_len } else { part.max(SMALLEST_PART).min(slot_len) }
    }
}

/// A send slot in use, and the slot at the sink that is kept for it.
#[derive(Debug)]
struct Flight {
    ring: RingId,
    leg: LegId,
    lane: LaneId,
    index: u32,
    capacity: usize,
    /// What was ready when the worker was asked.
    ready: Option<u64>,
    since: Instant,
    /// `None` while the worker fills the slot.
    chunk: Option<Chunk>,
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
        self.flows.iter().filter(|(_, flow)| waits(flow)).map(|(leg, _)| *leg).collect()
    }

    /// Whether a leg of the lane would take its link past [`limits::LANES_PER_PEER`].
    pub fn is_crowded(&self, (link, lane): &LaneId) -> bool {
        let lanes = self.lanes.get(link).filter(|lanes| lanes.len() >= limits::LANES_PER_PEER);
        lanes.is_some_and(|lanes| !lanes.contains_key(lane))
    }

    pub fn add(&mut self, leg: LegId, flow: Flow) {
        *self.lanes.entry(flow.lane.0).or_default().entry(flow.lane.1).or_default() += 1;
        self.borrowed.check_ring(flow.lane, flow.ring);
        self.flows.insert(leg, flow);
        self.update(leg, |_| {});
    }

    pub fn remove(&mut self, leg: LegId) {
        self.update(leg, |flow| flow.started = false);
        if let Some(Flow { lane: (link, lane), .. }) = self.flows.remove(&leg)
            && let Some(lanes) = self.lanes.get_mut(&link)
            && let Entry::Occupied(mut flows) = lanes.entry(lane)
        {
            *flows.get_mut() -= 1;
            if *flows.get() == 0 {
                flows.remove();
            }
        }
    }

    pub fn start(&mut self, leg: LegId) {
        self.update(leg, |flow| flow.started = true);
    }

    pub fn ready(&mut self, leg: LegId, bytes: u64) {
        self.update(leg, |flow| (flow.ready, flow.dry) = (Some(bytes), false));
    }

    /// Changes a flow, and puts it in or out of its queue.
    fn update(&mut self, leg: LegId, change: impl FnOnce(&mut Flow)) {
        let Some(flow) = self.flows.get_mut(&leg) else { return };
        change(flow);
        let wants = flow.started && !flow.dry && flow.assigned < flow.ready.unwrap_or(1);
        if wants && flow.turn.is_none() {
            self.last_turn += 1;
            let turn = *flow.turn.insert((Reverse(flow.priority), self.last_turn, leg));
            self.queues.entry(flow.lane).or_default().insert(turn);
        } else if let Some(turn) = flow.turn.take_if(|_| !wants) {
            dequeue(&mut self.queues, flow.lane, turn);
        }
    }

    /// Hands out every slot that can be handed out, and gives back what was recalled.
    pub fn run(&mut self, cx: &mut Context) {
        let ring = |lane: &LaneId| Some(self.flows[&self.queues.get(lane)?.first()?.2].ring);
        self.borrowed.pair(ring, &mut self.rings, cx);
        while let Some((turn, lane, from)) = self.next(cx.now) {
            dequeue(&mut self.queues, lane, turn);
            self.fill(turn.2, from, cx);
        }
        self.borrowed.settle(|lane| self.queues.contains_key(lane), cx);
        for &lane in self.queues.keys() {
            self.borrowed.need(lane, cx);
        }
    }

    fn next(&self, now: Instant) -> Option<(Turn, LaneId, SegmentId)> {
        let can_go = |(lane, queue): (&LaneId, &BTreeSet<Turn>)| {
            let turn = *queue.first()?;
            let from = self.borrowed.send_segment(lane, self.flows[&turn.2].ring, now)?;
            self.rings.has_room(from, lane.0).then_some((turn, *lane, from))
        };
        self.queues.iter().filter_map(can_go).min()
    }

    fn fill(&mut self, leg: LegId, from: SegmentId, cx: &mut Context) {
        let flow = &self.flows[&leg];
        let slot = self.rings.take(from, flow.lane.0);
        let slots = self.rings.slots(from);
        let worker = slots.worker.expect("a leg's ring is open");
        let (index, slot_len) = self.borrowed.reserve(&flow.lane, cx.now);
        let slot_len = slot_len.min(slots.slot_len);
        // Other legs that wait for the lane overlap with this one as its own parts would.
        // A device slot costs a switch between processes on the GPU, whatever it holds.
        let whole = self.queues.contains_key(&flow.lane) || slots.location == Location::Device;
        let capacity = if whole { slot_len } else { flow.portion(slot_len) };
        let (ring, lane, ready, since) = (flow.ring, flow.lane, flow.ready, cx.now);
        self.flights
            .insert(slot, Flight { ring, leg, lane, index, capacity, ready, since, chunk: None });
        cx.tell_worker(worker, ToWorker::Fill { leg, slot, capacity });
        self.update(leg, |flow| {
            flow.turn = None;
            flow.assigned += capacity as u64;
        });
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
        let (leg, ready, unused) = (flight.leg, flight.ready, chunk.is_none());
        let spare = (flight.capacity - chunk.as_ref().map_or(0, |chunk| chunk.payload)) as u64;
        match chunk.filter(|_| self.flows.contains_key(&leg)) {
            Some(chunk) => {
                let (to, offset) = self.borrowed.target(&flight.lane, flight.index);
                let (link, index, len) = (flight.lane.0, flight.index, chunk.len);
                let to = Arc::clone(to);
                let transport = cx.ring_transport(link);
                cx.act(Action::Write(Write {
                    link,
                    transport,
                    from: slot,
                    to,
                    index,
                    offset,
                    len,
                }));
                flight.chunk = Some(chunk);
            }
            None => drop(self.land(slot, false, cx)),
        }
        self.update(leg, |flow| {
            flow.assigned -= spare;
            flow.dry |= unused && flow.ready == ready;
        });
        Ok(())
    }

    /// The slot's write has succeeded.
    pub fn written(&mut self, link: LinkId, slot: Slot, cx: &mut Context) {
        let writing = |flight: &&Flight| flight.lane.0 == link && flight.chunk.is_some();
        let Some(flight) = self.flights.get(&slot).filter(writing) else { return };
        let leg = self.flows.get(&flight.leg).map(|flow| flow.theirs);
        let segment = self.borrowed.target(&flight.lane, flight.index).0.id;
        let location = self.rings.slots(slot.segment).location;
        let Flight { index, chunk, since, .. } = self.land(slot, leg.is_some(), cx);
        cx.took(Stage::Wire, since);
        if let Some((leg, chunk)) = leg.zip(chunk) {
            cx.sent(link, cx.ring_transport(link), chunk.payload as u64);
            *cx.moved_through.through(location) += chunk.payload as u64;
            cx.tell_sink(link, ToSink::Filled { leg, slot: Slot { segment, index }, chunk });
        }
    }

    /// Frees a slot whose write has ended with nothing to show, and returns its leg.
    pub fn abandon(&mut self, slot: Slot, cx: &mut Context) -> Option<LegId> {
        self.flights.contains_key(&slot).then(|| self.land(slot, false, cx).leg)
    }

    /// Frees a send slot. The sink's slot is granted still, unless it was `delivered`.
    fn land(&mut self, slot: Slot, delivered: bool, cx: &mut Context) -> Flight {
        let flight = self.flights.remove(&slot).expect("the slot is in use");
        self.borrowed.release(&flight.lane, flight.index, delivered, cx.now);
        self.rings.give_back(slot, flight.lane.0, cx);
        flight
    }

    fn land_where(&mut self, chosen: impl Fn(&Flight) -> bool, cx: &mut Context) {
        let slots = self.flights.iter().filter(|(_, flight)| chosen(flight)).map(|(slot, _)| *slot);
        for slot in slots.collect::<Vec<_>>() {
            self.land(slot, false, cx);
        }
    }

    /// The link's legs must have been removed. What its writes still read can only land in quarantine.
    pub fn link_down(&mut self, link: LinkId, cx: &mut Context) {
        self.lanes.remove(&link);
        self.borrowed.link_down(link);
        self.land_where(|flight| flight.lane.0 == link && flight.chunk.is_some(), cx);
    }

    /// Workers that sit on a slot. Its sink would in time close the link, on everybody's pulls.
    pub fn stuck_workers(&self, now: Instant) -> impl Iterator<Item = WorkerId> {
        let fills = self.flights.iter().filter(|(_, flight)| flight.chunk.is_none());
        let overdue = fills.filter(move |(_, flight)| now >= flight.since + limits::FILL_STALL);
        overdue.filter_map(|(slot, _)| self.rings.slots(slot.segment).worker)
    }

    pub fn tick(&mut self, cx: &mut Context) {
        let writes = self.flights.values().filter(|flight| flight.chunk.is_some());
        for flight in writes.filter(|flight| cx.now >= flight.since + limits::WRITE_STALL) {
            let why = format!(
                "a write did not finish within {:?}, although the agents reach each other; \
                 check the data network with `kvferry doctor --peer`",
                limits::WRITE_STALL
            );
            cx.doomed.push_back((flight.lane.0, ErrorKind::Transport.because(why)));
        }
    }
}

fn dequeue(queues: &mut BTreeMap<LaneId, BTreeSet<Turn>>, lane: LaneId, turn: Turn) {
    if queues.get_mut(&lane).is_some_and(|queue| queue.remove(&turn) && queue.is_empty()) {
        queues.remove(&lane);
    }
}
