//! Engines in one thread, one for each pool, joined by the least that an agent must do.
//!
//! Each engine's messages stay in order. Everything else, copies included, interleaves at random.

use std::collections::{BTreeMap, VecDeque};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fastrand::Rng;
use kvferry::{Blocks, Key, Plane, PoolOptions, Result, Transport};
use kvferry_core::engine::{
    Engine, Event, Job, Layout, Mark, NewOffer, NewPull, OfferId, PullId, Step,
};
use kvferry_core::wire::local::{PathPolicy, Slot, ToAgent, ToWorker, Welcome};
use kvferry_core::wire::ticket::{Place, Ticket, pool_address};
use kvferry_core::wire::{LegId, PoolId, SegmentId, codec};

use crate::reference::Storage;

pub const WAIT: Duration = Duration::from_secs(30);

/// Slots that one leg may have with its source at once.
const FILLS: usize = 3;

pub struct Relay {
    pub now: Instant,
    pub workers: Vec<Worker>,
    /// What the engines have reported, with the worker of each.
    pub events: VecDeque<(usize, Event)>,
    rng: Rng,
    capacity: usize,
    direct: bool,
    legs: Vec<Leg>,
    /// The leg and the bytes of each slot in use.
    slots: BTreeMap<Slot, (usize, Vec<u8>)>,
    last_slot: SegmentId,
}

pub struct Worker {
    pub engine: Engine,
    pub sent: u64,
    pub received: u64,
    layout: Arc<Layout>,
    shared: Vec<Storage>,
    inbox: VecDeque<ToWorker>,
    running: Vec<Job>,
}

/// The source knows a leg by its index here, and the sink by `id`.
#[derive(Default)]
struct Leg {
    source: usize,
    sink: usize,
    id: LegId,
    started: bool,
    closed: bool,
    ready: u64,
    sent: u64,
    fills: usize,
}

fn address(worker: usize) -> SocketAddr {
    ([127, 0, 0, 1], worker as u16 + 1).into()
}

pub fn new_offer(key: Key, blocks: impl Into<Blocks>, tokens: usize) -> NewOffer {
    let (blocks, fingerprint) = (blocks.into(), b"prompt".to_vec());
    NewOffer {
        key,
        blocks,
        tokens,
        fingerprint,
        lease: WAIT,
        max_lease: 2 * WAIT,
        ..NewOffer::default()
    }
}

pub fn new_pull(tickets: Vec<Ticket>, blocks: impl Into<Blocks>) -> NewPull {
    let (blocks, fingerprint) = (blocks.into(), b"prompt".to_vec());
    NewPull { tickets, blocks, fingerprint, timeout: WAIT, ..NewPull::default() }
}

impl Relay {
    /// Slots hold `capacity` bytes. With `direct`, pulls read in place wherever they can.
    pub fn new(seed: u64, capacity: usize, direct: bool) -> Self {
        Self {
            now: Instant::now(),
            workers: Vec::new(),
            events: VecDeque::new(),
            rng: Rng::with_seed(seed),
            capacity,
            direct,
            legs: Vec::new(),
            slots: BTreeMap::new(),
            last_slot: SegmentId::default(),
        }
    }

    /// Adds a worker with one pool in host memory, and returns its number.
    pub fn register(
        &mut self,
        planes: Vec<Vec<Plane>>,
        options: &PoolOptions,
        shared: Vec<Storage>,
    ) -> Result<usize> {
        assert!(shared.iter().all(|storage| matches!(storage, Storage::Host(_))));
        let (worker, layout) = (self.workers.len(), Arc::new(Layout::new(planes, options)?));
        let mut engine = Engine::new(self.rng.u64(..));
        let (address, path) = (address(worker), PathPolicy::Direct);
        engine.connected(Welcome { address, transport: Transport::Rdma, path });
        engine.add_pool(PoolId(worker as u64), layout.clone(), self.direct);
        let (inbox, running) = Default::default();
        self.workers.push(Worker { engine, sent: 0, received: 0, layout, shared, inbox, running });
        Ok(worker)
    }

    pub fn ticket(&self, worker: usize, key: Key) -> String {
        self.ticket_from(worker, key, 0)
    }

