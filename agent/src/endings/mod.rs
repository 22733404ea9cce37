//! Reports transfers that have ended: in the log, and as OpenTelemetry spans if those are enabled.

mod collector;
mod lines;
mod spans;

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use kvferry_core::wire::transfer::{Outcome, Transfer};

use self::lines::Lines;
use self::spans::Spans;
use crate::protocol::Ending;

/// An error can be a peer's words. Our own are shorter.
const ERROR_CHARS: usize = 512;

pub struct Endings {
    own: SocketAddr,
    slow: Duration,
    lines: Lines,
    spans: Option<Spans>,
}

impl Endings {
    /// `own` is the agent's address. Transfers that succeed within `slow` are left out of the log.
    pub fn new(own: SocketAddr, slow: Duration) -> Self {
        // The variables may have been set for the whole pod, and are no reason not to serve.
        let spans = Spans::from_environment().unwrap_or_else(|error| {
            let error = format!("{error:#}");
            tracing::warn!(?error, "no spans are exported; check the OTEL_* variables");
            None
        });
        Self { own, slow, lines: Lines::new(Instant::now()), spans }
    }

    /// How long a transfer that succeeds must take for its worker to report it.
    pub fn threshold(&self) -> Duration {
        if self.spans.is_some() { Duration::ZERO } else { self.slow }
    }

    pub fn tell(&mut self, ending: &Ending) {
        let transport = transport_name(&ending.transfer, self.own);
        let error = match &ending.outcome {
            Outcome::Failed(error) => Some(format!("{:.ERROR_CHARS$}", error.to_string())),
            _ => None,
        };
        let told = Told { ending, transport, error };
        if ending.outcome.is_failure() || ending.transfer.times.total() >= self.slow {
            self.lines.write(&told);
        }
        self.spans.iter().for_each(|spans| spans.record(&told));
    }

    pub fn tick(&mut self, now: Instant) {
        self.lines.tick(now);
    }

    /// Sends what is still held back, before the agent exits.
    pub fn finish(&mut self) {
        self.lines.report_omitted();
        self.spans.take().into_iter().for_each(Spans::finish);
    }
}

/// An ending, with the words that lines and spans share.
struct Told<'a> {
    ending: &'a Ending,
    transport: Option<String>,
    error: Option<String>,
}

/// `local` between two workers of the agent at `own`.
pub fn transport_name(transfer: &Transfer, own: SocketAddr) -> Option<String> {
    let local = (transfer.peer == Some(own)).then(|| "local".into());
    local.or_else(|| transfer.transport.map(|transport| transport.to_string()))
}
