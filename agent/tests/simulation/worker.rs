//! A worker's library: the real [`Engine`], driven as `client::{reactor, registry, copier}` drive it.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::time::Instant;

use fastrand::Rng;
use kvferry::{Error, ErrorKind};
use kvferry_core::channels::Channels;
use kvferry_core::engine::{Engine, Job};
use kvferry_core::limits::{HEARTBEAT, SILENCE};
use kvferry_core::wire::local::{Gpu, Holding, Memory, Slot, ToAgent, ToWorker};
use kvferry_core::wire::{PoolId, SegmentId};

use crate::cache::Cache;
use crate::memory::{ROOM, Slots};
use crate::network::Socket;
use crate::requests::Ledger;
use crate::time::{Life, MS, Micros, Process, Who};
use crate::world::World;

const RECONNECT: Micros = 100 * MS;
const POOL_TOKENS: usize = 96;

/// The place that a worker's successor takes over.
#[derive(Clone, Copy, Debug)]
pub struct Seat {
    pub node: usize,
    pub model: usize,
    pub rank: usize,
}

impl Seat {
    /// Its last byte names the seat, by which `scripts/test-mutations` finds a pool's successor.
    fn new_pool(self, rng: &mut Rng) -> PoolId {
        PoolId(rng.u64(..) & !0xff | (self.model << 4 | self.rank) as u64)
    }
}

pub struct Worker {
    pub process: Process,
    pub seat: Seat,
    pub engine: Engine,
    pub channels: Channels,
    pub cache: Cache,
    pub pool: PoolId,
    pub ledger: Ledger,
    /// Whether it registers its pool as a GPU's.
    gpu: bool,
    /// Whether it says that it cannot map a device ring.
    pub lacks_ipc: bool,
    /// Such a worker is played by one that speaks version 1, and so is given no queues.
    pub first_release: bool,
    direct: bool,
    threads: u32,
    /// Copies that are inside their gates, for slots and for frames.
    pub copying: u32,
    connection: Option<Connection>,
    asleep_until: Micros,
}

struct Connection {
    socket: usize,
    heard: Instant,
    beat: Instant,
    segments: BTreeMap<SegmentId, Slots>,
    /// Which queue each unanswered request came by.
    origins: BTreeMap<Slot, usize>,
    registered: bool,
    /// Whether it is only kept to see out the direct reads.
    leaving: bool,
    /// Whether the agent has given up on it, which the worker may not know yet.
    dismissed: bool,
    /// Whether it was made with offers from an earlier one, which the agent had given up on.
    rejoined: bool,
}

impl Worker {
    pub fn unrest(&self) -> Option<&'static str> {
        let attached = |c: &Connection| c.registered && !c.leaving && !c.dismissed;
        if self.process.is_dead() || !self.connection.as_ref().is_some_and(attached) {
            return Some("a worker has no agent");
        }
        (self.engine.holding() != Holding::default()).then_some("a worker holds blocks")
    }

    /// Whether it has transfers that need this connection.
    pub fn depends_on(&self, socket: usize) -> bool {
        let in_use = |c: &Connection| {
            c.socket == socket && !c.leaving && !c.dismissed && (c.registered || !c.rejoined)
        };
        !self.process.is_dead()
            && self.connection.as_ref().is_some_and(in_use)
            && self.engine.holding() != Holding::default()
            && self.copying == 0
    }

    pub fn dismissed_from(&mut self, socket: usize) {
        if let Some(connection) = self.connection.as_mut().filter(|c| c.socket == socket) {
            connection.dismissed = true;
        }
    }

    /// One that is `dropped` for being silent keeps its offers.
    fn leave(&mut self, now: Instant, error: Error, dropped: bool) {
        if !std::mem::replace(&mut self.connection.as_mut().unwrap().leaving, true) {
            if dropped && self.engine.is_connected() {
                self.engine.dropped(now, error);
            } else {
                self.engine.end_all(now, error);
            }
            self.channels.clear();
        }
    }
}

