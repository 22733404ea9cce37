//! Steps that wait for the caller's GPU work.
//!
//! A queued kernel cannot be withdrawn, so the library takes no slot and launches nothing until the
//! work before it has finished.

use std::time::{Duration, Instant};

use super::shared::State;
use crate::copy::Fence;
use crate::engine::{Mark, OfferEnd, OfferId, PullId};

/// CUDA has no descriptor to sleep on. Polls start quick, for work that is nearly done, and back off
/// to a small share of a core for a long prefill.
const POLLS: [Duration; 2] = [Duration::from_micros(10), Duration::from_micros(250)];

#[derive(Clone, Copy, Debug)]
pub(super) enum Gated {
    Ready(OfferId, Mark),
    Start(PullId),
}

#[derive(Default)]
pub(super) struct Fences {
    pending: Vec<(Fence, Gated)>,
    /// The next poll, and the pause before it.
    next: Option<(Instant, Duration)>,
}

impl Fences {
    pub fn next_poll(&self) -> Option<Instant> {
        self.next.map(|(at, _)| at)
    }
}

impl State {
    /// Takes `step` once the fence has passed; a host pool has none.
    pub fn after(&mut self, fence: Option<Fence>, step: Gated) {
        match fence {
            Some(fence) if !matches!(fence.is_done(), Ok(true)) => {
                self.fences.pending.push((fence, step));
                self.fences.next = Some((Instant::now() + POLLS[0], POLLS[0]));
            }
            _ => self.take(step),
        }
    }

    pub fn poll_fences(&mut self, now: Instant) {
        let Some((_, pause)) = self.fences.next.filter(|(at, _)| *at <= now) else { return };
        for (fence, step) in std::mem::take(&mut self.fences.pending) {
            let wanted = match step {
                Gated::Ready(id, _) => self.offers.contains_key(&id),
                Gated::Start(id) => self.pulls.contains_key(&id),
            };
            match (fence.is_done(), step) {
                _ if !wanted => {}
                (Ok(true), _) => self.take(step),
                (Ok(false), _) => self.fences.pending.push((fence, step)),
                (Err(_), Gated::Ready(id, _)) => self.engine.end_offer(id, OfferEnd::DeviceFailed),
                (Err(error), Gated::Start(id)) => self.engine.end_pull(now, id, error),
            }
        }
        let pause = (pause + pause / 4).min(POLLS[1]);
        self.fences.next = (!self.fences.pending.is_empty()).then(|| (now + pause, pause));
    }

    fn take(&mut self, step: Gated) {
        match step {
            Gated::Ready(id, mark) => self.engine.mark_ready(id, mark),
            Gated::Start(id) => self.engine.start_pull(Instant::now(), id),
        }
    }
}
