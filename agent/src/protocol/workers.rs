//! The local workers: their messages, their memory and their departure.

use std::time::{Duration, Instant};

use kvferry::{Error, ErrorKind, Result, Transport};
use kvferry_core::limits::SILENCE;
use kvferry_core::wire::PoolId;
use kvferry_core::wire::local::{Backlog, Holding, Memory, PathPolicy, ToAgent, ToWorker, Welcome};

use super::refusal::{relayable, require};
use super::sink::LegRequest;
use super::{Action, Core, Ending, Measure, Place, RingId, WorkerId, limits};

#[derive(Debug)]
pub(super) struct Worker {
    pub pid: Option<u32>,
    pub holding: Holding,
    /// Of the legs on its channels. Ended waits are in the agent's own sum, which outlives it.
    pub backlog: Backlog,
    state: WorkerState,
    pub heard: Instant,
    /// When nothing last waited for it.
    pub spared: Instant,
    pub beat: Instant,
    /// The regions of the pool that it is about to register.
    shares: Vec<(Memory, u64)>,
    /// Whether it has confirmed that it starts nothing new.
    draining: bool,
    has_queues: bool,
}

#[derive(Debug, PartialEq, Eq)]
enum WorkerState {
    /// It has asked for status, transfers or a probe at most.
    Visiting,
    Attached,
    /// Its socket stays open for as long as direct reads may write to its pools.
    Leaving,
}

impl Worker {
    pub fn is_attached(&self) -> bool {
        self.state == WorkerState::Attached
    }

    pub fn is_leaving(&self) -> bool {
        self.state == WorkerState::Leaving
    }

    pub fn is_drained(&self) -> bool {
        !self.is_attached() || (self.draining && self.holding == Holding::default())
    }
}

impl Core {
    /// A connection on the socket has agreed on a version.
    pub fn worker_connected(
        &mut self,
        now: Instant,
        pid: Option<u32>,
        version: u16,
    ) -> Result<WorkerId> {
        if self.workers.len() >= limits::WORKERS {
            let why = format!("the agent has reached its limit of {} clients", limits::WORKERS);
            return Err(ErrorKind::Limit.because(why));
        }
        let id = self.last_worker.fresh();
        let worker = Worker {
            pid,
            holding: Holding::default(),
            backlog: Backlog::default(),
            state: WorkerState::Visiting,
            heard: now,
            spared: now,
            beat: now,
            shares: Vec::new(),
            draining: false,
            has_queues: false,
        };
        self.workers.insert(id, worker);
        self.cx.versions.insert(id, version);
        let welcome = Welcome { transport: self.cx.welcome_transport(id), ..self.welcome };
        self.cx.tell_worker(id, ToWorker::Welcome(welcome));
        if self.silence != SILENCE && version >= 2 {
            self.cx.tell_worker(id, ToWorker::Silence(self.silence));
        }
        Ok(id)
    }

    /// The agent's first transport, as far as the worker's version can name it.
    pub fn transport_for(&self, worker: WorkerId) -> Transport {
        self.cx.welcome_transport(worker)
    }

    /// Whether the worker has more unsent than [`limits::CONGESTED_BYTES`].
    pub fn worker_congested(&mut self, worker: WorkerId, congested: bool) {
        match congested {
            true => self.cx.congested.insert(worker),
            false => self.cx.congested.remove(&worker),
        };
    }

    /// [`ToAgent::Status`] and [`ToAgent::Remap`] only count as signs of life: the caller answers them.
    pub fn handle_worker(&mut self, now: Instant, id: WorkerId, message: ToAgent) {
        self.cx.now = now;
        let Some(worker) =
            self.workers.get_mut(&id).filter(|worker| worker.state != WorkerState::Leaving)
        else {
            return;
        };
        worker.heard = now;
        let visits =
            matches!(message, ToAgent::Status | ToAgent::Probe { .. } | ToAgent::ListTransfers);
        if worker.state == WorkerState::Visiting && !visits {
            worker.state = WorkerState::Attached;
            tracing::debug!(worker = id.0, pid = worker.pid, "a worker has attached");
            if let Some(slow) = self.slow.filter(|_| self.cx.version_of(id) >= 3) {
                self.cx.tell_worker(id, ToWorker::Record { slow });
            }
            if self.draining {
                self.cx.tell_worker(id, ToWorker::Draining);
            }
        }
        if let Err(error) = self.dispatch(id, message) {
            self.dismiss(now, id, error);
        }
    }

