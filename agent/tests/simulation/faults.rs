//! What goes wrong. Each schedule has some kinds of fault only, on some nodes only, so that the other
//! nodes can be held to working as if nothing had happened.

use fastrand::Rng;

use crate::time::{Life, Micros, SECOND, Who};
use crate::world::World;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    KillAgent,
    KillWorker,
    FreezeAgent,
    FreezeWorker,
    Drain,
    CutLink,
    ReplacePool,
    // These befall single operations.
    Lag,
    SlowTransfer,
    FailedTransfer,
    LostWrite,
    Corruption,
    NoMemory,
    /// A GPU, or a TCP port, cannot be reached.
    NoReach,
    NoNewKey,
    /// A link is cut while a slow write to a GPU is under way.
    CutDuringWrite,
    /// A link stalls before a reply, which the slots on its rails overtake, and may then be closed.
    SlowReply,
    /// A card or a path fails or slows down, and comes back.
    Card,
}

use Fault::*;

const BLOWS: [Fault; 7] =
    [KillAgent, KillWorker, FreezeAgent, FreezeWorker, Drain, CutLink, ReplacePool];
const MISHAPS: [Fault; 11] = [
    Lag,
    SlowTransfer,
    FailedTransfer,
    LostWrite,
    Corruption,
    NoMemory,
    NoReach,
    NoNewKey,
    CutDuringWrite,
    SlowReply,
    Card,
];

pub struct Weather {
    pub raging: bool,
    /// When the last delayed step is due.
    pub calm_at: Micros,
    /// Set if nothing fails but cards, and every two nodes keep a path. No pull may then fail.
    pub cards_only: bool,
    victims: Vec<usize>,
    blows: Vec<Fault>,
    mishaps: Vec<Fault>,
}

impl Weather {
    pub fn draw(rng: &mut Rng, nodes: usize) -> Self {
        let share = rng.choice([0, 2, 2, 3, 4, 4]).unwrap();
        Self {
            raging: false,
            calm_at: 0,
            cards_only: false,
            victims: (0..nodes).filter(|_| rng.u32(..4) < share).collect(),
            blows: BLOWS.into_iter().filter(|_| rng.bool()).collect(),
            mishaps: MISHAPS.into_iter().filter(|_| rng.u32(..3) == 0).collect(),
        }
    }

    pub fn cards_only(nodes: usize) -> Self {
        let (victims, blows, mishaps) = ((0..nodes).collect(), Vec::new(), vec![Card]);
        Self { raging: false, calm_at: 0, cards_only: true, victims, blows, mishaps }
    }

    pub fn spares(&self, node: usize) -> bool {
        !self.raging || !self.may_strike(node)
    }

    pub fn may_strike(&self, node: usize) -> bool {
        self.victims.contains(&node)
    }

    pub fn may_bring(&self, mishap: Fault) -> bool {
        self.mishaps.contains(&mishap)
    }

    pub fn unsettle(&mut self, until: Micros) {
        self.calm_at = self.calm_at.max(until + 1);
    }
}

impl Fault {
    pub fn strike_a_card(world: &mut World) {
        if let Some(&node) = world.rng.choice(&world.weather.victims) {
            world.trouble_a_card(node);
        }
    }

    pub fn strike(world: &mut World) {
        let Weather { victims, blows, .. } = &world.weather;
        let (Some(&node), Some(&blow)) = (world.rng.choice(victims), world.rng.choice(blows))
        else {
            return;
        };
        let agent = world.nodes[node];
        let mut workers = world.models.concat();
        workers.retain(|&worker| world.workers[worker].seat.node == node);
        let worker = world.rng.choice(workers);
        world.trace(Who::Nature, format_args!("{blow:?}: agent {agent}, worker {worker:?}"));
        match (blow, worker) {
            (KillAgent, _) => world.restart_agent(agent),
            (FreezeAgent, _) => world.freeze(Who::Agent(agent)),
            (Drain, _) => world.pending(0, Who::Agent(agent), move |world| world.drain(agent)),
            (CutLink, _) => {
                if let Some(wire) = world.rng.choice(world.wires_of(agent)) {
                    if world.wires[wire].rail.is_some() {
                        world.note("rail connection broken");
                    }
                    world.cut(wire, None);
                }
            }
            (KillWorker, Some(worker)) if !world.workers[worker].process.is_dead() => {
                world.kill_worker(worker);
                let (seat, delay) = (world.workers[worker].seat, world.spread(SECOND));
                world.pending(delay, Who::Nature, move |world| world.start_worker(seat));
            }
            (FreezeWorker, Some(worker)) => world.freeze(Who::Worker(worker)),
            (ReplacePool, Some(worker)) => {
                world.pending(0, Who::Worker(worker), move |world| world.replace_pool(worker));
            }
            _ => {}
        }
    }
}

impl World {
    /// Whether the mishap befalls this operation on the node.
    pub fn suffers(&mut self, node: usize, mishap: Fault, odds: u32) -> bool {
        !self.weather.spares(node) && self.weather.may_bring(mishap) && self.one_in(odds)
    }

    pub fn freeze(&mut self, who: Who) {
        let (now, duration) = (self.now, self.spread(7 * SECOND));
        let life @ Life::Running = &mut self.process(who).unwrap().life else { return };
        *life = Life::Frozen(now, Vec::new());
        self.weather.unsettle(now + duration + SECOND);
        self.after(duration, Who::Nature, move |world| world.thaw(who));
        if let Who::Agent(agent) = who {
            self.time_out_links(agent);
        }
    }

    fn thaw(&mut self, who: Who) {
        self.trace(who, format_args!("thaws"));
        let life = &mut self.process(who).unwrap().life;
        let Life::Frozen(_, missed) = life else { return };
        let missed = std::mem::take(missed);
        *life = Life::Running;
        for step in missed {
            if !self.process(who).unwrap().is_dead() {
                step(self);
            }
        }
    }
}
