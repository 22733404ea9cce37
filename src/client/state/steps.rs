//! Steps that wait for the caller's GPU work.
//!
//! A queued kernel cannot be withdrawn, so the library takes no slot and launches nothing until the
//! work before it has finished.

use std::time::Instant;

use super::State;
use kvferry_core::copy::Fence;
use kvferry_core::engine::{Mark, OfferEnd, OfferId, PullId};
use kvferry_core::error::Result;

#[derive(Clone, Copy, Debug)]
pub enum Gated {
    Ready(OfferId, Mark),
    Start(PullId),
}

impl State {
    /// Takes `step` once the fence has passed, or now if there is none. The fence stays with the
    /// caller until this, so that a call which is refused destroys it outside the lock.
    pub fn after(&mut self, fence: &mut Option<Fence>, step: Gated) {
        match fence.take() {
            Some(fence) => self.fences.push((fence, step)),
            None => self.take(step, Ok(())),
        }
    }

    pub fn take(&mut self, step: Gated, work: Result<()>) {
        match (step, work) {
            (Gated::Ready(id, mark), Ok(())) => self.engine.mark_ready(id, mark),
            (Gated::Ready(id, _), Err(_)) => self.engine.end_offer(id, OfferEnd::DeviceFailed),
            (Gated::Start(id), Ok(())) => self.engine.start_pull(Instant::now(), id),
            (Gated::Start(id), Err(error)) => self.engine.end_pull(Instant::now(), id, error),
        }
    }

    pub fn wants(&self, step: Gated) -> bool {
        match step {
            Gated::Ready(id, _) => self.offers.contains_key(&id),
            Gated::Start(id) => self.pulls.contains_key(&id),
        }
    }
}
