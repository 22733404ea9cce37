//! The pulling side: every pull of a client, and how each ends.

mod attachment;
mod plan;
mod pull;
mod stats;
mod words;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

pub use self::plan::NewPull;
use self::pull::{Leg, Pull};
pub use self::stats::{Path, PullStats};
use super::job::{Job, Scatter};
use super::journal::Described;
use super::{Event, Output, Pool, PullId, check_transfer};
use crate::error::{Error, ErrorKind, Result, ensure};
use crate::wire::leg::Payload;
use crate::wire::local::{Chunk, Slot, ToAgent, Transport, Welcome};
use crate::wire::transfer::Outcome;
use crate::wire::{LegId, PoolId};

#[derive(Debug, Default)]
pub(super) struct Sink {
    seed: u64,
    last_pull: PullId,
    last_leg: LegId,
    pulls: BTreeMap<PullId, Pull>,
    legs: BTreeMap<LegId, PullId>,
    deadlines: BTreeSet<(Instant, PullId)>,
    held_blocks: usize,
    /// The pulls that have long attachments to fetch, by source pool and arrival. Only the first of each
    /// pool does, since those bytes go on connections that cut off a peer with too much unsent.
    turns: BTreeMap<(PoolId, u64), PullId>,
    last_turn: u64,
}

impl Sink {
    pub fn new(seed: u64) -> Self {
        Self { seed, ..Self::default() }
    }

    pub fn holding(&self) -> (usize, usize) {
        (self.pulls.len(), self.held_blocks)
    }

    pub fn pull(
        &mut self,
        now: Instant,
        pool: PoolId,
        state: Pool,
        agent: Welcome,
        new: NewPull,
    ) -> Result<PullId> {
        check_transfer(
            new.later_fingerprints.iter().chain([&new.fingerprint]),
            new.tokens,
            self.pulls.len(),
        )?;
        let pull = Pull::new(now, (pool, state), agent, new, || {
            // The golden ratio spreads consecutive legs over all 64 bits.
            self.seed = self.seed.wrapping_add(0x9e37_79b9_7f4a_7c15);
            (self.last_leg.fresh(), self.seed)
        })?;
        let id = self.last_pull.fresh();
        self.legs.extend(pull.legs.keys().map(|&leg| (leg, id)));
        self.deadlines.insert((pull.deadline, id));
        self.held_blocks += pull.sequence.entries();
        self.pulls.insert(id, pull);
        Ok(id)
    }

    pub fn start(&mut self, now: Instant, id: PullId, out: &mut Output) {
        self.step(now, id, out, |pull, out| {
            pull.start(out);
            Ok(())
        });
    }

    pub fn reply(&mut self, now: Instant, leg: LegId, reply: &Payload, out: &mut Output) {
        if let Some(&id) = self.legs.get(&leg) {
            // A piece of an attachment is its leg's last word.
            if self.pulls[&id].attachment.legs.contains_key(&leg) {
                self.legs.remove(&leg);
            }
            self.step(now, id, out, |pull, out| pull.reply(now, leg, reply, out));
        }
    }

    pub fn carried(&mut self, leg: LegId, transport: Transport) {
        let pull = self.legs.get(&leg).and_then(|id| self.pulls.get_mut(id));
        if let Some(leg) = pull.and_then(|pull| pull.legs.get_mut(&leg)) {
            leg.transport = transport;
        }
    }

    /// `None` unless the leg's pull is open.
    pub fn open_leg(&self, leg: LegId) -> Option<&Leg> {
        self.pulls.get(self.legs.get(&leg)?).filter(|pull| pull.gate.is_open())?.legs.get(&leg)
    }

    pub fn fail_leg(&mut self, now: Instant, leg: LegId, error: Error, out: &mut Output) {
        if let Some(&id) = self.legs.get(&leg) {
            self.step(now, id, out, |pull, _| {
                pull.blamed = Some(leg);
                Err(error)
            });
        }
    }

    pub fn drained(&mut self, now: Instant, leg: LegId, outcome: Result<()>, out: &mut Output) {
        let Some((id, pull)) =
            self.legs.get(&leg).and_then(|id| Some((*id, self.pulls.get_mut(id)?)))
        else {
            return;
        };
        pull.drained(leg, outcome.is_ok(), out);
        self.step(now, id, out, |_, _| outcome);
    }

    pub fn scatter(
        &mut self,
        now: Instant,
        leg: LegId,
        slot: Slot,
        chunk: &Chunk,
        out: &mut Output,
    ) -> Option<Job> {
        let (id, mut job) = (*self.legs.get(&leg)?, None);
        self.step(now, id, out, |pull, _| {
            pull.timeline.first_bytes.get_or_insert(now);
            job = pull.scatter((id, leg), slot, chunk)?;
            Ok(())
        });
        job
    }

    pub fn scattered(
        &mut self,
        now: Instant,
        scatter: Scatter,
        checksum: Result<u64>,
        out: &mut Output,
    ) {
        let Some(pull) = self.pulls.get_mut(&scatter.pull) else { return };
        pull.gate.leave();
        self.step(now, scatter.pull, out, |pull, _| {
            ensure!(
                checksum? == scatter.expected,
                Corrupt,
                "a slot failed its checksum, so the pull's tokens are undefined; \
                 if a retry fails too, check the network card and the memory of both nodes"
            );
            pull.count(&scatter.layers);
            Ok(())
        });
    }

    pub fn end(&mut self, now: Instant, id: PullId, error: Error, out: &mut Output) {
        self.step(now, id, out, |_, _| Err(error));
    }

