//! The offering side: every offer of a client, and the legs that read them.

mod asked;
mod budget;
mod history;
mod legs;
mod offer;
mod releases;
mod serve;
mod terms;

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use self::asked::Early;
pub use self::asked::WaitingPull;
use self::budget::Budget;
use self::history::History;
use self::offer::Offer;
pub use self::offer::{Mark, NewOffer, Step, refusal};
use self::serve::Served;
use super::journal::Described;
use super::{Event, OfferId, Output, Pool, check_transfer};
use crate::error::{Result, ensure};
use crate::limits;
use crate::wire::leg::{News, Notice, Payload};
use crate::wire::local::ToAgent;
use crate::wire::ticket::{Key, digest};
use crate::wire::transfer::{Label, Outcome};
use crate::wire::{LegId, OfferEnd, PoolId};

#[derive(Debug, Default)]
pub(super) struct Source {
    last_id: OfferId,
    pools: BTreeMap<PoolId, Keys>,
    offers: BTreeMap<OfferId, Offer>,
    leases: BTreeSet<(Instant, OfferId)>,
    held_blocks: usize,
    served: BTreeMap<LegId, Served>,
    early: Early,
    /// What the legs of both kinds may take.
    budget: Budget,
    /// The keys under which a caller waits for a pull.
    pub watched: BTreeSet<(PoolId, Key)>,
    /// Whether the agent has asked that nothing new be started.
    pub draining: bool,
}

#[derive(Debug, Default)]
struct Keys {
    open: BTreeMap<Key, OfferId>,
    history: History,
}

impl Source {
    pub fn add_pool(&mut self, pool: PoolId) {
        self.pools.entry(pool).or_default();
    }

    pub fn remove_pool(&mut self, pool: PoolId, out: &mut Output) {
        self.end_where(|id| id == pool, OfferEnd::Revoked, out);
        self.pools.remove(&pool);
    }

    pub fn holding(&self) -> (usize, usize) {
        (self.offers.len(), self.held_blocks)
    }

    pub fn offer(
        &mut self,
        now: Instant,
        pool: PoolId,
        state: Pool,
        new: NewOffer,
        out: &mut Output,
    ) -> Result<OfferId> {
        check_transfer([&new.fingerprint], Some(new.tokens), self.offers.len())?;
        let mut offer = Offer::new(now, pool, state, new)?;
        let (key, keys) = (offer.key, self.pools.entry(pool).or_default());
        ensure!(
            !keys.open.contains_key(&key),
            InvalidArgument,
            "that key is in use by an open offer of this pool; each offer needs a key of its own, and \
             a derived key is free again once its offer has ended"
        );
        ensure!(
            !keys.history.is_spent(&key),
            InvalidArgument,
            "this pool has made an offer under that key before; each offer needs a key of its own, \
             unless the key is derived from a request's id"
        );
        let fingerprint = offer.reusable.then(|| digest(&offer.fingerprint));
        offer.releases = keys.history.take_releases(&key, fingerprint);
        tracing::debug!(request = %key.request(), tokens = offer.tokens, "offered");

        let id = self.last_id.fresh();
        keys.open.insert(key, id);
        self.leases.insert((offer.deadline, id));
        self.held_blocks += offer.sequence.entries();
        self.offers.insert(id, offer);
        self.end_if_released(id, out);
        self.retry_early(now, (pool, key), out);
        Ok(id)
    }

    /// `None` if the offer has ended.
    pub fn advance(
        &mut self,
        now: Instant,
        id: OfferId,
        step: Step,
        out: &mut Output,
    ) -> Result<Option<Mark>> {
        self.handle_timeout(now, out);
        let Some(offer) = self.offers.get_mut(&id).filter(|offer| offer.gate.is_open()) else {
            return Ok(None);
        };
        let before = offer.sequence.entries();
        let mark = offer.extend(step)?;
        self.held_blocks += offer.sequence.entries() - before;
        let deadline = offer.deadline.max(now + offer.lease);
        self.set_deadline(id, deadline);
        Ok(Some(mark))
    }

    pub fn mark_ready(&mut self, id: OfferId, mark: Mark, out: &mut Output) {
        let Some(offer) = self.offers.get_mut(&id) else { return };
        offer.mark_ready(mark);
        for leg in offer.legs.clone() {
            self.announce(leg, out);
        }
    }

    pub fn renew(&mut self, now: Instant, id: OfferId, lease: Duration, out: &mut Output) -> bool {
        self.handle_timeout(now, out);
        self.set_deadline(id, now + lease)
    }

    fn set_deadline(&mut self, id: OfferId, deadline: Instant) -> bool {
        let Some(offer) = self.offers.get_mut(&id).filter(|offer| offer.gate.is_open()) else {
            return false;
        };
        self.leases.remove(&(offer.deadline, id));
        offer.deadline = deadline.min(offer.last_deadline);
        self.leases.insert((offer.deadline, id))
    }

