//! What inference engines do with the library, and what they are promised in return.

mod flow;
mod ledger;

use std::time::Duration;

use kvferry::{Blocks, Error, ErrorKind, Key, OfferEnd, Path, PullStats, Remedy, Transport};
use kvferry_core::engine::{Event, Mark, NewOffer, NewPull, OfferId, PullId, Step};
use kvferry_core::limits::OFFER_WAIT;
use kvferry_core::wire::leg::News;
use kvferry_core::wire::ticket::Ticket;
use kvferry_core::wire::{PoolId, codec};

use self::flow::Flow;
pub use self::ledger::Ledger;
use self::ledger::{Offered, Pulling};
use crate::agent::assert_no_accusation;
use crate::cache::{LAYERS, Sequence};
use crate::faults::Fault;
use crate::network::address;
use crate::time::{MS, SECOND, Who};
use crate::world::World;

/// Outlasts any wait for slots that a faulty peer holds.
const AMPLE: Duration = Duration::from_secs(45);

pub struct Request {
    source: usize,
    tickets: Vec<Ticket>,
    tokens: usize,
    fingerprint: Vec<u8>,
    flow: Flow,
    /// Whether its callers cancel, revoke, dawdle and make mistakes.
    fickle: bool,
    /// No fault touches its nodes, and its callers see it through.
    must_succeed: bool,
}

impl World {
    /// Every rank of one model offers a sequence, and every rank of another pulls it.
    pub fn request(&mut self, source: usize, sink: usize, may_be_fickle: bool) {
        let (request, fickle) = (self.requests.len(), may_be_fickle && self.one_in(3));
        let most = if self.weather.cards_only { 24 } else { 12 };
        let tokens = self.rng.usize(1..=if may_be_fickle { most } else { 4 });
        let tokens = self.log.as_ref().map_or(tokens, |log| log.tokens);
        let flow = self.draw_flow(sink, tokens, fickle);
        let readers = [(sink, 0)].into_iter().chain(flow.second_reader);
        let sinks =
            readers.flat_map(|(it, after)| self.models[it].iter().map(move |&it| (it, after)));
        let (sources, sinks) = (self.models[source].clone(), sinks.collect::<Vec<_>>());
        let involved = || sources.iter().chain(sinks.iter().map(|(worker, _)| worker));
        let spared = |&worker: &usize| self.weather.spares(self.workers[worker].seat.node);
        let must_succeed = !fickle && (self.weather.cards_only || involved().all(spared));
        let mut tickets = Vec::new();
        for index in sources {
            let worker = &mut self.workers[index];
            worker.ledger.keys += 1;
            let (pool, key) = (worker.pool, Key::new(worker.ledger.keys.to_le_bytes()));
            let place = (address(worker.seat.node), pool, worker.cache.layout.shard());
            let address = codec::decode(&codec::encode(&place)).unwrap();
            tickets.push(Ticket { address, key, first_token: flow.first_token });
            let delay = flow.offer_delay + self.rng.u64(..4 * self.pace);
            self.pending(delay, Who::Worker(index), move |w| w.offer(index, request, (pool, key)));
        }
        let late = if !must_succeed && self.one_in(4) { self.spread(4 * SECOND) } else { 0 };
        // A router comes back with an old ticket just as the pool's successor uses its key again.
        let stale = self.requests.iter().position(|old| {
            old.source == source && old.tickets.iter().zip(&tickets).any(|(a, b)| a.key == b.key)
        });
        for (worker, after) in sinks {
            let delay = late + after + self.rng.u64(..4 * self.pace);
            self.pending(delay, Who::Worker(worker), move |world| world.pull(worker, request));
            if let Some(old) = stale {
                self.pending(delay, Who::Worker(worker), move |world| world.pull(worker, old));
            }
        }
        let fingerprint = if self.one_in(4) { request.to_le_bytes().into() } else { Vec::new() };
        self.trace(Who::Nature, format_args!("request {request}, must succeed: {must_succeed}"));
        self.requests.push(Request {
            source,
            tickets,
            tokens,
            fingerprint,
            flow,
            fickle,
            must_succeed,
        });
    }

    /// A lease or a timeout.
    fn allowance(&mut self, request: usize) -> Duration {
        let Request { must_succeed, fickle, .. } = self.requests[request];
        if must_succeed {
            return AMPLE;
        }
        let range = if fickle && self.one_in(3) { 1..40 * self.pace } else { 500 * MS..5 * SECOND };
        Duration::from_micros(self.rng.u64(range))
    }