    pub fn end_where(
        &mut self,
        now: Instant,
        in_pool: impl Fn(PoolId) -> bool,
        error: &Error,
        out: &mut Output,
    ) {
        let ids = self.pulls.iter().filter(|(_, pull)| in_pool(pull.pool)).map(|(id, _)| *id);
        for id in ids.collect::<Vec<_>>() {
            self.end(now, id, error.clone(), out);
        }
    }

    pub fn awaits_reads(&self) -> bool {
        self.pulls.values().flat_map(|pull| pull.legs.values()).any(|leg| leg.reads() > 0)
    }

    /// The agent has exited, and its reads with it.
    pub fn forget_reads(&mut self, now: Instant, out: &mut Output) {
        let legs = self.pulls.values().flat_map(|pull| &pull.legs);
        let reads = legs.flat_map(|(&id, leg)| std::iter::repeat_n(id, leg.reads() as usize));
        for leg in reads.collect::<Vec<_>>() {
            self.drained(
                now,
                leg,
                Err(ErrorKind::AgentUnavailable.because("the agent exited")),
                out,
            );
        }
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        self.deadlines.first().map(|(deadline, _)| *deadline)
    }

    pub fn handle_timeout(&mut self, now: Instant, out: &mut Output) {
        while let Some(&(_, id)) = self.deadlines.first().filter(|(deadline, _)| *deadline <= now) {
            let why = "the pull did not finish within its timeout; retry, or allow it longer";
            self.end(now, id, ErrorKind::TimedOut.because(why), out);
        }
    }

    pub fn transfers(&self, now: Instant) -> impl Iterator<Item = Described<'_>> {
        self.pulls.values().map(move |pull| -> Described<'_> {
            (pull.timeline.began, Box::new(move || pull.describe(now)))
        })
    }

    /// Opens the legs that the pull's attachment needs now. Returns a pull whose turn has thereby come.
    fn fetch(&mut self, id: PullId, out: &mut Output) -> Option<PullId> {
        let pull = self.pulls.get_mut(&id)?;
        let first = |turns: &BTreeMap<_, PullId>, pool| {
            turns.range((pool, 0)..=(pool, u64::MAX)).next().map(|(_, id)| *id)
        };
        if !pull.gate.is_open() || pull.attachment.is_whole() {
            let turn = pull.turn.take()?;
            self.turns.remove(&turn);
            return first(&self.turns, turn.0);
        }
        if let Some(ticket) = pull.attachment.long_from().filter(|_| pull.turn.is_none()) {
            self.last_turn += 1;
            let turn = (pull.plan.call.tickets[ticket].address.pool, self.last_turn);
            self.turns.insert(*pull.turn.insert(turn), id);
        }
        let long = pull.turn.is_some_and(|(pool, _)| first(&self.turns, pool) == Some(id));
        for (leg, ticket, fetch) in pull.attachment.ask(long, || self.last_leg.fresh()) {
            let agent = pull.plan.call.tickets[ticket].address.agent;
            let open = words::fetch(&pull.plan, ticket, fetch);
            self.legs.insert(leg, id);
            out.send(ToAgent::Open { leg, pool: pull.pool, agent, open });
        }
        None
    }

    /// Applies `change` to a pull that is still open, and draws the consequences.
    fn step(
        &mut self,
        now: Instant,
        id: PullId,
        out: &mut Output,
        change: impl FnOnce(&mut Pull, &mut Output) -> Result<()>,
    ) {
        let Some(pull) = self.pulls.get_mut(&id) else { return };
        if pull.gate.is_open() {
            let before = pull.layers_in_place();
            let outcome = change(pull, out);
            let layers = pull.layers_in_place();
            if outcome.is_err() || layers == pull.sequence.layout.layers.len() {
                self.deadlines.remove(&(pull.deadline, id));
                close(pull, outcome, out);
            } else if layers > before {
                out.events.push_back(Event::PullAdvanced(id, pull.stats(now)));
            }
        }
        if let Some(next) = self.fetch(id, out) {
            self.fetch(next, out);
        }
        self.settle(now, id, out);
    }

    fn settle(&mut self, now: Instant, id: PullId, out: &mut Output) {
        let Some(pull) = self.pulls.get_mut(&id) else { return };
        if let Some(outcome) = pull.gate.settled().cloned() {
            out.journal.now = Some(now);
            let told = outcome.clone().map_or_else(Outcome::Failed, |()| Outcome::Done);
            out.record(&pull.timeline, told, |now| pull.describe(now));
            let stats = pull.stats(now);
            let attachment = std::mem::take(&mut pull.attachment.bytes);
            let outcome = outcome.map(|()| PullStats { attachment, ..stats });
            let took = outcome.as_ref().map(|stats| stats.elapsed).map_err(Error::kind);
            out.send(ToAgent::PullEnded(took));
            out.events.push_back(Event::PullEnded(id, outcome));
            for leg in pull.legs.keys().chain(pull.attachment.legs.keys()) {
                self.legs.remove(leg);
            }
            self.held_blocks -= pull.sequence.entries();
            self.pulls.remove(&id);
        }
    }
}

/// A pull that failed releases nothing, so that it can be retried.
fn close(pull: &mut Pull, outcome: Result<()>, out: &mut Output) {
    let failure = outcome.as_ref().err().map(Error::kind);
    tracing::debug!(request = %pull.plan.call.tickets[0].key.request(), ?failure, "pull ended");
    let sent = pull.legs.iter().filter(|(_, leg)| leg.was_sent()).map(|(id, _)| id);
    for &leg in sent.chain(pull.attachment.legs.keys()) {
        out.send(ToAgent::Close { leg });
    }
    if matches!(failure, None | Some(ErrorKind::Cancelled)) {
        pull.release(failure.is_some(), out);
    }
    pull.gate.close(outcome);
}
