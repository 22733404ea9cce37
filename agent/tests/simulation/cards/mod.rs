//! A card's thread: the real [`Card`](kvferry_agent::protocol::Card), driven as
//! `planes::one_sided::mover` drives it.
//!
//! A turn has two steps, and the front thread may do anything between them. With the lock held, the
//! thread tells the card what has happened. Without it, it obeys the front and does what the card asked.

mod fabric;
mod rails;

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use kvferry::Result;
use kvferry_agent::protocol::peer::ToSink;
use kvferry_agent::protocol::{Action, LinkId, RailId, WorkerId};
use kvferry_core::wire::local::{Slot, ToAgent, ToWorker};

pub use self::fabric::{Fabric, Outage, Route, Trouble};
pub use self::rails::Rail;
use self::rails::Record;
use crate::network::{SINK, SOURCE};
use crate::time::Who;
use crate::world::World;

/// Names one card's thread.
#[derive(Clone, Copy, Debug)]
pub struct Thread {
    pub agent: usize,
    pub card: usize,
}

/// What the front thread asks for.
pub enum Task {
    Queue(WorkerId, usize),
    WorkerGone(WorkerId),
    /// With its wire, and this agent's side of that.
    Rail(RailId, usize, usize),
    /// Of a link or a rail, with its wire.
    Down(LinkId, usize),
}

#[derive(Default)]
pub struct Mover {
    inbox: VecDeque<Task>,
    /// The socket of each worker that has a queue.
    queues: BTreeMap<WorkerId, usize>,
    /// Each open connection's wire, and this agent's side of it.
    connections: BTreeMap<RailId, (usize, usize)>,
    /// The rails on which it may still write.
    own: BTreeSet<RailId>,
    written: Vec<(RailId, Slot, Result<()>)>,
    /// Set between the two steps of a turn.
    actions: Option<Vec<Action>>,
    /// Whether it has been woken since it last took the lock.
    woken: bool,
}

impl World {
    fn mover(&mut self, thread: Thread) -> &mut Mover {
        &mut self.agents[thread.agent].movers[thread.card]
    }

    pub fn threads(&self, agent: usize) -> impl Iterator<Item = Thread> + use<> {
        (0..self.agents[agent].movers.len()).map(move |card| Thread { agent, card })
    }

    pub fn assign(&mut self, thread: Thread, task: Task) {
        self.mover(thread).inbox.push_back(task);
        self.wake_card(thread);
    }

    pub fn wake_card(&mut self, thread: Thread) {
        let mover = self.mover(thread);
        if !std::mem::replace(&mut mover.woken, true) && mover.actions.is_none() {
            let delay = self.latency(self.agents[thread.agent].node);
            self.after(delay, Who::Agent(thread.agent), move |world| world.take_lock(thread));
        }
    }

    /// The front thread is between two of its actions, and holds no lock.
    pub fn let_a_card_in(&mut self, agent: usize) {
        let cards = self.agents[agent].movers.len();
        if cards > 0 && self.one_in(4) {
            let card = self.rng.usize(..cards);
            self.take_lock(Thread { agent, card });
        }
    }

    /// The outcome of a write that this thread has started.
    pub fn card_wrote(&mut self, thread: Thread, rail: RailId, slot: Slot, outcome: Result<()>) {
        self.mover(thread).written.push((rail, slot, outcome));
        self.wake_card(thread);
    }

    fn take_lock(&mut self, thread: Thread) {
        let (Thread { agent, .. }, mover) = (thread, self.mover(thread));
        if mover.actions.is_some() || !std::mem::take(&mut mover.woken) {
            return;
        }
        mover.actions = Some(Vec::new());
        let mut actions = Vec::new();
        let stirs = self.tell_card(thread, &mut actions);
        for action in &actions {
            let here = &mut self.agents[agent];
            match action {
                Action::ToWorker(_, ToWorker::Arrived { slot, .. }) => here.memory.hand_over(*slot),
                Action::ToSource(rail, message) if here.wires.contains_key(rail) => {
                    here.memory.tell_source(here.wires[rail], message);
                }
                _ => {}
            }
        }
        self.mover(thread).actions = Some(actions);
        let node = self.agents[agent].node;
        if stirs {
            let delay = self.latency(node);
            self.after(delay, Who::Agent(agent), move |world| {
                world.drive(agent, |core, now| core.stirred(now));
            });
        }
        let delay = if self.one_in(4) { self.latency(node) } else { 0 };
        self.after(delay, Who::Agent(agent), move |world| world.finish_turn(thread));
    }

