//! An agent's memory, and a transport as unkind as a real one: nothing that it has started can be called
//! back, and its pieces land in any order, however late.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;

use kvferry::{Error, ErrorKind};
use kvferry_agent::protocol::peer::{Remote, ToSink, ToSource};
use kvferry_agent::protocol::{Cause, DeviceRings, LinkId, Order, Purpose, Read, Segment, Write};
use kvferry_core::limits::{SEGMENT_SLOTS, SMALLEST_SLOT_BYTES};
use kvferry_core::wire::SegmentId;
use kvferry_core::wire::local::{self, Run, Slot};

use crate::cache::CELL_BYTES;
use crate::faults::Fault;
use crate::gpu::{is_for_device, key_of};
use crate::time::{Micros, SECOND, Who};
use crate::world::World;

/// Send slots are tiny, so that a few tokens take many. Of a receive slot, only this much exists.
pub const ROOM: usize = 512;

pub type Slots = Rc<RefCell<Vec<[u8; ROOM]>>>;

/// Who may touch a receive slot, going only by what its agent has said and heard.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Holder {
    Agent,
    Wire(usize),
    Worker,
}

#[derive(Default)]
pub struct Memory {
    slots: BTreeMap<SegmentId, Slots>,
    holders: BTreeMap<SegmentId, [Holder; SEGMENT_SLOTS]>,
    /// The worker whose pool each region is.
    regions: BTreeMap<SegmentId, usize>,
    quarantined: BTreeSet<SegmentId>,
}

impl Memory {
    pub fn is_empty(&self) -> bool {
        self.slots.is_empty() && self.regions.is_empty()
    }

    pub fn slots(&self, id: SegmentId) -> Slots {
        self.slots.get(&id).expect("a segment is used after it was freed").clone()
    }

    pub fn free(&mut self, id: SegmentId, quarantined: bool) {
        let known = self.slots.remove(&id).is_some() || self.regions.remove(&id).is_some();
        assert!(known, "a segment was freed twice");
        self.holders.remove(&id);
        self.quarantined.extend(quarantined.then_some(id));
    }

    pub fn tell_source(&mut self, wire: usize, message: &ToSource) {
        let (segment, granted) = match message {
            ToSource::Lend { segment, free, .. } | ToSource::LendAs { segment, free, .. } => {
                (segment.id, *free)
            }
            ToSource::Credit { slot } => (slot.segment, 1 << slot.index),
            _ => return,
        };
        for index in (0..SEGMENT_SLOTS as u32).filter(|index| granted >> index & 1 == 1) {
            let before = self.pass(Slot { segment, index }, Holder::Wire(wire));
            assert_ne!(before, Some(Holder::Worker), "a slot was granted during its scatter");
        }
    }

    pub fn hear_source(&mut self, message: &ToSink) {
        match message {
            ToSink::Filled { slot, .. } => drop(self.pass(*slot, Holder::Agent)),
            ToSink::Return { segment } | ToSink::Unsuitable { segment, .. } => {
                let holders = self.holders.get_mut(segment).into_iter().flatten();
                holders
                    .filter(|holder| **holder != Holder::Worker)
                    .for_each(|h| *h = Holder::Agent);
            }
            _ => {}
        }
    }

    pub fn hand_over(&mut self, slot: Slot) {
        assert_eq!(self.pass(slot, Holder::Worker), Some(Holder::Agent));
    }

    pub fn emptied(&mut self, slot: Slot) {
        self.pass(slot, Holder::Agent);
    }

    fn pass(&mut self, slot: Slot, to: Holder) -> Option<Holder> {
        let holders = self.holders.get_mut(&slot.segment)?;
        Some(std::mem::replace(&mut holders[slot.index as usize], to))
    }
}

fn failure() -> Error {
    ErrorKind::Transport.because("the transfer failed")
}

impl World {
    pub fn allocate(&mut self, agent: usize, order: Order) {
        let node = self.agents[agent].node;
        let worker = self.sockets[self.agents[agent].sockets[&order.place.worker]].worker;
        let on_host = |purpose: &Purpose| matches!(purpose, Purpose::Send | Purpose::Receive);
        let (_, first) = &order.segments[0];
        let forbidden = match self.agents[agent].site.choice() {
            DeviceRings::Always => on_host(first) && order.place.gpu.is_some(),
            DeviceRings::Never => is_for_device(first),
            DeviceRings::WherePossible => false,
        };
        assert!(!forbidden, "a ring is ordered where it may not be: {order:?}");
        let (for_device, delay) = (is_for_device(first), self.latency(node));
        self.agents[agent].gpu.order(&order);
        self.pending(delay, Who::Agent(agent), move |world| {
            let failed = world.suffers(node, Fault::NoMemory, 2);
            if failed && for_device {
                world.agents[agent].gpu.refuse(&order);
            }
            if failed && for_device && world.rng.bool() {
                let why = Cause::NoMemory.because("the GPU is full");
                return world.drive(agent, |core, now| core.no_device_ring(now, order.id, why));
            }
            let made = if failed {
                Err(ErrorKind::Memory.because("out of memory"))
            } else {
                // Some device rings come short, so that a few faults leave them with no segment.
                let most = if for_device { world.pick([2, 3, usize::MAX]) } else { usize::MAX };
                let items = order.segments.iter().take(most);
                Ok(items.map(|(id, purpose)| world.make(agent, worker, *id, purpose)).collect())
            };
            world.trace(Who::Agent(agent), format_args!("{order:?}, made: {}", made.is_ok()));
            world.drive(agent, |core, now| core.allocated(now, order.id, made));
        });
    }

