//! A card's own thread. It drives the card's state machine with what comes from the workers' queues and
//! the rails' connections, and makes every call to NIXL that moves bytes.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::os::fd::AsFd;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use kvferry::{Error, ErrorKind, Result};
use kvferry_core::queue::Queue;
use kvferry_core::wire::SegmentId;
use kvferry_core::wire::local::Slot;
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::sys::eventfd::{EfdFlags, EventFd};
use tokio::sync::mpsc::UnboundedSender;

use super::neighbours::Neighbours;
use super::transfers::{Transfers, What};
use super::wire::Wire;
use crate::metrics::SharedTally;
use crate::planes::buffer::{Buffer, Buffers};
use crate::planes::carry;
use crate::planes::plane::Done;
use crate::protocol::{
    Action, Card, LinkId, RailId, Reach, Read, SharedCard, WorkerId, Write, limits,
};

/// What the front thread asks for.
pub(super) enum Task {
    Drive(SharedCard, SharedTally),
    Queue(WorkerId, Queue),
    WorkerGone(WorkerId),
    Rail(RailId, Box<Wire>),
    /// With the send slots, and with the lent segment if it is this agent's own.
    Reach(Reach, Arc<Buffer>, Option<Arc<Buffer>>),
    Leave(LinkId, SegmentId),
    Copy(Arc<Buffer>, Arc<Buffer>, Write),
    /// A write of a slot that goes by way of a link.
    Write(Arc<Buffer>, Write),
    Read(Vec<Arc<Buffer>>, Read),
    /// Of a link, or of a rail.
    Down(LinkId),
}

/// The tokens of what the thread sleeps on. A rail's is its number.
const WOKEN: u64 = 0;
const WORKER: u64 = 1 << 63;

pub(super) struct Mover {
    card: Option<(SharedCard, SharedTally)>,
    epoll: Epoll,
    wake: Arc<EventFd>,
    queues: BTreeMap<WorkerId, Queue>,
    wires: BTreeMap<RailId, Wire>,
    /// Wires that have something to send.
    unflushed: BTreeSet<RailId>,
    /// Whether they have been left so for a round.
    held_back: bool,
    buffers: Buffers,
    transfers: Transfers,
    /// The rails whose writes' outcomes are for this thread, until they are down and quiet.
    own: BTreeSet<RailId>,
    neighbours: Neighbours,
    /// Links and rails that are down, and may have writes running.
    down: Vec<LinkId>,
    news: News,
    done: UnboundedSender<Done>,
}

/// What the state machine has yet to hear, apart from messages.
#[derive(Default)]
struct News {
    /// Wires that have been read.
    heard: Vec<RailId>,
    written: Vec<(RailId, Slot, Result<()>)>,
    lost: Vec<RailId>,
    bad_queues: Vec<(WorkerId, Error)>,
}

impl News {
    fn is_empty(&self) -> bool {
        self.written.is_empty() && self.lost.is_empty() && self.bad_queues.is_empty()
    }
}

impl Mover {
    /// Also returns what wakes the thread.
    pub fn new(
        transfers: Transfers,
        buffers: Buffers,
        done: UnboundedSender<Done>,
    ) -> io::Result<(Self, Arc<EventFd>)> {
        let wake = Arc::new(EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?);
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        epoll.add(&*wake, EpollEvent::new(EpollFlags::EPOLLIN, WOKEN))?;
        let mover = Self {
            card: None,
            epoll,
            wake: wake.clone(),
            queues: BTreeMap::new(),
            wires: BTreeMap::new(),
            unflushed: BTreeSet::new(),
            held_back: false,
            buffers,
            transfers,
            own: BTreeSet::new(),
            neighbours: Neighbours::default(),
            down: Vec::new(),
            news: News::default(),
            done,
        };
        Ok((mover, wake))
    }

    /// Runs until the process exits: destroying a NIXL agent can abort its peers.
    pub fn run(mut self, inbox: &mpsc::Receiver<Task>) -> ! {
        let (mut events, mut actions) = ([EpollEvent::empty(); 64], Vec::new());
        loop {
            let count = self.wait(&mut events);
            events[..count].iter().for_each(|event| self.read(event));
            if let Some((card, _)) = self.card.clone() {
                let card = &mut *card.lock();
                card.begin(Instant::now());
                self.tell(card);
                if card.finish(&mut actions) {
                    self.report(Done::Stirred);
                }
            }
            // A queue or a rail is handed over before the card has an action for it.
            inbox.try_iter().for_each(|task| self.obey(task));
            actions.drain(..).for_each(|action| self.perform(action));
            self.flush();
            self.poll_transfers();
        }
    }

