//! Random well-formed messages from every side at once. Half of them answer something that the agent has
//! said, so that the rest meet it in deep states.

mod cards;

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use fastrand::Rng;
use kvferry::{Error, ErrorKind, Result, Transport};
use kvferry_agent::protocol::negotiation::{Agreement, first_over_rings};
use kvferry_agent::protocol::peer::{
    ChannelClaim, Claim, Lane, Lent, Process, ToSink, ToSource, Verdict,
};
use kvferry_agent::protocol::{
    Action, CardId, Cause, Core, DeviceRings, Fallback, LinkId, RailId, RingId, WorkerId,
};
use kvferry_core::limits::SEGMENT_SLOTS;
use kvferry_core::wire::channel::Report;
use kvferry_core::wire::local::{Chunk, Holding, Memory, Open, Run, Slot, ToAgent, ToWorker};
use kvferry_core::wire::{ChannelId, LegId, PoolId, SegmentId};

use crate::gpu::{MOST_DETAIL, loan_as};
use crate::rails::{cards, hardware};
use crate::rig::*;

const SEEDS: u64 = 1200;
const STEPS: usize = 1000;

struct Monkey {
    rng: Rng,
    core: Core,
    now: Instant,
    workers: Vec<WorkerId>,
    /// Each open link, and whether the agent has dialled it.
    links: BTreeMap<LinkId, bool>,
    cards: u64,
    /// Each open rail's card, and whether the agent is its sink.
    rails: BTreeMap<RailId, (CardId, bool)>,
    segments: BTreeSet<SegmentId>,
    unanswered: Vec<Action>,
    /// Whether every peer is a new incarnation by now, which ends any quarantine.
    restarted: bool,
    /// Writes, direct reads, new keys and ways to a GPU that the agent has asked for, and the channels
    /// that it has given to pulling and to offering workers. Then its writes on rails, its loans on them,
    /// and the slots that it has had gathered again.
    transfers: [usize; 9],
}

fn error() -> Error {
    ErrorKind::PeerUnavailable.because("so it goes")
}

impl Monkey {
    /// Mostly so small that it names something.
    fn id(&mut self) -> u64 {
        if self.rng.u32(..30) == 0 { u64::MAX } else { self.rng.u64(1..=4) }
    }

    fn size(&mut self) -> usize {
        self.rng.choice([0, 1, 1, 100, SLOT, SLOT, SLOT, SLOT + 1, usize::MAX]).unwrap()
    }

    fn outcome<T>(&mut self, value: T) -> Result<T> {
        if self.rng.u32(..10) == 0 { Err(error()) } else { Ok(value) }
    }

    fn slot(&mut self) -> Slot {
        Slot { segment: SegmentId(self.id()), index: (self.id() - 1) as u32 }
    }

    fn chunk(&mut self) -> Chunk {
        Chunk { payload: self.size(), ..chunk(self.size()) }
    }

    fn open(&mut self) -> Open {
        let (priority, eager, direct) = (self.rng.i8(..), self.rng.bool(), self.rng.bool());
        Open { priority, eager, direct, ..open(PoolId(self.id())) }
    }

    fn lane(&mut self) -> Lane {
        Lane { source: PoolId(self.id()), ring: RingId(self.id()) }
    }

    fn why(&mut self) -> Fallback {
        let cause = self.rng.choice([Cause::NoPeerAccess, Cause::OldPeer, Cause::Failed]).unwrap();
        Fallback { cause, detail: "€".repeat(self.rng.usize(..MOST_DETAIL)).into() }
    }

    fn lent(&mut self) -> Lent {
        let (handle, insist) = (self.rng.bool().then_some([0; 64]), self.rng.bool());
        if self.rng.u32(..3) == 0 {
            Lent::Host(self.why())
        } else {
            Lent::Device { handle, insist }
        }
    }

    fn runs(&mut self) -> Vec<Run> {
        vec![Run { from: (0, self.id()), to: (0, self.id()), len: self.size() as u64 }]
    }

