//! One pull: its legs, and which of its bytes are in place.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::time::{Duration, Instant};

use rangemap::RangeSet;

use super::job::{self, Job, Purpose, Scatter, Sequence};
use super::{Gate, Output, Pool, PullId, check_duration};
use crate::error::{ErrorKind, Result, ensure};
use crate::geometry::{self, Blocks, Part, Want, Whereabouts};
use crate::limits;
use crate::wire::leg::{Contents, News, Payload, Question, Reply, Request};
use crate::wire::local::{Chunk, Open, PathPolicy, Run, Slot, ToAgent, Transport, Welcome};
use crate::wire::ticket::{Ticket, digest};
use crate::wire::{LegId, PoolId};

/// The mean run at which reading in place beats two copies: a card needs about a microsecond for
/// each read, in which it could have moved this much.
const DIRECT_RUN_BYTES: usize = 32 << 10;

/// Bounds the runs of a leg that is forced onto the direct path.
const DIRECT_RUNS: usize = 1 << 20;

/// How a pull's bytes travelled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Path {
    /// Gathered by the offering worker, moved, and scattered by the pulling one.
    Staged,
    /// Read over RDMA straight into the blocks, from at least one source.
    Direct,
    /// From workers of the same agent only, with no network.
    Local,
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Staged => "staged",
            Self::Direct => "direct",
            Self::Local => "local",
        })
    }
}

/// What a pull has moved.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PullStats {
    /// Bytes written to the pool.
    pub bytes: u64,
    /// The sequence's length, the skipped prefix included.
    pub tokens: usize,
    /// How many of the pool's first layers are in place.
    pub layers: usize,
    /// How many of the tickets were needed.
    pub sources: usize,
    /// The time since the `pull` call.
    pub elapsed: Duration,
    /// How the bytes travelled.
    pub path: Path,
    /// What carried the bytes, or the slowest of them if the sources differ. A [`Path::Local`] pull
    /// needed none, and gives the one that its agent prefers.
    pub transport: Transport,
}

#[derive(Clone, Debug)]
pub struct NewPull {
    pub tickets: Vec<Ticket>,
    pub blocks: Blocks,
    pub tokens: Option<usize>,
    pub skip_tokens: usize,
    pub fingerprint: Vec<u8>,
    pub timeout: Duration,
    pub priority: i8,
}

#[derive(Debug)]
pub(super) struct Pull {
    pub pool: PoolId,
    pub tickets: Vec<Ticket>,
    pub sequence: Sequence,
    pub deadline: Instant,
    pub legs: BTreeMap<LegId, Leg>,
    pub gate: Gate<Result<()>>,
    fingerprint: Vec<u8>,
    agent: Welcome,
    began: Instant,
    skip_tokens: usize,
    tokens: Option<usize>,
    /// The bytes that each layer still lacks. Empty until every source has accepted.
    missing: Vec<usize>,
    bytes: usize,
}

#[derive(Debug)]
pub(super) struct Leg {
    /// What carries it. An agent that does not say has only one transport.
    pub transport: Transport,
    ticket: usize,
    wants: Vec<Want>,
    seed: u64,
    eager: bool,
    state: State,
}

#[derive(Debug)]
enum State {
    Unsent(Open),
    Asked,
    Accepted {
        offered_tokens: usize,
        on_device: bool,
        direct: Option<Whereabouts>,
    },
    /// `claimed` has the tokens of each part that some slot has brought.
    Staged {
        parts: Vec<Part>,
        claimed: Vec<RangeSet<usize>>,
        either_on_device: bool,
    },
    /// The agent's `reads` are inside the gate. Once they are out, the source confirms its lease.
    Direct {
        parts: Vec<Part>,
        reads: u32,
    },
}

impl Leg {
    pub fn reads(&self) -> u32 {
        match self.state {
            State::Direct { reads, .. } => reads,
            _ => 0,
        }
    }

    pub fn awaits_reply(&self) -> bool {
        matches!(self.state, State::Asked)
    }

    pub fn was_sent(&self) -> bool {
        !matches!(self.state, State::Unsent(_))
    }
}

