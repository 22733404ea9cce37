//! The offering side: every offer of a client, and the legs that read them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use super::budget::{Budget, Charge};
use super::history::{History, Past};
use super::job::{Gather, Job};
use super::offer::{Mark, NewOffer, Offer};
use super::serve::Served;
use super::{Event, OfferId, Output, Pool, check_transfer};
use crate::error::{Error, ErrorKind, Result, ensure};
use crate::geometry::Blocks;
use crate::limits;
use crate::wire::leg::{Contents, News, Notice, Payload, Question, Reply, Request};
use crate::wire::local::{Chunk, Open, Slot, ToAgent};
use crate::wire::ticket::{Key, digest};
use crate::wire::{LegId, OfferEnd, PoolId};

#[derive(Debug, Default)]
pub(super) struct Source {
    last_id: OfferId,
    pools: BTreeMap<PoolId, Keys>,
    offers: BTreeMap<OfferId, Offer>,
    leases: BTreeSet<(Instant, OfferId)>,
    held_blocks: usize,
    served: BTreeMap<LegId, Served>,
    /// Legs that came before their offer.
    early: BTreeMap<LegId, Early>,
    /// Their deadlines.
    waits: BTreeSet<(Instant, LegId)>,
    /// What the legs of both kinds may take.
    budget: Budget,
}

#[derive(Debug, Default)]
struct Keys {
    open: BTreeMap<Key, OfferId>,
    history: History,
}

#[derive(Debug)]
struct Early {
    pool: PoolId,
    request: Request,
    deadline: Instant,
    charge: Charge,
}

// Offers.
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
        check_transfer(&new.fingerprint, Some(new.tokens), self.offers.len())?;
        let mut offer = Offer::new(now, pool, state, new)?;
        let (key, keys) = (offer.key, self.pools.entry(pool).or_default());
        let past = keys.history.get_mut(&key);
        ensure!(
            !keys.open.contains_key(&key) && !matches!(past, Some(Past::Ended(_))),
            InvalidArgument,
            "this pool has made an offer under that key before; each offer needs a key of its own"
        );
        if let Some(Past::Early(releases)) = past {
            offer.releases = std::mem::take(releases);
        }
        tracing::debug!(request = %key.request(), tokens = offer.tokens, "offered");

        let id = self.last_id.fresh();
        keys.open.insert(key, id);
        self.leases.insert((offer.deadline, id));
        self.held_blocks += offer.sequence.entries();
        self.offers.insert(id, offer);
        self.end_if_released(id, out);
        self.retry_early(now, pool, key, out);
        Ok(id)
    }

    /// `None` if the offer has ended.
    pub fn advance(
        &mut self,
        now: Instant,
        id: OfferId,
        tokens: Option<usize>,
        layers: Option<usize>,
        tail: Option<&Blocks>,
        out: &mut Output,
    ) -> Result<Option<Mark>> {
        self.handle_timeout(now, out);
        let Some(offer) = self.offers.get_mut(&id).filter(|offer| offer.gate.is_open()) else {
            return Ok(None);
        };
        let before = offer.sequence.entries();
        let mark = offer.extend(tokens, layers, tail)?;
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
        let id = keys.open.get(&key).copied();
        let offer = id.and_then(|id| self.offers.get_mut(&id));
        if let News::Renew(lease) = news {
            // Decode may only lengthen a lease.
            if let Some((id, deadline)) = id.zip(offer.map(|offer| offer.deadline)) {
                self.set_deadline(id, deadline.max(now + lease.min(limits::LONGEST_WAIT)));
            }
            return;
        }
        if let News::Expect { rank, fingerprint } = news {
            if let Some(offer) = offer.filter(|offer| digest(&offer.fingerprint) != fingerprint) {
                offer.releases.void_next_release(&rank);
            }
            return;
        }
        let releases = match offer {
            Some(offer) => &mut offer.releases,
            None => match keys.history.entry(key) {
                Past::Early(releases) => releases,
                Past::Ended(_) => return,
            },
        };
        match news {
            News::Release(rank) => releases.release(&rank),
            _ => releases.decline(),
        }
        match id {
            Some(id) => self.end_if_released(id, out),
            None => self.retry_early(now, pool, key, out),
        }
    }

    fn end_if_released(&mut self, id: OfferId, out: &mut Output) {
        let idle = self.offers.get(&id).filter(|offer| offer.legs.is_empty());
        if let Some(end) = idle.and_then(|offer| offer.releases.verdict()) {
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
                *keys.history.entry(offer.key) = Past::Ended(end);
            }
            for leg in std::mem::take(&mut offer.legs) {
                if self.served.remove(&leg).is_some_and(|served| !served.is_read()) {
                    out.send(ToAgent::Refuse { leg, error: end.refusal() });
                }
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
        let early = self.waits.first().map(|(deadline, _)| *deadline);
        self.leases.first().map(|(deadline, _)| *deadline).into_iter().chain(early).min()
    }

    pub fn handle_timeout(&mut self, now: Instant, out: &mut Output) {
        while let Some(&(_, id)) = self.leases.first().filter(|(deadline, _)| *deadline <= now) {
            self.end(id, OfferEnd::Expired, out);
        }
        while let Some(&(_, leg)) = self.waits.first().filter(|(deadline, _)| *deadline <= now) {
            let error = ErrorKind::UnknownOffer.because(format!(
                "the pool has no offer with the ticket's key, and none came within {:?}",
                limits::OFFER_WAIT
            ));
            self.refuse(leg, error, out);
        }
    }
}