    fn report(&mut self) -> Report {
        Report { bytes: self.id(), legs: self.id() as u32, failures: vec![ErrorKind::Expired] }
    }

    fn closing(&mut self) -> Error {
        if self.rng.bool() { ErrorKind::Closed.because("it was idle") } else { error() }
    }

    /// Some of the transports that the agent proposes, and whether the peer speaks version 2.
    fn agreement(&mut self, dialled: Option<LinkId>) -> (Agreement, bool) {
        let mut transports = self.core.proposal(dialled).to_vec();
        let old =
            first_over_rings(&transports).filter(|_| !self.restarted && self.rng.u32(..8) == 0);
        if let Some(only) = old {
            transports = vec![only];
        } else if transports.len() > 1 && self.rng.bool() {
            transports.remove(self.rng.usize(..transports.len()));
        }
        (Agreement { transports, device_loans: old.is_none() }, old.is_none())
    }

    /// A TCP connection that claims to be of the link.
    fn claim(&mut self, link: LinkId) {
        let version = self.rng.u16(1..5);
        let channel = ChannelClaim { id: ChannelId(self.id()), pool: PoolId(self.id()), version };
        let claim = Claim {
            link,
            secret: SECRET,
            transport: Transport::Tls,
            channel: Some(channel),
            rail: None,
        };
        let accepted = matches!(self.core.judge(&claim), Verdict::Accepted { .. });
        assert_eq!(self.core.accepted(self.now, &claim).is_some(), accepted);
        self.transfers[5] += usize::from(accepted);
    }

    fn worker_says(&mut self, worker: WorkerId) {
        let (leg, pool, agent) =
            (LegId(self.id()), PoolId(self.id()), address(self.rng.usize(..4)));
        let message = match self.rng.u32(..42) {
            40 => ToAgent::Report { channel: ChannelId(leg.0), report: self.report() },
            41 => ToAgent::CloseChannel { channel: ChannelId(leg.0), error: self.closing() },
            0 => ToAgent::Holding(Holding { offers: u32::MAX, pulls: 0, blocks: self.id() }),
            1 => ToAgent::Draining,
            2 => ToAgent::Unregister { pool },
            3 => ToAgent::Ask { leg, question: payload(0) },
            4 => ToAgent::Emptied { slot: self.slot() },
            5 => ToAgent::Filled { slot: self.slot(), chunk: Some(self.chunk()) },
            6 => ToAgent::Refuse { leg, error: error() },
            7 => ToAgent::Notify { agent, pool, notice: payload(0) },
            8..11 => ToAgent::Reply { leg, reply: payload(0) },
            11..14 => ToAgent::Start { leg },
            14..17 => ToAgent::Close { leg },
            17..20 => ToAgent::Read { leg, runs: self.runs() },
            20..23 => ToAgent::Ready { leg, bytes: self.size() as u64 },
            23..31 => ToAgent::Share { memory: Memory::Host, len: self.size() as u64 },
            _ => {
                let host_ring = self.rng.bool().then(String::new);
                ToAgent::Register { pool, gpu: gpu(0).filter(|_| self.rng.bool()), host_ring }
            }
        };
        match self.rng.u32(..8) {
            0 => self.hear_worker(worker, message),
            _ => self.core.handle_worker(self.now, worker, message),
        }
    }

