//! What the two ends of a channel have in common.

use std::collections::VecDeque;
use std::time::Instant;

use crate::error::ErrorKind;
use crate::limits::PAYLOAD_BYTES;
use crate::wire::channel::Report;
use crate::wire::frame::Message;
use crate::wire::local::Transport;

#[derive(Debug)]
pub(super) struct Channel {
    pub transport: Transport,
    pub connections: usize,
    /// When a leg last opened or closed.
    pub used: Instant,
    pub unsent: VecDeque<Message>,
    pub legs: u32,
    /// What the agent has yet to be told, with the number of legs that it was last told.
    report: Report,
}

impl Channel {
    pub fn new(now: Instant, transport: Transport) -> Self {
        let (unsent, report) = (VecDeque::new(), Report::default());
        Self { transport, connections: 0, used: now, unsent, legs: 0, report }
    }

    pub fn moved(&mut self, bytes: usize) {
        self.report.bytes += bytes as u64;
    }

    pub fn failed(&mut self, kind: ErrorKind) {
        /// Keeps a report within a frame. Nobody needs the exact number of so many.
        const MOST: usize = 1 << 16;
        if self.report.failures.len() < MOST {
            self.report.failures.push(kind);
        }
    }

    /// `None` if nothing has changed.
    pub fn report(&mut self) -> Option<Report> {
        let quiet = Report { legs: self.legs, ..Report::default() };
        (self.report != quiet)
            .then(|| Report { legs: self.legs, ..std::mem::replace(&mut self.report, quiet) })
    }

    /// As many of the unsent messages as are sure to fit one frame beside a description of data.
    pub fn take_messages(&mut self) -> Vec<Message> {
        let mut bytes = 0;
        let fits = |message: &&Message| {
            let before = bytes;
            bytes += 64
                + match message {
                    Message::Open { open, .. } => open.request.0.len(),
                    Message::Reply { reply, .. } => reply.0.len(),
                    Message::Refuse { error, .. } => error.to_string().len(),
                    Message::Start { .. } | Message::Close { .. } => 0,
                };
            before < PAYLOAD_BYTES
        };
        let count = self.unsent.iter().take_while(fits).count();
        self.unsent.drain(..count).collect()
    }
}
