//! Limits how often a failure is logged when anyone on the network can cause it, so that they
//! cannot flood the log.

use std::cell::Cell;
use std::time::{Duration, Instant};

/// Only one failure of a kind is logged in this time.
const INTERVAL: Duration = Duration::from_secs(10);

#[derive(Debug, Default)]
pub struct Complaints {
    last: Cell<Option<Instant>>,
}

impl Complaints {
    /// Whether to log this failure.
    pub fn is_due(&self) -> bool {
        let due = self.last.get().is_none_or(|last| last.elapsed() > INTERVAL);
        if due {
            self.last.set(Some(Instant::now()));
        }
        due
    }
}