    fn sink_says(&mut self, link: LinkId) {
        let leg = LegId(self.id());
        let message = match self.rng.u32(..18) {
            14 => ToSource::CloseChannel { channel: ChannelId(leg.0), error: self.closing() },
            15.. => return self.claim(link),
            12 => ToSource::Settle { link: LinkId(self.rng.u64(..12)) },
            13 => loan_as(self.lent(), PoolId(self.id()), self.id()),
            0 => ToSource::Ask { leg, question: payload(0) },
            1 => ToSource::Credit { slot: self.slot() },
            2 => ToSource::Recall { segment: SegmentId(self.id()) },
            3 => ToSource::Notify { id: leg.0, pool: PoolId(self.id()), notice: payload(0) },
            4 => {
                let (segment, slots) = (remote(self.id(), u64::MAX), self.id() as u32);
                let (slot_len, free) = (self.size(), self.id() as u32);
                ToSource::Lend { lane: self.lane(), segment, slots, slot_len, free }
            }
            5 => ToSource::Start { leg },
            6 | 7 => ToSource::Close { leg },
            _ => {
                let leg = LegId(self.rng.u64(..20));
                ToSource::Open { leg, ring: RingId(self.id()), open: self.open() }
            }
        };
        self.hear_sink(link, message);
    }

    fn source_says(&mut self, link: LinkId) {
        let leg = LegId(self.id());
        let message = match self.rng.u32(..15) {
            14 => ToSink::CloseChannel { channel: ChannelId(leg.0), error: self.closing() },
            12 => ToSink::Unsuitable { segment: SegmentId(self.rng.u64(..12)), why: self.why() },
            13 => ToSink::Settled { link: their_name(LinkId(self.rng.u64(..12))) },
            0 => ToSink::Reply { leg, reply: payload(0) },
            1 => ToSink::Regions { leg, regions: vec![remote(1, self.id())] },
            2 => ToSink::Refuse { leg, error: error() },
            3 => ToSink::Filled { leg, slot: self.slot(), chunk: self.chunk() },
            4 => ToSink::Return { segment: SegmentId(self.id()) },
            5 => ToSink::Noted { id: leg.0 },
            6 => ToSink::Carry { slot: self.slot(), bytes: vec![0; self.rng.usize(..9)] },
            _ => ToSink::Need { lane: self.lane() },
        };
        self.hear_source(link, message);
    }

