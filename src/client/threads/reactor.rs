//! The client's own thread: it connects, reads the agent's messages, keeps time and sends heartbeats.
//!
//! It never calls CUDA, where a long kernel could hold it up until the agent took the worker for dead.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, ppoll};

use super::copier;
use crate::client::state::{Announced, Chore, Guard, Link, Mapping, MutexGuard, Shared, State};
use kvferry_core::error::{Error, ErrorKind, Result};
use kvferry_core::fork::Socket;
use kvferry_core::limits::HEARTBEAT;
use kvferry_core::wire::local::{Memory, ToAgent, ToWorker};
use kvferry_core::wire::socket::{Incoming, Outgoing};
use kvferry_core::wire::{Hello, SegmentId};

/// A failed connect costs microseconds, so a restarted agent can be found this soon.
const RECONNECT: Duration = Duration::from_millis(100);

/// How long a closing client tries to hand its last releases to an agent that reads slowly.
const LINGER: Duration = Duration::from_secs(1);

/// Far longer than a card takes over a read. An agent that still lives after this has hung up by choice,
/// which it does only once its reads have ended.
const EXIT_WAIT: Duration = Duration::from_secs(10);

pub fn run(shared: &Shared, wait: Duration) {
    let began = Instant::now();
    let mut state = shared.state.lock();
    while !state.closed {
        let mut dropped = false;
        let error = match Socket::connect(&shared.path) {
            Ok(socket) => {
                let mut connection = Connection::new(shared, socket, &mut state);
                let error = connection.serve(&mut state);
                dropped = connection.dropped;
                error
            }
            Err(cause) => {
                let remedy = match cause.kind() {
                    std::io::ErrorKind::PermissionDenied => {
                        "run as the agent's user, or as a member of its --socket-group"
                    }
                    _ => "start one there with `kvferry agent --socket`",
                };
                let path = shared.path.display();
                let why = format!("no agent answers on {path}: {cause}; {remedy}");
                ErrorKind::AgentUnavailable.because(why)
            }
        };
        if !state.closed && !dropped {
            state.end_all(error.clone());
        }
        await_reads(shared, &mut state);
        (state.link, state.queues) = Default::default();
        state.channels.clear();
        state.engine.disconnected(Instant::now());
        let State { segments, chores, answers, .. } = &mut *state;
        segments.drain().for_each(|(_, mapping)| chores.retire(mapping));
        answers.clear();
        shared.publish(&mut state);

        let may_start = error.kind() == ErrorKind::AgentUnavailable && began.elapsed() < wait;
        if !may_start && shared.connected.peek(|first| first.is_none()) {
            return shared.connected.set(Some(Err(error)));
        }
        if !state.closed && !dropped {
            sleep(shared, &mut state, None, Instant::now() + RECONNECT);
        }
    }
}

/// Direct reads that the agent has not answered for can write to blocks until it has exited.
fn await_reads(shared: &Shared, state: &mut Guard<'_>) {
    let socket = state.link.as_ref().map(|link| link.socket.clone());
    if let Some(socket) = socket.filter(|_| state.engine.awaits_reads()) {
        shared.publish(state);
        MutexGuard::unlocked(state, || kvferry_core::exit::await_peer(&*socket, EXIT_WAIT));
    }
}

/// Sleeps with the lock released, until the socket or a queue is ready, or somebody has earlier work.
fn sleep(shared: &Shared, state: &mut Guard<'_>, socket: Option<PollFd<'_>>, until: Instant) {
    if state.queues.prepare_to_sleep() {
        state.asleep_until = Some(until);
        let bells = state.queues.bells();
        let readable = |fd| PollFd::new(fd, PollFlags::POLLIN);
        let mut fds: Vec<_> = bells.iter().map(|(_, bell)| readable(bell.as_fd())).collect();
        fds.extend([readable(shared.wake.as_fd())].into_iter().chain(socket));
        MutexGuard::unlocked(state, || {
            // An interrupted sleep is only a short one.
            let _ =
                ppoll(&mut fds, Some(until.saturating_duration_since(Instant::now()).into()), None);
            if fds[bells.len()].any() == Some(true) {
                let _ = shared.wake.read();
            }
        });
        state.asleep_until = None;
        for ((index, _), _) in bells.iter().zip(&fds).filter(|(_, fd)| fd.any() == Some(true)) {
            state.queues.silence_bell(*index);
        }
    }
    state.queues.wake_up();
}

