//! Joins the protocol to the world: every event goes in here, and its actions are carried out at once.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap, HashSet};
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Instant, UNIX_EPOCH};

use kvferry::{Error, ErrorKind, Result};
use kvferry_core::wire::SegmentId;
use kvferry_core::wire::channel::Connection;
use kvferry_core::wire::local::{Memory, Slot, ToWorker};
use serde::Serialize;
use tokio::task::spawn_local;

use super::neighbour;
use super::worker_socket::WorkerSocket;
use crate::control::{self, Control, Host, LinkHandle};
use crate::endings::Endings;
use crate::metrics::{SharedTally, Snapshot};
use crate::planes::one_sided::connections;
use crate::planes::{Buffer, Done, Front, Job, Planes, Socket};
use crate::probe::Prober;
use crate::protocol::negotiation::{Agreement, StepDown};
use crate::protocol::peer::{Claim, Verdict};
use crate::protocol::{
    Action, Connect, Core, Handover, LinkId, Order, Purpose, Status, WorkerId, limits,
};

/// The running agent, shared by the tasks of its front thread.
#[derive(Clone)]
pub struct Hub(Rc<RefCell<State>>);

struct State {
    core: Core,
    planes: Planes,
    /// A transport that could not be started.
    stepped_down: Option<StepDown>,
    control: Rc<Control>,
    prober: Prober,
    tally: SharedTally,
    endings: Endings,
    workers: HashMap<WorkerId, Rc<WorkerSocket>>,
    links: HashMap<LinkId, Rc<LinkHandle>>,
    /// The incarnations of the agents whose exit a task waits for.
    watched: HashSet<u64>,
}

impl Hub {
    /// Also starts the planes.
    pub(super) fn new(
        core: Core,
        planes: Planes,
        control: Rc<Control>,
        prober: Prober,
        endings: Endings,
        stepped_down: Option<StepDown>,
    ) -> Self {
        let hub = Self(Rc::new(RefCell::new(State {
            core,
            planes,
            stepped_down,
            control,
            prober,
            tally: SharedTally::default(),
            endings,
            workers: HashMap::new(),
            links: HashMap::new(),
            watched: HashSet::new(),
        })));
        hub.change(|State { core, planes, tally, .. }| {
            planes.one_sided.drive(core.cards(), tally);
            planes.serve(&hub.front());
        });
        hub
    }

    fn front(&self) -> Rc<dyn Front> {
        Rc::new(self.clone())
    }

    fn change<R>(&self, change: impl FnOnce(&mut State) -> R) -> R {
        let state = &mut *self.0.borrow_mut();
        let result = change(state);
        // All of a worker's messages go in one write, and so cost it one wake-up.
        let mut addressed = BTreeSet::new();
        loop {
            while let Some(action) = state.core.poll_action() {
                if let Action::ToWorker(worker, _) = action {
                    addressed.insert(worker);
                }
                state.perform(action, self);
            }
            let Some(worker) = addressed.pop_first() else { return result };
            state.flush(worker);
        }
    }

    pub fn status(&self) -> Status {
        let state = self.0.borrow();
        let expires = state.control.not_after().duration_since(UNIX_EPOCH).unwrap_or_default();
        let status = state.core.status();
        Status {
            certificate_expires: expires.as_secs(),
            stranded_bytes: status.stranded_bytes + state.planes.one_sided.stranded_bytes(),
            stepped_down: state.stepped_down.clone(),
            ..status
        }
    }

    /// What the metrics show now. Measures are counted from the first call on.
    pub(super) fn snapshot(&self) -> Snapshot {
        Snapshot { status: self.status(), tally: self.0.borrow().tally.read(Instant::now()) }
    }

    pub(super) fn endings(&self, change: impl FnOnce(&mut Endings)) {
        change(&mut self.0.borrow_mut().endings);
    }

    pub(super) fn attach(&self, connection: &Rc<WorkerSocket>, version: u16) -> Result<WorkerId> {
        self.change(|state| {
            let id = state.core.worker_connected(Instant::now(), connection.pid(), version)?;
            state.workers.insert(id, connection.clone());
            Ok(id)
        })
    }

    pub(super) fn has_worker(&self, worker: WorkerId) -> bool {
        self.0.borrow().workers.contains_key(&worker)
    }

    pub(super) fn flush(&self, worker: WorkerId) {
        self.change(|state| state.flush(worker));
    }

    pub(super) fn finished(&self, batch: impl Iterator<Item = Done>) {
        self.change(|state| batch.for_each(|done| state.finished(done)));
    }
}

impl Host for Hub {
    fn with<R>(&self, events: impl FnOnce(&mut Core) -> R) -> R {
        self.change(|state| events(&mut state.core))
    }

