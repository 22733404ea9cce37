//! An agent: the real [`Core`], driven as `server::hub` drives it.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use kvferry::{Error, ErrorKind, Transport};
use kvferry_agent::policy::DialPolicy;
use kvferry_agent::protocol::negotiation::first_over_rings;
use kvferry_agent::protocol::{Action, Core, LinkId, RailId, WorkerId};
use kvferry_core::wire::Hello;
use kvferry_core::wire::local::{PathPolicy, ToAgent, ToWorker, Welcome};
use kvferry_core::wire::transfer::{Outcome, Transfer};

use crate::cards::{Mover, Task, Thread};
use crate::gpu::Gpu;
use crate::memory::Memory;
use crate::network::address;
use crate::site::Site;
use crate::time::{Life, MS, Micros, Process, SECOND, Who};
use crate::world::World;

pub struct Agent {
    pub process: Process,
    pub died: Option<Micros>,
    pub node: usize,
    pub site: Site,
    pub core: Core,
    pub memory: Memory,
    pub gpu: Gpu,
    pub sockets: BTreeMap<WorkerId, usize>,
    /// Of its open links and rails.
    pub wires: BTreeMap<LinkId, usize>,
    /// Of every rail that it has had.
    pub rails: BTreeMap<RailId, usize>,
    pub movers: Vec<Mover>,
}

impl Agent {
    pub fn unrest(&self) -> Option<&'static str> {
        let status = self.core.status();
        let counts = [
            (u64::from(status.draining), "an agent is draining"),
            (status.offers + status.pulls + status.held_blocks, "an agent reports transfers"),
            (status.legs, "a leg is open"),
            (status.slots_in_use, "a slot is in use"),
            (status.lent_segments, "a segment is lent"),
            (status.quarantined_segments, "a segment is in quarantine"),
            (status.notices, "a notice is waiting"),
        ];
        counts.into_iter().find(|(count, _)| *count > 0).map(|(_, what)| what)
    }
}

/// Nobody here lies, so nobody may be accused of it.
pub fn assert_no_accusation(error: &Error) {
    assert_ne!(error.kind(), ErrorKind::Protocol, "an honest party was blamed: {error}");
}

impl World {
    pub fn start_agent(&mut self, node: usize) {
        let (agent, process) = (self.agents.len(), Process::new(&mut self.rng));
        let transport = if self.rdma { Transport::Rdma } else { Transport::Tcp };
        let site = self.sites[node];
        let setup = self.channels.clone().filter(|_| !site.first_release);
        let transports = setup.as_ref().map_or(vec![transport], |setup| setup.transports.clone());
        let transport = first_over_rings(&transports).unwrap_or(transports[0]);
        let welcome = Welcome { address: address(node), transport, path: PathPolicy::Direct };
        let mut core = Core::new(process.clock(self.now), welcome, DialPolicy::default())
            .with_transports(transports, setup.map_or(1, |setup| setup.connections))
            .with_gpus(site.choice(), site.process(agent));
        if self.log.is_none() && !site.first_release {
            core = core.with_endings(Duration::from_secs(agent as u64 % 2));
        }
        let mut movers = Vec::new();
        if let Some(hardware) = self.fabric.hardware(node).filter(|_| !site.first_release) {
            movers.resize_with(hardware.cards.len(), Mover::default);
            core = core.with_hardware(hardware);
        }
        self.agents.push(Agent {
            process,
            died: None,
            node,
            site,
            core,
            memory: Memory::default(),
            gpu: Gpu::default(),
            sockets: BTreeMap::new(),
            wires: BTreeMap::new(),
            rails: BTreeMap::new(),
            movers,
        });
        self.nodes[node] = agent;
        self.trace(Who::Agent(agent), format_args!("starts at {}, {site:?}", address(node)));
        self.keep_time(agent);
    }

    /// Ends the process, and starts another on its address a while later.
    pub fn restart_agent(&mut self, agent: usize) {
        let Agent { process, node, .. } = &mut self.agents[agent];
        let node = *node;
        if matches!(std::mem::replace(&mut process.life, Life::Dead), Life::Dead) {
            return;
        }
        self.agents[agent].died = Some(self.now);
        self.report_exit(agent);
        self.close_descriptors(Who::Agent(agent));
        self.wires_of(agent).into_iter().for_each(|wire| self.cut(wire, Some(agent)));
        for socket in 0..self.sockets.len() {
            if self.sockets[socket].agent == agent {
                self.tell_worker(socket, None);
            }
        }
        let delay = self.spread(4 * SECOND);
        self.weather.unsettle(self.now + delay + SECOND);
        self.after(delay, Who::Nature, move |world| world.start_agent(node));
    }

    pub fn drain(&mut self, agent: usize) {
        self.drive(agent, |core, _| core.drain());
        self.leave_once_drained(agent);
    }

    fn leave_once_drained(&mut self, agent: usize) {
        if !self.agents[agent].core.is_drained() {
            let delay = (10 * MS).max(self.spread(500 * MS));
            return self.after(delay, Who::Agent(agent), move |w| w.leave_once_drained(agent));
        }
        for &socket in self.agents[agent].sockets.values() {
            let worker = &self.workers[self.sockets[socket].worker];
            assert!(!worker.depends_on(socket), "a drained agent leaves a worker in mid-transfer");
        }
        self.note("agent drained");
        self.restart_agent(agent);
    }

