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

/// A worker's KV cache, registered with its agent. Clones share it.
///
/// It stays registered, and its memory allocated, until it is closed or the last clone, offer and
/// pull is dropped.
#[derive(Clone, Debug)]
pub struct Pool(pub(super) Arc<Handle>);

impl Pool {
    /// Where decode finds this pool. It outlasts a restart of the agent on the same address.
    pub fn address(&self) -> Result<PoolAddress> {
        let agent =
            self.shared().with(|state| state.engine.agent().map(|agent| agent.address))??;
        Ok(pool_address(agent, self.0.id, &self.0.place))
    }

    /// Offers a sequence of `tokens` that lies in `blocks`, and returns at once.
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

    /// Pulls a sequence into `blocks`, and returns at once.
    ///
    /// Pass the tickets of all prefill ranks, in any order: the pull takes from each the part that
    /// this pool holds. Tickets of offers that start at different tokens are put together into one
    /// sequence. What can be checked here is refused here, and the rest through
    /// [`Pull::wait`]. A refused pull writes nothing.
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

    /// The pulls under `key` that wait for this pool's offer, or are being served by it: one for each
    /// decode rank that needs something of this pool.
    pub fn waiting(&self, key: &Key) -> Result<Vec<WaitingPull>> {
        self.shared().with(|state| state.engine.waiting(self.0.id, *key))?
    }

    /// Waits until [`waiting`](Self::waiting) has any. Cancel safe.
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

    /// Ends the pool's offers and pulls, unregisters it and lets go of its memory. Each of their
    /// handles reports when its own blocks are free.
    pub fn close(&self) {
        self.0.close();
    }

    fn shared(&self) -> &Shared {
        self.0.shared()
    }
}