    fn make(&mut self, agent: usize, worker: usize, id: SegmentId, purpose: &Purpose) -> Segment {
        let (slots, slot_len) = match purpose {
            Purpose::Send | Purpose::DeviceSend => {
                (self.pick([2, 4, 16]), self.pick([ROOM / 4, ROOM / 2, ROOM]))
            }
            Purpose::Receive | Purpose::DeviceReceive => (SEGMENT_SLOTS, SMALLEST_SLOT_BYTES),
            Purpose::Import(_, len) => (1, *len as usize),
        };
        let memory = &mut self.agents[agent].memory;
        if let Purpose::Import(..) = purpose {
            memory.regions.insert(id, worker);
        } else {
            memory.slots.insert(id, Rc::new(vec![[0; ROOM]; slots].into()));
            memory.holders.insert(id, [Holder::Agent; SEGMENT_SLOTS]);
        }
        let remote = Remote { id, len: (slots * slot_len) as u64, nixl: None };
        let (remote, memory) = match is_for_device(purpose) {
            true => (self.agents[agent].gpu.make(remote), local::Memory::Device([0; 64])),
            false => (remote, local::Memory::Host),
        };
        Segment { remote, slots: slots as u32, slot_len, memory, backing: String::new() }
    }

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
        let Write { link, from, ref to, index, offset, len, .. } = write;
        assert_eq!(offset, index as usize * SMALLEST_SLOT_BYTES);
        let wire = (link != LinkId::LOCAL).then(|| self.agents[agent].wires[&link]);
        let sink = wire.map_or(agent, |wire| self.wires[wire].sink());
        let node = self.agents[if self.rng.bool() { agent } else { sink }].node;
        self.check_slots(agent, sink, wire, &write);
        let (target, to) = (to.clone(), Slot { segment: to.id, index });
        let source = self.agents[agent].memory.slots(from.segment);

        let on_host = key_of(&target).is_none() && !self.agents[agent].gpu.holds(from.segment);
        if let Some(wire) = wire.filter(|_| on_host && self.rng.u32(..4) == 0) {
            self.note("write carried by its link");
            let bytes = source.borrow()[from.index as usize][..len].to_vec();
            self.tell_sink(wire, ToSink::Carry { slot: to, bytes });
            return self.drive(agent, |core, now| core.written(now, link, from, Ok(())));
        }

        let (mut landings, middle) = (self.landings(node), self.rng.usize(..=len));
        if let Some(wire) = wire.filter(|_| key_of(&target).is_some())
            && self.suffers(node, Fault::CutDuringWrite, 4)
        {
            landings[1] = self.rng.u64(..6 * SECOND);
            self.cut(wire, None);
        }
        for (delay, piece) in landings.into_iter().zip([0..middle, middle..len]) {
            let (source, corrupt) = (source.clone(), self.suffers(node, Fault::Corruption, 20));
            if let Some(wire) = wire.map(|wire| &mut self.wires[wire]) {
                wire.last_landing = wire.last_landing.max(self.now + delay);
            }
            let target = target.clone();
            self.pending(delay, Who::Nature, move |world| {
                if wire.is_some_and(|wire| world.stops(wire, &target)) {
                    return;
                }
                let mut bytes = source.borrow()[from.index as usize];
                bytes[piece.start.min(len - 1)] ^= u8::from(corrupt);
                world.land(sink, wire, to, &bytes, piece);
            });
        }

        if wire.is_some() && self.suffers(node, Fault::LostWrite, 100) {
            return self.note("write never ended");
        }
        // A copy is over when it fails, but a write may be anywhere.
        let failed = self.suffers(node, Fault::FailedTransfer, 20);
        let end = landings[0].max(landings[1]);
        let end = if failed && wire.is_some() { self.rng.u64(..=end) } else { end };
        let delay = end + self.latency(node);
        self.after(delay, Who::Agent(agent), move |world| {
            let lost = failed || world.agents[sink].process.is_dead();
            let outcome = if lost { Err(failure()) } else { Ok(()) };
            world.trace(Who::Agent(agent), format_args!("wrote {from:?} to {to:?}: {outcome:?}"));
            world.drive(agent, |core, now| core.written(now, link, from, outcome));
        });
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
        let failed = Rc::new(std::cell::Cell::new(self.suffers(node, Fault::FailedTransfer, 6)));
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
