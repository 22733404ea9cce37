//! Copies that a channel's thread asks for. They are as those for slots, but are known by their leg.

use std::time::Instant;

use super::Engine;
use super::job::{Job, Purpose};
use crate::error::Result;
use crate::wire::local::{Chunk, Open, Slot, Transport};
use crate::wire::{LegId, SegmentId};

/// A frame's buffer belongs to its thread, and to no ring.
const NO_SLOT: Slot = Slot { segment: SegmentId(0), index: 0 };

impl Engine {
    /// As [`ToWorker::Open`](crate::wire::local::ToWorker::Open), for a leg on a channel.
    pub fn open(&mut self, now: Instant, leg: LegId, open: &Open, transport: Transport) {
        self.handle_timeout(now);
        self.source.open(now, (leg, open), Some(transport), &mut self.out);
    }

    /// The leg's next copy, of at most `capacity` bytes. It is inside its gate until [`Self::sent`].
    pub fn gather(&mut self, now: Instant, leg: LegId, capacity: usize) -> Option<Job> {
        self.handle_timeout(now);
        self.source.gather(now, leg, NO_SLOT, capacity).map(|job| Job { epoch: self.epoch, ..job })
    }

    /// Describes the bytes that had this checksum, unless their offer or leg ended while it was taken.
    /// `now` must be read after that. The job stays inside its gate, so that bytes which are sent from
    /// where they lie are still the ones that were vouched for.
    pub fn vouch(&mut self, now: Instant, job: &Job, checksum: Result<u64>) -> Option<Chunk> {
        self.handle_timeout(now);
        let Purpose::Gather(gather) = &job.purpose else { return None };
        self.source.vouch(gather, self.epoch == job.epoch, checksum, &mut self.out)
    }

    /// Nothing reads the blocks for this gather any more.
    pub fn sent(&mut self, job: Job) {
        if let Purpose::Gather(gather) = &job.purpose {
            self.source.leave(gather.offer, &mut self.out);
        }
    }

    /// The copy of a frame into its pull's blocks. It is inside its gate until [`Self::scattered`].
    pub fn scatter(&mut self, now: Instant, leg: LegId, chunk: &Chunk) -> Option<Job> {
        self.handle_timeout(now);
        self.sink.scatter(now, leg, NO_SLOT, chunk, &mut self.out)
    }

    /// Nothing writes the blocks for this scatter any more.
    pub fn scattered(&mut self, now: Instant, job: Job, checksum: Result<u64>) {
        self.handle_timeout(now);
        if let Purpose::Scatter(scatter) = job.purpose {
            self.sink.scattered(now, scatter, checksum, &mut self.out);
        }
    }
}