    fn link_accepted(
        &self,
        peer: SocketAddr,
        agreement: Agreement,
        link: &Rc<LinkHandle>,
    ) -> Option<LinkId> {
        self.change(|state| {
            let id = state.core.link_accepted(peer, agreement)?;
            state.links.insert(id, link.clone());
            state.planes.link_up(id, link, &self.front());
            Some(id)
        })
    }

    fn link_up(&self, id: LinkId, agreement: Agreement) {
        self.change(|State { core, planes, links, .. }| {
            links.get(&id).inspect(|link| planes.link_up(id, link, &self.front()));
            core.link_up(Instant::now(), id, agreement);
        });
    }

    fn has_link(&self, link: LinkId) -> bool {
        self.0.borrow().links.contains_key(&link)
    }

    fn link_down(&self, link: LinkId, error: &Error, refused: bool) {
        self.change(|state| state.link_down(link, error, refused));
    }
}

impl Front for Hub {
    fn report(&self, done: Done) {
        self.change(|state| state.finished(done));
    }

    fn granted(&self, link: LinkId, slot: Slot, len: usize) -> Result<Arc<Buffer>> {
        let state = self.0.borrow();
        state.core.check_write(link, slot, len)?;
        Ok(state.buffer(slot.segment))
    }

    fn judge(&self, claim: &Claim) -> Verdict {
        self.0.borrow().core.judge(claim)
    }
}

impl State {
    fn perform(&mut self, action: Action, hub: &Hub) {
        match action {
            Action::ToWorker(worker, message) => self.tell_worker(worker, &message),
            Action::HangUp(worker) => {
                self.planes.one_sided.close_queues(worker);
                self.workers.remove(&worker).iter().for_each(|it| it.hang_up());
            }
            Action::OpenQueues(worker) => self.open_queues(worker),
            Action::Wake(card) => self.planes.one_sided.wake(card),
            Action::Try(trial) => self.planes.one_sided.try_out(trial),
            Action::Inspect(link, peer) => {
                if connections::is_moving(peer.ip()) {
                    self.core.moving(Instant::now(), link);
                }
            }
            Action::Sever(peer) => connections::sever(peer.ip()),
            Action::CloseRail(rail) => self.planes.link_down(rail),
            Action::Dial(id, peer) => {
                let link = self.links.entry(id).or_default().clone();
                spawn_local(control::dial(self.control.clone(), hub.clone(), id, link, peer));
            }
            Action::ToSource(link, message) => self.tell_peer(link, &message),
            Action::ToSink(link, message) => self.tell_peer(link, &message),
            Action::Close(link, error) => self.close(link, &error),
            Action::Allocate(order) => self.allocate(order),
            Action::Free { segment, .. } => self.planes.one_sided.free(segment),
            Action::Rekey(segment) => self.planes.one_sided.rekey(segment),
            Action::Watch { incarnation, pid } => self.watch(incarnation, pid, hub.clone()),
            Action::Reach(reach) => self.planes.one_sided.reach(reach),
            Action::Leave(link, segment) => self.planes.one_sided.leave(link, segment),
            Action::Write(write) => {
                self.start(Job::Write { from: self.buffer(write.from.segment), write }, hub);
            }
            Action::Store(link, slot, bytes) => {
                self.start(Job::Store { link, slot, into: self.buffer(slot.segment), bytes }, hub);
            }
            Action::Read(read) => self.start(Job::Read(read), hub),
            Action::Connect(connect) => self.start(Job::Connect(connect), hub),
            Action::Measured(measure) => self.tally.add(measure),
            Action::Ended(ending) => self.endings.tell(&ending),
            Action::Probe(link) => {
                let (hub, offered) = (hub.clone(), self.prober.offer());
                spawn_local(async move {
                    let answer = offered.await;
                    hub.with(|core| core.probe_offered(Instant::now(), link, answer));
                });
            }
        }
    }

    fn watch(&mut self, incarnation: u64, pid: u32, hub: Hub) {
        if !self.watched.insert(incarnation) {
            return;
        }
        spawn_local(async move {
            neighbour::exit_of(pid).await;
            hub.change(|state| {
                state.watched.remove(&incarnation);
                state.core.peer_exited(Instant::now(), incarnation);
            });
        });
    }

    fn buffer(&self, segment: SegmentId) -> Arc<Buffer> {
        self.planes.one_sided.buffer(segment)
    }

    fn start(&mut self, job: Job, hub: &Hub) {
        if let Some(done) = self.planes.start(job, &hub.front()) {
            self.finished(done);
        }
    }

