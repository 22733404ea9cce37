//! The workers' send slots, and which of them suit the segment that a sink has lent.

use std::collections::BTreeMap;
use std::time::Instant;

use kvferry::Transport;
use kvferry_core::wire::SegmentId;
use kvferry_core::wire::local::Slot;

use crate::protocol::action::{Place, Purpose, Segment};
use crate::protocol::card::context::Context;
use crate::protocol::peer::Lent;
use crate::protocol::placement::{Cause, Fallback, Location, QUIC_ON_HOST};
use crate::protocol::{OrderId, RailId, RingId, WorkerId};

#[derive(Debug, Default)]
pub(crate) struct SendRings {
    rings: BTreeMap<RingId, SendRing>,
    segments: BTreeMap<SegmentId, Slots>,
}

/// A ring that starts on a GPU gets host slots too, when a peer first needs them.
#[derive(Debug)]
struct SendRing {
    place: Place,
    device: Option<SegmentId>,
    host: Option<SegmentId>,
    order: Option<OrderId>,
}

#[derive(Debug)]
pub(crate) struct Slots {
    /// `None` once the segment only waits for its last writes.
    pub worker: Option<WorkerId>,
    pub location: Location,
    pub slot_len: usize,
    /// When its worker last filled one.
    pub filled: Option<Instant>,
    pub count: usize,
    /// A stack, so that the slot that is still in the cache is used first.
    free: Vec<u32>,
    used_by: BTreeMap<RailId, usize>,
}

impl Slots {
    pub fn has_free(&self) -> bool {
        !self.free.is_empty()
    }

    pub fn is_used_by(&self, rail: RailId) -> bool {
        self.used_by.contains_key(&rail)
    }
}

/// How a ring writes to a lent segment.
pub(crate) enum Pairing {
    From(SegmentId),
    /// From this device segment, once the GPU has been found to reach the sink's.
    Check(SegmentId),
    /// From host slots, which are being made.
    Wait,
    /// Only slowly, so the sink should lend host memory.
    Refuse(Fallback),
}

impl SendRings {
    /// It has no slots on this card until it is given some, or a peer needs them.
    pub fn add_ring(&mut self, id: RingId, place: Place) {
        self.rings.insert(id, SendRing { place, device: None, host: None, order: None });
    }

    pub fn add(&mut self, id: RingId, segment: &Segment) {
        let ring = self.rings.get_mut(&id).expect("the ring is open");
        let (worker, location) = (ring.place.worker, segment.location(&ring.place));
        let kind = if location == Location::Device { &mut ring.device } else { &mut ring.host };
        *kind = Some(segment.remote.id);
        let slots = Slots {
            worker: Some(worker),
            location,
            slot_len: segment.slot_len,
            filled: None,
            count: segment.slots as usize,
            free: (0..segment.slots).rev().collect(),
            used_by: BTreeMap::new(),
        };
        self.segments.insert(segment.remote.id, slots);
    }

    /// The ring that waits for this order.
    pub fn take_order(&mut self, order: OrderId) -> Option<RingId> {
        let (&id, ring) = self.rings.iter_mut().find(|(_, ring)| ring.order == Some(order))?;
        ring.order = None;
        Some(id)
    }

    /// Each segment is freed once its slots have been given back.
    pub fn close(&mut self, id: RingId, cx: &mut Context) {
        let Some(SendRing { device, host, .. }) = self.rings.remove(&id) else { return };
        for id in device.into_iter().chain(host) {
            self.segments.get_mut(&id).expect("it is the ring's").worker = None;
            self.free_if_done(id, cx);
        }
    }

    pub fn has_segment(&self, id: SegmentId) -> bool {
        self.segments.contains_key(&id)
    }

    pub fn slots(&self, id: SegmentId) -> &Slots {
        &self.segments[&id]
    }

    pub fn note_fill(&mut self, id: SegmentId, now: Instant) {
        self.segments.entry(id).and_modify(|slots| slots.filled = Some(now));
    }

    /// RDMA moves bytes at full speed between any two kinds of memory. Over `tcp`, and within one
    /// agent, only CUDA IPC is fast on a GPU: anything else goes in small copies through the CPU.
    pub fn pair(&mut self, id: RingId, rail: RailId, lent: &Lent, cx: &mut Context) -> Pairing {
        let ring = self.rings.get_mut(&id).expect("a leg's ring is open");
        if cx.ring_transport(rail) == Some(Transport::Quic) {
            let why = Cause::Transport.because(QUIC_ON_HOST);
            if matches!(lent, Lent::Device { .. }) {
                return Pairing::Refuse(why);
            }
            if ring.device.is_some() {
                cx.fallbacks.note(id, why);
            }
            return ring.host_slots(cx);
        }
        let Some(device) = ring.device else {
            return match lent {
                Lent::Device { insist: false, .. } if !over_rdma(rail, cx) => {
                    let in_host = || Cause::PeerOnHost.because("the offering pool is there");
                    Pairing::Refuse(cx.why_host_memory(id, &ring.place).unwrap_or_else(in_host))
                }
                _ => {
                    cx.uses_host_memory(id, &ring.place);
                    ring.host_slots(cx)
                }
            };
        };
        match lent {
            Lent::Device { handle: Some(_), .. } => Pairing::Check(device),
            Lent::Host(why) if !over_rdma(rail, cx) && cx.may_use_host_rings() => {
                cx.fallbacks.note(id, why.clone());
                ring.host_slots(cx)
            }
            _ => Pairing::From(device),
        }
    }

    /// The segment's slots, unless the rail has half of them.
    pub fn within_share(&self, id: SegmentId, rail: RailId) -> Option<&Slots> {
        let slots = self.segments.get(&id)?;
        slots.used_by.get(&rail).is_none_or(|used| 2 * used < slots.count).then_some(slots)
    }

    pub fn take(&mut self, segment: SegmentId, rail: RailId) -> Slot {
        let slots = self.segments.get_mut(&segment).expect("it has room");
        *slots.used_by.entry(rail).or_default() += 1;
        Slot { segment, index: slots.free.pop().expect("it has room") }
    }

    /// The slot can be taken again. Its segment is kept until the rail has stopped using it.
    pub fn free(&mut self, slot: Slot) {
        let slots = self.segments.get_mut(&slot.segment).expect("it outlives its slots' use");
        slots.free.push(slot.index);
    }

    pub fn stop_using(&mut self, segment: SegmentId, rail: RailId, cx: &mut Context) {
        let slots = self.segments.get_mut(&segment).expect("it outlives its slots' use");
        slots.used_by.retain(|&user, used| {
            *used -= usize::from(user == rail);
            *used > 0
        });
        self.free_if_done(segment, cx);
    }

    fn free_if_done(&mut self, id: SegmentId, cx: &mut Context) {
        let done =
            |_: &SegmentId, slots: &mut Slots| slots.worker.is_none() && slots.used_by.is_empty();
        self.segments.extract_if(id..=id, done).for_each(|(id, _)| cx.free(id, false));
    }
}

impl SendRing {
    /// Orders them, if the ring has none yet.
    fn host_slots(&mut self, cx: &mut Context) -> Pairing {
        self.host.map(Pairing::From).unwrap_or_else(|| {
            self.order.get_or_insert_with(|| cx.order(&self.place, [Purpose::Send]));
            Pairing::Wait
        })
    }
}

pub(super) fn over_rdma(rail: RailId, cx: &Context) -> bool {
    cx.ring_transport(rail) == Some(Transport::Rdma)
}
