//! A [`Core`] whose allocations and dials succeed at once, and whose other actions are kept to be read.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use kvferry::{Error, ErrorKind, Transport};
use kvferry_agent::policy::DialPolicy;
use kvferry_agent::protocol::negotiation::Agreement;
use kvferry_agent::protocol::peer::{
    Introduction, Lane, Process, Remote, Secret, Terms, ToSink, ToSource,
};
use kvferry_agent::protocol::{
    Action, Core, DeviceRings, LinkId, Measure, Order, Purpose, RingId, Segment, WorkerId, limits,
};
use kvferry_core::limits::{
    DEVICE_SEND_SLOTS, HOST_SEND_SLOTS, SEGMENT_SLOTS, SMALLEST_SLOT_BYTES,
};
use kvferry_core::wire::leg::Payload;
use kvferry_core::wire::local::{
    Chunk, Gpu, Memory, Open, PathPolicy, Slot, ToAgent, ToWorker, Welcome,
};
use kvferry_core::wire::{LegId, PoolId, RequestId, SegmentId};

pub const SLOT: usize = SMALLEST_SLOT_BYTES;
pub const REGION: u64 = 1 << 20;

/// Takes the actions that match a pattern, and makes a value of each.
macro_rules! take {
    ($rig:expr, $pattern:pat $(if $guard:expr)? => $value:expr) => {{
        let mut found = Vec::new();
        $rig.actions.retain(|action| match action {
            $pattern $(if $guard)? => {
                found.push($value);
                false
            }
            _ => true,
        });
        found
    }};
}
pub(crate) use take;

pub struct Rig {
    pub core: Core,
    pub now: Instant,
    pub actions: Vec<Action>,
    pub answers_dials: bool,
    /// Where the next peers run, or `None` for the first release. Each adds its port to the incarnation.
    pub peers: Option<Process>,
    /// The transports of the next peers, or `None` for the same as the agent has.
    pub peer_transports: Option<Vec<Transport>>,
    /// The protocol version of the next workers.
    pub worker_version: u16,
    /// Everything that has been counted for the metrics.
    pub measures: Vec<Measure>,
    /// Orders that start with such an item are kept among the actions, for the test to answer.
    pub holds_orders: fn(&Purpose) -> bool,
    /// Every item that has been ordered.
    pub ordered: Vec<Purpose>,
    workers: Vec<WorkerId>,
    last_id: u64,
}

/// A worker with one pool.
#[derive(Clone, Copy)]
pub struct Worker {
    pub id: WorkerId,
    pub pool: PoolId,
}

/// A worker's leg, as the agent has passed it to a peer.
#[derive(Clone, Copy)]
pub struct Pull {
    pub link: LinkId,
    pub theirs: LegId,
    pub ours: LegId,
}

pub fn address(port: usize) -> SocketAddr {
    SocketAddr::from(([127, 0, 0, 1], port as u16))
}

pub fn payload(len: usize) -> Payload {
    Payload(vec![0; len])
}

pub fn chunk(len: usize) -> Chunk {
    Chunk { len, payload: len, contents: payload(0) }
}

pub fn open(source: PoolId) -> Open {
    Open { source, id: RequestId(0), priority: 0, eager: true, direct: false, request: payload(0) }
}

pub fn gpu(index: usize) -> Option<Gpu> {
    Some(Gpu { uuid: [index as u8; 16], pci_bus_id: String::new() })
}

pub fn remote(id: u64, len: u64) -> Remote {
    Remote { id: SegmentId(id), len, nixl: None }
}

/// A peer's loan of segment `id`, for its ring of the same number.
pub fn loan(source: PoolId, id: u64, slots: u32) -> ToSource {
    let (lane, segment) =
        (Lane { source, ring: RingId(id) }, remote(id, u64::from(slots) * SLOT as u64));
    ToSource::Lend { lane, segment, slots, slot_len: SLOT, free: (1 << slots) - 1 }
}