    /// Gives a sensible answer, though late, out of order, and perhaps again later.
    fn answer(&mut self, action: Action) {
        let (now, leg) = (self.now, LegId(self.rng.u64(..20)));
        match action {
            Action::ToWorker(worker, ToWorker::Fill { slot, capacity, .. }) => {
                self.hear_worker(
                    worker,
                    ToAgent::Filled { slot, chunk: (leg.0 > 3).then(|| chunk(capacity)) },
                );
            }
            Action::ToWorker(worker, ToWorker::Arrived { slot, .. }) => {
                self.hear_worker(worker, ToAgent::Emptied { slot });
            }
            Action::ToWorker(worker, ToWorker::Open { leg, .. }) => {
                self.core.handle_worker(now, worker, ToAgent::Reply { leg, reply: payload(0) });
                self.core.handle_worker(
                    now,
                    worker,
                    ToAgent::Ready { leg, bytes: 3 * SLOT as u64 },
                );
            }
            Action::ToWorker(worker, ToWorker::Reply { leg, .. }) => {
                let read = ToAgent::Read { leg, runs: self.runs() };
                self.core.handle_worker(now, worker, read);
            }
            Action::ToWorker(worker, ToWorker::Registered { pool, outcome: Ok(_) }) => {
                for leg in [leg.0, leg.0 + 20, leg.0 + 40].map(LegId) {
                    let (agent, open) = (address(self.rng.usize(1..4)), self.open());
                    self.core.handle_worker(now, worker, ToAgent::Open { leg, pool, agent, open });
                }
            }
            Action::ToSource(link, ToSource::OpenStriped { ring, open, .. }) if leg.0 < 12 => {
                let (rail, lane) = (self.rail_claim(), Lane { source: open.source, ring });
                self.hear_source(link, ToSink::OpenRail { rail, from: String::new() });
                for (rail, _) in self.rails.clone().into_iter().filter(|(_, (_, pulls))| *pulls) {
                    self.hear_source(rail, ToSink::Need { lane });
                }
            }
            Action::ToSink(link, ToSink::OpenRail { rail, .. }) => self.claim_rail(link, rail),
            Action::ToSink(link, ToSink::Ping) => self.hear_sink(link, ToSource::Pong),
            Action::Wake(card) => self.on_card(card, |_| {}),
            Action::Try(trial) => {
                let outcome = self.outcome(());
                self.core.tried(now, trial.link, trial.pair, outcome);
            }
            Action::ToSource(
                link,
                ToSource::Open { leg, .. } | ToSource::OpenStriped { leg, .. },
            ) => {
                let regions = vec![remote(1, REGION)];
                self.hear_source(link, ToSink::Regions { leg, regions });
                self.hear_source(link, ToSink::Reply { leg, reply: payload(0) });
            }
            Action::ToSource(link, ToSource::LendAs { lent: Lent::Device { .. }, segment, .. })
                if leg.0 < 4 =>
            {
                let unsuitable = ToSink::Unsuitable { segment: segment.id, why: self.why() };
                self.hear_source(link, unsuitable);
            }
            Action::ToSource(link, ToSource::Settle { link: lost }) => {
                self.hear_source(link, ToSink::Settled { link: lost });
            }
            Action::ToSource(
                link,
                ToSource::Lend { segment, .. } | ToSource::LendAs { segment, .. },
            ) => {
                let (leg, slot) = (LegId(self.id()), Slot { segment: segment.id, index: 0 });
                self.hear_source(link, ToSink::Filled { leg, slot, chunk: chunk(1) });
            }
            Action::ToSource(link, ToSource::Recall { segment }) => {
                self.hear_source(link, ToSink::Return { segment });
            }
            Action::ToSink(link, ToSink::Need { lane }) if leg.0 < 10 => {
                let loan = loan_as(self.lent(), lane.source, lane.ring.0);
                self.hear_sink(link, loan);
            }
            Action::ToSink(link, ToSink::Need { lane }) => {
                self.hear_sink(link, loan(lane.source, lane.ring.0, 2));
            }
            Action::ToSink(link, ToSink::Filled { slot, .. }) => {
                self.hear_sink(link, ToSource::Credit { slot });
            }
            Action::Dial(link, _) => {
                let places = [HERE, OTHER_NAMESPACE, OTHER_MACHINE, Process::default()];
                let incarnation = if self.restarted { u64::MAX } else { self.rng.u64(..2) };
                let process = Process { incarnation, ..self.rng.choice(places).unwrap() };
                let (agreement, version_2) = self.agreement(Some(link));
                if self.links.contains_key(&link) {
                    version_2.then(|| self.core.introduced(link, introduction(process, link)));
                    self.core.link_up(now, link, agreement);
                }
            }
            Action::Connect(connect) => {
                let outcome = match leg.0 {
                    0 | 1 => Err("no answer".into()),
                    2 => Ok(Verdict::OldWorker),
                    3 => Ok(Verdict::Refused(error())),
                    4 => Ok(Verdict::Reachable),
                    _ => Ok(Verdict::Accepted { version: self.rng.u16(1..9) }),
                };
                if connect.claim.rail.is_some() {
                    let opened =
                        self.core.rail_connected(now, connect.link, &connect.claim, outcome);
                    return self.open_rail(opened, true);
                }
                let channel = connect.claim.channel.map(|channel| channel.id);
                let handover = self.core.connected(now, connect.link, channel, outcome);
                self.transfers[4] += usize::from(handover.is_some());
            }
            Action::ToWorker(worker, ToWorker::Reroute { channel, .. }) => {
                let report = ToAgent::Report { channel, report: self.report() };
                self.core.handle_worker(now, worker, report);
            }
            Action::Close(link, _) | Action::CloseRail(link) => self.core.link_quiet(link),
            Action::Watch { incarnation, .. } => self.core.peer_exited(now, incarnation),
            Action::Reach(reach) => {
                let outcome = self.outcome(());
                self.core.reached(reach.link, reach.to.id, outcome);
            }
            Action::Rekey(id) => {
                let outcome = self.outcome(remote(id.0, (SEGMENT_SLOTS * SLOT) as u64));
                self.core.rekeyed(now, id, outcome);
            }
            Action::Allocate(order) => {
                let made = self.outcome(make(&order));
                self.segments.extend(made.iter().flatten().map(|segment| segment.remote.id));
                self.core.allocated(now, order.id, made);
            }
            Action::Write(write) => self.written(write.link, write.from),
            Action::Read(read) => {
                let outcome = self.outcome(1);
                self.core.drained(now, read.id, outcome);
            }
            _ => {}
        }
    }

