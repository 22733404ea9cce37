//! A transport as unkind as a real one: nothing that it has started can be called back, and its pieces
//! land in any order, however late.

use std::cell::Cell;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use kvferry::{Error, ErrorKind};
use kvferry_agent::protocol::peer::{Remote, ToSink};
use kvferry_agent::protocol::{LinkId, Read, Write};
use kvferry_core::limits::HOST_SLOT_BYTES;
use kvferry_core::wire::SegmentId;
use kvferry_core::wire::local::{Run, Slot};

use crate::cache::CELL_BYTES;
use crate::cards::{Route, Thread, Trouble};
use crate::faults::Fault;
use crate::gpu::key_of;
use crate::memory::{Holder, Slots};
use crate::scale::SCALE;
use crate::time::{Micros, SECOND, Who};
use crate::world::World;

/// A write that has been started.
struct Flight {
    agent: usize,
    sink: usize,
    link: LinkId,
    /// `None` for a copy.
    wire: Option<usize>,
    /// The card's thread that has started it, if the front has not.
    thread: Option<Thread>,
    route: Option<Route>,
    source: Slots,
    from: Slot,
    target: Arc<Remote>,
    to: Slot,
    /// What has kept a piece from landing, and until when.
    held: Cell<Option<(Trouble, Micros)>>,
}

fn failure() -> Error {
    ErrorKind::Transport.because("the transfer failed")
}

impl World {
    /// When each of two pieces lands, from now.
    fn landings(&mut self, node: usize) -> [Micros; 2] {
        [(); 2].map(|()| self.transfer_time(node))
    }

    /// How long the card or the GPU takes over one thing.
    pub fn transfer_time(&mut self, node: usize) -> Micros {
        match self.suffers(node, Fault::SlowTransfer, 6) {
            true => self.spread(6 * SECOND),
            false => self.latency(node),
        }
    }

    pub fn write(&mut self, agent: usize, write: Write) {
        let flight = Rc::new(self.flight(agent, &write));
        let Flight { sink, link, wire, thread, from, to, .. } = *flight;
        let node = self.agents[if self.rng.bool() { agent } else { sink }].node;
        self.check_slots(agent, sink, wire, &write);
        let (len, on_gpu) = (write.len / SCALE, key_of(&write.to).is_some());

        let on_host = !on_gpu && !self.agents[agent].gpu.holds(from.segment);
        if let Some(wire) = wire.filter(|_| on_host && self.log.is_none() && self.one_in(4)) {
            let bytes = flight.source.borrow()[from.index as usize][..len].to_vec();
            let carry = ToSink::Carry { slot: to, bytes };
            if let Some(thread) = thread {
                self.note("write carried by its rail");
                return self.carry_on_rail(thread, link, from, carry);
            }
            self.note("write carried by its link");
            self.tell_sink(wire, carry);
            return self.drive(agent, |core, now| core.written(now, link, from, Ok(())));
        }

        self.log.iter_mut().for_each(|log| log.write_began());
        if let Some(card) = flight.route.map(|route| self.pick(route))
            && self.suffers(card.0, Fault::Card, 8)
        {
            self.trouble_card(card);
        }
        let crossing = flight.route.map_or(0, |route| self.fabric.send(route, write.len, self.now));
        let mut landings = self.landings(node).map(|delay| crossing + delay);
        if let Some(wire) = wire.filter(|_| on_gpu)
            && self.suffers(node, Fault::CutDuringWrite, 4)
        {
            landings[1] = self.rng.u64(..6 * SECOND);
            self.cut(self.wires[wire].rail.as_ref().map_or(wire, |rail| rail.link), None);
        }
        let middle = self.rng.usize(..=len);
        for (delay, piece) in landings.into_iter().zip([0..middle, middle..len]) {
            let damage = self.suffers(node, Fault::Corruption, 20);
            self.send_piece(
                delay,
                flight.clone(),
                piece.clone(),
                damage.then_some(piece.start.min(len - 1)),
            );
        }

        if wire.is_some() && self.suffers(node, Fault::LostWrite, 100) {
            return self.note("write never ended");
        }
        // A copy is over when it fails, but a write may be anywhere.
        let failed = self.suffers(node, Fault::FailedTransfer, 20);
        let end = landings[0].max(landings[1]);
        let end = if failed && wire.is_some() { self.rng.u64(..=end) } else { end };
        let delay = end + self.fabric.distance + self.latency(node);
        self.after(delay, Who::Agent(agent), move |world| world.end_write(flight, failed));
    }

