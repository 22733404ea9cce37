//! Random well-formed messages from every side at once. Half of them answer something that the agent has
//! said, so that the rest meet it in deep states.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use fastrand::Rng;
use kvferry::wire::local::{Chunk, Holding, Memory, Open, Run, Slot, ToAgent, ToWorker};
use kvferry::wire::{LegId, PoolId, SegmentId};
use kvferry::{Error, ErrorKind, Result};
use kvferry_agent::protocol::peer::{Lane, ToSink, ToSource};
use kvferry_agent::protocol::{Action, Core, LinkId, RingId, WorkerId};

use crate::rig::*;

const SEEDS: u64 = 300;
const STEPS: usize = 1000;

struct Monkey {
    rng: Rng,
    core: Core,
    now: Instant,
    workers: Vec<WorkerId>,
    /// Each open link, and whether the agent has dialled it.
    links: BTreeMap<LinkId, bool>,
    segments: BTreeSet<SegmentId>,
    unanswered: Vec<Action>,
    /// Writes and direct reads that the agent has started.
    transfers: [usize; 2],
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

    fn runs(&mut self) -> Vec<Run> {
        vec![Run { from: (0, self.id()), to: (0, self.id()), len: self.size() as u64 }]
    }

    fn worker_says(&mut self, worker: WorkerId) {
        let (leg, pool, agent) =
            (LegId(self.id()), PoolId(self.id()), address(self.rng.usize(..4)));
        let message = match self.rng.u32(..40) {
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
        self.core.handle_worker(self.now, worker, message);
    }

    fn sink_says(&mut self, link: LinkId) {
        let leg = LegId(self.id());
        let message = match self.rng.u32(..12) {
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
        self.core.handle_sink(self.now, link, message);
    }

    fn source_says(&mut self, link: LinkId) {
        let leg = LegId(self.id());
        let message = match self.rng.u32(..12) {
            0 => ToSink::Reply { leg, reply: payload(0) },
            1 => ToSink::Regions { leg, regions: vec![remote(1, self.id())] },
            2 => ToSink::Refuse { leg, error: error() },
            3 => ToSink::Filled { leg, slot: self.slot(), chunk: self.chunk() },
            4 => ToSink::Return { segment: SegmentId(self.id()) },
            5 => ToSink::Noted { id: leg.0 },
            6 => ToSink::Carry { slot: self.slot(), bytes: vec![0; self.rng.usize(..9)] },
            _ => ToSink::Need { lane: self.lane() },
        };
        self.core.handle_source(self.now, link, message);
    }

    /// Gives a sensible answer, though late, out of order, and perhaps again later.
    fn answer(&mut self, action: Action) {
        let (now, leg) = (self.now, LegId(self.rng.u64(..20)));
        let mut worker_says = |worker, message| self.core.handle_worker(now, worker, message);
        match action {
            Action::ToWorker(worker, ToWorker::Fill { slot, capacity, .. }) => {
                worker_says(
                    worker,
                    ToAgent::Filled { slot, chunk: (leg.0 > 3).then(|| chunk(capacity)) },
                );
            }
            Action::ToWorker(worker, ToWorker::Arrived { slot, .. }) => {
                worker_says(worker, ToAgent::Emptied { slot });
            }
            Action::ToWorker(worker, ToWorker::Open { leg, .. }) => {
                worker_says(worker, ToAgent::Reply { leg, reply: payload(0) });
                worker_says(worker, ToAgent::Ready { leg, bytes: 3 * SLOT as u64 });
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
            Action::ToSource(link, ToSource::Open { leg, .. }) => {
                let regions = vec![remote(1, REGION)];
                self.core.handle_source(now, link, ToSink::Regions { leg, regions });
                self.core.handle_source(now, link, ToSink::Reply { leg, reply: payload(0) });
            }
            Action::ToSource(link, ToSource::Lend { segment, .. }) => {
                let (leg, slot) = (LegId(self.id()), Slot { segment: segment.id, index: 0 });
                self.core.handle_source(now, link, ToSink::Filled { leg, slot, chunk: chunk(1) });
            }
            Action::ToSource(link, ToSource::Recall { segment }) => {
                self.core.handle_source(now, link, ToSink::Return { segment });
            }
            Action::ToSink(link, ToSink::Need { lane }) => {
                self.core.handle_sink(now, link, loan(lane.source, lane.ring.0, 2));
            }
            Action::ToSink(link, ToSink::Filled { slot, .. }) => {
                self.core.handle_sink(now, link, ToSource::Credit { slot });
            }
            Action::Dial(link, _) => self.core.link_up(now, link),
            Action::Allocate(order) => {
                let made = self.outcome(make(&order));
                self.segments.extend(made.iter().flatten().map(|segment| segment.remote.id));
                self.core.allocated(now, order.id, made);
            }
            Action::Write(write) => {
                let outcome = self.outcome(());
                self.core.written(now, write.link, write.from, outcome);
            }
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
                self.core.link_down(self.now, link, &error(), self.rng.bool());
            }
            (2, ..) if self.rng.u32(..10) == 0 => self.core.drain(),
            (3..7, ..) => {
                self.now += Duration::from_millis(self.rng.choice([10, 300, 300, 8000]).unwrap());
                self.core.handle_timeout(self.now);
                assert!(self.core.status().draining || !self.core.is_drained());
            }
            (7..12, ..) if self.workers.len() < 3 => {
                self.workers.push(self.core.worker_connected(self.now, None).unwrap());
            }
            (12..15, ..) if self.links.len() < 4 => {
                self.links.insert(self.core.link_accepted(address(2)).unwrap(), false);
            }
            (15..45, Some(worker), _) => self.worker_says(worker),
            (45..65, _, Some((link, false))) => self.sink_says(link),
            (45..55, _, Some((link, true))) => self.source_says(link),
            _ if self.unanswered.is_empty() => {}
            _ => {
                let action = self.unanswered.swap_remove(self.rng.usize(..self.unanswered.len()));
                self.answer(action);
            }
        }
    }

    /// Checks what the real shell takes for granted: that actions name only memory that exists.
    fn collect(&mut self) {
        while let Some(action) = self.core.poll_action() {
            let exists = |id: &SegmentId| assert!(self.segments.contains(id), "{action:?}");
            match &action {
                Action::Measured(_) | Action::ToWorker(_, ToWorker::Heartbeat) => continue,
                Action::ToWorker(_, ToWorker::Segment { id, .. }) => exists(id),
                Action::Write(write) => {
                    exists(&write.from.segment);
                    (write.link == LinkId::LOCAL).then(|| exists(&write.to.id));
                    assert!(write.len <= SLOT && (write.offset + write.len) as u64 <= write.to.len);
                    self.transfers[0] += 1;
                }
                Action::Store(_, slot, _) => exists(&slot.segment),
                Action::Read(read) => {
                    read.to.iter().for_each(exists);
                    self.transfers[1] += 1;
                }
                Action::Free { segment, .. } => assert!(self.segments.remove(segment)),
                Action::HangUp(worker) => self.workers.retain(|open| open != worker),
                Action::Dial(link, _) => drop(self.links.insert(*link, true)),
                Action::Close(link, _) => drop(self.links.remove(link)),
                _ => {}
            }
            self.unanswered.push(action);
        }
    }

    fn run(seed: u64) -> [usize; 2] {
        let (now, (workers, links, segments, unanswered, transfers)) =
            (Instant::now(), Default::default());
        let (rng, core) = (Rng::with_seed(seed), core(now));
        let mut monkey = Self { rng, core, now, workers, links, segments, unanswered, transfers };
        for _ in 0..STEPS {
            monkey.step();
            // The real shell also hands over several events before it acts.
            if monkey.rng.u32(..4) > 0 {
                monkey.collect();
            }
        }

        monkey.collect();
        monkey.workers.iter().for_each(|worker| monkey.core.worker_gone(monkey.now, *worker));
        monkey
            .links
            .keys()
            .for_each(|link| monkey.core.link_down(monkey.now, *link, &error(), false));
        monkey.collect();
        while let Some(action) = monkey.unanswered.pop() {
            monkey.answer(action);
            monkey.collect();
        }
        let status = monkey.core.status();
        assert_eq!(status.legs + status.slots_in_use + status.lent_segments, 0, "{status:?}");
        assert_eq!((monkey.segments, monkey.workers), Default::default());
        monkey.transfers
    }
}

#[test]
fn random_messages_cause_no_panic_and_leave_nothing_behind() {
    let mut transfers = [0; 2];
    for seed in 0..SEEDS {
        let run = std::panic::catch_unwind(|| Monkey::run(seed));
        let [writes, reads] = run.unwrap_or_else(|_| panic!("seed {seed} failed"));
        transfers = [transfers[0] + writes, transfers[1] + reads];
    }
    assert!(transfers.iter().all(|&count| count > 100), "too few writes or reads: {transfers:?}");
}
