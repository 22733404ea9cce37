//! Whether this agent has itself been paused, in which case a lost link is not its peer's fault.

use std::cell::Cell;
use std::time::{Duration, Instant};

/// It must be told several times a second that the agent runs.
pub struct Pauses {
    silence: Duration,
    ran: Cell<Instant>,
    /// The end and the length of the last pause that a peer could have taken for a death.
    last: Cell<Option<(Instant, Duration)>>,
}

impl Pauses {
    pub(super) fn new(now: Instant, silence: Duration) -> Self {
        Self { silence, ran: Cell::new(now), last: Cell::new(None) }
    }

    pub fn note_running(&self, now: Instant) {
        let gap = now.saturating_duration_since(self.ran.replace(now));
        // A link may have been quiet for a heartbeat before the pause began.
        if gap > self.silence / 2 {
            self.last.set(Some((now, gap)));
        }
    }

    /// The length of a pause that explains why a link from `made` has timed out, or is unknown to its peer.
    pub(super) fn excuse(&self, made: Instant, now: Instant) -> Option<Duration> {
        self.note_running(now);
        let (ended, length) = self.last.get()?;
        (made + length / 2 < ended && now < ended + self.silence).then_some(length)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pause_excuses_only_links_from_before_it_and_only_for_a_while() {
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        let pauses = Pauses::new(start, Duration::from_secs(3));
        assert_eq!(pauses.excuse(start, at(1)), None);
        assert_eq!(pauses.excuse(start, at(5)), Some(Duration::from_secs(4)));
        assert_eq!(pauses.excuse(at(5), at(6)), None);
        assert!(pauses.excuse(start, at(7)).is_some());
        assert_eq!(pauses.excuse(start, at(8)), None);
    }
}
