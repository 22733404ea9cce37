//! Agents make connections as `planes::sockets` does, and hand them over as `server::hub` does.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;

use kvferry::Transport;
use kvferry_agent::protocol::peer::Verdict;
use kvferry_agent::protocol::{Connect, Handover, limits};
use kvferry_core::wire::channel::{Cipher, Connection, Keys, TrafficKey};
use kvferry_core::wire::local::ToWorker;

use super::{Descriptor, End, OFFERING, PULLING, Stream};
use crate::faults::Fault;
use crate::network::SINK;
use crate::time::{MS, Micros, SECOND, Who};
use crate::world::World;

const REDIAL: Micros = 100 * MS;

#[derive(Clone)]
struct Dial {
    agent: usize,
    connect: Connect,
    /// The connections that are accepted so far, or `None` once the dial has had its answer.
    accepted: Rc<RefCell<Option<Vec<Descriptor>>>>,
}

impl Dial {
    fn node(&self) -> usize {
        usize::from(self.connect.address.port() - 1)
    }
}

impl World {
    pub fn connect_all(&mut self, agent: usize, connect: Connect) {
        let dial = Dial { agent, connect, accepted: Rc::new(Some(Vec::new()).into()) };
        let firewalled = self.suffers(dial.node(), Fault::NoReach, 2);
        for _ in 0..connect.connections {
            // A firewall may let only some through.
            if !firewalled || self.one_in(3) {
                self.call(dial.clone());
            }
        }
        let wait =
            if connect.last_resort { limits::LAST_CONNECT_WAIT } else { limits::CONNECT_WAIT };
        let wait = wait.as_micros() as Micros;
        if firewalled {
            self.weather.unsettle(self.now + wait + SECOND);
        }
        self.after(wait, Who::Agent(agent), move |w| w.conclude(&dial, Err("no answer".into())));
    }

    fn call(&mut self, dial: Dial) {
        if dial.accepted.borrow().is_none() || self.agents[dial.agent].process.is_dead() {
            return;
        }
        let (listener, delay) = (self.nodes[dial.node()], self.latency(dial.node()));
        if self.agents[listener].process.is_dead() {
            return self.after(REDIAL, Who::Agent(dial.agent), move |world| world.call(dial));
        }
        self.after(delay, Who::Agent(listener), move |world| world.judge(listener, dial));
    }

    fn judge(&mut self, listener: usize, dial: Dial) {
        let (claim, caller) = (dial.connect.claim, dial.agent);
        let verdict = self.agents[listener].core.judge(&claim);
        if matches!(verdict, Verdict::UnknownLink) {
            return self.after(REDIAL, Who::Agent(caller), move |world| world.call(dial));
        }
        if claim.rail.is_some() {
            return self.answer_rail(listener, dial, verdict);
        }
        let fd = self.open_stream([caller, listener], claim.transport == Transport::Tls);
        if self.agents[caller].process.is_dead() {
            self.close_descriptor(fd);
        }
        let accepted = matches!(verdict, Verdict::Accepted { .. });
        let delay = self.latency(self.agents[caller].node);
        self.after(delay, Who::Agent(caller), move |world| world.hear_verdict(&dial, fd, verdict));

        // The claim may stop being true while the verdict is being sent.
        let delay = self.rng.u64(..self.pace);
        self.after(delay, Who::Agent(listener), move |world| {
            let now = world.agents[listener].process.clock(world.now);
            let core = &mut world.agents[listener].core;
            let handover = accepted.then(|| core.accepted(now, &claim)).flatten();
            world.hand_over(listener, handover, vec![fd.other()]);
        });
    }

    fn answer_rail(&mut self, listener: usize, dial: Dial, verdict: Verdict) {
        let (claim, caller) = (dial.connect.claim, dial.agent);
        let accepted = matches!(verdict, Verdict::Accepted { .. });
        let wire = accepted.then(|| self.open_rail(caller, listener, &claim));
        if let Some(wire) = wire {
            let delay = self.rng.u64(..self.pace);
            self.after(delay, Who::Agent(listener), move |world| world.accept_rail(wire, &claim));
        }
        // TCP, TLS and the claim take a round trip each.
        let delay = 6 * self.fabric.distance + self.latency(self.agents[caller].node);
        self.after(delay, Who::Agent(caller), move |world| match dial.accepted.take() {
            Some(_) => world.conclude_rail(caller, dial.connect, Ok(verdict), wire),
            None => wire.into_iter().for_each(|wire| world.close_rail_end(wire, SINK)),
        });
    }

    /// Returns the caller's end.
    fn open_stream(&mut self, agents: [usize; 2], encrypted: bool) -> Descriptor {
        let ends = [PULLING, OFFERING].map(|side| End {
            node: self.agents[agents[side]].node,
            holder: Some(Who::Agent(agents[side])),
            channel: None,
            arrived: VecDeque::new(),
            last: 0,
            busy: false,
        });
        let room = self.pick([1, 2, 16]);
        self.streams.push(Stream { ends, encrypted, room, broken: false });
        Descriptor { stream: self.streams.len() - 1, side: PULLING }
    }

    /// The first connection that is not accepted decides for all.
    fn hear_verdict(&mut self, dial: &Dial, fd: Descriptor, verdict: Verdict) {
        let count = dial.accepted.borrow_mut().as_mut().map(|accepted| {
            accepted.push(fd);
            accepted.len()
        });
        match (count, &verdict) {
            (None, _) => self.close_descriptor(fd),
            (Some(count), Verdict::Accepted { .. }) if count < dial.connect.connections => {}
            _ => self.conclude(dial, Ok(verdict)),
        }
    }

    fn conclude(&mut self, dial: &Dial, outcome: Result<Verdict, String>) {
        let Some(fds) = dial.accepted.take() else { return };
        let Connect { link, claim, .. } = dial.connect;
        self.trace(Who::Agent(dial.agent), format_args!("has dialled {claim:?}: {outcome:?}"));
        if claim.rail.is_some() {
            return self.conclude_rail(dial.agent, dial.connect, outcome, None);
        }
        let agent = &mut self.agents[dial.agent];
        let (now, channel) = (agent.process.clock(self.now), claim.channel.map(|it| it.id));
        let handover = agent.core.connected(now, link, channel, outcome);
        self.hand_over(dial.agent, handover, fds);
    }

    /// The worker is given its connections before the agent's next action.
    fn hand_over(&mut self, agent: usize, handover: Option<Handover>, fds: Vec<Descriptor>) {
        let socket = handover.and_then(|it| self.agents[agent].sockets.get(&it.worker).copied());
        let socket = socket.filter(|&it| !self.workers[self.sockets[it].worker].process.is_dead());
        for fd in fds {
            let Some((Handover { channel, role, version, .. }, socket)) = handover.zip(socket)
            else {
                self.close_descriptor(fd);
                continue;
            };
            let key = || TrafficKey { secret: Vec::new(), sequence: 0 };
            let keys = Keys { cipher: Cipher::Aes128Gcm, send: key(), receive: key() };
            let keys = self.streams[fd.stream].encrypted.then_some(keys);
            self.end(fd).holder = Some(Who::Worker(self.sockets[socket].worker));
            self.sockets[socket].descriptors.push_back(fd);
            let connection = Connection { channel, role, version, keys };
            self.tell_worker(socket, Some(ToWorker::Connection(connection.into())));
        }
        self.drive(agent, |_, _| {});
    }
}