pub fn make(order: &Order) -> Vec<Segment> {
    let make = |(id, purpose): &(SegmentId, Purpose)| {
        let (slots, slot_len) = match purpose {
            Purpose::Send => (HOST_SEND_SLOTS, SLOT),
            Purpose::DeviceSend => (DEVICE_SEND_SLOTS, SLOT),
            Purpose::Receive | Purpose::DeviceReceive => (SEGMENT_SLOTS, SLOT),
            Purpose::Import(_, len) => (1, *len as usize),
        };
        let remote = remote(id.0, (slots * slot_len) as u64);
        let memory = match purpose {
            Purpose::DeviceSend | Purpose::DeviceReceive => Memory::Device([id.0 as u8; 64]),
            _ => Memory::Host,
        };
        Segment { remote, slots: slots as u32, slot_len, memory, backing: String::new() }
    };
    order.segments.iter().map(make).collect()
}

/// The agent's own machine and PID namespace.
pub const HERE: Process = Process { incarnation: 0, machine: Some(1), namespace: Some(1), pid: 1 };
pub const OTHER_NAMESPACE: Process = Process { namespace: Some(2), ..HERE };
pub const OTHER_MACHINE: Process = Process { machine: Some(2), ..HERE };

/// A source's name for a link that the agent has dialled.
pub fn their_name(link: LinkId) -> LinkId {
    LinkId(1000 + link.0)
}

/// What every source makes its links' secret.
pub const SECRET: Secret = Secret([7; 16]);

/// What a peer says of itself on a link that the agent has dialled.
pub fn introduction(process: Process, link: LinkId) -> Introduction {
    Introduction { process, link: their_name(link), secret: SECRET }
}

/// The agent at `address(1)`.
pub fn core(now: Instant, transport: Transport, device_rings: DeviceRings) -> Core {
    let welcome = Welcome { address: address(1), transport, path: PathPolicy::Auto };
    Core::new(now, welcome, DialPolicy::default()).with_gpus(device_rings, HERE)
}

#[track_caller]
pub fn assert_error(errors: &[Error], kind: ErrorKind, words: &str) {
    let fits = |error: &Error| error.kind() == kind && error.to_string().contains(words);
    assert!(
        matches!(errors, [error] if fits(error)),
        "wanted one {kind:?} with {words:?}: {errors:?}"
    );
}

impl Rig {
    pub fn new() -> Self {
        Self::with(Transport::Rdma, DeviceRings::WherePossible, Some(OTHER_MACHINE))
    }

    pub fn with(transport: Transport, device_rings: DeviceRings, peers: Option<Process>) -> Self {
        let now = Instant::now();
        Self {
            core: core(now, transport, device_rings),
            now,
            actions: Vec::new(),
            answers_dials: true,
            peers,
            peer_transports: None,
            worker_version: 2,
            measures: Vec::new(),
            holds_orders: |_| false,
            ordered: Vec::new(),
            workers: Vec::new(),
            last_id: 0,
        }
    }

    /// An agent with these transports, whose channels have two connections.
    pub fn over(transports: &[Transport]) -> Self {
        let mut rig = Self::new();
        rig.core = rig.core.with_transports(transports.into(), 2);
        rig
    }

    /// What the agent agrees with a peer that it has `dialled`, or else with a caller.
    pub fn agreement(&self, dialled: Option<LinkId>) -> Agreement {
        let ours = Terms::new(address(1), self.core.proposal(dialled));
        let theirs = self.peer_transports.as_deref().unwrap_or(self.core.proposal(None));
        let mut theirs = Terms::new(address(2), theirs);
        theirs.capabilities.retain(|_| self.peers.is_some());
        let [sink, source] = if dialled.is_some() { [ours, theirs] } else { [theirs, ours] };
        Agreement::between(&sink, &source).unwrap()
    }

    /// A caller on `port`. `None` if the agent has too many.
    pub fn accept(&mut self, port: usize) -> Option<LinkId> {
        self.core.link_accepted(address(port), self.agreement(None))
    }

    pub fn answer_dial(&mut self, link: LinkId, peer: SocketAddr) {
        if let Some(mut process) = self.peers.clone() {
            process.incarnation += u64::from(peer.port());
            process.pid = peer.port().into();
            self.core.introduced(link, introduction(process, link));
        }
        self.core.link_up(self.now, link, self.agreement(Some(link)));
    }

