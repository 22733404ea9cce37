//! The state that a client's handles and threads share.

mod chores;
mod copiers;
mod crew;
mod lock;
mod outcomes;
mod queues;
mod registry;
mod remap;
mod segment;
mod steps;
mod watch;
mod wires;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Instant;

use nix::sys::eventfd::{EfdFlags, EventFd};

pub use self::chores::Chore;
use self::chores::Chores;
pub use self::copiers::{Copiers, Loan};
use self::crew::Crew;
pub use self::lock::MutexGuard;
use self::lock::{Condvar, Mutex};
pub use self::outcomes::{Arrivals, Ending, Outcome, Progress};
use self::queues::Queues;
use self::registry::Answer;
pub use self::registry::Registration;
pub use self::segment::{Announced, Mapping, Segment};
pub use self::steps::Gated;
pub use self::watch::Watch;
use self::wires::Wires;
pub use self::wires::{Post, Wire};
use kvferry_core::channels::Channels;
use kvferry_core::copy::Fence;
use kvferry_core::engine::{Engine, Event, OfferId, PullId};
use kvferry_core::error::{Error, ErrorKind, Result, ensure};
use kvferry_core::fork::{self, Socket};
use kvferry_core::wire::socket::Outgoing;
use kvferry_core::wire::ticket::{Key, random};
use kvferry_core::wire::{PoolId, SegmentId};

pub type Guard<'a> = MutexGuard<'a, State>;

pub struct Shared {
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
    pub has_gpu_threads: Mutex<bool>,
    pub threads: Mutex<Vec<JoinHandle<()>>>,
    pub crew: Mutex<Crew>,
    generation: u64,
}

pub struct State {
    pub engine: Engine,
    pub channels: Channels,
    pub wires: Wires,
    pub link: Option<Link>,
    pub queues: Queues,
    pub segments: HashMap<SegmentId, Arc<Mapping>>,
    pub pools: HashMap<PoolId, Registration>,
    pub offers: HashMap<OfferId, Arc<Ending>>,
    pub pulls: HashMap<PullId, Arc<Watch<Progress>>>,
    /// The keys under which callers wait for a pull, each with the number of those.
    pub arrivals: HashMap<(PoolId, Key), (Arc<Arrivals>, usize)>,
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

pub struct Link {
    pub socket: Arc<Socket>,
    pub outgoing: Outgoing,
    /// The one that both sides speak, or 0 until the agent has greeted.
    pub version: u16,
}

impl Shared {
    pub fn new(path: &Path, network_threads: usize) -> Result<Self> {
        let state = State {
            engine: Engine::new(u64::from_le_bytes(random())),
            channels: Channels::default(),
            wires: Wires::new(network_threads).map_err(|cause| exhausted("a descriptor", cause))?,
            link: None,
            queues: Queues::default(),
            segments: HashMap::new(),
            pools: HashMap::new(),
            offers: HashMap::new(),
            pulls: HashMap::new(),
            arrivals: HashMap::new(),
            answers: Vec::new(),
            fences: Vec::new(),
            chores: Chores::default(),
            asleep_until: None,
            copy_threads: 0,
            closed: false,
        };
        let wake = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK);
        Ok(Self {
            path: std::path::absolute(path).unwrap_or_else(|_| path.into()),
            state: Mutex::new(state),
            connected: Outcome::default(),
            wake: wake.map_err(|cause| exhausted("an eventfd", cause.into()))?,
            jobs: Condvar::default(),
            fences: Condvar::default(),
            chores: Condvar::default(),
            copiers: Copiers::default(),
            has_gpu_threads: Mutex::new(false),
            threads: Mutex::default(),
            crew: Mutex::default(),
            generation: fork::generation(),
        })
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
        state.sort_messages();
        state.queues.flush();
        // A caller that waits for news goes before the other worker, which then only hears of its end.
        if !state.engine.has_events() {
            state.tell_workers();
        }
        // The reactor learns of a broken socket by reading it, and retries a full one.
        let stuck =
            state.link.as_mut().is_some_and(|link| link.outgoing.flush(&*link.socket).is_err());
        while let Some(event) = state.engine.poll_event() {
            state.announce(event);
        }
        state.tell_workers();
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
}

impl State {
    /// Ends every transfer, and every call that waits for the agent.
    pub fn end_all(&mut self, error: Error) {
        self.fail_registrations(&error);
        self.engine.end_all(Instant::now(), error);
    }

    /// Ends the calls that wait for a pool's first registration.
    pub fn fail_registrations(&self, error: &Error) {
        self.pools.values().for_each(|registration| registration.answer(Err(error.clone())));
    }

    /// Queues each of the engine's messages for the agent or for a channel.
    pub fn sort_messages(&mut self) {
        let now = Instant::now();
        while let Some(message) = self.channels.poll_message(now, &mut self.engine) {
            if !self.queues.answer(&message)
                && let Some(link) = &mut self.link
            {
                link.outgoing.push(&message, None);
            }
        }
    }

    fn tell_workers(&mut self) {
        self.wires.catch_up(&mut self.channels);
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
            Event::PullsWait(name, pulls) => {
                if let Some((arrivals, _)) = self.arrivals.remove(&name) {
                    arrivals.set(Some(pulls));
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

pub fn exhausted(what: &str, cause: std::io::Error) -> Error {
    ErrorKind::Limit.because(format!("cannot create {what}: {cause}; raise this process's limits"))
}