    pub fn notice(&mut self, now: Instant, pool: PoolId, notice: &Payload, out: &mut Output) {
        let (Ok(Notice { key, news }), Some(keys)) = (notice.read(), self.pools.get_mut(&pool))
        else {
            return;
        };
        let Some((id, offer)) =
            keys.open.get(&key).and_then(|&id| Some((id, self.offers.get_mut(&id)?)))
        else {
            keys.history.foresee(key, news);
            return self.retry_early(now, (pool, key), out);
        };
        let is_stray = |theirs: &[u8; 16]| digest(&offer.fingerprint) != *theirs;
        match news {
            News::Renew(lease) => {
                // Decode may only lengthen a lease.
                let deadline = offer.deadline.max(now + lease.min(limits::LONGEST_WAIT));
                self.set_deadline(id, deadline);
            }
            News::Expect { rank, fingerprint } if is_stray(&fingerprint) => {
                offer.releases.void_next_release(&rank);
            }
            News::Done { fingerprint, .. } if is_stray(&fingerprint) => {}
            _ if offer.readers.is_none() => {}
            news => {
                offer.releases.count(&news);
                self.end_if_released(id, out);
            }
        }
    }

    fn end_if_released(&mut self, id: OfferId, out: &mut Output) {
        let idle = self.offers.get(&id).filter(|offer| offer.legs.is_empty());
        if let Some(end) = idle.and_then(|offer| offer.verdict()) {
            self.end(id, end, out);
        }
    }

    pub fn end_where(&mut self, in_pool: impl Fn(PoolId) -> bool, end: OfferEnd, out: &mut Output) {
        let ids = self.offers.iter().filter(|(_, offer)| in_pool(offer.pool)).map(|(id, _)| *id);
        for id in ids.collect::<Vec<_>>() {
            self.end(id, end, out);
        }
    }

    pub fn end(&mut self, id: OfferId, end: OfferEnd, out: &mut Output) {
        let Some(offer) = self.offers.get_mut(&id) else { return };
        if offer.gate.close(end) {
            tracing::debug!(request = %offer.key.request(), %end, "offer ended");
            self.leases.remove(&(offer.deadline, id));
            if let Some(keys) = self.pools.get_mut(&offer.pool) {
                keys.open.remove(&offer.key);
                keys.history.ended(offer.key, end, offer.reusable);
            }
            for leg in std::mem::take(&mut offer.legs) {
                let Some(served) = self.served.remove(&leg) else { continue };
                let refusal = (!served.is_read()).then(|| end.refusal());
                refusal
                    .clone()
                    .into_iter()
                    .for_each(|error| out.send(ToAgent::Refuse { leg, error }));
                served.record(offer, refusal, out);
            }
            // Its legs speak for an offer, unless it had none or its readers never finished.
            if offer.timeline.met.is_none() || (end == OfferEnd::Expired && offer.readers.is_some())
            {
                out.record(&offer.timeline, Outcome::Offer(end), |now| offer.describe(now));
            }
        }
        self.settle(id, out);
    }

    fn settle(&mut self, id: OfferId, out: &mut Output) {
        if let Some(offer) = self.offers.get(&id)
            && let Some(&end) = offer.gate.settled()
        {
            self.held_blocks -= offer.sequence.entries();
            self.offers.remove(&id);
            out.send(ToAgent::OfferEnded(end));
            out.events.push_back(Event::OfferEnded(id, end));
        }
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        let early = self.early.first_deadline().map(|(deadline, _)| deadline);
        self.leases.first().map(|(deadline, _)| *deadline).into_iter().chain(early).min()
    }

    pub fn handle_timeout(&mut self, now: Instant, out: &mut Output) {
        out.journal.now = Some(now);
        while let Some(&(_, id)) = self.leases.first().filter(|(deadline, _)| *deadline <= now) {
            self.end(id, OfferEnd::Expired, out);
        }
        self.end_waits(now, out);
    }

    /// Each leg, and each offer that has none, with when it began and what describes it.
    pub fn transfers(&self, now: Instant) -> impl Iterator<Item = Described<'_>> {
        let early = self.early.all().map(move |(_, asked)| -> Described<'_> {
            (asked.timeline.began, Box::new(move || asked.describe(now, &Label::default())))
        });
        let served = self.served.values().filter(|served| served.asked.takes_tokens());
        let served = served.map(move |it| -> Described<'_> {
            (it.asked.timeline.began, Box::new(move || it.describe(now, &self.offers[&it.offer])))
        });
        let idle = self.offers.values().filter(|offer| offer.legs.is_empty());
        early.chain(served).chain(idle.map(move |offer| -> Described<'_> {
            (offer.timeline.began, Box::new(move || offer.describe(now)))
        }))
    }
}