    fn flight(&self, agent: usize, write: &Write) -> Flight {
        let &Write { link, from, ref to, index, offset, .. } = write;
        assert_eq!(offset, index as usize * HOST_SLOT_BYTES);
        let here = &self.agents[agent];
        let rail = here.rails.get(&link).copied();
        let wire = rail.or_else(|| (link != LinkId::LOCAL).then(|| here.wires[&link]));
        let sink = wire.map_or(agent, |wire| self.wires[wire].sink());
        let there = &self.agents[sink];
        let (card, their_card) = (here.gpu.card_of(from.segment), there.gpu.card_of(to.id));
        let has_cards = wire.is_some() && !here.movers.is_empty() && !there.movers.is_empty();
        let route = has_cards.then_some([(here.node, card), (there.node, their_card)]);
        if let Some(rail) = rail.and_then(|wire| self.wires[wire].rail.as_ref()) {
            assert_eq!(
                rail.cards,
                [Some(their_card), Some(card)],
                "a slot of another card is used"
            );
            assert_eq!(self.fabric.separates(route.unwrap()), None, "a rail joins two switches");
        }
        Flight {
            agent,
            sink,
            link,
            wire,
            thread: rail.map(|_| Thread { agent, card }),
            route,
            source: here.memory.slots(from.segment),
            from,
            target: to.clone(),
            to: Slot { segment: to.id, index },
            held: Cell::new(None),
        }
    }

    /// The send slot is read as the piece lands, by when it may hold other bytes.
    fn send_piece(
        &mut self,
        delay: Micros,
        flight: Rc<Flight>,
        piece: Range<usize>,
        damage: Option<usize>,
    ) {
        if let Some(wire) = flight.wire.map(|wire| &mut self.wires[wire]) {
            wire.last_landing = wire.last_landing.max(self.now + delay);
        }
        self.pending(delay, Who::Nature, move |world| {
            let Flight { sink, wire, route, from, to, .. } = *flight;
            if let Some((trouble, until)) =
                route.and_then(|it| world.fabric.obstacle(it, world.now))
            {
                world.note("write held back");
                flight.held.set(Some((trouble, until)));
                return world.send_piece(until - world.now, flight, piece, damage);
            }
            if wire.is_some_and(|wire| world.stops(wire, &flight.target)) {
                return;
            }
            if flight.thread.is_some()
                && flight.held.get().is_some()
                && world.wires[wire.unwrap()].cut
            {
                world.note("write of a retired rail landed late");
            }
            let mut bytes = flight.source.borrow()[from.index as usize];
            damage.into_iter().for_each(|at| bytes[at] ^= 1);
            world.land(sink, wire, to, &bytes, piece);
        });
    }

    fn end_write(&mut self, flight: Rc<Flight>, failed: bool) {
        let Flight { agent, sink, link, thread, from, to, .. } = *flight;
        let held = flight
            .held
            .get()
            .filter(|(trouble, until)| *trouble == Trouble::Reported || *until >= self.now);
        if let Some((Trouble::Silent, until)) = held.filter(|_| !failed) {
            return self.at(until + 1, Who::Agent(agent), move |w| w.end_write(flight, false));
        }
        let lost = failed || held.is_some() || self.agents[sink].process.is_dead();
        let outcome = if lost { Err(failure()) } else { Ok(()) };
        self.trace(Who::Agent(agent), format_args!("wrote {from:?} to {to:?}: {outcome:?}"));
        self.log.iter_mut().for_each(|log| log.write_ended(self.now, !lost));
        match thread {
            Some(thread) => self.card_wrote(thread, link, from, outcome),
            None => self.drive(agent, |core, now| core.written(now, link, from, outcome)),
        }
    }

