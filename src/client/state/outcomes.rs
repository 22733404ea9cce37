//! What callers wait for.

use super::watch::Watch;
use kvferry_core::engine::{OfferEnd, PullStats, WaitingPull};
use kvferry_core::error::Result;

/// The answer to a call that waits for the agent.
pub type Outcome = Watch<Option<Result<()>>>;

pub type Ending = Watch<Option<OfferEnd>>;

pub type Arrivals = Watch<Option<Result<Vec<WaitingPull>>>>;

#[derive(Debug, Default)]
pub struct Progress {
    pub so_far: Option<PullStats>,
    pub outcome: Option<Result<PullStats>>,
    /// Whether anybody cares for single layers. Waking the others for each would slow the pull.
    pub watched_by_layer: bool,
}

impl Progress {
    pub fn reached(&mut self, layers: usize) -> Option<Result<PullStats>> {
        self.watched_by_layer = true;
        self.outcome
            .clone()
            .or_else(|| self.so_far.clone().filter(|stats| stats.layers >= layers).map(Ok))
    }
}