fn lost() -> Error {
    ErrorKind::AgentUnavailable.because("the agent is gone")
}

impl World {
    pub fn start_worker(&mut self, seat: Seat) {
        let (worker, ranks) = (self.workers.len(), self.models[seat.model].len());
        let tokens = self.log.as_ref().map_or(POOL_TOKENS, |log| log.tokens * (1 + log.spare));
        // Neither the first release nor the direct path has failover.
        let (drawn, striped) = (self.log.is_none(), self.weather.cards_only);
        let new = Worker {
            process: Process::new(&mut self.rng),
            seat,
            engine: Engine::new(self.rng.u64(..)),
            channels: Channels::default(),
            cache: Cache::new(&mut self.rng, seat.rank, ranks, tokens),
            pool: seat.new_pool(&mut self.rng),
            ledger: Ledger::default(),
            gpu: drawn && !self.one_in(4),
            lacks_ipc: !self.sites[seat.node].insists() && self.one_in(16),
            first_release: !striped && self.channels.is_none() && self.one_in(12),
            direct: !striped && !self.one_in(4),
            threads: if drawn { self.rng.u32(1..=3) } else { 16 },
            copying: 0,
            connection: None,
            asleep_until: 0,
        };
        self.trace(Who::Worker(worker), format_args!("starts with {:?}, {seat:?}", new.pool));
        self.workers.push(new);
        self.models[seat.model][seat.rank] = worker;
        self.connect(worker);
    }

    pub fn kill_worker(&mut self, worker: usize) {
        self.workers[worker].process.life = Life::Dead;
        self.close_descriptors(Who::Worker(worker));
        if let Some(connection) = self.workers[worker].connection.take() {
            self.tell_agent(connection.socket, None);
        }
    }

    /// Closes the pool, and registers its memory as a new one.
    pub fn replace_pool(&mut self, index: usize) {
        let (now, pool) = (self.clock(index), self.workers[index].seat.new_pool(&mut self.rng));
        let worker = &mut self.workers[index];
        worker.engine.remove_pool(now, std::mem::replace(&mut worker.pool, pool));
        worker.ledger.keys = 0;
        self.publish(index);
        self.register(index);
    }

    pub fn clock(&self, worker: usize) -> Instant {
        self.workers[worker].process.clock(self.now)
    }

    fn connect(&mut self, worker: usize) {
        let agent = self.nodes[self.workers[worker].seat.node];
        if self.agents[agent].process.is_dead() {
            let now = self.clock(worker);
            self.workers[worker].engine.end_all(now, lost());
            self.publish(worker);
            return self.after(RECONNECT, Who::Worker(worker), move |world| world.connect(worker));
        }
        let (socket, now) = (self.open_socket(worker, agent), self.clock(worker));
        let rejoined = self.workers[worker].engine.holding() != Holding::default();
        self.workers[worker].connection = Some(Connection {
            socket,
            heard: now,
            beat: now,
            segments: Default::default(),
            origins: Default::default(),
            registered: Default::default(),
            leaving: Default::default(),
            dismissed: Default::default(),
            rejoined,
        });
        self.react(worker);
    }

    fn disconnect(&mut self, index: usize) {
        self.trace(Who::Worker(index), format_args!("disconnects"));
        let now = self.clock(index);
        let worker = &mut self.workers[index];
        worker.leave(now, lost(), false);
        let socket = worker.connection.take().unwrap().socket;
        worker.channels.clear();
        worker.engine.disconnected(now);
        worker.ledger.forget_legs();
        self.tell_agent(socket, None);
        self.publish(index);
        self.after(RECONNECT, Who::Worker(index), move |world| world.connect(index));
    }