    pub fn land(
        &mut self,
        sink: usize,
        wire: Option<usize>,
        to: Slot,
        bytes: &[u8],
        piece: Range<usize>,
    ) {
        let agent = &self.agents[sink];
        if agent.process.is_dead() {
            return;
        }
        if agent.memory.quarantined.contains(&to.segment) {
            return self.note("write landed in quarantine");
        }
        let holder = agent.memory.holders.get(&to.segment).map(|all| all[to.index as usize]);
        // The local link's grants never leave the agent, so there its own word must do.
        let lent_locally = agent.core.check_write(LinkId::LOCAL, to, piece.end).is_ok();
        let granted = match (wire, holder) {
            (Some(wire), _) => holder == Some(Holder::Wire(wire)) && !lent_locally,
            (None, Some(Holder::Wire(last))) => lent_locally && self.wires[last].cut,
            (None, _) => lent_locally && holder == Some(Holder::Agent),
        };
        assert!(
            granted,
            "a write of wire {wire:?} landed in {to:?}, which is not granted to it: {holder:?}"
        );
        let slots = agent.memory.slots(to.segment);
        slots.borrow_mut()[to.index as usize][piece.clone()].copy_from_slice(&bytes[piece]);
        let is_lost = |wire| !agent.wires.values().any(|open| *open == wire);
        if wire.is_some_and(is_lost) && agent.gpu.holds(to.segment) {
            self.note("late write landed on a GPU");
        } else if wire.is_none() {
            self.agents[sink].memory.pass(to, Holder::Agent);
        }
    }

    pub fn read(&mut self, agent: usize, read: Read) {
        let wire = self.agents[agent].wires[&read.link];
        let node =
            self.agents[if self.rng.bool() { agent } else { self.wires[wire].source() }].node;
        let (landings, middle) = (self.landings(node), self.rng.usize(..=read.runs.len()));
        let failed = Rc::new(Cell::new(self.suffers(node, Fault::FailedTransfer, 6)));
        for (delay, runs) in landings.into_iter().zip([&read.runs[..middle], &read.runs[middle..]])
        {
            let (runs, failed, ends) =
                (runs.to_vec(), failed.clone(), (read.from[0].id, read.to[0]));
            self.pending(delay, Who::Nature, move |world| {
                failed.set(!world.fetch(wire, ends, &runs) || failed.get());
            });
        }
        let delay = landings[0].max(landings[1]) + self.latency(node);
        self.pending(delay, Who::Agent(agent), move |world| {
            let bytes = read.runs.iter().map(|run| run.len).sum();
            let outcome = if failed.get() { Err(failure()) } else { Ok(bytes) };
            world.trace(Who::Agent(agent), format_args!("{:?} has drained: {outcome:?}", read.id));
            world.drive(agent, |core, now| core.drained(now, read.id, outcome));
        });
    }

    /// Copies runs from pool to pool, and says whether it could.
    fn fetch(&mut self, wire: usize, (from, to): (SegmentId, SegmentId), runs: &[Run]) -> bool {
        let wire = &self.wires[wire];
        let (source, sink) = (&self.agents[wire.source()], &self.agents[wire.sink()]);
        if source.process.is_dead() || sink.process.is_dead() {
            return false;
        }
        let to =
            *sink.memory.regions.get(&to).expect("a region was freed with a read landing in it");
        let Some(&from) = source.memory.regions.get(&from) else {
            assert!(wire.cut, "a region was freed while a peer was reading it");
            return false;
        };
        for run in runs {
            for at in (0..run.len).step_by(CELL_BYTES) {
                let value = self.workers[from].cache.cell(run.from.1 + at).load(Relaxed);
                self.workers[to].cache.cell(run.to.1 + at).store(value, Relaxed);
            }
        }
        self.workers[to].cache.audit();
        true
    }
}