    pub fn ticket_from(&self, worker: usize, key: Key, first_token: usize) -> String {
        let place = Place::of(&self.workers[worker].layout);
        let address = pool_address(address(worker), PoolId(worker as u64), &place);
        kvferry::ticket_from(&address, &key, first_token)
    }

    pub fn tickets(&self, workers: &[usize], key: Key) -> Vec<Ticket> {
        Ticket::parse_all(workers.iter().map(|&worker| self.ticket(worker, key))).unwrap()
    }

    pub fn offer(&mut self, worker: usize, offer: NewOffer) -> Result<OfferId> {
        let Worker { engine, layout, .. } = &mut self.workers[worker];
        let layers = layout.shard().layers.len();
        let mark = offer.complete.then_some(Mark { tokens: offer.tokens, layers });
        let id = engine.offer(self.now, PoolId(worker as u64), offer)?;
        mark.inspect(|&mark| engine.mark_ready(id, mark));
        Ok(id)
    }

    pub fn advance(&mut self, worker: usize, id: OfferId, step: Step) -> Result<()> {
        let engine = &mut self.workers[worker].engine;
        let mark = engine.advance(self.now, id, step)?;
        mark.inspect(|&mark| engine.mark_ready(id, mark));
        Ok(())
    }

    pub fn pull(&mut self, worker: usize, pull: NewPull) -> Result<PullId> {
        let engine = &mut self.workers[worker].engine;
        let id = engine.pull(self.now, PoolId(worker as u64), pull)?;
        engine.start_pull(self.now, id);
        Ok(id)
    }

    /// Lets time pass, and then everything happen that can.
    pub fn settle_after(&mut self, time: Duration) {
        self.now += time;
        self.workers.iter_mut().for_each(|worker| worker.engine.handle_timeout(self.now));
        while self.step() {}
    }

    pub fn slots_in_use(&self) -> usize {
        self.slots.len()
    }

    /// Does one thing, and says whether there was anything to do.
    pub fn step(&mut self) -> bool {
        let (workers, first) = (self.workers.len(), self.rng.usize(..1 << 16));
        (first..first + 4 * workers).any(|turn| {
            let worker = turn / 4 % workers;
            match turn % 4 {
                0 => self.deliver(worker),
                1 => self.take_output(worker),
                2 => self.start_job(worker),
                _ => self.finish_job(worker),
            }
        })
    }

    fn deliver(&mut self, worker: usize) -> bool {
        let Worker { engine, inbox, .. } = &mut self.workers[worker];
        inbox.pop_front().map(|message| engine.handle(self.now, message)).is_some()
    }

    fn start_job(&mut self, worker: usize) -> bool {
        let Worker { engine, running, .. } = &mut self.workers[worker];
        let had_jobs = engine.has_jobs();
        running.extend(engine.poll_job(self.now));
        had_jobs
    }

    #[allow(unsafe_code)]
    fn finish_job(&mut self, worker: usize) -> bool {
        let Worker { engine, running, .. } = &mut self.workers[worker];
        let Some(index) = self.rng.choice(0..running.len()) else { return false };
        let job = running.swap_remove(index);
        let slot = &mut self.slots.get_mut(&job.slot).expect("the slot was granted").1;
        assert!(job.len <= self.capacity, "a job of {} bytes overruns its slot", job.len);
        // SAFETY: `register` takes only host memory, and the slot is longer than the job.
        let checksum = unsafe { job.copy_on_host(slot.as_mut_ptr() as usize) };
        assert!(slot[job.len..].iter().all(|&byte| byte == 0xEE), "a copy ran past its length");
        engine.finish_job(self.now, job, Ok(checksum));
        true
    }

    fn take_output(&mut self, worker: usize) -> bool {
        let engine = &mut self.workers[worker].engine;
        if let Some(event) = engine.poll_event() {
            self.events.push_back((worker, event));
            return true;
        }
        let Some(message) = engine.poll_message() else { return false };
        self.route(worker, codec::decode(&codec::encode(&message)).unwrap());
        true
    }

