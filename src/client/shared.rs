//! The state that a client's handles and threads share.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Instant;

use nix::sys::eventfd::{EfdFlags, EventFd};
use parking_lot::{Condvar, Mutex};

use super::chores::{self, Chores};
use super::copier::Copiers;
use super::fences::{self, Gated};
use super::offer::Ending;
use super::pull::Progress;
use super::registry::{Answer, Registration};
use super::segment::Mapping;
use super::watch::Watch;
use super::{copier, reactor};
use kvferry_core::copy::Fence;
use kvferry_core::engine::{Engine, Event, OfferId, PullId};
use kvferry_core::error::{Error, ErrorKind, Result, ensure};
use kvferry_core::fork::{self, Socket};
use kvferry_core::wire::socket::Outgoing;
use kvferry_core::wire::ticket::random;
use kvferry_core::wire::{PoolId, SegmentId};

/// The answer to a call that waits for the agent.
pub(super) type Outcome = Watch<Option<Result<()>>>;

pub(super) struct Shared {
    pub path: PathBuf,
    pub state: Mutex<State>,
    /// The first connection's outcome.
    pub connected: Outcome,
    /// Wakes the reactor.
    pub wake: EventFd,
    /// Wakes the copy threads.
    pub jobs: Condvar,
    /// Wakes the thread that watches fences.
    pub fences: Condvar,
    /// Wakes the thread that does chores.
    pub chores: Condvar,
    pub copiers: Copiers,
    has_gpu_threads: Mutex<bool>,
    pub threads: Mutex<Vec<JoinHandle<()>>>,
    generation: u64,
}

pub(super) struct State {
    pub engine: Engine,
    pub link: Option<Link>,
    pub segments: HashMap<SegmentId, Arc<Mapping>>,
    pub pools: HashMap<PoolId, Registration>,
    pub offers: HashMap<OfferId, Arc<Ending>>,
    pub pulls: HashMap<PullId, Arc<Watch<Progress>>>,
    /// The agent's answers to registrations, which wait for their rings to be mapped.
    pub answers: Vec<(PoolId, Answer)>,
    /// Those that their thread has not seen yet.
    pub fences: Vec<(Fence, Gated)>,
    pub chores: Chores,
    /// When the reactor wakes by itself, if it sleeps.
    pub asleep_until: Option<Instant>,
    pub copy_threads: usize,
    pub closed: bool,
}

pub(super) struct Link {
    pub socket: Arc<Socket>,
    pub outgoing: Outgoing,
}