    fn step(&mut self) {
        let worker = self.rng.choice(&self.workers).copied();
        let link = self.rng.choice(&self.links).map(|(link, dialled)| (*link, *dialled));
        match (self.rng.u32(..200), worker, link) {
            (0, Some(worker), _) => self.core.worker_gone(self.now, worker),
            (1, _, Some((link, _))) => {
                self.links.remove(&link);
                let error =
                    if self.rng.bool() { error() } else { ErrorKind::Transport.because("") };
                self.core.link_down(self.now, link, &error, self.rng.bool());
            }
            (2, ..) if self.rng.u32(..10) == 0 => self.core.drain(),
            (3..7, ..) => {
                self.now += Duration::from_millis(self.rng.choice([10, 300, 300, 8000]).unwrap());
                self.core.handle_timeout(self.now);
                assert!(self.core.status().draining || !self.core.is_drained());
            }
            (7..12, ..) if self.workers.len() < 3 => {
                let version = if self.rng.u32(..5) == 0 { 1 } else { 2 };
                self.workers.push(self.core.worker_connected(self.now, None, version).unwrap());
            }
            (12..15, ..) if self.links.len() < 4 => {
                let (agreement, version_2) = self.agreement(None);
                let link = self.core.link_accepted(address(2), agreement).unwrap();
                self.links.insert(link, false);
                if version_2 {
                    self.core.introduce(link, SECRET);
                    self.hear_sink(link, ToSource::Cards(cards(self.cards.max(1))));
                }
            }
            (15..45, Some(worker), _) => self.worker_says(worker),
            (45..60, _, Some((link, false))) if self.cards > 0 => self.sink_speaks_of_rails(link),
            (45, _, Some((link, true))) => self.source_speaks_of_rails(link),
            (65..70, ..) => self.disturb_a_rail(),
            (45..65, _, Some((link, false))) => self.sink_says(link),
            (45..55, _, Some((link, true))) => self.source_says(link),
            _ if self.unanswered.is_empty() => {}
            _ => {
                let action = self.unanswered.swap_remove(self.rng.usize(..self.unanswered.len()));
                self.answer(action);
            }
        }
    }

    fn collect(&mut self) {
        while let Some(action) = self.core.poll_action() {
            self.take(action);
        }
    }

    /// Checks what the real shell takes for granted: that actions name only memory that exists.
    fn take(&mut self, action: Action) {
        let exists = |id: &SegmentId| assert!(self.segments.contains(id), "{action:?}");
        match &action {
            Action::Measured(_) | Action::ToWorker(_, ToWorker::Heartbeat) => return,
            Action::ToWorker(_, ToWorker::Segment { id, .. }) => exists(id),
            Action::Write(write) => {
                exists(&write.from.segment);
                (write.link == LinkId::LOCAL).then(|| exists(&write.to.id));
                assert!(write.len <= SLOT && (write.offset + write.len) as u64 <= write.to.len);
                self.transfers[0] += 1;
            }
            Action::Store(_, slot, _) => exists(&slot.segment),
            Action::Rekey(id) => {
                exists(id);
                self.transfers[2] += 1;
            }
            Action::Reach(reach) => {
                exists(&reach.from);
                (reach.link == LinkId::LOCAL).then(|| exists(&reach.to.id));
                self.transfers[3] += 1;
            }
            Action::ToSource(_, ToSource::LendAs { lent: Lent::Host(why), .. })
            | Action::ToSink(_, ToSink::Unsuitable { why, .. }) => {
                assert!(why.detail.len() <= MOST_DETAIL);
            }
            Action::Read(read) => {
                read.to.iter().for_each(exists);
                self.transfers[1] += 1;
            }
            Action::Free { segment, .. } => assert!(self.segments.remove(segment)),
            Action::CloseRail(rail) => assert!(self.rails.remove(rail).is_some()),
            Action::HangUp(worker) => self.workers.retain(|open| open != worker),
            Action::Dial(link, _) => drop(self.links.insert(*link, true)),
            Action::Close(link, _) => drop(self.links.remove(link)),
            _ => {}
        }
        let on_rail = |link| usize::from(self.rails.contains_key(link));
        match &action {
            Action::Write(write) => self.transfers[6] += on_rail(&write.link),
            Action::ToSource(link, ToSource::Lend { .. } | ToSource::LendAs { .. }) => {
                self.transfers[7] += on_rail(link)
            }
            Action::ToWorker(_, ToWorker::Unsent { .. }) => self.transfers[8] += 1,
            _ => {}
        }
        self.unanswered.push(action);
    }