struct Connection<'a> {
    shared: &'a Shared,
    socket: Arc<Socket>,
    incoming: Incoming,
    queued: Vec<ToWorker>,
    greeted: bool,
    heard: Instant,
    beat: Instant,
    /// Set once the connection is only kept to see out the last messages and direct reads.
    leaving: Option<(Error, Instant)>,
    /// Whether the agent has given this worker up for being silent. Its offers then stay open.
    dropped: bool,
}

impl<'a> Connection<'a> {
    fn new(shared: &'a Shared, socket: Socket, state: &mut State) -> Self {
        let (socket, now) = (Arc::new(socket), Instant::now());
        let mut outgoing = Outgoing::default();
        outgoing.push(&Hello::default(), None);
        state.link = Some(Link { socket: socket.clone(), outgoing, version: 0 });
        Self {
            shared,
            socket,
            incoming: Incoming::default(),
            queued: Vec::new(),
            greeted: false,
            heard: now,
            beat: now,
            leaving: None,
            dropped: false,
        }
    }

    /// Returns why the connection ended.
    fn serve(&mut self, state: &mut Guard<'_>) -> Error {
        loop {
            // The queues come first, so that what was sent earlier on the socket has arrived too.
            let queued = state.queues.receive(&mut self.queued);
            // Reading comes before the timers, so that a thawed worker does not blame its agent.
            let more = match self.incoming.fill(&*self.socket) {
                Ok(more) => {
                    self.heard = Instant::now();
                    state.engine.heard();
                    more
                }
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => false,
                Err(cause) => {
                    return self
                        .leaving
                        .take()
                        .map_or_else(|| self.lost(cause), |(error, _)| error);
                }
            };
            if let Err(error) = self.dispatch(state).and(queued) {
                self.leave(state, error);
            }
            for message in self.queued.drain(..) {
                state.remap_for(&message);
                state.engine.handle(Instant::now(), message);
            }
            if state.closed {
                self.leave(state, ErrorKind::Closed.because("the client was closed"));
            }

            let now = Instant::now();
            state.engine.handle_timeout(now);
            if now >= self.beat {
                self.keep_time(now, state);
            }
            let busy = self.copy(state);

            let backlog = state.link.as_ref().is_some_and(|link| link.outgoing.backlog() > 0);
            if let Some((error, since)) = &self.leaving
                && !state.engine.awaits_reads()
                && !(backlog && state.closed && since.elapsed() < LINGER)
            {
                return error.clone();
            }
            if !more && !busy {
                let interest = if backlog {
                    PollFlags::POLLIN | PollFlags::POLLOUT
                } else {
                    PollFlags::POLLIN
                };
                let until = state.engine.poll_timeout().map_or(self.beat, |due| due.min(self.beat));
                sleep(self.shared, state, Some(PollFd::new(self.socket.as_fd(), interest)), until);
            }
        }
    }

    fn keep_time(&mut self, now: Instant, state: &mut State) {
        // The time for which this process did not run is not the agent's silence.
        self.heard = now.min(self.heard + (now - self.beat));
        self.beat = now + HEARTBEAT;
        let silence = state.channels.silence();
        if now > self.heard + silence && self.leaving.is_none() {
            let error = ErrorKind::AgentUnavailable.because(format!(
                "the agent on {} has been silent for {silence:?}, so it is paused or overloaded; \
                 retry, or raise its --silence",
                self.shared.path.display()
            ));
            if !state.engine.is_connected() {
                return self.leave(state, error);
            }
            state.fail_registrations(&error);
            if state.engine.silent(now, error.clone()) {
                kvferry_core::log::warn(&error, "the agent does not answer");
            }
        }
        // What is still unsent will do for a sign of life.
        if let Some(link) = state.link.as_mut().filter(|link| link.outgoing.backlog() == 0) {
            link.outgoing.push(&ToAgent::Heartbeat, None);
        }
        state.retry_registrations();
        state.channels.tick(now, &mut state.engine);
    }

