//! The connections of rails. Each keeps its own order, and none keeps pace with its link or another.

use std::collections::VecDeque;

use kvferry_agent::protocol::peer::{Claim, ToSink, ToSource, Verdict};
use kvferry_agent::protocol::{CardId, Connect, RailId};

use super::{Task, Thread};
use crate::network::{SILENCE, SINK, SOURCE, Wire};
use crate::time::{Micros, Who};
use crate::world::World;

#[derive(Debug)]
pub enum Record {
    ToSource(ToSource),
    ToSink(ToSink),
    End,
}

/// What a [`Wire`] has if it is a rail. The arrays go by its sides.
#[derive(Default)]
pub struct Rail {
    /// Its link's wire.
    pub link: usize,
    /// Each end's card, once its agent has given the connection to one.
    pub cards: [Option<usize>; 2],
    pub(super) arrived: [VecDeque<Record>; 2],
    /// When the last record reaches each end.
    last: [Micros; 2],
    /// Whether nothing more gets through.
    severed: bool,
    /// Whether its sink has read its source's last word.
    pub(super) retired: bool,
    pub(super) lost_by_sink: bool,
}

impl Rail {
    /// Whether its sink is going to close the link, for fear of having missed a slot.
    pub fn dooms_its_link(&self) -> bool {
        (self.lost_by_sink || self.severed) && !self.retired && self.cards[SINK].is_some()
    }
}

impl World {
    pub(super) fn rail(&mut self, wire: usize) -> &mut Rail {
        self.wires[wire].rail.as_mut().unwrap()
    }

    /// A connection whose claim is accepted. Neither agent has given it to a card yet.
    pub fn open_rail(&mut self, sink: usize, source: usize, claim: &Claim) -> usize {
        let rail = Rail { link: self.agents[source].wires[&claim.link], ..Rail::default() };
        self.wires.push(Wire::of_rail([sink, source], rail));
        self.wires.len() - 1
    }

    pub fn accept_rail(&mut self, wire: usize, claim: &Claim) {
        let agent = self.wires[wire].source();
        let now = self.agents[agent].process.clock(self.now);
        let place = self.agents[agent].core.rail_accepted(now, claim);
        self.give_rail(agent, place, Some((wire, SOURCE)));
    }

    pub fn conclude_rail(
        &mut self,
        agent: usize,
        Connect { link, claim, .. }: Connect,
        outcome: Result<Verdict, String>,
        wire: Option<usize>,
    ) {
        let now = self.agents[agent].process.clock(self.now);
        let place = self.agents[agent].core.rail_connected(now, link, &claim, outcome);
        self.give_rail(agent, place, wire.map(|wire| (wire, SINK)));
    }

    fn give_rail(
        &mut self,
        agent: usize,
        place: Option<(CardId, RailId)>,
        end: Option<(usize, usize)>,
    ) {
        match (place, end) {
            (Some((card, rail)), Some((wire, side))) => {
                self.trace(Who::Agent(agent), format_args!("{card:?} gets {rail:?}, wire {wire}"));
                let card = card.0 as usize;
                self.rail(wire).cards[side] = Some(card);
                self.agents[agent].wires.insert(rail, wire);
                self.agents[agent].rails.insert(rail, wire);
                self.assign(Thread { agent, card }, Task::Rail(rail, wire, side));
            }
            (None, Some((wire, side))) => self.close_rail_end(wire, side),
            (place, None) => assert_eq!(place, None, "a rail was opened with no connection"),
        }
        self.drive(agent, |_, _| {});
    }

    /// The front thread has given the rail up.
    pub fn close_rail(&mut self, agent: usize, rail: RailId) {
        self.trace(Who::Agent(agent), format_args!("closes {rail:?}"));
        let wire = self.agents[agent].wires.remove(&rail).expect("a rail is closed once");
        self.wires[wire].cut = true;
        self.tell_cards_down(agent, rail, wire);
    }

    pub fn tell_cards_down(&mut self, agent: usize, link: RailId, wire: usize) {
        self.threads(agent).for_each(|thread| self.assign(thread, Task::Down(link, wire)));
    }

    /// The other end reads what was sent before.
    pub fn close_rail_end(&mut self, wire: usize, side: usize) {
        self.wires[wire].cut = true;
        self.over_rail(wire, 1 - side, Record::End);
    }

    pub(super) fn over_rail(&mut self, wire: usize, to: usize, record: Record) {
        let node = self.agents[self.wires[wire].agent(to)].node;
        let at = self.now + self.fabric.distance + self.latency(node);
        let last = &mut self.rail(wire).last[to];
        *last = at.max(*last);
        let at = *last;
        if matches!(record, Record::End) {
            self.weather.unsettle(at + self.pace);
        }
        self.at(at, Who::Nature, move |world| {
            if !world.rail(wire).severed {
                world.reach_rail_end(wire, to, record);
            }
        });
    }

    fn reach_rail_end(&mut self, wire: usize, side: usize, record: Record) {
        self.rail(wire).arrived[side].push_back(record);
        if let Some(card) = self.rail(wire).cards[side] {
            self.wake_card(Thread { agent: self.wires[wire].agent(side), card });
        }
    }

    /// What is on its way is lost, and each end learns of it in its own time.
    pub fn sever(&mut self, wire: usize) {
        self.wires[wire].cut = true;
        if !std::mem::replace(&mut self.rail(wire).severed, true) {
            for side in [SINK, SOURCE] {
                let delay = self.spread(SILENCE);
                self.pending(delay, Who::Nature, move |w| {
                    w.reach_rail_end(wire, side, Record::End)
                });
            }
        }
    }
}