    pub fn settle(&mut self) {
        while let Some(action) = self.core.poll_action() {
            match action {
                Action::Allocate(order) => {
                    self.ordered.extend(order.segments.iter().map(|(_, what)| what.clone()));
                    match (self.holds_orders)(&order.segments[0].1) {
                        true => self.actions.push(Action::Allocate(order)),
                        false => self.core.allocated(self.now, order.id, Ok(make(&order))),
                    }
                }
                Action::Dial(link, peer) if self.answers_dials => self.answer_dial(link, peer),
                Action::Measured(measure) => self.measures.push(measure),
                Action::ToWorker(_, ToWorker::Heartbeat) => {}
                action => self.actions.push(action),
            }
        }
    }

    /// Lets time pass, in which every worker sends heartbeats.
    pub fn wait(&mut self, time: Duration) {
        let until = self.now + time;
        while self.now < until {
            self.now = until.min(self.now + limits::TICK);
            self.workers
                .iter()
                .for_each(|id| self.core.handle_worker(self.now, *id, ToAgent::Heartbeat));
            self.core.handle_timeout(self.now);
            self.settle();
        }
    }

    pub fn fresh(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    pub fn worker(&mut self) -> Worker {
        self.worker_on(None)
    }

    /// Its pool can take the direct path.
    pub fn worker_on(&mut self, gpu: Option<Gpu>) -> Worker {
        let worker = self.unregistered_worker();
        self.register(worker, worker.pool, gpu).unwrap();
        worker
    }

    pub fn unregistered_worker(&mut self) -> Worker {
        let id = self.core.worker_connected(self.now, None, self.worker_version).unwrap();
        let worker = Worker { id, pool: PoolId(self.fresh()) };
        self.workers.push(id);
        self.says(worker, ToAgent::Share { memory: Memory::Host, len: REGION });
        worker
    }

    pub fn register(
        &mut self,
        worker: Worker,
        pool: PoolId,
        gpu: Option<Gpu>,
    ) -> Result<(), Error> {
        self.says(worker, ToAgent::Register { pool, gpu, host_ring: None });
        let answers = take!(self, Action::ToWorker(_, ToWorker::Registered { outcome, .. }) => outcome.clone());
        answers.into_iter().next().unwrap().map(drop)
    }

    /// A peer that has dialled.
    pub fn sink(&mut self) -> LinkId {
        let link = self.accept(2).unwrap();
        if self.peers.is_some() {
            self.core.introduce(link, SECRET);
        }
        link
    }

    pub fn says(&mut self, worker: Worker, message: ToAgent) {
        self.core.handle_worker(self.now, worker.id, message);
        self.settle();
    }

    pub fn sink_says(&mut self, link: LinkId, message: ToSource) {
        self.core.handle_as_source(self.now, link, message);
        self.settle();
    }

    pub fn source_says(&mut self, link: LinkId, message: ToSink) {
        self.core.handle_as_sink(self.now, link, message);
        self.settle();
    }

    pub fn lose(&mut self, link: LinkId) {
        self.core.link_down(self.now, link, &ErrorKind::PeerUnavailable.because("lost"), false);
        self.settle();
    }

    /// The worker asks for a leg to the agent on `port`.
    pub fn ask_for(&mut self, worker: Worker, port: usize, open: Open) -> LegId {
        let leg = LegId(self.fresh());
        self.says(worker, ToAgent::Open { leg, pool: worker.pool, agent: address(port), open });
        leg
    }

    pub fn pull(&mut self, worker: Worker, port: usize, open: Open) -> Pull {
        let ours = self.ask_for(worker, port, open);
        let sent = take!(self, Action::ToSource(link, ToSource::Open { leg, .. }) => (*link, *leg));
        let &(link, theirs) = sent.last().expect("the leg is passed on");
        Pull { link, theirs, ours }
    }

    /// A pull that may read one region directly.
    pub fn direct_pull(&mut self, worker: Worker, port: usize, source: PoolId) -> Pull {
        let pull = self.pull(worker, port, Open { direct: true, eager: false, ..open(source) });
        self.source_says(
            pull.link,
            ToSink::Regions { leg: pull.theirs, regions: vec![remote(1, REGION)] },
        );
        self.source_says(pull.link, ToSink::Reply { leg: pull.theirs, reply: payload(0) });
        pull
    }

    /// The first slot of each segment that was lent to the link since the last call.
    pub fn lent(&mut self, to: LinkId) -> Vec<Slot> {
        take!(self, Action::ToSource(link, ToSource::Lend { segment, .. } | ToSource::LendAs { segment, .. })
            if *link == to
            => Slot { segment: segment.id, index: 0 })
    }

    /// A peer opens a leg to the worker's pool for its ring, and the worker has `slots` of bytes ready.
    pub fn serve(
        &mut self,
        link: LinkId,
        worker: Worker,
        ring: u64,
        priority: i8,
        slots: usize,
    ) -> LegId {
        let (leg, open) = (LegId(self.fresh()), Open { priority, ..open(worker.pool) });
        self.sink_says(link, ToSource::Open { leg, ring: RingId(ring), open });
        let opened = take!(self, Action::ToWorker(_, ToWorker::Open { leg, .. }) => *leg);
        let leg = *opened.last().expect("the leg is passed on");
        self.says(worker, ToAgent::Ready { leg, bytes: (slots * SLOT) as u64 });
        leg
    }

    pub fn fills(&mut self, worker: Worker) -> Vec<(LegId, Slot)> {
        take!(self, Action::ToWorker(id, ToWorker::Fill { leg, slot, .. }) if *id == worker.id => (*leg, *slot))
    }

    /// The worker fills the slot and its write succeeds. Returns the slot at the sink.
    pub fn send(&mut self, worker: Worker, slot: Slot) -> Slot {
        self.says(worker, ToAgent::Filled { slot, chunk: Some(chunk(SLOT)) });
        let link = take!(self, Action::Write(write) if write.from == slot => write.link)[0];
        self.core.written(self.now, link, slot, Ok(()));
        self.settle();
        take!(self, Action::ToSink(to, ToSink::Filled { slot, .. }) if *to == link => *slot)[0]
    }

    pub fn closes(&mut self) -> Vec<Error> {
        take!(self, Action::Close(_, error) => error.clone())
    }

    pub fn goodbyes(&mut self) -> Vec<Error> {
        take!(self, Action::ToWorker(_, ToWorker::Goodbye(error)) => error.clone())
    }

    pub fn failures(&mut self) -> Vec<Error> {
        take!(self, Action::ToWorker(_, ToWorker::Failed { error, .. }) => error.clone())
    }

    pub fn refusals(&mut self) -> Vec<Error> {
        take!(self, Action::ToSink(_, ToSink::Refuse { error, .. }) => error.clone())
    }
}

/// An honest worker with a slot in flight in each direction, which nobody's nonsense may disturb.
pub struct Bystander {
    pub worker: Worker,
    pub pull: Pull,
    /// The receive slot that its source may write.
    pub granted: Slot,
    pub sink: LinkId,
    pub served: LegId,
    /// The send slot that it is filling.
    pub filling: Slot,
}

impl Bystander {
    pub fn new(rig: &mut Rig) -> Self {
        let (worker, sink) = (rig.worker(), rig.sink());
        let pull = rig.pull(worker, 9, open(PoolId(0)));
        rig.sink_says(sink, loan(worker.pool, 1, 4));
        let served = rig.serve(sink, worker, 1, 0, 1);
        Self {
            worker,
            pull,
            granted: rig.lent(pull.link)[0],
            sink,
            served,
            filling: rig.fills(worker)[0].1,
        }
    }

    #[track_caller]
    pub fn assert_unharmed(self, rig: &mut Rig) {
        let Self { worker, pull, granted, .. } = self;
        let told = take!(rig, Action::ToWorker(id, message @ (ToWorker::Arrived { .. } | ToWorker::Reply { .. }
            | ToWorker::Failed { .. } | ToWorker::Goodbye(_))) if *id == worker.id => message.clone());
        assert_eq!(told, []);
        assert_eq!(rig.send(worker, self.filling), Slot { segment: SegmentId(1), index: 0 });
        rig.source_says(
            pull.link,
            ToSink::Filled { leg: pull.theirs, slot: granted, chunk: chunk(1) },
        );
        let arrived = take!(rig, Action::ToWorker(id, ToWorker::Arrived { leg, .. }) if *id == worker.id => *leg);
        assert_eq!(arrived, [pull.ours]);
        assert_eq!((rig.closes(), rig.goodbyes()), (vec![], vec![]));
    }
}
