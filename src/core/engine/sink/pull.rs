//! One pull: its legs, and which of its bytes are in place.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Instant;

use rangemap::RangeSet;

use super::attachment::Attachment;
use super::plan::{NewPull, Plan, Portion};
use super::stats::{Path, PullStats};
use super::words;
use crate::engine::job::{self, Job, Purpose, Scatter, Sequence};
use crate::engine::journal::Timeline;
use crate::engine::{Gate, Output, Pool, PullId};
use crate::error::{ErrorKind, Result, ensure};
use crate::geometry::{self, Part, Passage, Seat, Stretch};
use crate::limits;
use crate::wire::leg::{Acceptance, Contents, Payload, Question, Reply, Seal};
use crate::wire::local::{Chunk, Open, PathPolicy, Run, Slot, ToAgent, Transport, Welcome};
use crate::wire::ticket::Ticket;
use crate::wire::transfer::{Label, Side, Transfer};
use crate::wire::{LegId, PoolId};

/// The mean run at which reading in place beats two copies: a card needs about a microsecond for
/// each read, in which it could have moved this much.
const DIRECT_RUN_BYTES: usize = 32 << 10;

/// Bounds the runs of a leg that is forced onto the direct path.
const DIRECT_RUNS: usize = 1 << 20;

#[derive(Debug)]
pub(super) struct Pull {
    pub pool: PoolId,
    pub plan: Plan,
    pub sequence: Sequence,
    pub deadline: Instant,
    pub legs: BTreeMap<LegId, Leg>,
    pub attachment: Attachment,
    /// Its place among the pulls that fetch long attachments from one pool.
    pub turn: Option<(PoolId, u64)>,
    pub gate: Gate<Result<()>>,
    pub timeline: Timeline,
    /// The leg that has failed it.
    pub blamed: Option<LegId>,
    agent: Welcome,
    tokens: Option<usize>,
    /// The bytes that each layer still lacks. Empty until every source has accepted.
    missing: Vec<usize>,
    bytes: usize,
    /// What the offering side calls the request.
    their_label: Label,
}

#[derive(Debug)]
pub(crate) struct Leg {
    /// What carries it. An agent that does not say has only one transport.
    pub transport: Transport,
    portion: Portion,
    seed: u64,
    eager: bool,
    state: State,
}

