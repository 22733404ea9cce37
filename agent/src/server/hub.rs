//! Joins the protocol to the world: every event goes in here, and its actions are carried out at once.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap, HashSet};
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Instant, UNIX_EPOCH};

use kvferry::{Error, ErrorKind, Result, Transport};
use kvferry_core::wire::local::{Memory, Slot, ToWorker};
use serde::Serialize;
use tokio::task::spawn_local;

use super::neighbour;
use super::worker::Connection;
use crate::control::{self, Control, Link};
use crate::metrics::{Snapshot, Tally};
use crate::probe::Prober;
use crate::protocol::peer::ToSink;
use crate::protocol::{Action, Core, LinkId, Order, Purpose, Status, WorkerId, Write, limits};
use crate::transport::{Buffer, Done, Mover};

/// The running agent, shared by the tasks of its one control thread.
#[derive(Clone)]
pub struct Hub(Rc<RefCell<State>>);

struct State {
    core: Core,
    mover: Mover,
    control: Rc<Control>,
    prober: Prober,
    /// `None` unless metrics are served.
    tally: Option<Tally>,
    workers: HashMap<WorkerId, Rc<Connection>>,
    links: HashMap<LinkId, Rc<Link>>,
    /// The incarnations of the agents whose exit a task waits for.
    watched: HashSet<u64>,
}

impl Hub {
    pub(super) fn new(core: Core, mover: Mover, control: Rc<Control>, prober: Prober) -> Self {
        let (tally, workers, links, watched) = Default::default();
        let state = State { core, mover, control, prober, tally, workers, links, watched };
        Self(Rc::new(RefCell::new(state)))
    }