// Legs.
impl Source {
    pub fn open(&mut self, now: Instant, leg: LegId, open: Open, out: &mut Output) {
        if self.served.contains_key(&leg) || self.early.contains_key(&leg) {
            return self.refuse(leg, ErrorKind::Protocol.because("a leg was opened twice"), out);
        }
        let read = open.request.read::<Request>();
        match read.and_then(|request| Ok((self.budget.charge(&request)?, request))) {
            Ok((charge, mut request)) => {
                request.direct &= open.direct;
                let deadline = now + limits::OFFER_WAIT;
                self.admit(leg, Early { pool: open.source, request, deadline, charge }, out);
            }
            Err(error) => out.send(ToAgent::Refuse { leg, error }),
        }
    }

    fn retry_early(&mut self, now: Instant, pool: PoolId, key: Key, out: &mut Output) {
        self.handle_timeout(now, out);
        let waiting =
            self.early.extract_if(.., |_, early| (early.pool, early.request.key) == (pool, key));
        for (leg, early) in waiting.collect::<Vec<_>>() {
            self.waits.remove(&(early.deadline, leg));
            self.admit(leg, early, out);
        }
    }

    fn admit(&mut self, leg: LegId, early: Early, out: &mut Output) {
        if let Err(error) = self.try_admit(leg, early, out) {
            out.send(ToAgent::Refuse { leg, error });
        }
    }

    fn try_admit(&mut self, leg: LegId, early: Early, out: &mut Output) -> Result<()> {
        let gone =
            || ErrorKind::SourceLost.because("the offering worker has closed the ticket's pool");
        let (keys, key) = (self.pools.get(&early.pool).ok_or_else(gone)?, &early.request.key);
        let found = keys.open.get(key).and_then(|&id| Some((id, self.offers.get_mut(&id)?)));
        let verdict =
            found.as_ref().map_or(keys.history.verdict(key), |(_, offer)| offer.releases.verdict());
        if let Some(end) = verdict {
            return Err(end.refusal());
        }
        let Some((id, offer)) = found else {
            self.waits.insert((early.deadline, leg));
            self.early.insert(leg, early);
            return Ok(());
        };
        let (served, reply) = Served::accept(id, offer, &early.request, early.charge)?;
        offer.legs.insert(leg);
        self.served.insert(leg, served);
        out.send(ToAgent::Reply { leg, reply });
        self.announce(leg, out);
        Ok(())
    }

