//! The times of a transfer's stages, and which endings the agent is told of.

use std::time::{Duration, Instant};

use crate::limits::LISTED_TRANSFERS;
use crate::wire::local::ToAgent;
use crate::wire::transfer::{Listing, Outcome, Times, Transfer};

/// When an open transfer began, and what describes it if it is among those that are listed.
pub(super) type Described<'a> = (Instant, Box<dyn FnOnce() -> Transfer + 'a>);

#[derive(Clone, Copy, Debug)]
pub(super) struct Timeline {
    pub began: Instant,
    pub met: Option<Instant>,
    pub first_bytes: Option<Instant>,
}

impl Timeline {
    pub fn new(began: Instant) -> Self {
        Self { began, met: None, first_bytes: None }
    }

    pub fn times(&self, now: Instant) -> Times {
        let (met, first_bytes) = (self.met.unwrap_or(now), self.first_bytes.unwrap_or(now));
        Times {
            meeting: met.saturating_duration_since(self.began),
            waiting: first_bytes.saturating_duration_since(met),
            moving: now.saturating_duration_since(first_bytes),
        }
    }
}

#[derive(Debug, Default)]
pub(super) struct Journal {
    /// What the agent counts as slow. `None` for one that has not asked, as older ones do not.
    pub slow: Option<Duration>,
    /// The latest time that the engine was given. Not every ending comes with one.
    pub now: Option<Instant>,
}

impl Journal {
    /// The message about an ending, if the agent wants it. Most cost nothing but this comparison.
    pub fn entry(
        &self,
        timeline: &Timeline,
        outcome: Outcome,
        describe: impl FnOnce(Instant) -> Transfer,
    ) -> Option<ToAgent> {
        let (slow, now) = (self.slow?, self.now.unwrap_or(timeline.began));
        let wanted = outcome.is_failure() || now.saturating_duration_since(timeline.began) >= slow;
        wanted.then(|| ToAgent::Ended(Box::new(describe(now)), outcome))
    }
}

/// The oldest of `open`.
pub(super) fn list(mut open: Vec<Described<'_>>) -> Listing {
    open.sort_by_key(|(began, _)| *began);
    let omitted = open.len().saturating_sub(LISTED_TRANSFERS) as u64;
    let listed = open.into_iter().take(LISTED_TRANSFERS).map(|(_, describe)| {
        let mut transfer = describe();
        // With this too, the longest names would not fit a frame.
        transfer.label.traceparent = None;
        transfer
    });
    Listing { transfers: listed.collect(), omitted }
}