    /// Sleeps until there is something to read, or it is time to poll.
    fn wait(&mut self, events: &mut [EpollEvent]) -> usize {
        let mut pause =
            if self.news.is_empty() { self.transfers.pause() } else { Some(Duration::ZERO) };
        let sleeps = pause != Some(Duration::ZERO);
        if sleeps && !self.queues.values_mut().all(Queue::prepare_to_sleep) {
            pause = Some(Duration::ZERO);
        }
        // An interrupted sleep is only a short one.
        match pause {
            Some(Duration::ZERO) if !sleeps && self.news.is_empty() => std::thread::yield_now(),
            Some(Duration::ZERO) | None => {}
            Some(pause) => {
                let epoll = PollFd::new(self.epoll.0.as_fd(), PollFlags::POLLIN);
                let _ = ppoll(&mut [epoll], Some(pause.into()), None);
            }
        }
        let timeout = if pause.is_none() { EpollTimeout::NONE } else { EpollTimeout::ZERO };
        let count = self.epoll.wait(events, timeout).unwrap_or_default();
        if sleeps {
            self.queues.values_mut().for_each(Queue::wake_up);
        }
        count
    }

    fn read(&mut self, event: &EpollEvent) {
        match event.data() {
            WOKEN => _ = self.wake.read(),
            token @ WORKER.. => {
                let worker = WorkerId(token - WORKER);
                match self.queues.get_mut(&worker).map(Queue::silence_bell) {
                    // The front thread learns of the worker's exit from its socket.
                    Some(Ok(false)) => drop(self.queues.remove(&worker)),
                    Some(Err(error)) => self.news.bad_queues.push((worker, error)),
                    _ => {}
                }
            }
            token => {
                let rail = LinkId(token);
                let Some(wire) = self.wires.get_mut(&rail) else { return };
                self.news.heard.push(rail);
                self.news.lost.extend(wire.fill().is_err().then_some(rail));
                self.unflushed.extend(wire.awaits_room.then_some(rail));
            }
        }
    }

    /// Gives the state machine all that has happened.
    fn tell(&mut self, card: &mut Card) {
        for (rail, slot, outcome) in self.news.written.drain(..) {
            card.written(rail, slot, outcome);
        }
        for (&worker, queue) in &mut self.queues {
            let mut hear = || {
                queue.fill()?;
                while let Some(message) = queue.pop()? {
                    card.handle_worker(worker, message)?;
                }
                Ok(())
            };
            self.news.bad_queues.extend(hear().err().map(|error| (worker, error)));
        }
        for (worker, error) in std::mem::take(&mut self.news.bad_queues) {
            card.dismiss(worker, error);
            self.queues.remove(&worker);
        }
        for rail in self.news.heard.drain(..) {
            match self.wires.get_mut(&rail) {
                Some(wire) if wire.pulls => {
                    std::iter::from_fn(|| wire.pop()).for_each(|it| card.hear_source(rail, it))
                }
                Some(wire) => {
                    std::iter::from_fn(|| wire.pop()).for_each(|it| card.hear_sink(rail, it))
                }
                None => {}
            }
        }
        for rail in self.news.lost.drain(..) {
            card.rail_lost(rail);
            self.wires.remove(&rail);
        }
    }

    fn perform(&mut self, action: Action) {
        match action {
            Action::ToWorker(worker, message) => {
                self.queues.entry(worker).and_modify(|queue| queue.push(&message));
            }
            Action::ToSource(rail, message) => self.send(rail, &message),
            Action::ToSink(rail, message) => self.send(rail, &message),
            Action::Write(write) => self.write(write),
            Action::Store(rail, slot, bytes) => {
                if let Some(Err(_)) =
                    self.buffers.get(slot.segment).map(|into| carry::store(&into, slot, &bytes))
                {
                    self.news.lost.push(rail);
                }
            }
            Action::Measured(measure) => self.card.iter().for_each(|(_, tally)| tally.add(measure)),
            other => unreachable!("{other:?} is for the front thread"),
        }
    }

    fn send(&mut self, rail: RailId, message: &impl serde::Serialize) {
        if let Some(wire) = self.wires.get_mut(&rail) {
            wire.push(message);
            self.unflushed.insert(rail);
        }
    }