    fn leg(&mut self, leg: LegId) -> Option<(&mut Served, &mut Offer)> {
        let served = self.served.get_mut(&leg)?;
        let offer = self.offers.get_mut(&served.offer)?;
        Some((served, offer))
    }

    fn announce(&mut self, leg: LegId, out: &mut Output) {
        let Some((served, offer)) = self.leg(leg) else { return };
        match offer.ready_bytes(&served.parts).map(|bytes| bytes + served.unsent) {
            Ok(bytes) if std::mem::replace(&mut served.announced, bytes) == bytes => {}
            Ok(bytes) => out.send(ToAgent::Ready { leg, bytes }),
            Err(error) => self.refuse(leg, error, out),
        }
    }

    /// The slot is gathered anew, from blocks that the offer still vouches for.
    pub fn unsent(&mut self, leg: LegId, chunk: &Chunk, out: &mut Output) {
        // A leg that had been read to its end was not refused when its offer ended.
        let ended = || {
            ErrorKind::Transport.because("a write failed or stalled, and the offer ended before its last bytes could be sent again")
        };
        let served = self.served.get_mut(&leg).ok_or_else(ended);
        match served.and_then(|served| served.put_back(&chunk.contents)) {
            Ok(()) => self.announce(leg, out),
            Err(error) => self.refuse(leg, error, out),
        }
    }

    pub fn serves(&self, leg: LegId) -> bool {
        self.served.contains_key(&leg)
    }

    /// A leg outlives no ending of its offer, so being here proves that the lease has held.
    pub fn ask(&mut self, leg: LegId, question: &Payload, out: &mut Output) {
        match (question.read(), self.served.get_mut(&leg)) {
            (Ok(Question::Confirm), Some(served)) => {
                served.confirmed = true;
                out.send(ToAgent::Reply { leg, reply: Payload::new(&Reply::Confirmed) });
            }
            (Err(error), Some(_)) => self.refuse(leg, error, out),
            (_, None) => {}
        }
    }

    fn refuse(&mut self, leg: LegId, error: Error, out: &mut Output) {
        out.send(ToAgent::Refuse { leg, error });
        self.close(leg, out);
    }

    pub fn close(&mut self, leg: LegId, out: &mut Output) {
        if let Some(early) = self.early.remove(&leg) {
            self.waits.remove(&(early.deadline, leg));
        }
        if let Some((served, offer)) = self.leg(leg) {
            let id = served.offer;
            offer.legs.remove(&leg);
            self.served.remove(&leg);
            self.end_if_released(id, out);
        }
    }

    pub fn close_legs(&mut self, out: &mut Output) {
        for leg in self.served.keys().copied().collect::<Vec<_>>() {
            self.close(leg, out);
        }
        self.early.clear();
        self.waits.clear();
    }

    pub fn gather(&mut self, leg: LegId, slot: Slot, capacity: usize) -> Option<Job> {
        let (served, offer) = self.leg(leg)?;
        served.gather(leg, offer, slot, capacity)
    }

    /// The slot's description, unless the offer or the leg ended during the copy.
    pub fn vouch(
        &mut self,
        gather: &Gather,
        same_agent: bool,
        checksum: Result<u64>,
        out: &mut Output,
    ) -> Option<Chunk> {
        let &Gather { leg, ref spans, len, payload, .. } = gather;
        // A leg that has no copy running is another one, under an id that the agent used again.
        let served = self.served.get_mut(&leg).filter(|it| same_agent && it.gathering > 0)?;
        served.gathering -= 1;
        let checksum = checksum.map_err(|error| self.refuse(leg, error, out)).ok()?;
        let contents = Payload::new(&Contents { spans: spans.clone(), checksum });
        Some(Chunk { len, payload, contents })
    }

    /// A gather has left the offer's gate.
    pub fn leave(&mut self, id: OfferId, out: &mut Output) {
        if let Some(offer) = self.offers.get_mut(&id) {
            offer.gate.leave();
            self.settle(id, out);
        }
    }
}
