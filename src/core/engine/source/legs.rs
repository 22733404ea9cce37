//! The legs that peers open to a client's offers, from their arrival to their end.

use std::time::Instant;

use super::Source;
use super::asked::{Asked, WaitingPull};
use super::offer::Offer;
use super::serve::Served;
use crate::engine::job::{Gather, Job};
use crate::engine::{Event, OfferId, Output};
use crate::error::{Error, ErrorKind, Result, ensure};
use crate::wire::leg::{Contents, Payload, Question, ReaderId, Reply};
use crate::wire::local::{Chunk, Open, Slot, ToAgent, Transport};
use crate::wire::ticket::Key;
use crate::wire::transfer::{Label, Outcome};
use crate::wire::{LegId, OfferEnd, PoolId};

// Until a leg has met its offer.
impl Source {
    /// `transport` is given for a leg on a channel.
    pub fn open(
        &mut self,
        now: Instant,
        (leg, open): (LegId, &Open),
        transport: Option<Transport>,
        out: &mut Output,
    ) {
        if self.served.contains_key(&leg) || self.early.get(leg).is_some() {
            return self.refuse(leg, ErrorKind::Protocol.because("a leg was opened twice"), out);
        }
        match Asked::read(now, open, transport, &self.budget) {
            Ok(asked) => {
                let name = asked.name();
                self.admit(now, leg, asked, out);
                self.tell_watcher(name, out);
            }
            Err(error) => out.send(ToAgent::Refuse { leg, error }),
        }
    }

    /// Something has changed for the legs that wait under this name.
    pub(super) fn retry_early(&mut self, now: Instant, name: (PoolId, Key), out: &mut Output) {
        self.handle_timeout(now, out);
        for leg in self.early.named(name).collect::<Vec<_>>() {
            self.early.remove(leg).into_iter().for_each(|asked| self.admit(now, leg, asked, out));
        }
    }

    fn admit(&mut self, now: Instant, leg: LegId, mut asked: Asked, out: &mut Output) {
        let id = match self.find(&asked) {
            Ok(Some(id)) => id,
            Ok(None) => return self.early.insert(leg, asked),
            Err(error) => return turn_away(leg, &asked, &Label::default(), error, out),
        };
        let offer = self.offers.get_mut(&id).expect("an open key has its offer");
        asked.timeline.met = Some(now);
        let reader = ReaderId::new(asked.rider.reader.as_deref());
        let accepted = offer.admit(reader).and_then(|()| Served::check(offer, &mut asked));
        let parts = match accepted {
            Ok(parts) => parts,
            Err(error) => return turn_away(leg, &asked, &offer.label, error, out),
        };
        let served = Served::new(id, offer, asked, parts);
        served
            .acceptance(offer)
            .into_iter()
            .for_each(|reply| out.send(ToAgent::Reply { leg, reply }));
        offer.legs.insert(leg);
        offer.timeline.met.get_or_insert(now);
        self.served.insert(leg, served);
        self.announce(leg, out);
    }

    /// The leg's offer, or `None` if it may wait for one.
    fn find(&self, asked: &Asked) -> Result<Option<OfferId>> {
        let gone =
            || ErrorKind::SourceLost.because("the offering worker has closed the ticket's pool");
        let (keys, key) = (self.pools.get(&asked.pool).ok_or_else(gone)?, &asked.request.key);
        let open = keys.open.get(key).copied();
        if let Some(fetch) = asked.rider.fetch {
            // Its pull was accepted, and so goes on even if the other readers are done.
            let end = keys.history.last_end(key).unwrap_or(OfferEnd::Revoked);
            return open.filter(|id| id.0 == fetch.offer).map(Some).ok_or_else(|| end.refusal());
        }
        let verdict = match open {
            Some(id) => self.offers[&id].verdict(),
            None => keys.history.verdict(key, asked.is_new),
        };
        if let Some(end) = verdict {
            return Err(end.refusal());
        }
        if open.is_none() {
            ensure!(!self.draining, UnknownOffer, "{DRAINING}");
            self.early.check_room()?;
        }
        Ok(open)
    }