impl Shared {
    pub fn start(path: &Path) -> Result<Arc<Self>> {
        let state = State {
            engine: Engine::new(u64::from_le_bytes(random())),
            link: None,
            segments: HashMap::new(),
            pools: HashMap::new(),
            offers: HashMap::new(),
            pulls: HashMap::new(),
            answers: Vec::new(),
            fences: Vec::new(),
            chores: Chores::default(),
            asleep_until: None,
            copy_threads: 0,
            closed: false,
        };
        let wake = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK);
        let shared = Arc::new(Self {
            path: std::path::absolute(path).unwrap_or_else(|_| path.into()),
            state: Mutex::new(state),
            connected: Outcome::default(),
            wake: wake.map_err(|cause| exhausted("an eventfd", cause.into()))?,
            jobs: Condvar::new(),
            fences: Condvar::new(),
            chores: Condvar::new(),
            copiers: Copiers::default(),
            has_gpu_threads: Mutex::new(false),
            threads: Mutex::default(),
            generation: fork::generation(),
        });
        let started = shared.spawn("kvferry", reactor::run);
        started
            .and_then(|()| shared.spawn("kvferry-chores", chores::run))
            .and_then(|()| copier::spawn(&shared, copier::host_threads()))
            .inspect_err(|_| shared.close())?;
        Ok(shared)
    }

    pub fn start_gpu_threads(self: &Arc<Self>) -> Result<()> {
        let mut started = self.has_gpu_threads.lock();
        if !*started {
            copier::spawn(self, copier::DEVICE_THREADS)?;
            self.spawn("kvferry-fences", fences::run)?;
            *started = true;
        }
        Ok(())
    }

    pub fn spawn(self: &Arc<Self>, name: &str, run: fn(&Self)) -> Result<()> {
        let shared = self.clone();
        let thread = std::thread::Builder::new().name(name.into()).spawn(move || run(&shared));
        self.threads.lock().push(thread.map_err(|cause| exhausted("a thread", cause))?);
        Ok(())
    }

    /// A forked child has neither the threads nor the socket, and may have inherited a held lock.
    pub fn check_process(&self) -> Result<()> {
        ensure!(
            self.generation == fork::generation(),
            Closed,
            "this client belongs to the process that forked this one; connect again after the fork"
        );
        Ok(())
    }

    /// Changes the state, and sends what follows from the change.
    pub fn with<R>(&self, change: impl FnOnce(&mut State) -> R) -> Result<R> {
        self.check_process()?;
        let mut state = self.state.lock();
        let result = change(&mut state);
        self.publish(&mut state);
        Ok(result)
    }

    /// Messages go out before callers hear of endings, so that a worker which exits as soon as its pull
    /// succeeds has still released it.
    pub fn publish(&self, state: &mut State) {
        while let Some(message) = state.engine.poll_message() {
            if let Some(link) = &mut state.link {
                link.outgoing.push(&message, None);
            }
        }
        // The reactor learns of a broken socket by reading it, and retries a full one.
        let stuck =
            state.link.as_mut().is_some_and(|link| link.outgoing.flush(&*link.socket).is_err());
        while let Some(event) = state.engine.poll_event() {
            state.announce(event);
        }
        if !state.fences.is_empty() {
            self.fences.notify_one();
        }
        if state.chores.are_due() {
            self.chores.notify_one();
        }
        let due = state.engine.poll_timeout();
        let late =
            |until: &mut Instant| stuck || state.closed || due.is_some_and(|due| due < *until);
        if state.asleep_until.take_if(late).is_some() {
            let _ = self.wake.write(1);
        }
    }

    pub fn close(&self) {
        let closing = self.with(|state| {
            state.closed = true;
            state.end_all(ErrorKind::Closed.because("the client was closed"));
        });
        if closing.is_ok() {
            for threads in [&self.jobs, &self.fences, &self.chores] {
                threads.notify_all();
            }
            // The lock makes a second closer wait for the first.
            let mut threads = self.threads.lock();
            let others = threads
                .drain(..)
                .filter(|thread| thread.thread().id() != std::thread::current().id());
            others.for_each(|thread| drop(thread.join()));
            drop(threads);
            let pools = std::mem::take(&mut self.state.lock().pools);
            for id in pools.keys() {
                self.state.lock().engine.remove_pool(Instant::now(), *id);
            }
            let chores = std::mem::take(&mut self.state.lock().chores);
            drop(chores);
            self.copiers.clear();
        }
    }
}

impl State {
    /// Ends every transfer, and every call that waits for the agent.
    pub fn end_all(&mut self, error: Error) {
        self.pools.values().for_each(|registration| registration.answer(Err(error.clone())));
        self.engine.end_all(Instant::now(), error);
    }

    fn announce(&mut self, event: Event) {
        match event {
            Event::OfferEnded(id, end) => {
                if let Some(ending) = self.offers.remove(&id) {
                    ending.set(Some(end));
                }
            }
            Event::PullAdvanced(id, stats) => {
                if let Some(progress) = self.pulls.get(&id) {
                    progress.update(|progress| {
                        progress.so_far = Some(stats);
                        progress.watched_by_layer
                    });
                }
            }
            Event::PullEnded(id, outcome) => {
                if let Some(progress) = self.pulls.remove(&id) {
                    progress.set(Progress { outcome: Some(outcome), ..Progress::default() });
                }
            }
        }
    }
}

impl std::fmt::Debug for Shared {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.path.fmt(f)
    }
}

fn exhausted(what: &str, cause: std::io::Error) -> Error {
    ErrorKind::Limit.because(format!("cannot create {what}: {cause}; raise this process's limits"))
}