    fn keep_time(&mut self, agent: usize) {
        let next = self.drive(agent, |core, now| {
            core.handle_timeout(now);
            core.poll_timeout()
        });
        let at = self.agents[agent].process.when(next);
        self.at(at, Who::Agent(agent), move |world| world.keep_time(agent));
    }

    pub fn accept_worker(&mut self, socket: usize) {
        let index = self.sockets[socket].agent;
        let old = self.workers[self.sockets[socket].worker].first_release;
        let (agent, version) =
            (&mut self.agents[index], if old { 1 } else { Hello::default().newest });
        let id = agent.core.worker_connected(agent.process.clock(self.now), None, version).unwrap();
        agent.sockets.insert(id, socket);
        self.sockets[socket].id = Some(id);
        self.drive(index, |_, _| {});
    }

    pub fn agent_reads(&mut self, socket: usize, message: Option<ToAgent>) {
        let (agent, id) = (self.sockets[socket].agent, self.sockets[socket].id.unwrap());
        if !matches!(message, Some(ToAgent::Heartbeat)) {
            self.trace(Who::Agent(agent), format_args!("from {id:?}: {message:?}"));
        }
        if let Some(ToAgent::Emptied { slot }) = message {
            self.agents[agent].memory.emptied(slot);
        }
        self.drive(agent, |core, now| match message {
            Some(message) => core.handle_worker(now, id, message),
            None => core.worker_gone(now, id),
        });
    }

    /// Gives the protocol an event, and does what follows from it.
    pub fn drive<R>(&mut self, agent: usize, event: impl FnOnce(&mut Core, Instant) -> R) -> R {
        let Agent { core, process, .. } = &mut self.agents[agent];
        let result = event(core, process.clock(self.now));
        self.log.iter_mut().for_each(|log| log.front_events += 1);
        loop {
            self.let_a_card_in(agent);
            let Some(action) = self.agents[agent].core.poll_action() else { return result };
            self.log.iter_mut().for_each(|log| log.front_does(&action));
            self.perform(agent, action);
        }
    }

    fn perform(&mut self, agent: usize, action: Action) {
        let Agent { sockets, wires, rails, memory, gpu, .. } = &mut self.agents[agent];
        match action {
            Action::ToWorker(worker, message) => {
                let Some(&socket) = sockets.get(&worker) else { return };
                match &message {
                    ToWorker::Arrived { slot, .. } => memory.hand_over(*slot),
                    ToWorker::ChannelDown { error, .. } => assert_no_accusation(error),
                    ToWorker::Goodbye(error) => {
                        assert_no_accusation(error);
                        self.workers[self.sockets[socket].worker].dismissed_from(socket);
                        self.note("worker dismissed");
                    }
                    _ => {}
                }
                self.tell_worker(socket, Some(message));
            }
            Action::HangUp(worker) => {
                let socket = sockets.remove(&worker).unwrap();
                self.threads(agent).for_each(|it| self.assign(it, Task::WorkerGone(worker)));
                self.tell_worker(socket, None);
            }
            Action::OpenQueues(worker) => {
                let socket = sockets[&worker];
                self.open_queues(socket);
            }
            Action::Wake(card) => self.wake_card(Thread { agent, card: card.0 as usize }),
            Action::Try(trial) => self.try_out(agent, trial),
            Action::CloseRail(rail) => self.close_rail(agent, rail),
            Action::Dial(link, peer) => self.dial(agent, link, peer),
            Action::ToSource(link, message) => {
                let wire = wires[&link];
                memory.tell_source(wire, &message);
                self.check_to_source(wire, &message);
                self.tell_source(wire, message);
            }
            Action::ToSink(link, message) => {
                let wire = wires[&link];
                self.check_to_sink(agent, wire, &message);
                self.tell_sink(wire, message);
            }
            Action::Close(link, error) => {
                assert_no_accusation(&error);
                let wire = wires.remove(&link).unwrap();
                self.trace(Who::Agent(agent), format_args!("closes {link:?}: {error}"));
                self.wires[wire].reason = Some(error);
                self.cut(wire, Some(agent));
                self.tell_cards_down(agent, link, wire);
                self.await_quiet(agent, link, wire);
            }
            Action::Allocate(order) => self.allocate(agent, order),
            Action::Free { segment, quarantined } => {
                gpu.free(segment, quarantined);
                memory.free(segment, quarantined);
            }
            Action::Rekey(segment) => self.rekey(agent, segment),
            Action::Watch { pid, .. } => self.watch(agent, pid),
            Action::Reach(reach) => self.reach(agent, reach),
            Action::Leave(link, segment) if link == LinkId::LOCAL || wires.contains_key(&link) => {
                gpu.leave(link, segment);
            }
            Action::Write(write) => {
                assert!(!rails.contains_key(&write.link), "the front thread writes on a rail");
                self.write(agent, write);
            }
            Action::Store(link, slot, bytes) => {
                let wire = wires[&link];
                self.land(agent, Some(wire), slot, &bytes, 0..bytes.len());
            }
            Action::Read(read) => self.read(agent, read),
            Action::Connect(connect) => self.connect_all(agent, connect),
            Action::Ended(ending) => {
                let Transfer { bytes, total_bytes, .. } = ending.transfer;
                let whole = ending.outcome != Outcome::Done || total_bytes == Some(bytes);
                assert!(whole, "a transfer is logged as done, and short: {ending:?}");
                self.note("ending reported");
            }
            // Nothing else bears on a transfer.
            _ => {}
        }
    }
}
