//! Unix sockets and control connections. Each keeps its own order, and none keeps pace with another.

use std::collections::VecDeque;
use std::net::SocketAddr;

use kvferry::{Error, ErrorKind};
use kvferry_agent::protocol::negotiation::Agreement;
use kvferry_agent::protocol::peer::{Secret, Terms, ToSink, ToSource};
use kvferry_agent::protocol::{LinkId, WorkerId};
use kvferry_core::limits;
use kvferry_core::wire::local::{ToAgent, ToWorker};

use crate::agent::Agent;
use crate::cards::Rail;
use crate::channels::Descriptor;
use crate::faults::Fault;
use crate::queues::Queue;
use crate::scale;
use crate::time::{Life, MS, Micros, Who};
use crate::world::World;

pub const SILENCE: Micros = limits::SILENCE.as_micros() as Micros;
const HANDSHAKE_RETRY: Micros = 300 * MS;

pub const SINK: usize = 0;
pub const SOURCE: usize = 1;

pub fn address(node: usize) -> SocketAddr {
    SocketAddr::from(([127, 0, 0, 1], node as u16 + 1))
}

pub struct Socket {
    pub agent: usize,
    pub worker: usize,
    /// The agent's name for it, once it has accepted.
    pub id: Option<WorkerId>,
    /// The connections that are on their way to the worker.
    pub descriptors: VecDeque<Descriptor>,
    /// One for each card, if the worker has been given them.
    pub queues: Vec<Queue>,
    /// When the last message reaches the agent, and the worker.
    last: [Micros; 2],
}

/// One link or rail. Its sink has dialled, and its source is missing until that has accepted.
pub struct Wire {
    ends: Vec<End>,
    /// What the sink has said before the handshake was over.
    unsent: Option<Vec<ToSource>>,
    pub cut: bool,
    /// Why an agent has closed it, which the other may hear.
    pub reason: Option<Error>,
    pub rail: Option<Rail>,
    /// When the last of its writes so far lands.
    pub last_landing: Micros,
}

struct End {
    agent: usize,
    link: LinkId,
    /// When the last message reaches it.
    last: Micros,
    /// Messages that would arrive later are lost.
    hears_until: Micros,
}

impl End {
    fn new(agent: usize, link: LinkId) -> Self {
        Self { agent, link, last: 0, hears_until: Micros::MAX }
    }
}

impl Wire {
    pub fn of_rail(agents: [usize; 2], rail: Rail) -> Self {
        let ends = agents.map(|agent| End::new(agent, LinkId::LOCAL)).into();
        Self { ends, unsent: None, cut: false, reason: None, rail: Some(rail), last_landing: 0 }
    }

    pub fn agent(&self, side: usize) -> usize {
        self.ends[side].agent
    }

    pub fn is_settled(&self) -> bool {
        self.cut || self.unsent.is_none()
    }

    pub fn sink(&self) -> usize {
        self.ends[SINK].agent
    }

    pub fn source(&self) -> usize {
        self.ends[SOURCE].agent
    }
}

// Sockets.
impl World {
    pub fn open_socket(&mut self, worker: usize, agent: usize) -> usize {
        let socket = self.sockets.len();
        self.sockets.push(Socket {
            agent,
            worker,
            id: None,
            descriptors: VecDeque::new(),
            queues: Vec::new(),
            last: [0; 2],
        });
        self.over_socket(socket, Who::Agent(agent), move |world| world.accept_worker(socket));
        socket
    }

    /// `None` is the end of the stream.
    pub fn tell_agent(&mut self, socket: usize, message: Option<ToAgent>) {
        let (who, message) = (Who::Agent(self.sockets[socket].agent), message.map(scale::up));
        self.over_socket(socket, who, move |world| world.agent_reads(socket, message));
    }

    /// `None` is the end of the stream.
    pub fn tell_worker(&mut self, socket: usize, message: Option<ToWorker>) {
        let Socket { agent, worker, .. } = self.sockets[socket];
        let file = match &message {
            Some(ToWorker::Segment { id, .. }) => Some(self.agents[agent].memory.slots(*id)),
            _ => None,
        };
        let message = message.map(scale::down);
        let read = move |world: &mut Self| world.worker_reads(socket, message, file);
        self.over_socket(socket, Who::Worker(worker), read);
    }

    fn over_socket(&mut self, socket: usize, to: Who, step: impl FnOnce(&mut Self) + 'static) {
        let at = self.now + self.latency(self.agents[self.sockets[socket].agent].node);
        let last = &mut self.sockets[socket].last[usize::from(matches!(to, Who::Worker(_)))];
        *last = at.max(*last);
        let at = *last;
        self.at(at, to, step);
    }
}

// Links.
impl World {
    pub fn dial(&mut self, agent: usize, link: LinkId, peer: SocketAddr) {
        let wire = self.wires.len();
        self.wires.push(Wire {
            ends: vec![End::new(agent, link)],
            unsent: Some(vec![]),
            cut: false,
            reason: None,
            rail: None,
            last_landing: 0,
        });
        self.agents[agent].wires.insert(link, wire);
        self.knock(wire, usize::from(peer.port() - 1));
        self.after(SILENCE, Who::Nature, move |world| {
            if !world.wires[wire].is_settled() {
                world.cut(wire, None);
            }
        });
    }

    fn knock(&mut self, wire: usize, node: usize) {
        let (agent, delay) = (self.nodes[node], self.latency(node));
        if self.wires[wire].cut {
            return;
        }
        if self.agents[agent].process.is_dead() {
            return self.after(HANDSHAKE_RETRY, Who::Nature, move |world| world.knock(wire, node));
        }
        self.after(delay, Who::Agent(agent), move |world| world.answer(wire, agent));
    }