    /// Refuses the legs that have waited as long as they asked to.
    pub(super) fn end_waits(&mut self, now: Instant, out: &mut Output) {
        while let Some((_, leg)) = self.early.first_deadline().filter(|(at, _)| *at <= now) {
            let Asked { pool, request, rider, .. } =
                self.early.get(leg).expect("it has a deadline");
            let last = self.pools.get(pool).and_then(|keys| keys.history.last_end(&request.key));
            let wait = rider.offer_wait;
            let error = match last.map(OfferEnd::refusal) {
                Some(last) => last.kind().because(format!("{last}; no other came within {wait:?}")),
                None => ErrorKind::UnknownOffer.because(format!(
                    "the pool has no offer with the ticket's key, and none came within {wait:?}"
                )),
            };
            self.refuse(leg, error, out);
        }
    }

    /// Whether the agent has asked that no offer be made. No leg then waits for one.
    pub fn set_draining(&mut self, draining: bool, out: &mut Output) {
        self.draining = draining;
        for leg in self.early.all().filter(|_| draining).map(|(leg, _)| leg).collect::<Vec<_>>() {
            self.refuse(leg, ErrorKind::UnknownOffer.because(DRAINING), out);
        }
    }

    /// The pulls under this name that wait for their offer, or are being served by it.
    pub fn waiting(&self, name: (PoolId, Key)) -> Vec<WaitingPull> {
        let open =
            self.pools.get(&name.0).and_then(|keys| self.offers.get(keys.open.get(&name.1)?));
        let served = open.into_iter().flat_map(|offer| &offer.legs);
        let served = served.filter_map(|leg| Some(&self.served.get(leg)?.asked));
        let early = self.early.named(name).filter_map(|leg| self.early.get(leg));
        served.chain(early).filter(|asked| asked.takes_tokens()).map(Asked::as_waiting).collect()
    }

    pub fn tell_watcher(&mut self, name: (PoolId, Key), out: &mut Output) {
        if self.watched.contains(&name)
            && let pulls = self.waiting(name)
            && !pulls.is_empty()
        {
            self.watched.remove(&name);
            out.events.push_back(Event::PullsWait(name, Ok(pulls)));
        }
    }
}

const DRAINING: &str =
    "the pool has no offer with the ticket's key, and can make none, as its agent is shutting down";

fn turn_away(leg: LegId, asked: &Asked, own: &Label, error: Error, out: &mut Output) {
    let outcome = Outcome::Failed(error.clone());
    out.send(ToAgent::Refuse { leg, error });
    out.record(&asked.timeline, outcome, |now| asked.describe(now, own));
}

// From then on.
impl Source {
    fn leg(&mut self, leg: LegId) -> Option<(&mut Served, &mut Offer)> {
        let served = self.served.get_mut(&leg)?;
        let offer = self.offers.get_mut(&served.offer)?;
        Some((served, offer))
    }

    /// Tells the agent what has become ready for the leg.
    pub(super) fn announce(&mut self, leg: LegId, out: &mut Output) {
        let Some((served, offer)) = self.leg(leg) else { return };
        if let Err(error) = served.announce(leg, offer, out) {
            self.refuse(leg, error, out);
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
        out.send(ToAgent::Refuse { leg, error: error.clone() });
        self.remove(leg, Some(error), out);
    }

    pub fn close(&mut self, leg: LegId, out: &mut Output) {
        self.remove(leg, None, out);
    }

    fn remove(&mut self, leg: LegId, refusal: Option<Error>, out: &mut Output) {
        if let Some(asked) = self.early.remove(leg) {
            let gave_up =
                || ErrorKind::Cancelled.because("the pull ended before its offer was made");
            let outcome = Outcome::Failed(refusal.clone().unwrap_or_else(gave_up));
            out.record(&asked.timeline, outcome, |now| asked.describe(now, &Label::default()));
        }
        if let Some(served) = self.served.remove(&leg)
            && let Some(offer) = self.offers.get_mut(&served.offer)
        {
            offer.legs.remove(&leg);
            served.record(offer, refusal, out);
            self.end_if_released(served.offer, out);
        }
    }

    pub fn close_legs(&mut self, out: &mut Output) {
        for leg in self.served.keys().copied().collect::<Vec<_>>() {
            self.close(leg, out);
        }
        self.early = Default::default();
    }

    pub fn gather(&mut self, now: Instant, leg: LegId, slot: Slot, capacity: usize) -> Option<Job> {
        let (served, offer) = self.leg(leg)?;
        served.asked.timeline.first_bytes.get_or_insert(now);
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