    /// Now and then, a fickle caller does this while the request runs.
    fn whim(&mut self, worker: usize, request: usize, act: impl FnOnce(&mut Self) + 'static) {
        if self.requests[request].fickle && self.one_in(5) {
            let delay = self.rng.u64(..25 * self.pace);
            self.pending(delay, Who::Worker(worker), move |world| {
                act(world);
                world.react(worker);
            });
        }
    }

    fn notify(&mut self, worker: usize, request: usize, news: &News) {
        // With no agent there is nobody to tell, and the leases run out instead.
        let _ = self.workers[worker].engine.notify(&self.requests[request].tickets, news);
    }

    /// Finds blocks for a request, or else calls it off.
    fn take_blocks(
        &mut self,
        worker: usize,
        request: usize,
        skip: usize,
        end: usize,
    ) -> Option<Sequence> {
        let sequence = self.workers[worker].cache.take(request, skip..end);
        if sequence.is_none() {
            self.requests[request].must_succeed = false;
            self.notify(worker, request, &News::Decline);
            self.react(worker);
        }
        sequence
    }

    fn failed(&mut self, request: usize, error: &Error) {
        assert!(
            !self.requests[request].must_succeed,
            "fault-free request {request} failed: {error}"
        );
        assert_no_accusation(error);
        let corrupt = error.kind() == ErrorKind::Corrupt;
        assert!(!corrupt || self.weather.may_bring(Fault::Corruption), "a slot was overwritten");
    }
}

// Prefill.
impl World {
    fn offer(&mut self, index: usize, request: usize, name: (PoolId, Key)) {
        let Request { tokens, ref flow, .. } = self.requests[request];
        let first_token = flow.first_token;
        let Some(sequence) = self.take_blocks(index, request, first_token, tokens) else { return };
        let (now, lease, complete) =
            (self.clock(index), self.allowance(request), self.log.is_some() || !self.one_in(3));
        let max_lease = lease + Duration::from_secs(self.rng.u64(..3));
        let given = if complete { sequence.blocks.len() } else { 1 };
        let blocks = sequence.blocks[..given].to_vec().into();
        let Request { flow, fingerprint, .. } = &self.requests[request];
        let attaches = complete || !flow.attaches_late;
        let offer = NewOffer {
            key: name.1,
            blocks,
            first_token,
            tokens,
            fingerprint: fingerprint.clone(),
            lease,
            max_lease,
            complete,
            readers: flow.readers(),
            attachment: if attaches { flow.attachment.clone() } else { Vec::new() },
            ..NewOffer::default()
        };
        self.trace(Who::Worker(index), format_args!("offers request {request}: {offer:?}"));

        let worker = &mut self.workers[index];
        let id = match worker.engine.offer(now, name.0, offer) {
            Ok(id) => id,
            Err(error) => {
                worker.cache.give_back(sequence);
                return self.failed(request, &error);
            }
        };
        let (deadline, last_deadline) = (now + lease, now + max_lease);
        worker.ledger.offers.insert(id, Offered { name, sequence, deadline, last_deadline });
        match complete {
            true => self.compute(index, id, Mark { tokens, layers: LAYERS }),
            false => self.advance_offer(index, id, lease, (0, given)),
        }
        self.whim(index, request, move |world| {
            let now = world.clock(index);
            let worker = &mut world.workers[index];
            worker
                .ledger
                .offers
                .entry(id)
                .and_modify(|offer| offer.deadline = now.min(offer.deadline));
            worker.engine.end_offer(id, OfferEnd::Revoked);
        });
        self.whim(index, request, move |world| {
            let now = world.clock(index);
            let worker = &mut world.workers[index];
            worker.engine.renew(now, id, max_lease).unwrap();
            worker.ledger.offers.entry(id).and_modify(|offer| offer.extend(now, now + max_lease));
        });
        self.react(index);
    }