    /// Gives the protocol some events, and does what follows from them.
    pub fn with<R>(&self, events: impl FnOnce(&mut Core) -> R) -> R {
        self.change(|state| events(&mut state.core))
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
            stranded_bytes: status.stranded_bytes + state.mover.stranded_bytes(),
            ..status
        }
    }

    /// What the metrics show now. Measures are counted from the first call on.
    pub(super) fn snapshot(&self) -> Snapshot {
        let status = self.status();
        let tally = &mut self.0.borrow_mut().tally;
        Snapshot { tally: tally.get_or_insert_default().read(Instant::now()), status }
    }

    pub(super) fn attach(&self, connection: &Rc<Connection>) -> Result<WorkerId> {
        self.change(|state| {
            let id = state.core.worker_connected(Instant::now(), connection.pid())?;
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
        self.change(|State { core, mover, .. }| {
            let now = Instant::now();
            batch.for_each(|done| match done {
                Done::Allocated(order, made) => {
                    core.allocated(now, order, made.map(|made| mover.adopt(made)));
                }
                Done::NoDeviceRing(order, why) => core.no_device_ring(now, order, why),
                Done::Rekeyed(segment, outcome) => core.rekeyed(now, segment, outcome),
                Done::Reached(link, segment, outcome) => core.reached(link, segment, outcome),
                Done::Quiet(link) => {
                    if mover.is_quiet(link) {
                        core.link_quiet(link);
                    }
                }
                Done::GaveUp(link) => mover.give_up(link),
                Done::Written(link, slot, outcome) => core.written(now, link, slot, outcome),
                Done::Drained(read, bytes) => core.drained(now, read, bytes),
            });
        });
    }

    pub fn accept_link(&self, peer: SocketAddr) -> Option<(LinkId, Rc<Link>)> {
        self.change(|state| {
            let id = state.core.link_accepted(peer)?;
            Some((id, state.links.entry(id).or_default().clone()))
        })
    }

    pub fn has_link(&self, link: LinkId) -> bool {
        self.0.borrow().links.contains_key(&link)
    }

    pub fn link_down(&self, link: LinkId, error: &Error, refused: bool) {
        self.change(|state| state.link_down(link, error, refused));
    }

    /// The memory of a slot, if the peer may write `len` bytes to it now.
    pub fn granted(&self, link: LinkId, slot: Slot, len: usize) -> Result<Arc<Buffer>> {
        let state = self.0.borrow();
        state.core.check_write(link, slot, len)?;
        Ok(state.mover.buffer(slot.segment).clone())
    }
}

impl State {
    fn perform(&mut self, action: Action, hub: &Hub) {
        match action {
            Action::ToWorker(worker, message) => self.tell_worker(worker, &message),
            Action::HangUp(worker) => self.workers.remove(&worker).iter().for_each(|w| w.hang_up()),
            Action::Dial(id, peer) => {
                let link = self.links.entry(id).or_default().clone();
                spawn_local(control::dial(self.control.clone(), hub.clone(), id, link, peer));
            }
            Action::ToSource(link, message) => self.tell_peer(link, &message),
            Action::ToSink(link, message) => self.tell_peer(link, &message),
            Action::Close(link, error) => self.close(link, &error),
            Action::Allocate(order) => self.allocate(order),
            Action::Free { segment, .. } => self.mover.free(segment),
            Action::Rekey(segment) => self.mover.rekey(segment),
            Action::Watch { incarnation, pid } => self.watch(incarnation, pid, hub.clone()),
            Action::Reach(reach) => self.mover.reach(reach),
            Action::Leave(link, segment) => self.mover.leave(link, segment),
            Action::Write(write) => self.write(write, hub),
            Action::Store(link, slot, bytes) => self.store(link, slot, &bytes),
            Action::Read(read) => self.mover.read(read),
            Action::Measured(measure) => self.tally.iter_mut().for_each(|tally| tally.add(measure)),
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

    fn write(&mut self, write: Write, hub: &Hub) {
        let Some(link) = self.links.get(&write.link) else { return self.mover.write(write) };
        let from = self.mover.buffer(write.from.segment);
        let to_host = write.to.nixl.as_ref().is_none_or(|access| access.device.is_none());
        if to_host
            && write.len <= limits::CARRIED_BYTES
            && let Some(bytes) = from.clone().view(write.from.index, write.len)
        {
            let slot = Slot { segment: write.to.id, index: write.index };
            self.tell_peer(write.link, &ToSink::Carry { slot, bytes: bytes.to_vec() });
            self.core.written(Instant::now(), write.link, write.from, Ok(()));
        } else if self.mover.transport == Transport::Quic {
            spawn_local(control::bulk::send(hub.clone(), link.clone(), from.clone(), write));
        } else {
            self.mover.write(write);
        }
    }

    fn store(&mut self, link: LinkId, slot: Slot, bytes: &[u8]) {
        let buffer = self.mover.buffer(slot.segment);
        let stored = buffer.host().map(|host| host.write_at(buffer.offset(slot.index), bytes));
        if !matches!(stored, Some(Ok(()))) {
            self.close(link, &ErrorKind::Protocol.because("carried bytes fit no host slot"));
        }
    }

    fn tell_worker(&mut self, worker: WorkerId, message: &ToWorker) {
        let Some(connection) = self.workers.get(&worker) else { return };
        let file = match message {
            ToWorker::Segment { id, memory: Memory::Host, .. } => self.mover.buffer(*id).fd(),
            _ => None,
        };
        match file.map(|file| file.try_clone_to_owned()).transpose() {
            Ok(file) => connection.push(message, file),
            Err(cause) => {
                let why = format!("the agent cannot share a ring: {cause}; raise its `ulimit -n`");
                self.core.dismiss(Instant::now(), worker, ErrorKind::Limit.because(why));
            }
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
        self.mover.link_down(link);
        self.core.link_down(Instant::now(), link, error, refused);
    }

    fn allocate(&self, order: Order) {
        let imports =
            order.segments.iter().any(|(_, what)| matches!(what, Purpose::Import(Memory::Host, _)));
        let sharer = self.workers.get(&order.place.worker).filter(|_| imports);
        let files = sharer.map(|connection| connection.shared.take());
        self.mover.allocate(order, files.unwrap_or_default());
    }
}