    fn dispatch(&mut self, id: WorkerId, message: ToAgent) -> Result<()> {
        let Self { workers, pools, source, sink, cx, .. } = self;
        let worker = workers.get_mut(&id).expect("it was just heard");
        match message {
            ToAgent::Heartbeat | ToAgent::Status | ToAgent::Remap { .. } => {}
            ToAgent::Holding(holding) => worker.holding = holding,
            ToAgent::Backlog(backlog) => {
                source.channels.waited = source.channels.waited.saturating_add(backlog.waited);
                worker.backlog = Backlog { waited: Duration::ZERO, ..backlog };
            }
            ToAgent::Draining => worker.draining = true,
            ToAgent::PullEnded(outcome) => cx.act(Action::Measured(Measure::PullEnded(outcome))),
            ToAgent::OfferEnded(end) => cx.act(Action::Measured(Measure::OfferEnded(end))),
            ToAgent::Ended(transfer, outcome) => {
                let mut ending = Ending { pid: worker.pid, transfer: *transfer, outcome };
                require(ending.transfer.check().is_ok(), "a transfer's names are too long")?;
                cx.name_transports(std::slice::from_mut(&mut ending.transfer));
                cx.act(Action::Ended(ending.into()));
            }
            ToAgent::ListTransfers => {
                require(
                    cx.version_of(id) >= 3,
                    "a question of version 3 came from an older client",
                )?;
                self.inquire(id);
            }
            ToAgent::Transfers(listing) => self.listed(id, listing),
            ToAgent::Probe { agent } => sink.probes.ask(id, agent, &mut sink.routes, cx),
            ToAgent::Share { memory, len } => {
                let direct = cx.nixl_transport() == Some(Transport::Rdma)
                    && self.welcome.path != PathPolicy::Staged;
                if direct && worker.shares.len() <= limits::DIRECT_REGIONS {
                    worker.shares.push((memory, len));
                }
            }
            ToAgent::Register { pool, gpu, host_ring } => {
                relayable(gpu.as_ref().map_or(0, |gpu| gpu.pci_bus_id.len()))?;
                let host_ring = host_ring.map(|why| why.chars().take(256).collect());
                let place = Place { worker: id, pid: worker.pid, gpu, host_ring };
                let shares = std::mem::take(&mut worker.shares);
                let uses_queues = cx.hardware.is_some() && cx.version_of(id) >= 2;
                if uses_queues && !std::mem::replace(&mut worker.has_queues, true) {
                    cx.act(Action::OpenQueues(id));
                }
                self.register(pool, place, shares);
            }
            ToAgent::Unregister { pool } => {
                let why = "the offering worker has closed the ticket's pool";
                self.unregister(id, pool, &ErrorKind::SourceLost.because(why));
            }
            ToAgent::Open { leg, pool, agent, open } => {
                let (worker, began) = (id, cx.now);
                let request = LegRequest { worker, leg, pool, agent, open, began, repeated: false };
                sink.open(request, pools, cx)?;
            }
            ToAgent::Start { leg } => sink.start(id, leg, cx),
            ToAgent::Ask { leg, question } => sink.ask(id, leg, question, cx)?,
            ToAgent::Read { leg, runs } => sink.read(id, leg, runs, cx),
            ToAgent::Emptied { slot } | ToAgent::Filled { slot, .. } => {
                cx.card(cx.owner_of(slot.segment), |card| card.handle_worker(id, message))?;
            }
            ToAgent::Close { leg } => sink.close(id, leg, cx),
            ToAgent::Notify { agent, pool, notice } => {
                require(notice.0.len() <= limits::NOTICE_BYTES, "a notice is too large")?;
                sink.routes.notify(agent, pool, notice, cx);
            }
            ToAgent::Reply { leg, reply } => {
                relayable(reply.0.len())?;
                source.reply(id, leg, reply, cx);
            }
            ToAgent::Ready { leg, bytes } => source.ready(id, leg, bytes, cx),
            ToAgent::Refuse { leg, error } => {
                relayable(error.to_string().len())?;
                source.refuse(id, leg, error, cx);
            }
            // Channels of both kinds are numbered together, so at most one side knows this one.
            ToAgent::Report { channel, report } => {
                sink.channels.report(id, channel, &report, cx)?;
                source.channels.report(id, channel, &report, cx)?;
            }
            ToAgent::CloseChannel { channel, error } => {
                relayable(error.to_string().len())?;
                sink.channels.closed_by_worker(id, channel, &error, cx)?;
                source.channels.closed_by_worker(id, channel, &error, cx)?;
            }
        }
        Ok(())
    }

