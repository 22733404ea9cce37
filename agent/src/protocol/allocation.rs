//! What follows when the memory that was ordered has been made, or could not be.

use std::time::Instant;

use kvferry::Result;
use kvferry_core::wire::SegmentId;

use super::card::Ordered;
use super::peer::Remote;
use super::placement::{Cause, Fallback};
use super::{CardId, Core, OrderId, RingId, Segment};

impl Core {
    /// An [`Order`](super::Order) has been filled, in its order.
    pub fn allocated(&mut self, now: Instant, order: OrderId, outcome: Result<Vec<Segment>>) {
        self.cx.now = now;
        self.pools.withdrawn.remove(&order);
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
        } else if let Some((card, ordered)) = self.take_order(order) {
            self.card_allocated(card, ordered, outcome);
        } else {
            outcome.iter().flatten().for_each(|unwanted| self.cx.free(unwanted.remote.id));
        }
    }

    /// An order for a ring on a GPU could not be filled.
    pub fn no_device_ring(&mut self, now: Instant, order: OrderId, why: Fallback) {
        self.cx.now = now;
        self.pools.withdrawn.remove(&order);
        if let Some(ring) = self.pools.ring_awaiting(order) {
            self.pools.fall_back(ring, why, &mut self.cx);
        }
    }

    /// The answer to an [`Action::Rekey`](super::Action::Rekey).
    pub fn rekeyed(&mut self, now: Instant, segment: SegmentId, outcome: Result<Remote>) {
        self.cx.now = now;
        self.cx.card(self.cx.owner_of(segment), |card| card.rekeyed(segment, outcome));
    }

    /// The card that made the order, if it still waits for it.
    fn take_order(&mut self, order: OrderId) -> Option<(CardId, Ordered)> {
        self.cx
            .card_ids()
            .find_map(|id| Some((id, self.cx.card(id, |card| card.take_order(order))?)))
    }

    fn card_allocated(&mut self, card: CardId, ordered: Ordered, outcome: Result<Vec<Segment>>) {
        match (ordered, outcome) {
            (Ordered::Receive(ring), Ok(segments)) => self.add_receive_slots(ring, card, segments),
            (Ordered::Receive(ring), Err(error)) => {
                let stuck = self.cx.card(card, |card| card.no_segment(ring));
                self.sink.fail_where(|lane| stuck.contains(lane), &error, &mut self.cx);
            }
            (Ordered::Send(ring), Ok(segments)) => {
                segments.into_iter().for_each(|send| self.add_send_slots(ring, card, send));
            }
            (Ordered::Send(ring), Err(error)) => {
                for leg in self.cx.peek(card, |card| card.legs_awaiting_slots(ring)) {
                    self.source.fail(leg, error.clone(), &mut self.cx);
                }
            }
        }
    }

    /// The first segment holds the send slots, and the others receive.
    fn open_ring(&mut self, id: RingId, mut segments: Vec<Segment>) {
        let ring = &self.pools.rings[&id];
        let home = ring.home();
        for card in self.cx.card_ids() {
            let elsewhere = ring.on_device && card != home;
            self.cx.card(card, |card| card.add_ring(id, &ring.place, elsewhere));
        }
        self.add_send_slots(id, home, segments.remove(0));
        self.add_receive_slots(id, home, segments);
        self.pools.announce(&mut self.cx);
    }

    fn add_send_slots(&mut self, id: RingId, card: CardId, segment: Segment) {
        let ring = self.pools.rings.get_mut(&id).expect("it awaited the order");
        self.cx.tell_worker(ring.place.worker, segment.announcement(&ring.place));
        self.cx.card(card, |card| card.add_send_slots(id, &segment));
        ring.sends.push(segment);
    }

    fn add_receive_slots(&mut self, id: RingId, card: CardId, segments: Vec<Segment>) {
        self.cx.card(card, |card| card.add_segments(id, segments));
    }
}