    /// Sets the waiting jobs going, and says whether there may be more for this thread to do.
    fn copy(&self, state: &mut Guard<'_>) -> bool {
        if state.copy_threads == 0 {
            return copier::run_some(self.shared, state)
                && (state.engine.has_jobs() || state.closed);
        }
        self.shared.publish(state);
        if state.engine.has_jobs() {
            self.shared.jobs.notify_all();
        }
        false
    }

    fn leave(&mut self, state: &mut State, error: Error) {
        if self.leaving.is_none() {
            if !state.closed {
                kvferry_core::log::warn(&error, "lost the agent");
                if self.dropped {
                    state.fail_registrations(&error);
                    state.engine.dropped(Instant::now(), error.clone());
                } else {
                    state.end_all(error.clone());
                }
                // The peers hear why from their own agents, which know more than we do.
                state.channels.clear();
            }
            self.leaving = Some((error, Instant::now()));
        }
    }

    fn lost(&self, cause: impl std::fmt::Display) -> Error {
        ErrorKind::AgentUnavailable.because(format!(
            "the agent on {} is gone: {cause}; the client reconnects once it is back",
            self.shared.path.display()
        ))
    }

    fn dispatch(&mut self, state: &mut Guard<'_>) -> Result<()> {
        if !self.greeted {
            let Some(hello) = self.incoming.frames.pop()? else { return Ok(()) };
            let version = Hello::default().negotiate(&hello)?;
            state.link.iter_mut().for_each(|link| link.version = version);
            self.greeted = true;
        }
        while let Some(message) = self.incoming.frames.pop()? {
            match message {
                ToWorker::Welcome(welcome) if !state.closed => {
                    state.engine.connected(welcome);
                    state.register_again();
                    self.shared.connected.set(Some(Ok(())));
                }
                ToWorker::Goodbye(error) => {
                    self.dropped =
                        error.kind() == ErrorKind::AgentUnavailable && state.engine.is_connected();
                    return Err(error);
                }
                ToWorker::Segment { id, memory, gpu, slots, slot_len } => {
                    let fd = if memory == Memory::Host {
                        self.incoming.fds.pop_front().flatten()
                    } else {
                        None
                    };
                    map(state, id, Announced { memory, fd, gpu, slots, slot_len });
                }
                ToWorker::Queue => state.queues.open(self.incoming.fds.pop_front().flatten())?,
                ToWorker::Unmap { id } => unmap(state, id),
                ToWorker::Registered { pool, outcome } => {
                    state.answers.push((pool, outcome));
                    state.take_answers();
                }
                ToWorker::Connection(connection) => {
                    state.connect(&connection, self.incoming.fds.pop_front().flatten());
                }
                message => {
                    state.remap_for(&message);
                    let State { channels, engine, .. } = &mut **state;
                    channels.handle(Instant::now(), message, engine);
                }
            }
        }
        state.take_answers();
        Ok(())
    }
}

fn map(state: &mut Guard<'_>, id: SegmentId, segment: Announced) {
    let mapping = Arc::new(Mapping::new());
    unmap(state, id);
    state.segments.insert(id, mapping.clone());
    match segment.gpu {
        Some(_) => state.chores.queue.push_back(Chore::Map(segment, mapping)),
        None => MutexGuard::unlocked(state, || _ = mapping.set(segment.map())),
    }
}

fn unmap(state: &mut State, id: SegmentId) {
    if let Some(mapping) = state.segments.remove(&id) {
        state.chores.retire(mapping);
    }
}
