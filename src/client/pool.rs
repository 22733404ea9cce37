//! The handle of a registered pool.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::arrival::Arrival;
use super::handle::Handle;
use super::state::{Gated, Shared};
use super::{Offer, OfferOptions, Pull, PullOptions};
use crate::{Blocks, Key, PoolAddress};
use kvferry_core::engine::{Mark, NewOffer, NewPull, WaitingPull};
use kvferry_core::error::Result;
use kvferry_core::limits::{LONGEST_WAIT, OFFER_WAIT};
use kvferry_core::wire::ticket::{Ticket, pool_address};

/// A worker's KV cache, made by [`Client::register`](crate::Client::register). Clones share it.
///
/// A prefill worker calls [`offer`](Self::offer) to make a request's blocks available. A decode
/// worker calls [`pull`](Self::pull) to copy them into blocks of its own pool.
///
/// The pool stays registered, and keeps its memory allocated, until it is closed or until all of
/// its clones, offers and pulls have been dropped.
#[derive(Clone, Debug)]
pub struct Pool(pub(super) Arc<Handle>);

impl Pool {
    /// This pool's address. With it and an offer's key, decode can build the
    /// [`ticket`](crate::ticket) itself instead of being sent one.
    ///
    /// It stays valid if the agent restarts on the same network address.
    pub fn address(&self) -> Result<PoolAddress> {
        let agent =
            self.shared().with(|state| state.engine.agent().map(|agent| agent.address))??;
        Ok(pool_address(agent, self.0.id, &self.0.place))
    }

    /// Makes a sequence's cache available for decode to pull, and returns at once.
    ///
    /// `blocks` is the sequence's block table, and `tokens` is its length. Send the offer's
    /// [`ticket`](Offer::ticket) to decode, and leave the blocks unchanged until the offer has
    /// ended.
    pub fn offer(
        &self,
        blocks: impl Into<Blocks>,
        tokens: usize,
        options: OfferOptions,
    ) -> Result<Offer> {
        let OfferOptions { offer, max_lease, key, after } = options;
        let (key, ready) = (key.unwrap_or_else(Key::random), offer.complete);
        let max_lease = max_lease.unwrap_or(offer.max_lease.max(offer.lease));
        let ticket = crate::ticket_from(&self.address()?, &key, offer.first_token);
        let new = NewOffer { key, blocks: blocks.into(), tokens, max_lease, ..offer };
        let mut fence = if ready { self.0.fence(after)? } else { None };
        let (id, ending) = self.shared().with(|state| {
            let id = state.engine.offer(Instant::now(), self.0.id, new)?;
            if ready {
                state.after(&mut fence, Gated::Ready(id, Mark { tokens, layers: self.0.layers() }));
            }
            Result::<_>::Ok((id, state.offers.entry(id).or_default().clone()))
        })??;
        Ok(Offer { pool: self.0.clone(), id, ticket, ending })
    }

    /// Starts to copy an offered sequence into `blocks`, and returns at once.
    ///
    /// Pass the tickets of all prefill ranks, in any order. The pull takes from each rank the heads
    /// and layers that this pool holds. If the offers start at different tokens, they are joined
    /// into one sequence.
    ///
    /// A mistake that can be found without asking prefill is returned here. Any other error is
    /// returned by [`Pull::wait`]. A pull that is refused writes nothing.
    pub fn pull<T: AsRef<str>>(
        &self,
        tickets: impl IntoIterator<Item = T>,
        blocks: impl Into<Blocks>,
        options: PullOptions,
    ) -> Result<Pull> {
        let PullOptions { pull, timeout, after } = options;
        let longer = pull.offer_wait.saturating_sub(OFFER_WAIT);
        let timeout = timeout.unwrap_or(pull.timeout.saturating_add(longer).min(LONGEST_WAIT));
        let tickets = Ticket::parse_all(tickets)?;
        let new = NewPull { tickets, blocks: blocks.into(), timeout, ..pull };
        let writes = new.tokens != Some(new.skip_tokens);
        let mut fence = if writes { self.0.fence(after)? } else { None };
        let (id, progress) = self.shared().with(|state| {
            let id = state.engine.pull(Instant::now(), self.0.id, new)?;
            state.after(&mut fence, Gated::Start(id));
            Result::<_>::Ok((id, state.pulls.entry(id).or_default().clone()))
        })??;
        Ok(Pull { pool: self.0.clone(), id, progress })
    }

    /// Lists the pulls that have asked this pool for the offer with `key`, whether they still wait
    /// for that offer or are being served by it. There is one for each decode rank that needs
    /// something from this pool.
    ///
    /// A pull may arrive before its offer, so prefill can use this to learn what decode needs.
    pub fn waiting(&self, key: &Key) -> Result<Vec<WaitingPull>> {
        self.shared().with(|state| state.engine.waiting(self.0.id, *key))?
    }

    /// Waits until [`waiting`](Self::waiting) lists at least one pull, and returns that list.
    /// Cancel safe.
    pub async fn wait_for_pull(
        &self,
        key: &Key,
        timeout: Option<Duration>,
    ) -> Result<Vec<WaitingPull>> {
        Arrival::watch(&self.0, *key)?.wait(timeout).await
    }

    /// The blocking twin of [`wait_for_pull`](Self::wait_for_pull).
    pub fn wait_for_pull_blocking(
        &self,
        key: &Key,
        timeout: Option<Duration>,
    ) -> Result<Vec<WaitingPull>> {
        Arrival::watch(&self.0, *key)?.wait_blocking(timeout)
    }

    /// Ends the pool's offers and pulls, unregisters it and lets go of its memory.
    ///
    /// A copy may still be running when this returns. Wait on each [`Offer`] and [`Pull`] to learn
    /// when its blocks are free.
    pub fn close(&self) {
        self.0.close();
    }

    fn shared(&self) -> &Shared {
        self.0.shared()
    }
}
