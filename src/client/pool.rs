//! The handle of a registered pool.

use std::sync::Arc;
use std::time::Instant;

use super::handle::Handle;
use super::options::DEFAULT_MAX_LEASE;
use super::state::{Gated, Shared};
use super::{Offer, OfferOptions, Pull, PullOptions};
use crate::{Blocks, Key, PoolAddress};
use kvferry_core::engine::{Mark, NewOffer, NewPull};
use kvferry_core::error::Result;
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
        Ok(pool_address(agent, self.0.id, self.0.shard.clone()))
    }

    /// Offers a sequence of `tokens` that lies in `blocks`, and returns at once.
    pub fn offer(
        &self,
        blocks: impl Into<Blocks>,
        tokens: usize,
        options: OfferOptions,
    ) -> Result<Offer> {
        let OfferOptions { fingerprint, lease, max_lease, ready, key, after } = options;
        let key = key.unwrap_or_else(Key::random);
        let max_lease = max_lease.unwrap_or(DEFAULT_MAX_LEASE.max(lease));
        let new = NewOffer {
            key,
            blocks: blocks.into(),
            tokens,
            fingerprint,
            lease,
            max_lease,
            complete: ready,
        };
        let ticket = crate::ticket(&self.address()?, &key);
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
    /// this pool holds. What can be checked here is refused here, and the rest through
    /// [`Pull::wait`]. A refused pull writes nothing.
    pub fn pull<T: AsRef<str>>(
        &self,
        tickets: impl IntoIterator<Item = T>,
        blocks: impl Into<Blocks>,
        options: PullOptions,
    ) -> Result<Pull> {
        let PullOptions { tokens, fingerprint, skip_tokens, timeout, priority, after } = options;
        let tickets = Ticket::parse_all(tickets)?;
        let new = NewPull {
            tickets,
            blocks: blocks.into(),
            tokens,
            skip_tokens,
            fingerprint,
            timeout,
            priority,
        };
        let mut fence = if tokens == Some(skip_tokens) { None } else { self.0.fence(after)? };
        let (id, progress) = self.shared().with(|state| {
            let id = state.engine.pull(Instant::now(), self.0.id, new)?;
            state.after(&mut fence, Gated::Start(id));
            Result::<_>::Ok((id, state.pulls.entry(id).or_default().clone()))
        })??;
        Ok(Pull { pool: self.0.clone(), id, progress })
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