impl Pull {
    /// `next_leg` gives each leg its id and its checksums' seed.
    pub fn new(
        now: Instant,
        (id, pool): (PoolId, Pool),
        agent: Welcome,
        new: NewPull,
        mut next_leg: impl FnMut() -> (LegId, u64),
    ) -> Result<Self> {
        let NewPull { tickets, blocks, tokens, skip_tokens, fingerprint, timeout, priority } = new;
        let layout = &pool.layout;
        check_duration("timeout", timeout)?;
        if let Some(layer) = layout.read_only {
            let why = format!("layer {layer} of this pool is read-only, so a pull cannot write it");
            return Err(ErrorKind::InvalidLayout.because(why));
        }
        blocks.check(layout)?;
        if let Some(tokens) = tokens {
            ensure!(
                skip_tokens <= tokens,
                InvalidArgument,
                "skip_tokens is {skip_tokens}, past the {tokens} tokens of the pull"
            );
            blocks.check_destination(layout, skip_tokens..tokens)?;
        }
        let shards: Vec<_> = tickets.iter().map(|ticket| &ticket.address.shard).collect();
        let mut routes: Vec<_> =
            geometry::route(layout, &blocks, &shards)?.into_iter().enumerate().collect();
        routes.retain(|(_, wants)| !wants.is_empty() && tokens != Some(skip_tokens));

        // With several sources nothing may be written until all have accepted.
        let alone = routes.len() == 1;
        let legs = routes.into_iter().map(|(ticket, wants)| {
            let (Ticket { address, key }, (id, seed)) = (&tickets[ticket], next_leg());
            let direct = pool.direct && address.agent != agent.address;
            let request = Request {
                key: *key,
                fingerprint: fingerprint.clone(),
                skip_tokens,
                tokens,
                specs: layout.groups.iter().map(|group| group.spec.clone()).collect(),
                wants,
                on_device: layout.device.is_some(),
                direct,
                seed,
            };
            let eager = alone && !direct;
            let open = Open {
                source: address.pool,
                id: key.request(),
                priority,
                eager,
                direct,
                request: Payload::new(&request),
            };
            let (transport, state) = (agent.transport, State::Unsent(open));
            (id, Leg { transport, ticket, wants: request.wants, seed, eager, state })
        });
        Ok(Self {
            pool: id,
            legs: legs.collect(),
            tickets,
            sequence: Sequence::new(pool.layout, blocks),
            deadline: now + timeout,
            gate: Gate::new(),
            fingerprint,
            agent,
            began: now,
            skip_tokens,
            tokens,
            missing: Vec::new(),
            bytes: 0,
        })
    }

    pub fn start(&mut self, out: &mut Output) {
        for (&id, leg) in self.legs.iter_mut().filter(|(_, leg)| !leg.was_sent()) {
            if let State::Unsent(open) = std::mem::replace(&mut leg.state, State::Asked) {
                let agent = self.tickets[leg.ticket].address.agent;
                out.send(ToAgent::Open { leg: id, pool: self.pool, agent, open });
            }
        }
        if self.legs.is_empty() {
            self.missing = vec![0; self.sequence.layout.layers.len()];
        }
    }

    pub fn reply(&mut self, id: LegId, reply: &Payload, out: &mut Output) -> Result<()> {
        let Some(leg) = self.legs.get_mut(&id) else { return Ok(()) };
        match (reply.read()?, &mut leg.state) {
            (Reply::Accept { offered_tokens, on_device, direct }, State::Asked) => {
                leg.state = State::Accepted { offered_tokens, on_device, direct };
                self.begin(out)
            }
            (Reply::Confirmed, State::Direct { parts, reads: 0 }) => {
                let layers: Vec<_> =
                    parts.drain(..).map(|part| (part.layer, part.tile.bytes())).collect();
                self.count(&layers);
                Ok(())
            }
            _ => Err(ErrorKind::Protocol.because("the offering worker replied out of turn")),
        }
    }

    /// Sets every leg moving, once all have been accepted.
    fn begin(&mut self, out: &mut Output) -> Result<()> {
        let offered = self.legs.values().map(|leg| match leg.state {
            State::Accepted { offered_tokens, .. } => Some(offered_tokens),
            _ => None,
        });
        let Some(offered) = offered.collect::<Option<Vec<_>>>() else { return Ok(()) };
        let tokens = self.tokens.unwrap_or(offered[0]);
        ensure!(
            offered.iter().all(|&other| other == offered[0]),
            TokenMismatch,
            "the tickets' offers differ in length, {offered:?}: they belong to different requests"
        );
        ensure!(
            (self.skip_tokens..=limits::TOKENS).contains(&tokens),
            Protocol,
            "the offering worker accepted with {tokens} tokens"
        );
        let Sequence { layout, blocks, .. } = &self.sequence;
        if self.tokens.replace(tokens).is_none() {
            blocks.check_destination(layout, self.skip_tokens..tokens)?;
        }
        let plans = self
            .legs
            .values()
            .map(|leg| geometry::parts(layout, &leg.wants, self.skip_tokens..tokens));
        let plans = plans.collect::<Result<Vec<_>>>()?;

        self.missing = vec![0; layout.layers.len()];
        for ((&id, leg), parts) in self.legs.iter_mut().zip(plans) {
            let State::Accepted { on_device, direct, .. } = &leg.state else { continue };
            parts.iter().for_each(|part| self.missing[part.layer] += part.tile.bytes());
            let most = match self.agent.path {
                PathPolicy::Direct => DIRECT_RUNS,
                _ => parts.iter().map(|part| part.tile.bytes()).sum::<usize>() / DIRECT_RUN_BYTES,
            };
            let runs = direct
                .as_ref()
                .filter(|_| !matches!(leg.transport, Transport::Tls | Transport::Plain))
                .and_then(|source| geometry::runs(layout, &parts, blocks, source, most));
            leg.state = match runs.filter(|runs| !runs.is_empty()) {
                Some(runs) => State::Direct { parts, reads: read(id, &runs, &mut self.gate, out) },
                None => {
                    if !leg.eager {
                        out.send(ToAgent::Start { leg: id });
                    }
                    let either_on_device = *on_device || layout.device.is_some();
                    State::Staged {
                        claimed: vec![RangeSet::new(); parts.len()],
                        parts,
                        either_on_device,
                    }
                }
            };
        }
        Ok(())
    }

