//! What an agent keeps of a channel, on either side.
//!
//! A channel is the TCP connections over which two workers move the bytes of `tls` and `plain`. The
//! sink's agent dials them and claims each for a link. Both agents then hand their ends to the
//! workers and only watch: whatever ends a channel, both workers are told why.

use kvferry::{Error, Result, Transport};
use kvferry_core::wire::ChannelId;
use kvferry_core::wire::channel::Report;
use kvferry_core::wire::local::ToWorker;

use crate::protocol::context::Context;
use crate::protocol::ids::{LinkId, WorkerId};
use crate::protocol::limits;
use crate::protocol::refusal::require;

#[derive(Debug)]
pub(super) struct Watched {
    pub worker: WorkerId,
    pub link: LinkId,
    pub transport: Transport,
    /// How many legs it had at the worker's last report.
    pub legs: usize,
}

impl Watched {
    pub fn require_owner(&self, worker: WorkerId) -> Result<()> {
        require(self.worker == worker, "a worker spoke of a channel of another")
    }

    /// Takes all of a report but its bytes, whose direction only the caller knows.
    pub fn note(&mut self, report: &Report, cx: &mut Context) {
        self.legs = (report.legs as usize).min(limits::LEGS);
        if report.bytes > 0 {
            cx.used(self.link, self.transport);
        }
        for &kind in report.failures.iter().take(limits::LEGS) {
            cx.count_failure(Some(self.link), kind);
        }
    }

    pub fn count_failures(&self, legs: usize, error: &Error, cx: &mut Context) {
        (0..legs).for_each(|_| cx.failed(Some(self.link), error));
    }

    pub fn tell_down(&self, channel: ChannelId, error: &Error, retry: bool, cx: &mut Context) {
        cx.tell_worker(self.worker, ToWorker::ChannelDown { channel, error: error.clone(), retry });
    }
}