    fn register(&mut self, index: usize) {
        let worker = &mut self.workers[index];
        let Some(connection) = worker.connection.as_mut().filter(|_| worker.engine.is_connected())
        else {
            return;
        };
        connection.registered = false;
        let share = ToAgent::Share { memory: Memory::Host, len: worker.cache.bytes() };
        let gpu = worker.gpu.then(|| Gpu { uuid: [0; 16], pci_bus_id: String::new() });
        let host_ring = (worker.gpu && worker.lacks_ipc).then(|| "it has no CUDA IPC".into());
        let register = ToAgent::Register { pool: worker.pool, gpu, host_ring };
        let socket = connection.socket;
        for message in worker.direct.then_some(share).into_iter().chain([register]) {
            self.tell_agent(socket, Some(message));
        }
    }

    pub fn worker_reads(&mut self, socket: usize, message: Option<ToWorker>, file: Option<Slots>) {
        let Socket { worker: index, .. } = self.sockets[socket];
        if !matches!(message, Some(ToWorker::Heartbeat)) {
            self.trace(Who::Worker(index), format_args!("from socket {socket}: {message:?}"));
        }
        let now = self.clock(index);
        let has_descriptor = matches!(message, Some(ToWorker::Connection(_)));
        let fd = has_descriptor.then(|| self.sockets[socket].descriptors.pop_front().unwrap());
        let worker = &mut self.workers[index];
        let Some(connection) = worker.connection.as_mut().filter(|c| c.socket == socket) else {
            return fd.into_iter().for_each(|fd| self.close_descriptor(fd));
        };
        connection.heard = now;
        worker.engine.heard();
        match message {
            None => return self.disconnect(index),
            Some(ToWorker::Welcome(welcome)) => {
                worker.engine.connected(welcome);
                self.register(index);
            }
            Some(ToWorker::Goodbye(error)) => {
                let dropped = error.kind() == ErrorKind::AgentUnavailable;
                worker.leave(now, error, dropped);
            }
            Some(ToWorker::Segment { id, .. }) => {
                drop(connection.segments.insert(id, file.unwrap()))
            }
            Some(ToWorker::Unmap { id }) => drop(connection.segments.remove(&id)),
            Some(ToWorker::Registered { pool, .. }) if pool != worker.pool => {}
            Some(ToWorker::Registered { outcome: Err(error), .. }) => {
                worker.leave(now, error, false)
            }
            Some(ToWorker::Registered { pool, outcome: Ok((_, direct)) }) => {
                worker.engine.add_pool(pool, worker.cache.layout.clone(), direct);
                connection.registered = true;
            }
            Some(ToWorker::Queue) => self.take_queue(socket),
            Some(ToWorker::Connection(new)) => self.take_connection(index, &new, fd.unwrap()),
            Some(message) => {
                worker.ledger.hear(now, &message);
                worker.channels.handle(now, message, &mut worker.engine);
            }
        }
        self.react(index);
    }

    pub fn worker_reads_queue(&mut self, socket: usize, card: usize, message: ToWorker) {
        let index = self.sockets[socket].worker;
        self.trace(Who::Worker(index), format_args!("from card {card}: {message:?}"));
        let now = self.clock(index);
        let worker = &mut self.workers[index];
        let Some(connection) = worker.connection.as_mut().filter(|c| c.socket == socket) else {
            return;
        };
        if let ToWorker::Fill { slot, .. } | ToWorker::Arrived { slot, .. } = message {
            connection.origins.insert(slot, card);
        }
        let arrival = match message {
            ToWorker::Arrived { leg, .. } => Some(worker.ledger.arrived_by(leg, card)),
            _ => None,
        };
        worker.ledger.hear(now, &message);
        worker.engine.handle(now, message);
        arrival.flatten().into_iter().for_each(|what| self.note(what));
        self.react(index);
    }