    fn route(&mut self, from: usize, message: ToAgent) {
        let own = |id| self.legs.iter().position(|leg| (leg.sink, leg.id) == (from, id)).unwrap();
        match message {
            ToAgent::Open { leg: id, open, .. } => {
                let (source, started) = (open.source.0 as usize, open.eager);
                self.legs.push(Leg { source, sink: from, id, started, ..Leg::default() });
                self.tell_source(self.legs.len() - 1, |leg| ToWorker::Open { leg, open });
            }
            ToAgent::Start { leg } => {
                let leg = own(leg);
                self.legs[leg].started = true;
                self.grant(leg);
            }
            ToAgent::Ask { leg, question } => {
                self.tell_source(own(leg), |leg| ToWorker::Ask { leg, question });
            }
            ToAgent::Read { leg, runs } => {
                let leg = own(leg);
                let source = self.legs[leg].source;
                for run in runs {
                    let region = &self.workers[source].shared[run.from.0 as usize];
                    let bytes = region.read(run.from.1 as usize, run.len as usize);
                    self.workers[from].shared[run.to.0 as usize].write(run.to.1 as usize, &bytes);
                    self.count(leg, run.len);
                }
                self.tell_sink(leg, |leg| ToWorker::Drained { leg, outcome: Ok(()) });
            }
            ToAgent::Close { leg } => {
                let leg = own(leg);
                self.legs[leg].closed = true;
                self.tell_source(leg, |leg| ToWorker::Close { leg });
            }
            ToAgent::Notify { pool, notice, .. } => {
                self.workers[pool.0 as usize].inbox.push_back(ToWorker::Notify { pool, notice });
            }
            ToAgent::Reply { leg, reply } => {
                self.tell_sink(leg.0 as usize, |leg| ToWorker::Reply { leg, reply });
            }
            ToAgent::Refuse { leg, error } => {
                self.legs[leg.0 as usize].closed = true;
                self.tell_sink(leg.0 as usize, |leg| ToWorker::Failed { leg, error });
            }
            ToAgent::Ready { leg, bytes } => {
                self.legs[leg.0 as usize].ready = bytes;
                self.grant(leg.0 as usize);
            }
            ToAgent::Filled { slot, chunk } => {
                let leg = self.slots[&slot].0;
                self.legs[leg].fills -= 1;
                let Some(chunk) = chunk else { return self.take_back(slot) };
                self.count(leg, chunk.payload as u64);
                assert!(self.legs[leg].sent <= self.legs[leg].ready, "more came than was ready");
                self.tell_sink(leg, |leg| ToWorker::Arrived { leg, slot, chunk });
                self.grant(leg);
            }
            ToAgent::Emptied { slot } => self.take_back(slot),
            ToAgent::Holding(_) | ToAgent::PullEnded(_) | ToAgent::OfferEnded(_) => {}
            other => panic!("an engine does not send {other:?}"),
        }
    }

    fn tell_source(&mut self, leg: usize, message: impl FnOnce(LegId) -> ToWorker) {
        self.workers[self.legs[leg].source].inbox.push_back(message(LegId(leg as u64)));
    }

    fn tell_sink(&mut self, leg: usize, message: impl FnOnce(LegId) -> ToWorker) {
        self.workers[self.legs[leg].sink].inbox.push_back(message(self.legs[leg].id));
    }

    fn count(&mut self, leg: usize, bytes: u64) {
        let leg = &mut self.legs[leg];
        leg.sent += bytes;
        self.workers[leg.source].sent += bytes;
        self.workers[leg.sink].received += bytes;
    }

    fn take_back(&mut self, slot: Slot) {
        let (leg, _) = self.slots.remove(&slot).expect("a slot comes back once");
        self.grant(leg);
    }

    /// Gives the source slots for what it has said is ready.
    fn grant(&mut self, index: usize) {
        let (leg, capacity) = (&self.legs[index], self.capacity);
        let wanted = (leg.ready.saturating_sub(leg.sent) as usize).div_ceil(capacity).min(FILLS);
        for _ in leg.fills..if leg.started && !leg.closed { wanted } else { 0 } {
            let slot = Slot { segment: self.last_slot.fresh(), index: 0 };
            assert!(slot.segment.0 < 1 << 22, "a source never sends what it says is ready");
            self.slots.insert(slot, (index, vec![0xEE; capacity + 64]));
            self.legs[index].fills += 1;
            self.tell_source(index, |leg| ToWorker::Fill { leg, slot, capacity });
        }
    }
}