    fn answer(&mut self, wire: usize, agent: usize) {
        if self.wires[wire].cut {
            return;
        }
        let caller = address(self.agents[self.wires[wire].sink()].node);
        let dialled = &self.wires[wire].ends[SINK];
        let sink = Terms::new(caller, self.agents[dialled.agent].core.proposal(Some(dialled.link)));
        let Agent { core, node, .. } = &self.agents[agent];
        let source = Terms::new(address(*node), core.proposal(None));
        let mut agreement = Agreement::between(&sink, &source).unwrap();
        let old = |agent: usize| self.agents[agent].site.first_release;
        agreement.device_loans &= !old(dialled.agent) && !old(agent);
        let link =
            self.drive(agent, |core, _| core.link_accepted(caller, agreement.clone())).unwrap();
        self.agents[agent].wires.insert(link, wire);
        self.wires[wire].ends.push(End::new(agent, link));
        let secret = Secret((wire as u128).to_le_bytes());
        let introduction = (self.speaks_version_2(wire))
            .then(|| self.drive(agent, |core, _| core.introduce(link, secret)));
        self.over_wire(wire, SINK, move |world, sink, link| {
            if let Some(source) = introduction {
                world.drive(sink, |core, _| core.introduced(link, source));
            }
            let unsent = world.wires[wire].unsent.take().unwrap();
            unsent.into_iter().for_each(|message| world.tell_source(wire, message));
            world.drive(sink, |core, now| core.link_up(now, link, agreement));
        });
    }

    pub fn tell_source(&mut self, wire: usize, message: ToSource) {
        match &mut self.wires[wire].unsent {
            Some(unsent) => unsent.push(message),
            None => self.over_wire(wire, SOURCE, |world, agent, link| {
                world.trace(Who::Agent(agent), format_args!("from {link:?}: {message:?}"));
                world.drive(agent, |core, now| core.handle_as_source(now, link, message));
            }),
        }
    }

    pub fn tell_sink(&mut self, wire: usize, message: ToSink) {
        let source = self.wires[wire].source();
        if matches!(message, ToSink::Reply { .. })
            && self.suffers(self.agents[source].node, Fault::SlowReply, 3)
        {
            let last = &mut self.wires[wire].ends[SINK].last;
            *last = (*last).max(self.now + 30 * self.pace);
            let delay = self.rng.u64(..60 * self.pace);
            if delay < 30 * self.pace {
                self.pending(delay, Who::Nature, move |world| world.cut(wire, Some(source)));
            }
        }
        self.over_wire(wire, SINK, move |world, agent, link| {
            world.trace(Who::Agent(agent), format_args!("from {link:?}: {message:?}"));
            world.agents[agent].memory.hear_source(wire, &message);
            world.drive(agent, |core, now| core.handle_as_sink(now, link, message));
        });
    }

    fn over_wire(
        &mut self,
        wire: usize,
        side: usize,
        step: impl FnOnce(&mut Self, usize, LinkId) + 'static,
    ) {
        let End { agent, link, last, .. } = self.wires[wire].ends[side];
        let at = last.max(self.now + self.fabric.distance + self.latency(self.agents[agent].node));
        self.wires[wire].ends[side].last = at;
        self.at(at, Who::Agent(agent), move |world| {
            let open = world.agents[agent].wires.contains_key(&link);
            if open && at <= world.wires[wire].ends[side].hears_until {
                step(world, agent, link);
            }
        });
    }

    pub fn wires_of(&self, agent: usize) -> Vec<usize> {
        self.agents[agent].wires.values().copied().collect()
    }

    /// Each end hears a little more, and learns of the loss in its own time. If an agent is the `cause`,
    /// its host may say so.
    pub fn cut(&mut self, wire: usize, cause: Option<usize>) {
        if self.wires[wire].rail.is_some() {
            return self.sever(wire);
        }
        if std::mem::replace(&mut self.wires[wire].cut, true) {
            return;
        }
        for side in 0..self.wires[wire].ends.len() {
            let (delay, refused) = (self.spread(SILENCE), cause.is_some() && self.rng.bool());
            let end = &mut self.wires[wire].ends[side];
            end.hears_until = self.now + self.rng.u64(..=self.pace);
            let (agent, link) = (end.agent, end.link);
            self.pending(delay, Who::Agent(agent), move |world| {
                world.trace(Who::Agent(agent), format_args!("loses {link:?}, refused: {refused}"));
                let heard = world.wires[wire].reason.clone().filter(|_| !world.one_in(3));
                let error = heard.unwrap_or(ErrorKind::PeerUnavailable.because("the link was cut"));
                world.agents[agent].wires.remove(&link);
                world.tell_cards_down(agent, link, wire);
                world.drive(agent, |core, now| core.link_down(now, link, &error, refused));
                world.await_quiet(agent, link, wire);
            });
        }
    }

    /// The agent has just frozen. Its links are lost if it stays so.
    pub fn time_out_links(&mut self, agent: usize) {
        let frozen = self.now;
        self.after(SILENCE, Who::Nature, move |world| {
            if matches!(world.agents[agent].process.life, Life::Frozen(since, _) if since == frozen)
            {
                let mut links = world.wires_of(agent);
                links.retain(|&wire| world.wires[wire].rail.is_none());
                links.into_iter().for_each(|wire| world.cut(wire, None));
            }
        });
    }
}
