//! An offering engine and a pulling one, with an honest agent's messages queued between them.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::time::{Duration, Instant};

use kvferry::{Blocks, ErrorKind, Key, PullStats, Region, Result, Transport};
use kvferry_core::engine::{Engine, Event, Job, Layout, NewOffer, NewPull, OfferId, PullId, Step};
use kvferry_core::limits;
use kvferry_core::wire::local::{Holding, PathPolicy, Slot, ToAgent, ToWorker, Welcome};
use kvferry_core::wire::ticket::Ticket;
use kvferry_core::wire::{LegId, PoolId, SegmentId, codec};

pub const SOURCE: usize = 0;
pub const SINK: usize = 1;
pub const POOL: PoolId = PoolId(1);
const WAIT: Duration = Duration::from_secs(30);

/// Memory from the heap, where the sanitizer sees an overrun.
pub struct Memory(Arc<Vec<AtomicU8>>);

impl Memory {
    pub fn new(len: usize, byte: impl Fn(usize) -> u8) -> Self {
        Self(Arc::new((0..len).map(|at| byte(at).into()).collect()))
    }

    pub fn region(&self) -> Region {
        let (ptr, len) = (self.0.as_ptr().cast_mut().cast(), self.0.len());
        // SAFETY: the region owns the vector, whose bytes are atomics and so may be written.
        unsafe { Region::from_raw_parts(ptr, len, None, self.0.clone()) }
    }

    pub fn bytes(&self) -> Vec<u8> {
        self.0.iter().map(|byte| byte.load(Relaxed)).collect()
    }
}

pub struct Pair {
    pub now: Instant,
    pub engines: [Engine; 2],
    /// Messages on their way, each with the side that it goes to.
    pub queue: VecDeque<(usize, ToWorker)>,
    pub pulled: Vec<Result<PullStats>>,
    /// The bytes of the pulling pool that the direct path was told to write.
    pub read_into: Vec<std::ops::Range<u64>>,
    /// What the offer's last step brings.
    pub attachment: Vec<u8>,
    ticket: Ticket,
    jobs: VecDeque<(usize, Job)>,
    slot: Vec<u8>,
}

impl Pair {
    pub fn new(layouts: [Layout; 2], direct: bool, capacity: usize) -> Self {
        let address = |side: usize| std::net::SocketAddr::from(([127, 0, 0, 1], side as u16 + 1));
        let source = codec::encode(&(address(SOURCE), POOL, layouts[SOURCE].shard()));
        let ticket = Ticket {
            address: codec::decode(&source).unwrap(),
            key: Key::new("request"),
            first_token: 0,
        };
        let mut engines = [Engine::new(0), Engine::new(1)];
        for (side, layout) in layouts.into_iter().enumerate() {
            let (address, path) = (address(side), PathPolicy::Direct);
            engines[side].connected(Welcome { address, transport: Transport::Rdma, path });
            engines[side].add_pool(POOL, Arc::new(layout), direct);
        }
        let (queue, pulled, read_into, jobs) = Default::default();
        let (now, slot) = (Instant::now(), vec![1; capacity]);
        Self { now, engines, queue, pulled, read_into, attachment: Vec::new(), ticket, jobs, slot }
    }

    pub fn offer(&mut self, blocks: Blocks, tokens: usize, complete: bool) -> Result<OfferId> {
        let (key, fingerprint, lease, max_lease) = (self.ticket.key, vec![7], WAIT, 2 * WAIT);
        let offer = NewOffer {
            key,
            blocks,
            tokens,
            fingerprint,
            lease,
            max_lease,
            complete,
            ..NewOffer::default()
        };
        self.engines[SOURCE].offer(self.now, POOL, offer)
    }

    pub fn advance(&mut self, id: OfferId, tokens: Option<usize>, layers: Option<usize>) {
        let attachment = if (tokens, layers) == (None, None) {
            std::mem::take(&mut self.attachment)
        } else {
            Vec::new()
        };
        let step = Step { tokens, layers, attachment, tail: None };
        if let Ok(Some(mark)) = self.engines[SOURCE].advance(self.now, id, step) {
            self.engines[SOURCE].mark_ready(id, mark);
        }
    }

    pub fn new_pull(&self, blocks: Blocks) -> NewPull {
        let (tickets, fingerprint, timeout) = (vec![self.ticket.clone()], vec![7], WAIT);
        NewPull { tickets, blocks, fingerprint, timeout, ..NewPull::default() }
    }