    fn write(&mut self, write: Write) {
        // The front thread may have closed the rail since the card asked for this.
        let open = self.own.contains(&write.link) && !self.down.contains(&write.link);
        let Some(from) = self.buffers.get(write.from.segment).filter(|_| open) else { return };
        if carry::fits(&write, &from) {
            let outcome = carry::message(&write, &from).map(|it| self.send(write.link, &it));
            self.news.written.push((write.link, write.from, outcome));
        } else {
            self.transfers.start(What::Write(from, write));
        }
    }

    fn flush(&mut self) {
        for (&worker, queue) in &mut self.queues {
            let unread =
                || ErrorKind::Limit.because("the worker does not read its agent's messages");
            let error = queue
                .flush()
                .err()
                .or_else(|| (queue.backlog() > limits::BACKLOG_BYTES).then(unread));
            self.news.bad_queues.extend(error.map(|error| (worker, error)));
        }
        // Outcomes that are known already lead to more messages at once, which then share a packet.
        if !self.news.written.is_empty() && !std::mem::replace(&mut self.held_back, true) {
            return;
        }
        self.held_back = false;
        while let Some(rail) = self.unflushed.pop_first() {
            let Some(wire) = self.wires.get_mut(&rail) else { continue };
            let Ok(left) = wire.flush() else {
                // What has arrived is still read, and then the loss shows.
                wire.socket.shut_down();
                continue;
            };
            if std::mem::replace(&mut wire.awaits_room, left) != left {
                let room = if left { EpollFlags::EPOLLOUT } else { EpollFlags::empty() };
                let _ = self
                    .epoll
                    .modify(&wire.socket, &mut EpollEvent::new(EpollFlags::EPOLLIN | room, rail.0));
            }
        }
    }

    fn poll_transfers(&mut self) {
        self.transfers.advance_all();
        for done in std::mem::take(&mut self.transfers.ended) {
            match done {
                Done::Written(rail, slot, outcome) if self.own.contains(&rail) => {
                    self.news.written.push((rail, slot, outcome));
                }
                done => self.report(done),
            }
        }
        let transfers = &self.transfers;
        for link in self.down.extract_if(.., |link| !transfers.writes_to(*link)).collect::<Vec<_>>()
        {
            self.own.remove(&link);
            let quiet = self.neighbours.leave_all(link);
            self.report(if quiet { Done::Quiet(link) } else { Done::GaveUp(link) });
        }
    }

    fn obey(&mut self, task: Task) {
        let readable = |token| EpollEvent::new(EpollFlags::EPOLLIN, token);
        match task {
            Task::Drive(card, tally) => self.card = Some((card, tally)),
            Task::Queue(worker, queue) => {
                if let Err(cause) = self.epoll.add(&**queue.bell(), readable(WORKER + worker.0)) {
                    let why = format!("the agent cannot watch the worker's queue: {cause}");
                    self.news.bad_queues.push((worker, ErrorKind::Limit.because(why)));
                }
                self.queues.insert(worker, queue);
            }
            Task::WorkerGone(worker) => drop(self.queues.remove(&worker)),
            Task::Rail(rail, wire) => {
                self.news.lost.extend(
                    self.epoll.add(&wire.socket, readable(rail.0)).is_err().then_some(rail),
                );
                self.own.insert(rail);
                self.wires.insert(rail, *wire);
            }
            Task::Reach(reach, from, local) => {
                let outcome = self.neighbours.reach(&reach, &from, local.as_deref());
                self.report(Done::Reached(reach.link, reach.to.id, outcome));
            }
            Task::Leave(link, segment) => {
                if self.neighbours.leave(link, segment) {
                    self.transfers.nixl.iter_mut().for_each(|nixl| nixl.unmap(link, segment));
                }
            }
            Task::Copy(from, to, write) => {
                let copied =
                    from.copy_to(from.offset(write.from.index), &to, write.offset, write.len);
                self.report(Done::Written(write.link, write.from, copied.map_err(Error::from)));
            }
            Task::Write(from, write) => self.transfers.start(What::Write(from, write)),
            Task::Read(into, read) => self.transfers.start(What::Read(into, read)),
            Task::Down(link) => {
                // A source waits for its sink to hang up, so that its last messages are sure to arrive.
                self.wires.retain(|rail, wire| wire.link != link && !(*rail == link && wire.pulls));
                self.transfers.abandon(link);
                self.down.push(link);
            }
        }
    }

    /// Nobody listens once the agent is exiting.
    fn report(&self, done: Done) {
        let _ = self.done.send(done);
    }
}