    fn finished(&mut self, done: Done) {
        let (core, rings, now) = (&mut self.core, &mut self.planes.one_sided, Instant::now());
        match done {
            Done::Allocated(order, made) => {
                core.allocated(now, order, made.map(|made| rings.adopt(made)))
            }
            Done::NoDeviceRing(order, why) => core.no_device_ring(now, order, why),
            Done::Rekeyed(segment, outcome) => core.rekeyed(now, segment, outcome),
            Done::Reached(link, segment, outcome) => core.reached(link, segment, outcome),
            Done::Quiet(link) => {
                if rings.is_quiet(link) {
                    core.link_quiet(link);
                }
            }
            Done::GaveUp(link) => rings.give_up(link),
            Done::Written(link, slot, outcome) => core.written(now, link, slot, outcome),
            Done::Drained(read, bytes) => core.drained(now, read, bytes),
            Done::Broken(link, error) => self.close(link, &error),
            Done::Tried(link, pair, outcome) => core.tried(now, link, pair, outcome),
            Done::Stirred => core.stirred(now),
            Done::Connected(Connect { link, claim, .. }, outcome, mut sockets)
                if claim.rail.is_some() =>
            {
                if let Some((rail, socket)) =
                    core.rail_connected(now, link, &claim, outcome).zip(sockets.pop())
                {
                    rings.add_rail(rail, link, true, socket);
                }
            }
            Done::Accepted(claim, socket) if claim.rail.is_some() => {
                if let Some(rail) = core.rail_accepted(now, &claim) {
                    rings.add_rail(rail, claim.link, false, socket);
                }
            }
            Done::Connected(connect, outcome, sockets) => {
                let channel = connect.claim.channel.map(|channel| channel.id);
                if let Some(handover) = core.connected(now, connect.link, channel, outcome) {
                    self.hand_over(handover, sockets);
                }
            }
            Done::Accepted(claim, socket) => {
                if let Some(handover) = core.accepted(now, &claim) {
                    self.hand_over(handover, vec![socket]);
                }
            }
        }
    }

    /// The agent's own descriptors are closed as soon as they have been sent.
    fn hand_over(
        &mut self,
        Handover { worker, channel, role, version }: Handover,
        sockets: Vec<Socket>,
    ) {
        let Some(to) = self.workers.get(&worker) else { return };
        for Socket { file, keys } in sockets {
            let connection = Connection { channel, role, version, keys };
            to.push(&ToWorker::Connection(connection.into()), Some(file));
        }
        self.flush(worker);
    }

    fn open_queues(&mut self, worker: WorkerId) {
        let Some(connection) = self.workers.get(&worker) else { return };
        match self.planes.one_sided.open_queues(worker) {
            Ok(ends) => {
                ends.into_iter().for_each(|end| connection.push(&ToWorker::Queue, Some(end)))
            }
            Err(error) => self.core.dismiss(Instant::now(), worker, error),
        }
    }

    fn tell_worker(&mut self, worker: WorkerId, message: &ToWorker) {
        let Some(connection) = self.workers.get(&worker) else { return };
        match *message {
            ToWorker::Segment { id, .. } => connection.announce(id, message, self.buffer(id).fd()),
            ToWorker::Unmap { id } => connection.withdraw(id),
            _ => connection.push(message, None),
        }
    }

    fn flush(&mut self, worker: WorkerId) {
        let Some(backlog) = self.workers.get(&worker).map(|connection| connection.flush()) else {
            return;
        };
        self.core.worker_congested(worker, backlog > limits::CONGESTED_BYTES);
        if backlog > limits::BACKLOG_BYTES {
            let error = ErrorKind::Limit.because("the worker does not read its agent's messages");
            self.core.dismiss(Instant::now(), worker, error);
        }
    }

    fn tell_peer(&mut self, link: LinkId, message: &impl Serialize) {
        let backlog = self.links.get(&link).map_or(0, |link| link.push(message));
        if backlog > limits::BACKLOG_BYTES {
            self.close(link, &ErrorKind::Limit.because("the peer does not read its messages"));
        } else if backlog > limits::CONGESTED_BYTES {
            self.core.link_congested(link, true);
        }
    }

    fn close(&mut self, id: LinkId, error: &Error) {
        if error.kind() != ErrorKind::Closed {
            tracing::warn!(link = id.0, error = ?error.to_string(), "closing a link");
        }
        self.links.get(&id).inspect(|link| link.close(error));
        self.link_down(id, error, false);
    }

    fn link_down(&mut self, link: LinkId, error: &Error, refused: bool) {
        self.links.remove(&link);
        self.planes.link_down(link);
        self.core.link_down(Instant::now(), link, error, refused);
    }

    fn allocate(&self, order: Order) {
        let imports =
            order.segments.iter().any(|(_, what)| matches!(what, Purpose::Import(Memory::Host, _)));
        let sharer = self.workers.get(&order.place.worker).filter(|_| imports);
        let files = sharer.map(|connection| connection.shared.take());
        self.planes.one_sided.allocate(order, files.unwrap_or_default());
    }
}