    pub fn pull(&mut self, pull: NewPull) -> Result<PullId> {
        let id = self.engines[SINK].pull(self.now, POOL, pull)?;
        self.engines[SINK].start_pull(self.now, id);
        Ok(id)
    }

    /// Gives an engine a message, and starts the copy that it may ask for.
    pub fn deliver(&mut self, side: usize, message: ToWorker) {
        self.engines[side].handle(self.now, message);
        self.jobs.extend(self.engines[side].poll_job(self.now).map(|job| (side, job)));
    }

    pub fn finish_job(&mut self) -> bool {
        let Some((side, job)) = self.jobs.pop_front() else { return false };
        let fits = job.len <= self.slot.len();
        // SAFETY: the pools are in host memory, and the slot holds the job.
        let copy = || unsafe { job.copy_on_host(self.slot.as_mut_ptr() as usize) };
        let checksum = fits.then(copy).ok_or(ErrorKind::Protocol.because("a job past its slot"));
        self.engines[side].finish_job(self.now, job, checksum);
        true
    }

    /// Queues what an agent would make of the engines' messages. It has one slot, and one leg.
    pub fn collect(&mut self) {
        for side in [SOURCE, SINK] {
            while let Some(message) = self.engines[side].poll_message() {
                assert!(codec::encode(&message).len() <= limits::FRAME_BYTES);
                self.route(message);
            }
            while let Some(event) = self.engines[side].poll_event() {
                if let Event::PullEnded(_, outcome) = event {
                    self.pulled.push(outcome);
                }
            }
        }
    }

    fn route(&mut self, message: ToAgent) {
        let (leg, slot) = (LegId(1), Slot { segment: SegmentId(1), index: 0 });
        let fill = ToWorker::Fill { leg, slot, capacity: self.slot.len() };
        self.queue.push_back(match message {
            ToAgent::Open { leg, open, .. } => (SOURCE, ToWorker::Open { leg, open }),
            ToAgent::Ask { leg, question } => (SOURCE, ToWorker::Ask { leg, question }),
            ToAgent::Close { leg } => (SOURCE, ToWorker::Close { leg }),
            ToAgent::Notify { pool, notice, .. } => (SOURCE, ToWorker::Notify { pool, notice }),
            ToAgent::Ready { .. } if self.queue.iter().any(is_direct) => return,
            ToAgent::Start { .. } | ToAgent::Ready { .. } | ToAgent::Emptied { .. } => {
                (SOURCE, fill)
            }
            ToAgent::Reply { leg, reply } => (SINK, ToWorker::Reply { leg, reply }),
            ToAgent::Refuse { leg, error } => (SINK, ToWorker::Failed { leg, error }),
            ToAgent::Filled { chunk: Some(chunk), .. } => {
                (SINK, ToWorker::Arrived { leg, slot, chunk })
            }
            ToAgent::Read { leg, runs } => {
                self.read_into.extend(runs.iter().map(|run| run.to.1..run.to.1 + run.len));
                (SINK, ToWorker::Drained { leg, outcome: Ok(()) })
            }
            _ => return,
        });
    }

    /// Lets the conversation run to its end, honestly.
    pub fn settle(&mut self) {
        loop {
            while self.finish_job() {}
            self.collect();
            let Some((side, message)) = self.queue.pop_front() else { return };
            self.deliver(side, message);
        }
    }

    /// Checks that everything ends by its deadline. Only the agent's exit ends a read that it never
    /// answered.
    pub fn assert_all_ends(&mut self) {
        self.settle();
        self.now += 2 * WAIT;
        for engine in &mut self.engines {
            engine.handle_timeout(self.now);
            if engine.awaits_reads() {
                engine.disconnected(self.now);
            }
            assert_eq!((engine.holding(), engine.poll_timeout()), (Holding::default(), None));
        }
    }
}

/// Whether this accepts a leg for the direct path, which is not sent eagerly.
fn is_direct((_, message): &(usize, ToWorker)) -> bool {
    use kvferry_core::wire::leg::{Acceptance, Reply::Accepted};
    let ToWorker::Reply { reply, .. } = message else { return false };
    matches!(reply.read(), Ok(Accepted(Acceptance { direct: Some(_), .. })))
}
