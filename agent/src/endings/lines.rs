//! One line of the log for a transfer, at a bounded rate.

use std::time::{Duration, Instant};

use kvferry_core::wire::transfer::{Times, Transfer};

use super::Told;
use crate::protocol::Ending;

/// Lines for failures in one period, and likewise for other endings, which so never crowd them out.
const LINES: u64 = 200;
const PERIOD: Duration = Duration::from_secs(10);

pub(super) struct Lines {
    period_ends: Instant,
    /// The endings of this period, logged or not.
    failed: u64,
    others: u64,
}

impl Lines {
    pub fn new(now: Instant) -> Self {
        Self { period_ends: now + PERIOD, failed: 0, others: 0 }
    }

    pub fn tick(&mut self, now: Instant) {
        if now >= self.period_ends {
            self.report_omitted();
            *self = Self::new(now);
        }
    }

    pub fn report_omitted(&self) {
        let [failed, others] = [self.failed, self.others].map(|count| count.saturating_sub(LINES));
        if failed + others > 0 {
            tracing::warn!(failed, others, within = ?PERIOD, "too many transfers ended to log each");
        }
    }

    /// Names and errors go in as strings, which both forms of the log quote and escape.
    pub fn write(&mut self, Told { ending, transport, error }: &Told<'_>) {
        let Ending { pid, transfer, outcome } = ending;
        let count = if outcome.is_failure() { &mut self.failed } else { &mut self.others };
        *count += 1;
        if *count > LINES {
            return;
        }
        let Transfer { side, key, label, peer_request_id, reader, peer, .. } = transfer;
        let Times { meeting, waiting, moving } = transfer.times;
        let ms = |time: Duration| time.as_micros() as f64 / 1e3;
        macro_rules! line {
            ($level:ident, $message:literal) => {
                tracing::$level!(
                    side = %side.name(),
                    request_id = label.request_id,
                    peer_request_id,
                    reader,
                    request = %key,
                    pid,
                    peer = peer.map(display),
                    transport = transport.as_ref().map(display),
                    bytes = transfer.bytes,
                    total_bytes = transfer.total_bytes,
                    outcome = %outcome.name(),
                    total_ms = ms(transfer.times.total()),
                    meeting_ms = ms(meeting),
                    waiting_ms = ms(waiting),
                    moving_ms = ms(moving),
                    error,
                    $message
                )
            };
        }
        match outcome.is_failure() {
            true => line!(warn, "a transfer has failed"),
            false => line!(info, "a transfer has ended"),
        }
    }
}
