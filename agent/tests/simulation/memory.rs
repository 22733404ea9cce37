//! An agent's segments, and who may touch each of their slots.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use kvferry::ErrorKind;
use kvferry_agent::protocol::peer::{Remote, ToSink, ToSource};
use kvferry_agent::protocol::{Cause, DeviceRings, Order, Purpose, Segment};
use kvferry_core::limits::{HOST_SEND_SLOTS, HOST_SLOT_BYTES, SEGMENT_SLOTS};
use kvferry_core::wire::SegmentId;
use kvferry_core::wire::local::{self, Slot};

use crate::faults::Fault;
use crate::gpu::is_for_device;
use crate::scale::SCALE;
use crate::time::Who;
use crate::world::World;

/// What exists of a slot.
pub const ROOM: usize = HOST_SLOT_BYTES / SCALE;

pub type Slots = Rc<RefCell<Vec<[u8; ROOM]>>>;

/// Who may touch a receive slot, going only by what its agent has said and heard.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Holder {
    Agent,
    Wire(usize),
    Worker,
}

#[derive(Default)]
pub struct Memory {
    slots: BTreeMap<SegmentId, Slots>,
    /// The wire that each segment was last lent on, until it is returned.
    borrowers: BTreeMap<SegmentId, usize>,
    pub holders: BTreeMap<SegmentId, [Holder; SEGMENT_SLOTS]>,
    /// The worker whose pool each region is.
    pub regions: BTreeMap<SegmentId, usize>,
    pub quarantined: BTreeSet<SegmentId>,
}

impl Memory {
    pub fn is_empty(&self) -> bool {
        self.slots.is_empty() && self.regions.is_empty()
    }

    pub fn slots(&self, id: SegmentId) -> Slots {
        self.slots.get(&id).expect("a segment is used after it was freed").clone()
    }

    pub fn has(&self, id: SegmentId) -> bool {
        self.slots.contains_key(&id)
    }

    /// Bytes that a rail has carried. If they come late, a checksum fails.
    pub fn store(&self, slot: Slot, bytes: &[u8]) {
        if let Some(slots) = self.slots.get(&slot.segment) {
            slots.borrow_mut()[slot.index as usize][..bytes.len()].copy_from_slice(bytes);
        }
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
                self.borrowers.insert(segment.id, wire);
                (segment.id, *free)
            }
            // A credit may be sent after its segment's return has been heard.
            ToSource::Credit { slot } if self.is_lent(slot.segment, wire) => {
                (slot.segment, 1 << slot.index)
            }
            _ => return,
        };
        for index in (0..SEGMENT_SLOTS as u32).filter(|index| granted >> index & 1 == 1) {
            let before = self.pass(Slot { segment, index }, Holder::Wire(wire));
            assert_ne!(before, Some(Holder::Worker), "a slot was granted during its scatter");
        }
    }

    fn is_lent(&self, segment: SegmentId, wire: usize) -> bool {
        self.borrowers.get(&segment) == Some(&wire)
    }

    pub fn hear_source(&mut self, wire: usize, message: &ToSink) {
        match message {
            ToSink::Filled { slot, .. } if self.is_lent(slot.segment, wire) => {
                self.pass(*slot, Holder::Agent);
            }
            ToSink::Return { segment } | ToSink::Unsuitable { segment, .. }
                if self.is_lent(*segment, wire) =>
            {
                self.borrowers.remove(segment);
                let holders = self.holders.get_mut(segment).into_iter().flatten();
                holders
                    .filter(|holder| **holder != Holder::Worker)
                    .for_each(|h| *h = Holder::Agent);
            }
            _ => {}
        }
    }

    pub fn hand_over(&mut self, slot: Slot) {
        // A segment is freed with slots handed over if its worker has gone.
        assert!(matches!(self.pass(slot, Holder::Worker), Some(Holder::Agent) | None));
    }

    pub fn emptied(&mut self, slot: Slot) {
        self.pass(slot, Holder::Agent);
    }

    pub fn pass(&mut self, slot: Slot, to: Holder) -> Option<Holder> {
        let holders = self.holders.get_mut(&slot.segment)?;
        Some(std::mem::replace(&mut holders[slot.index as usize], to))
    }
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
            Purpose::Send if self.log.is_some() => (HOST_SEND_SLOTS, HOST_SLOT_BYTES),
            // These are small, so that a few tokens take many.
            Purpose::Send | Purpose::DeviceSend => {
                (self.pick([2, 4, 16]), HOST_SLOT_BYTES / self.pick([8, 4, 2]))
            }
            Purpose::Receive | Purpose::DeviceReceive => (SEGMENT_SLOTS, HOST_SLOT_BYTES),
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
}
