//! What follows when the memory that was ordered has been made, or could not be.

use std::time::Instant;

use kvferry::{Error, Result};
use kvferry_core::wire::SegmentId;

use super::peer::Remote;
use super::placement::{Cause, Fallback};
use super::{Core, OrderId, RingId, Segment};

impl Core {
    /// An [`Order`](super::Order) has been filled, in its order.
    pub fn allocated(&mut self, now: Instant, order: OrderId, outcome: Result<Vec<Segment>>) {
        self.cx.now = now;
        if let Some(ring) = self.pools.ring_awaiting(order) {
            match outcome {
                Ok(segments) => self.open_ring(ring, segments),
                Err(error) if self.pools.rings[&ring].on_device => {
                    self.no_device_ring(now, order, Cause::Failed.because(error.to_string()));
                }
                Err(error) => self.pools.abandon_ring(ring, &error, &mut self.cx),
            }
        } else if let Some(pool) = self.pools.pool_awaiting(order) {
            match outcome {
                Ok(regions) => self.pools.imported(pool, regions, &mut self.cx),
                Err(error) => self.pools.refuse(|id, _| id == pool, &error, &mut self.cx),
            }
        } else if let Some(ring) = self.sink.lender.take_order(order) {
            match outcome {
                Ok(segments) => self.sink.lender.add_segments(ring, segments, &mut self.cx),
                Err(error) => self.no_receive_segment(ring, &error),
            }
        } else if let Some(ring) = self.source.scheduler.rings.take_order(order) {
            match outcome {
                Ok(segments) => {
                    segments.into_iter().for_each(|send| self.add_send_slots(ring, send))
                }
                Err(error) => self.source.no_send_slots(ring, &error, &mut self.cx),
            }
        } else {
            outcome.iter().flatten().for_each(|unwanted| self.cx.free(unwanted.remote.id));
        }
    }

    /// An order for a ring on a GPU could not be filled.
    pub fn no_device_ring(&mut self, now: Instant, order: OrderId, why: Fallback) {
        self.cx.now = now;
        if let Some(ring) = self.pools.ring_awaiting(order) {
            self.pools.fall_back(ring, why, &mut self.cx);
        }
    }

    /// The answer to an [`Action::Rekey`](super::Action::Rekey).
    pub fn rekeyed(&mut self, now: Instant, segment: SegmentId, outcome: Result<Remote>) {
        self.cx.now = now;
        self.sink.lender.rekeyed(segment, outcome, &mut self.cx);
    }

    /// The first segment holds the send slots, and the others receive.
    fn open_ring(&mut self, id: RingId, mut segments: Vec<Segment>) {
        self.add_send_slots(id, segments.remove(0));
        self.sink.lender.add_ring(id, self.pools.rings[&id].place.clone());
        self.sink.lender.add_segments(id, segments, &mut self.cx);
        self.pools.announce(&mut self.cx);
    }

    fn add_send_slots(&mut self, id: RingId, segment: Segment) {
        let ring = self.pools.rings.get_mut(&id).expect("it awaited the order");
        self.cx.tell_worker(ring.place.worker, segment.announcement(&ring.place));
        self.source.scheduler.rings.add(id, &ring.place, &segment);
        ring.sends.push(segment);
    }

    fn no_receive_segment(&mut self, ring: RingId, error: &Error) {
        let stuck = self.sink.lender.order_failed(ring, &mut self.cx);
        self.sink.fail_where(|lane| stuck.contains(lane), error, &mut self.cx);
    }
}
