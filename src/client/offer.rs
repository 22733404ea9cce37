//! The handle of an offer.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Advance;
use super::handle::Handle;
use super::state::{Ending, Gated};
use kvferry_core::engine::{OfferEnd, OfferId, refusal};
use kvferry_core::error::Result;

/// A request's blocks that decode may pull, made by [`Pool::offer`](crate::Pool::offer).
///
/// The blocks must not change until the offer has ended, which [`wait`](Self::wait) reports.
/// Usually it ends when decode has pulled them. So that a lost request cannot hold blocks forever,
/// an offer also has a time limit, its [*lease*](crate::OfferOptions::lease).
///
/// Dropping this handle revokes the offer.
#[must_use = "dropping an offer revokes it"]
pub struct Offer {
    pub(super) pool: Arc<Handle>,
    pub(super) id: OfferId,
    pub(super) ticket: String,
    pub(super) ending: Arc<Ending>,
}

impl Offer {
    /// The string that decode passes to [`Pool::pull`](crate::Pool::pull). Treat it as a secret,
    /// since it holds the key that gives access to the blocks.
    pub fn ticket(&self) -> &str {
        &self.ticket
    }

    /// Reports that prefill has computed more tokens or layers, so that they can be sent while it
    /// works on the rest. This is for an offer made with
    /// [`ready(false)`](crate::OfferOptions::ready).
    ///
    /// Each step restarts the offer's lease. A step that returns an error changes nothing. Once the
    /// offer has ended, this does nothing.
    pub fn advance(&self, step: Advance) -> Result<()> {
        let mut fence = self.pool.fence(step.after)?;
        self.pool.shared().with(|state| {
            if let Some(mark) = state.engine.advance(Instant::now(), self.id, step.step)? {
                state.after(&mut fence, Gated::Ready(self.id, mark));
            }
            Ok(())
        })?
    }

    /// Makes the lease end `lease` from now, or at `max_lease` if that is sooner. An offer that has
    /// ended cannot be renewed, and the error says why it ended.
    pub fn renew(&self, lease: Duration) -> Result<()> {
        match self
            .pool
            .shared()
            .with(|state| state.engine.renew(Instant::now(), self.id, lease))??
        {
            true => Ok(()),
            false => Err(refusal(self.wait_blocking(None)?)),
        }
    }

    /// Ends the offer now, unless it has already ended. The blocks may be reused when this returns.
    ///
    /// It waits only for copies that are already running, each of at most one staging slot, and
    /// never for the agent.
    pub fn revoke(&self) {
        if self.ended().is_none() {
            let revoked = self.pool.shared().with(|state| {
                state.engine.handle_timeout(Instant::now());
                state.engine.end_offer(self.id, OfferEnd::Revoked);
            });
            // This fails only in a forked child, where no copy runs.
            let _ = revoked.and_then(|()| self.wait_blocking(None));
        }
    }

    /// Why the offer ended, if it has.
    pub fn ended(&self) -> Option<OfferEnd> {
        self.pool
            .shared()
            .check_process()
            .map_or(Some(OfferEnd::Revoked), |()| self.ending.peek(|end| *end))
    }

    /// Waits until the offer has ended and its blocks may be reused, and returns why it ended.
    ///
    /// If the wait times out, the offer goes on and still holds its blocks. Cancel safe.
    pub async fn wait(&self, timeout: Option<Duration>) -> Result<OfferEnd> {
        self.pool.shared().check_process()?;
        self.ending.wait(timeout, |end| *end).await
    }

    /// The blocking twin of [`wait`](Self::wait).
    pub fn wait_blocking(&self, timeout: Option<Duration>) -> Result<OfferEnd> {
        self.pool.shared().check_process()?;
        self.ending.wait_blocking(timeout, |end| *end)
    }
}

impl Drop for Offer {
    fn drop(&mut self) {
        self.revoke();
    }
}

/// Leaves the ticket out.
impl std::fmt::Debug for Offer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Offer").field("id", &self.id.0).field("ended", &self.ended()).finish()
    }
}