#[derive(Debug)]
enum State {
    Unsent(Open),
    Asked,
    Accepted(Acceptance),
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
        let mut plan = Plan::new(&pool.layout, new)?;
        let portions = plan.portions(&pool.layout)?;
        let blocks = std::mem::replace(&mut plan.call.blocks, [].into());
        // With several sources nothing may be written until all have accepted.
        let alone = portions.len() == 1;
        let legs = portions.into_iter().map(|portion| {
            let ((id, seed), source) = (next_leg(), &plan.call.tickets[portion.ticket].address);
            let direct = pool.direct && source.agent != agent.address;
            let eager = alone && !direct;
            let open = words::open(&plan, &pool.layout, &portion, agent.address, (seed, direct));
            let (transport, state) = (agent.transport, State::Unsent(Open { eager, ..open }));
            (id, Leg { transport, portion, seed, eager, state })
        });
        Ok(Self {
            pool: id,
            legs: legs.collect(),
            attachment: Attachment::default(),
            turn: None,
            sequence: Sequence::new(pool.layout, blocks),
            deadline: now + plan.call.timeout,
            gate: Gate::new(),
            timeline: Timeline::new(now),
            blamed: None,
            agent,
            tokens: plan.call.tokens,
            plan,
            missing: Vec::new(),
            bytes: 0,
            their_label: Label::default(),
        })
    }

    fn ticket(&self, leg: &Leg) -> &Ticket {
        &self.plan.call.tickets[leg.portion.ticket]
    }

    pub fn start(&mut self, out: &mut Output) {
        for (&id, leg) in self.legs.iter_mut().filter(|(_, leg)| !leg.was_sent()) {
            if let State::Unsent(open) = std::mem::replace(&mut leg.state, State::Asked) {
                let agent = self.plan.call.tickets[leg.portion.ticket].address.agent;
                out.send(ToAgent::Open { leg: id, pool: self.pool, agent, open });
            }
        }
        if self.legs.is_empty() {
            self.missing = vec![0; self.sequence.layout.layers.len()];
        }
    }

    pub fn reply(
        &mut self,
        now: Instant,
        id: LegId,
        reply: &Payload,
        out: &mut Output,
    ) -> Result<()> {
        let reply = match reply.read()? {
            Reply::Accept { offered_tokens, on_device, direct } => {
                let (offer, attachment, request_id) = (0, Some(Seal::default()), None);
                Reply::Accepted(Acceptance {
                    offered_tokens,
                    on_device,
                    direct,
                    offer,
                    attachment,
                    request_id,
                })
            }
            reply => reply,
        };
        match (reply, self.legs.get_mut(&id).map(|leg| &mut leg.state)) {
            (Reply::Accepted(mut acceptance), Some(state @ State::Asked)) => {
                let request_id = acceptance.request_id.take();
                self.their_label.request_id = self.their_label.request_id.take().or(request_id);
                *state = State::Accepted(acceptance);
                ensure!(
                    self.their_label.check().is_ok(),
                    Protocol,
                    "an offer's request_id is too long"
                );
                self.begin(now, out)
            }
            (Reply::Confirmed, Some(State::Direct { parts, reads: 0 })) => {
                let layers: Vec<_> =
                    parts.drain(..).map(|part| (part.layer, part.tile.bytes())).collect();
                self.count(&layers);
                Ok(())
            }
            (Reply::Piece { attachment, bytes }, None) => {
                out.send(ToAgent::Close { leg: id });
                self.attachment.take(id, attachment, bytes)
            }
            _ => Err(ErrorKind::Protocol.because("the offering worker replied out of turn")),
        }
    }

    /// The sequence's length, once every leg's offer is known to fit.
    fn length(&self, accepted: &[(&Leg, &Acceptance)]) -> Result<usize> {
        let last = accepted.iter().filter(|(leg, _)| leg.portion.handover.is_none());
        let offered: Vec<_> = last.map(|(_, acceptance)| acceptance.offered_tokens).collect();
        ensure!(
            offered.iter().all(|&other| other == offered[0]),
            TokenMismatch,
            "the tickets' offers differ in length, {offered:?}: they belong to different requests"
        );
        let tokens = self.tokens.unwrap_or(offered[0]);
        let fits = |(leg, it): &(&Leg, &Acceptance)| {
            (leg.portion.first_token..=limits::TOKENS).contains(&tokens)
                && it.offered_tokens <= limits::TOKENS
                && leg.portion.handover.is_none_or(|end| end == it.offered_tokens)
        };
        ensure!(
            accepted.iter().all(fits),
            Protocol,
            "the offering worker accepted with {tokens} tokens"
        );
        Ok(tokens)
    }

    /// Sets every leg moving, once all have been accepted.
    fn begin(&mut self, now: Instant, out: &mut Output) -> Result<()> {
        let accepted = self.legs.values().map(|leg| match &leg.state {
            State::Accepted(acceptance) => Some((leg, acceptance)),
            _ => None,
        });
        let Some(mut accepted) = accepted.collect::<Option<Vec<_>>>() else { return Ok(()) };
        let (tokens, Sequence { layout, blocks }) = (self.length(&accepted)?, &self.sequence);
        if self.tokens.is_none() {
            blocks.check_destination(
                layout,
                &self.plan.wanted,
                self.plan.call.skip_tokens..tokens,
            )?;
        }
        let plans = accepted.iter().map(|(leg, acceptance)| {
            let (Portion { wants, first_token, handover, .. }, source) =
                (&leg.portion, &self.ticket(leg).address);
            let (context, rank) = (source.context, source.shard.tp_rank);
            let passage = Passage {
                stretch: Stretch { tokens: *first_token..handover.unwrap_or(tokens), end: tokens },
                own: layout.seat(tokens),
                other: Seat { context, rank, tokens: acceptance.offered_tokens },
            };
            geometry::parts(layout, wants, &passage, |_| Ok(()))
        });
        let plans = plans.collect::<Result<Vec<_>>>()?;

        // The attachment is that of the sequence's last offer, from as late in the model as there is one.
        accepted.retain(|(leg, _)| leg.portion.handover.is_none());
        accepted.sort_by_key(|(leg, _)| {
            let shard = &self.ticket(leg).address.shard;
            (Reverse(shard.layers.end), shard.tp_rank)
        });
        for (leg, acceptance) in accepted {
            self.attachment.expect(leg.portion.ticket, acceptance.offer, acceptance.attachment)?;
        }

        (self.tokens, self.timeline.met) = (Some(tokens), Some(now));
        self.missing = vec![0; layout.layers.len()];
        for ((&id, leg), parts) in self.legs.iter_mut().zip(plans) {
            let State::Accepted(Acceptance { on_device, direct, .. }) = &leg.state else {
                continue;
            };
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
                Some(runs) => {
                    self.timeline.first_bytes = Some(now);
                    State::Direct { parts, reads: read(id, &runs, &mut self.gate, out) }
                }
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
        let (mut tiles, len) = geometry::tiles(parts, &spans)?;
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
        let sequence = self.sequence.locate(parts, &spans, &mut tiles);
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

    /// Tells every source that this rank is done.
    pub fn release(&self, cancelled: bool, out: &mut Output) {
        let accepted = self.legs.values().filter(|leg| leg.was_sent() && !leg.awaits_reply());
        let checked = accepted.map(|leg| leg.portion.ticket).collect();
        words::release(&self.plan, &self.sequence.layout.shard, &checked, cancelled, out);
    }

    /// The last layer counts only with the attachment, so that a caller who has it has everything.
    pub fn layers_in_place(&self) -> usize {
        let most = self.missing.len().saturating_sub(usize::from(!self.attachment.is_whole()));
        self.missing[..most].iter().take_while(|&&bytes| bytes == 0).count()
    }

    pub fn describe(&self, now: Instant) -> Transfer {
        let NewPull { tickets, label, reader, .. } = &self.plan.call;
        let silent = || self.legs.values().find(|leg| leg.awaits_reply());
        let leg = self.blamed.and_then(|id| self.legs.get(&id)).or_else(silent);
        let leg = leg.or_else(|| self.legs.values().next());
        let ticket = leg.map_or(&tickets[0], |leg| self.ticket(leg));
        let (label, peer_request_id) = label.beside(&self.their_label);
        let total = self.bytes + self.missing.iter().sum::<usize>();
        Transfer {
            side: Side::Pull,
            key: ticket.key.request(),
            label,
            peer_request_id,
            reader: reader.clone(),
            peer: Some(ticket.address.agent),
            transport: leg.map(|leg| leg.transport),
            bytes: self.bytes as u64,
            total_bytes: (!self.missing.is_empty()).then_some(total as u64),
            times: self.timeline.times(now),
        }
    }

    pub fn stats(&self, now: Instant) -> PullStats {
        let is_local = |leg: &Leg| self.ticket(leg).address.agent == self.agent.address;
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
            elapsed: now.saturating_duration_since(self.timeline.began),
            path,
            transport: remote.max_by_key(slowness).unwrap_or(self.agent.transport),
            attachment: Vec::new(),
        }
    }
}

/// Asks the agent for `runs`, and returns how many reads entered the gate.
fn read(leg: LegId, runs: &[Run], gate: &mut Gate<Result<()>>, out: &mut Output) -> u32 {
    let batches = runs.chunks(limits::RUNS_PER_READ).take_while(|_| gate.enter());
    batches.map(|runs| out.send(ToAgent::Read { leg, runs: runs.to_vec() })).count() as u32
}