    /// Says whether the card has something for the front thread.
    fn tell_card(&mut self, thread: Thread, actions: &mut Vec<Action>) -> bool {
        let (agent, who) = (thread.agent, Who::Agent(thread.agent));
        let card = self.agents[agent].core.cards()[thread.card].clone();
        let card = &mut *card.lock();
        card.begin(self.agents[agent].process.clock(self.now));
        for (rail, slot, outcome) in std::mem::take(&mut self.mover(thread).written) {
            card.written(rail, slot, outcome);
        }
        for (worker, socket) in self.mover(thread).queues.clone() {
            for message in std::mem::take(&mut self.sockets[socket].queues[thread.card].answers) {
                self.trace(who, format_args!("card {} from {worker:?}: {message:?}", thread.card));
                if let ToAgent::Emptied { slot } = message {
                    self.agents[agent].memory.emptied(slot);
                }
                if let Err(error) = card.handle_worker(worker, message) {
                    card.dismiss(worker, error);
                    self.mover(thread).queues.remove(&worker);
                    break;
                }
            }
        }
        for (rail, (wire, side)) in self.mover(thread).connections.clone() {
            while let Some(record) = self.rail(wire).arrived[side].pop_front() {
                self.trace(who, format_args!("card {} from {rail:?}: {record:?}", thread.card));
                match record {
                    Record::ToSource(message) => card.hear_sink(rail, Ok(message)),
                    Record::ToSink(message) => {
                        self.agents[agent].memory.hear_source(wire, &message);
                        self.rail(wire).retired |= message == ToSink::Retire;
                        card.hear_source(rail, Ok(message));
                    }
                    Record::End => {
                        self.rail(wire).lost_by_sink |= side == SINK;
                        card.rail_lost(rail);
                        self.hang_up_rail(thread, rail);
                        break;
                    }
                }
            }
        }
        card.finish(actions)
    }

    fn finish_turn(&mut self, thread: Thread) {
        while let Some(task) = self.mover(thread).inbox.pop_front() {
            self.obey(thread, task);
        }
        let actions = self.mover(thread).actions.replace(Vec::new()).unwrap();
        actions.into_iter().for_each(|action| self.perform_on_card(thread, action));
        let mover = self.mover(thread);
        mover.actions = None;
        if std::mem::take(&mut mover.woken) {
            self.wake_card(thread);
        }
    }

    fn obey(&mut self, thread: Thread, task: Task) {
        let mover = self.mover(thread);
        match task {
            Task::Queue(worker, socket) => {
                mover.queues.insert(worker, socket);
                mover.woken = true;
            }
            Task::WorkerGone(worker) => drop(mover.queues.remove(&worker)),
            Task::Rail(rail, wire, side) => {
                mover.connections.insert(rail, (wire, side));
                mover.own.insert(rail);
                mover.woken = true;
            }
            Task::Down(link, down) => {
                let was_its_own = mover.own.remove(&link);
                // A source waits for its sink to hang up, so that its last messages arrive.
                for (rail, (wire, side)) in mover.connections.clone() {
                    if self.rail(wire).link == down || (rail == link && side == SINK) {
                        self.hang_up_rail(thread, rail);
                    }
                }
                if was_its_own {
                    self.await_quiet(thread.agent, link, down);
                }
            }
        }
    }

    fn hang_up_rail(&mut self, thread: Thread, rail: RailId) {
        let (wire, side) = self.mover(thread).connections.remove(&rail).unwrap();
        self.close_rail_end(wire, side);
    }

    fn perform_on_card(&mut self, thread: Thread, action: Action) {
        let mover = self.mover(thread);
        match action {
            Action::ToWorker(worker, message) => {
                if let Some(&socket) = mover.queues.get(&worker) {
                    self.queue_to_worker(socket, thread.card, message);
                }
            }
            Action::ToSource(rail, message) => {
                if let Some(&(wire, _)) = mover.connections.get(&rail) {
                    self.check_to_source(wire, &message);
                    self.over_rail(wire, SOURCE, Record::ToSource(message));
                }
            }
            Action::ToSink(rail, message) => {
                if let Some(&(wire, _)) = mover.connections.get(&rail) {
                    self.check_to_sink(thread.agent, wire, &message);
                    self.over_rail(wire, SINK, Record::ToSink(message));
                }
            }
            Action::Write(write) => {
                let open = mover.own.contains(&write.link);
                if open && self.agents[thread.agent].memory.has(write.from.segment) {
                    self.write(thread.agent, write);
                }
            }
            Action::Store(_, slot, bytes) => self.agents[thread.agent].memory.store(slot, &bytes),
            Action::Measured(_) => {}
            other => panic!("{other:?} is for the front thread"),
        }
    }

    /// Sends a small write among its rail's messages.
    pub fn carry_on_rail(&mut self, thread: Thread, rail: RailId, from: Slot, carry: ToSink) {
        self.perform_on_card(thread, Action::ToSink(rail, carry));
        self.card_wrote(thread, rail, from, Ok(()));
    }
}