    fn lose_links(&mut self) {
        for link in std::mem::take(&mut self.links).into_keys() {
            self.core.link_down(self.now, link, &error(), false);
        }
        self.collect();
    }

    fn run(seed: u64) -> [usize; 9] {
        let (now, mut rng) = (Instant::now(), Rng::with_seed(seed));
        let lists: [&[Transport]; 8] = {
            use Transport::{Quic, Rdma, Tcp, Tls};
            [
                &[Rdma],
                &[Rdma],
                &[Rdma],
                &[Tcp],
                &[Tls],
                &[Rdma, Tls, Quic],
                &[Tls, Quic, Tcp],
                &[Tls, Rdma],
            ]
        };
        let transports = rng.choice(lists).unwrap();
        let choice = if rng.u32(..4) == 0 { DeviceRings::Always } else { DeviceRings::default() };
        let cards = rng.choice([0, 0, 1, 3]).unwrap();
        let core = core(now, transports[0], choice).with_transports(transports.into(), 2);
        let mut monkey = Self {
            rng,
            core: if cards > 0 { core.with_hardware(hardware(cards)) } else { core },
            cards,
            rails: BTreeMap::new(),
            now,
            workers: Vec::new(),
            links: BTreeMap::new(),
            segments: BTreeSet::new(),
            unanswered: Vec::new(),
            restarted: false,
            transfers: [0; 9],
        };
        for _ in 0..STEPS {
            monkey.step();
            // The real shell also hands over several events before it acts.
            if monkey.rng.u32(..4) > 0 {
                monkey.collect();
            }
        }

        monkey.collect();
        monkey.workers.iter().for_each(|worker| monkey.core.worker_gone(monkey.now, *worker));
        monkey.restarted = true;
        for _ in 0..3 {
            monkey.lose_links();
            monkey.now += Duration::from_secs(100);
            monkey.core.handle_timeout(monkey.now);
            monkey.collect();
            while let Some(action) = monkey.unanswered.pop() {
                monkey.answer(action);
                monkey.collect();
            }
        }
        let status = monkey.core.status();
        assert_eq!(
            status.legs + status.channels + status.slots_in_use + status.lent_segments,
            0,
            "{status:?}"
        );
        assert_eq!((monkey.segments, monkey.workers, monkey.rails), Default::default());
        monkey.transfers
    }
}

#[test]
fn random_messages_cause_no_panic_and_leave_nothing_behind() {
    let mut transfers = [0; 9];
    for seed in 0..SEEDS {
        let run = std::panic::catch_unwind(|| Monkey::run(seed));
        let counts = run.unwrap_or_else(|_| panic!("seed {seed} failed"));
        transfers.iter_mut().zip(counts).for_each(|(total, count)| *total += count);
    }
    assert!(transfers.iter().all(|&count| count > 30), "too few of some kind: {transfers:?}");
}