    /// One step of a chunked prefill, which has `done` tokens and has `given` blocks to the offer.
    fn advance_offer(
        &mut self,
        index: usize,
        id: OfferId,
        lease: Duration,
        (done, given): (usize, usize),
    ) {
        let now = self.clock(index);
        let worker = &mut self.workers[index];
        let Some(offer) = worker.ledger.offers.get_mut(&id) else { return };
        offer.extend(now, now + lease);
        let all = offer.sequence.tokens.end;
        let (tokens, layers) = (self.rng.usize(done + 1..=all), self.rng.usize(1..=LAYERS));
        let needed = tokens.div_ceil(worker.cache.block_tokens).max(given);
        let tail =
            (needed > given).then(|| Blocks::from(offer.sequence.blocks[given..needed].to_vec()));
        let flow = &self.requests[offer.sequence.request].flow;
        let attaches = flow.attaches_late && (tokens, layers) == (all, LAYERS);
        let attachment = if attaches { flow.attachment.clone() } else { Vec::new() };
        let step = Step { tokens: Some(tokens), layers: Some(layers), tail, attachment };
        let mark = worker.engine.advance(now, id, step);
        let Some(mark) = mark.unwrap() else { return };
        self.compute(index, id, mark);
        let done = if layers == LAYERS { tokens } else { done };
        if done < all {
            let delay = self.rng.u64(..6 * self.pace);
            self.after(delay, Who::Worker(index), move |world| {
                world.advance_offer(index, id, lease, (done, needed));
                world.react(index);
            });
        }
    }

    /// The bytes come a little after the call, as they do behind a kernel.
    fn compute(&mut self, index: usize, id: OfferId, mark: Mark) {
        let delay = self.rng.u64(..self.pace);
        self.after(delay, Who::Worker(index), move |world| {
            let worker = &mut world.workers[index];
            if let Some(offer) = worker.ledger.offers.get(&id) {
                let tokens = offer.sequence.tokens.start..mark.tokens;
                let so_far = Sequence { tokens, ..offer.sequence.clone() };
                worker.cache.prefill(&so_far, mark.layers);
            }
            worker.engine.mark_ready(id, mark);
            world.react(index);
        });
    }

    fn offer_ended(&mut self, index: usize, id: OfferId, end: OfferEnd) {
        self.note(format!("offer: {end}"));
        let now = self.clock(index);
        let worker = &mut self.workers[index];
        let Offered { sequence, deadline, .. } = worker.ledger.offers.remove(&id).unwrap();
        assert!(end != OfferEnd::Expired || now >= deadline, "a lease ended early");
        let (request, released) = (sequence.request, end == OfferEnd::Released);
        assert!(
            released || !self.requests[request].must_succeed,
            "fault-free request {request} was {end}"
        );
        worker.cache.give_back(sequence);
    }
}

// Decode.
impl World {
    fn pull(&mut self, index: usize, request: usize) {
        let Request { tokens: offered, fickle, ref flow, .. } = self.requests[request];
        let Flow { first_token, named, .. } = *flow;
        let drawn = self.log.is_none();
        let tokens =
            (drawn && self.one_in(2)).then(|| self.rng.usize(first_token.max(1)..=offered));
        let end = tokens.unwrap_or(offered);
        let skip_tokens =
            if drawn && self.one_in(4) { self.rng.usize(first_token..=end) } else { first_token };
        let Some(sequence) = self.take_blocks(index, request, skip_tokens, end) else { return };
        let right_fingerprint = !(fickle && self.one_in(10));
        let pull = NewPull {
            tickets: self.requests[request].tickets.clone(),
            blocks: sequence.blocks.clone().into(),
            tokens,
            skip_tokens,
            fingerprint: match right_fingerprint {
                true => self.requests[request].fingerprint.clone(),
                false => b"another prompt".into(),
            },
            timeout: self.allowance(request),
            priority: self.rng.i8(-1..=1) * i8::from(drawn),
            reader: named.then(|| format!("model {}", self.workers[index].seat.model)),
            offer_wait: if named { self.allowance(request) } else { OFFER_WAIT },
            ..NewPull::default()
        };
        self.trace(Who::Worker(index), format_args!("pulls request {request}: {pull:?}"));

        let now = self.clock(index);
        let (worker, deadline) = (&mut self.workers[index], now + pull.timeout);
        let id = match worker.engine.pull(now, worker.pool, pull) {
            Ok(id) => id,
            Err(error) => {
                worker.cache.give_back(sequence);
                return self.failed(request, &error);
            }
        };
        worker.cache.set_wanted(&sequence, true);
        worker.ledger.pulls.insert(id, Pulling { sequence, deadline, right_fingerprint });
        let delay = self.rng.u64(..self.pace);
        self.after(delay, Who::Worker(index), move |world| {
            let now = world.clock(index);
            world.log.iter_mut().for_each(|log| log.began = world.now);
            world.workers[index].engine.start_pull(now, id);
            world.react(index);
        });
        self.whim(index, request, move |world| {
            let now = world.clock(index);
            let worker = &mut world.workers[index];
            worker.ledger.pulls.entry(id).and_modify(|pull| pull.deadline = now);
            worker.engine.end_pull(now, id, ErrorKind::Cancelled.because("cancelled"));
        });
        let news = self.pick([News::Decline, News::Renew(Duration::from_secs(1))]);
        self.whim(index, request, move |world| world.notify(index, request, &news));
        self.react(index);
    }