    /// One turn of the reactor's loop.
    pub fn react(&mut self, index: usize) {
        self.publish(index);
        let now = self.clock(index);
        let worker = &mut self.workers[index];
        let Some(connection) = &mut worker.connection else { return };
        let (socket, beats) = (connection.socket, now >= connection.beat);
        if beats {
            connection.heard = now.min(connection.heard + (now - connection.beat));
            connection.beat = now + HEARTBEAT;
        }
        let beat = connection.beat;
        if beats && now > connection.heard + SILENCE {
            match worker.engine.is_connected() {
                true => _ = worker.engine.silent(now, lost()),
                false => worker.leave(now, lost(), false),
            }
        }
        worker.engine.handle_timeout(now);
        if beats {
            worker.channels.tick(now, &mut worker.engine);
            self.tell_agent(socket, Some(ToAgent::Heartbeat));
        }
        self.start_copies(index);
        self.publish(index);

        let worker = &mut self.workers[index];
        let (due, reading) = (worker.engine.poll_timeout(), worker.engine.awaits_reads());
        if worker.copying == 0 && !reading {
            worker.ledger.assert_punctual(now, due);
        }
        if worker.connection.as_ref().is_some_and(|c| c.leaving) && !reading {
            return self.disconnect(index);
        }
        let wake = worker.process.when(due.map_or(beat, |due| due.min(beat)));
        if worker.asleep_until <= self.now || wake < worker.asleep_until {
            worker.asleep_until = wake;
            self.at(wake, Who::Worker(index), move |world| {
                if world.workers[index].asleep_until == wake {
                    world.react(index);
                }
            });
        }
    }

    fn start_copies(&mut self, index: usize) {
        let now = self.clock(index);
        while self.workers[index].copying < self.workers[index].threads {
            let worker = &mut self.workers[index];
            let connection = worker.connection.as_ref().unwrap();
            let mapped = |slot: Slot| {
                connection.segments.contains_key(&slot.segment)
                    || !connection.origins.contains_key(&slot)
            };
            let Some(job) = worker.engine.poll_job_in(now, mapped) else { return };
            let slots = connection.segments.get(&job.slot.segment).expect("a job's ring is mapped");
            let (slots, socket, node) = (slots.clone(), connection.socket, worker.seat.node);
            worker.copying += 1;
            let delay = self.latency(node);
            self.after(delay, Who::Worker(index), move |world| {
                world.copy(index, socket, job, &slots)
            });
        }
    }

    fn copy(&mut self, index: usize, socket: usize, job: Job, slots: &Slots) {
        assert!(job.len <= ROOM);
        let slot = slots.borrow_mut()[job.slot.index as usize].as_mut_ptr() as usize;
        // SAFETY: the pool is in host memory, and the slot, which nothing borrows, holds the job.
        let checksum = unsafe { job.copy_on_host(slot) };
        let now = self.clock(index);
        self.trace(Who::Worker(index), format_args!("has copied {:?}", job.slot));
        if self.workers[index].connection.as_ref().is_none_or(|c| c.socket != socket) {
            self.note("copy outlived its agent");
        }
        let worker = &mut self.workers[index];
        worker.cache.audit();
        worker.copying -= 1;
        worker.engine.finish_job(now, job, Ok(checksum));
        self.react(index);
    }

    pub fn publish(&mut self, index: usize) {
        let now = self.clock(index);
        loop {
            let worker = &mut self.workers[index];
            let Some(message) = worker.channels.poll_message(now, &mut worker.engine) else {
                break;
            };
            worker.ledger.assert_leased(now, &message);
            let Some(Connection { socket, origins, .. }) = &mut worker.connection else { continue };
            let queue = match &message {
                ToAgent::Filled { slot, .. } | ToAgent::Emptied { slot } => origins.remove(slot),
                _ => None,
            };
            match (*socket, queue) {
                (socket, Some(card)) => self.queue_to_card(socket, card, message),
                (socket, None) => self.tell_agent(socket, Some(message)),
            }
        }
        while let Some(event) = self.workers[index].engine.poll_event() {
            self.trace(Who::Worker(index), format_args!("{event:?}"));
            self.announce(index, event);
        }
        self.catch_up(index);
    }
}