    fn register(&mut self, pool: PoolId, place: Place, shares: Vec<(Memory, u64)>) {
        let worker = place.worker;
        let unreachable = self.pools.rings_of(worker).find(|(id, ring)| {
            let unused = self.pools.of(worker).all(|(_, pool)| pool.ring != *id);
            let on_device = ring.place.gpu == place.gpu && ring.place.host_ring.is_none();
            place.host_ring.is_some() && on_device && unused
        });
        if let Some(ring) = unreachable.map(|(id, _)| id) {
            self.close_ring(ring, &ErrorKind::Closed.because("the pool was closed"));
        }
        if let Err(error) = self.pools.register(pool, place, shares, &mut self.cx) {
            self.cx.tell_worker(worker, ToWorker::Registered { pool, outcome: Err(error) });
        }
    }

    fn unregister(&mut self, worker: WorkerId, pool: PoolId, error: &Error) {
        if self.pools.remove(worker, pool) {
            self.source.pool_gone(worker, pool, error, &mut self.cx);
        }
    }

    /// The ring's pools must have been unregistered.
    fn close_ring(&mut self, id: RingId, error: &Error) {
        let Some(ring) = self.pools.remove_ring(id) else { return };
        for send in ring.sends {
            self.cx.tell_worker(ring.place.worker, ToWorker::Unmap { id: send.remote.id });
        }
        self.sink.fail_where(|lane| lane.1.ring == id, error, &mut self.cx);
        self.cx.each_card(|card| card.close_ring(id));
        self.cx.fallbacks.forget(id);
    }

    /// Cuts a worker off, and tells it why.
    pub fn dismiss(&mut self, now: Instant, id: WorkerId, error: Error) {
        if let Some(worker) =
            self.workers.get(&id).filter(|worker| worker.state != WorkerState::Leaving)
        {
            if worker.is_attached() {
                tracing::warn!(worker = id.0, pid = worker.pid, error = ?error.to_string(), "cutting off a worker");
            }
            self.cx.tell_worker(id, ToWorker::Goodbye(error));
            self.worker_gone(now, id);
        }
    }

    /// Frees all that the worker held.
    pub fn worker_gone(&mut self, now: Instant, id: WorkerId) {
        self.cx.now = now;
        let Some(worker) = self.workers.get_mut(&id) else { return };
        (worker.state, worker.holding) = (WorkerState::Leaving, Holding::default());
        let error = ErrorKind::SourceLost.because("the offering worker has died or frozen");
        for pool in self.pools.of(id).map(|(pool, _)| pool).collect::<Vec<_>>() {
            self.unregister(id, pool, &error);
        }
        let error = ErrorKind::AgentUnavailable.because("the worker has lost its agent");
        for ring in self.pools.rings_of(id).map(|(ring, _)| ring).collect::<Vec<_>>() {
            self.close_ring(ring, &error);
        }
        self.sink.worker_gone(id, &error, &mut self.cx);
        self.cx.congested.remove(&id);
        self.hang_up_if_done(id);
    }

    pub(super) fn hang_up_if_done(&mut self, id: WorkerId) {
        let leaving =
            self.workers.get(&id).is_some_and(|worker| worker.state == WorkerState::Leaving);
        if leaving && !self.sink.reads_for(id) {
            self.workers.remove(&id);
            self.cx.versions.remove(&id);
            self.cx.act(Action::HangUp(id));
        }
    }
}
