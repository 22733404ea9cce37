//! Steps that wait for the caller's GPU work, and the thread that watches it.
//!
//! A queued kernel cannot be withdrawn, so the library takes no slot and launches nothing until the
//! work before it has finished.

use std::time::{Duration, Instant};

use parking_lot::MutexGuard;

use super::shared::{Shared, State};
use kvferry_core::copy::Fence;
use kvferry_core::engine::{Mark, OfferEnd, OfferId, PullId};
use kvferry_core::error::Result;

/// CUDA has no descriptor to sleep on. Polls start quick, for work that is nearly done, and back off
/// to a small share of a core for a long prefill.
const POLLS: [Duration; 2] = [Duration::from_micros(10), Duration::from_micros(250)];

#[derive(Clone, Copy, Debug)]
pub(super) enum Gated {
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

    fn take(&mut self, step: Gated, work: Result<()>) {
        match (step, work) {
            (Gated::Ready(id, mark), Ok(())) => self.engine.mark_ready(id, mark),
            (Gated::Ready(id, _), Err(_)) => self.engine.end_offer(id, OfferEnd::DeviceFailed),
            (Gated::Start(id), Ok(())) => self.engine.start_pull(Instant::now(), id),
            (Gated::Start(id), Err(error)) => self.engine.end_pull(Instant::now(), id, error),
        }
    }

    fn wants(&self, step: Gated) -> bool {
        match step {
            Gated::Ready(id, _) => self.offers.contains_key(&id),
            Gated::Start(id) => self.pulls.contains_key(&id),
        }
    }
}

/// Polls with the lock released, since the driver can hold any call up while it frees memory.
pub(super) fn run(shared: &Shared) {
    let (mut watched, mut pause) = (Vec::new(), POLLS[0]);
    let mut state = shared.state.lock();
    while !state.closed {
        pause = if state.fences.is_empty() { (pause + pause / 4).min(POLLS[1]) } else { POLLS[0] };
        watched.append(&mut state.fences);
        let unwanted: Vec<_> = watched.extract_if(.., |(_, step)| !state.wants(*step)).collect();
        let passed = MutexGuard::unlocked(&mut state, || {
            drop(unwanted);
            let mut passed = Vec::new();
            watched.retain_mut(|(fence, step)| {
                let done = fence.is_done();
                let waiting = done == Ok(false);
                passed.extend((!waiting).then(|| (*step, done.map(drop))));
                waiting
            });
            passed
        });
        passed.into_iter().for_each(|(step, work)| state.take(step, work));
        shared.publish(&mut state);
        if state.fences.is_empty() && !state.closed {
            match watched.is_empty() {
                true => shared.fences.wait(&mut state),
                false => _ = shared.fences.wait_for(&mut state, pause),
            }
        }
    }
}