    /// One of the leg's reads has left the gate.
    pub fn drained(&mut self, id: LegId, succeeded: bool, out: &mut Output) {
        if let Some(Leg { state: State::Direct { reads: reads @ 1.., .. }, .. }) =
            self.legs.get_mut(&id)
        {
            *reads -= 1;
            self.gate.leave();
            if *reads == 0 && succeeded && self.gate.is_open() {
                out.send(ToAgent::Ask { leg: id, question: Payload::new(&Question::Confirm) });
            }
        }
    }

    /// Plans the scatter of a slot, inside the gate. Each token is taken once, and only if asked for.
    pub fn scatter(
        &mut self,
        (pull, id): (PullId, LegId),
        slot: Slot,
        chunk: &Chunk,
    ) -> Result<Option<Job>> {
        let Some(Leg { seed, state: State::Staged { parts, claimed, either_on_device }, .. }) =
            self.legs.get_mut(&id)
        else {
            return Err(ErrorKind::Protocol.because("a slot arrived out of turn"));
        };
        let Contents { spans, checksum: expected } = chunk.contents.read()?;
        let (tiles, len) = geometry::tiles(parts, &spans)?;
        ensure!(
            len == chunk.len && len > 0,
            Protocol,
            "a slot of {} bytes describes {len}",
            chunk.len
        );
        for span in &spans {
            ensure!(
                !claimed[span.part].overlaps(&span.tokens),
                Protocol,
                "tokens {:?} arrived twice",
                span.tokens
            );
            claimed[span.part].insert(span.tokens.clone());
        }
        let layers =
            spans.iter().zip(&tiles).map(|(span, tile)| (parts[span.part].layer, tile.bytes()));
        let purpose = Purpose::Scatter(Scatter { pull, layers: layers.collect(), expected });
        let checksum = job::checksum(*seed, *either_on_device, &spans);
        let sequence = self.sequence.clone();
        Ok(self.gate.enter().then_some(Job {
            slot,
            len,
            sequence,
            tiles,
            checksum,
            purpose,
            epoch: 0,
        }))
    }

    /// These bytes are in place, and are known to be right.
    pub fn count(&mut self, layers: &[(usize, usize)]) {
        for &(layer, bytes) in layers {
            self.missing[layer] -= bytes;
            self.bytes += bytes;
        }
    }

    /// Tells every source that this rank is done. One that has not accepted a leg compares the
    /// fingerprints now, so that a stray ticket ends no other request's offer.
    pub fn release(&self, out: &mut Output) {
        let rank = &self.sequence.layout.shard;
        let accepted = self.legs.values().filter(|leg| leg.was_sent() && !leg.awaits_reply());
        let checked: BTreeSet<_> = accepted.map(|leg| leg.ticket).collect();
        for index in (0..self.tickets.len()).filter(|index| !checked.contains(index)) {
            let news = News::Expect { rank: rank.clone(), fingerprint: digest(&self.fingerprint) };
            out.notify(&self.tickets[index..=index], &news);
        }
        out.notify(&self.tickets, &News::Release(rank.clone()));
    }

    pub fn layers_in_place(&self) -> usize {
        self.missing.iter().take_while(|&&bytes| bytes == 0).count()
    }

    pub fn stats(&self, now: Instant) -> PullStats {
        let is_local = |leg: &Leg| self.tickets[leg.ticket].address.agent == self.agent.address;
        let path = if self.legs.values().any(|leg| matches!(leg.state, State::Direct { .. })) {
            Path::Direct
        } else if !self.legs.is_empty() && self.legs.values().all(is_local) {
            Path::Local
        } else {
            Path::Staged
        };
        let slowness = |transport: &Transport| match transport {
            Transport::Rdma => 0,
            Transport::Plain => 1,
            Transport::Tcp => 2,
            Transport::Tls => 3,
            Transport::Quic => 4,
        };
        let remote = self.legs.values().filter(|leg| !is_local(leg)).map(|leg| leg.transport);
        PullStats {
            bytes: self.bytes as u64,
            tokens: self.tokens.unwrap_or_default(),
            layers: self.layers_in_place(),
            sources: self.legs.len(),
            elapsed: now.saturating_duration_since(self.began),
            path,
            transport: remote.max_by_key(slowness).unwrap_or(self.agent.transport),
        }
    }
}

/// Asks the agent for `runs`, and returns how many reads entered the gate.
fn read(leg: LegId, runs: &[Run], gate: &mut Gate<Result<()>>, out: &mut Output) -> u32 {
    let batches = runs.chunks(limits::RUNS_PER_READ).take_while(|_| gate.enter());
    batches.map(|runs| out.send(ToAgent::Read { leg, runs: runs.to_vec() })).count() as u32
}