    fn assert_right(&self, index: usize, id: PullId, stats: &PullStats) {
        let worker = &self.workers[index];
        let Pulling { sequence, right_fingerprint, .. } = &worker.ledger.pulls[&id];
        assert!(
            stats.tokens == sequence.tokens.end && worker.cache.holds(sequence, stats.layers),
            "a pull of request {} reports wrong bytes as right",
            sequence.request
        );
        assert!(*right_fingerprint || stats.bytes == 0, "another prompt's bytes were accepted");
    }

    fn check_flow(&mut self, request: usize, stats: &PullStats) {
        let Request { flow, tokens, .. } = &self.requests[request];
        let awaited = stats.sources > 0 && (!flow.attaches_late || stats.tokens == *tokens);
        assert!(
            stats.attachment == flow.attachment || (stats.attachment.is_empty() && !awaited),
            "a pull of request {request} has the wrong attachment"
        );
        let seen = [
            (flow.second_reader.is_some(), "pull by one of two readers"),
            (flow.endless, "pull of an offer to any number"),
            (
                flow.offer_delay > 2 * SECOND && stats.elapsed > OFFER_WAIT,
                "pull long before its offer",
            ),
            (flow.first_token > 0, "pull of a later range"),
            (flow.attaches_late && !stats.attachment.is_empty(), "attachment with the last step"),
            (stats.attachment.len() > 100_000, "attachment in several pieces"),
        ];
        seen.into_iter().filter(|it| it.0 && stats.bytes > 0).for_each(|it| self.note(it.1));
    }

    fn note_transport(&mut self, stats: &PullStats) {
        let old = self.agents.iter().any(|agent| agent.site.first_release);
        match stats.transport {
            _ if stats.bytes == 0 || stats.path == Path::Local || self.channels.is_none() => {}
            Transport::Rdma => {}
            _ if self.rdma => self.note("pull after a step down from rdma"),
            Transport::Tls | Transport::Plain => {
                self.note(format!("pull over {}", stats.transport))
            }
            _ if !old => self.note("pull after a step down"),
            _ => {}
        }
    }

    fn pull_ended(&mut self, index: usize, id: PullId, outcome: Result<PullStats, Error>) {
        let request = self.workers[index].ledger.pulls[&id].sequence.request;
        match outcome {
            Ok(stats) => {
                assert_eq!(stats.layers, LAYERS);
                self.assert_right(index, id, &stats);
                self.note(format!("pull: {}", stats.path));
                self.note_transport(&stats);
                self.check_flow(request, &stats);
                if let Some(log) = &mut self.log {
                    log.ends.push(*log.ended.insert(self.now));
                }
                if self.weather.cards_only && self.tally.contains_key("rail retired") {
                    self.note("card's failure survived");
                }
            }
            Err(error) => {
                self.failed(request, &error);
                self.note(format!("pull: {}", error.kind().name()));
                if error.remedy() == Remedy::Retry && self.weather.raging && self.rng.bool() {
                    let delay = self.spread(SECOND);
                    self.pending(delay, Who::Worker(index), move |world| {
                        world.pull(index, request)
                    });
                }
            }
        }
        let worker = &mut self.workers[index];
        worker.cache.give_back(worker.ledger.pulls.remove(&id).unwrap().sequence);
    }

    pub fn announce(&mut self, worker: usize, event: Event) {
        match event {
            Event::OfferEnded(id, end) => self.offer_ended(worker, id, end),
            Event::PullEnded(id, outcome) => self.pull_ended(worker, id, outcome),
            Event::PullAdvanced(id, stats) => {
                self.assert_right(worker, id, &stats);
                self.note("layers arrived early");
            }
            Event::PullsWait(..) => unreachable!("nothing watches"),
        }
    }
}
