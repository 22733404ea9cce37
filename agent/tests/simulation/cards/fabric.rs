//! The network between the cards: which reach which, how fast, and what befalls them.

use std::collections::BTreeMap;

use fastrand::Rng;
use kvferry::ErrorKind;
use kvferry_agent::protocol::peer::{CardInfo, Remote};
use kvferry_agent::protocol::{CardId, Hardware, Place, Trial, limits};
use kvferry_core::limits::HOST_SLOT_BYTES;
use kvferry_core::wire::SegmentId;

use crate::time::{Micros, SECOND, Who};
use crate::world::World;

/// From one card to another, each as a node and its number there.
pub type Route = [(usize, usize); 2];

#[derive(Default)]
pub struct Fabric {
    /// For each node, the switch of each of its cards. Every node has a card on switch 0.
    pub switches: Vec<Vec<usize>>,
    /// If set, a card reaches only those on its own switch, and this is what others meet.
    pub isolated: Option<Trouble>,
    /// How many of a node's cards are near a pool on a GPU, and near one in host memory.
    pub near: [usize; 2],
    /// Of each card, in bytes a microsecond.
    pub rate: f64,
    /// What the way from one node to another adds to every delay.
    pub distance: Micros,
    pub outages: Vec<Outage>,
    /// When each card has sent all that it was given.
    busy_until: BTreeMap<(usize, usize), f64>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Trouble {
    /// Writes end with an error, and land when the trouble is over.
    Reported,
    /// Writes land when the trouble is over, and nothing is heard of them until then.
    Silent,
    /// By this factor.
    Slow(f64),
}

#[derive(Clone, Copy, Debug)]
pub struct Outage {
    pub card: (usize, usize),
    /// If set, only the paths to peers' cards of this number suffer.
    pub towards: Option<usize>,
    pub trouble: Trouble,
    pub until: Micros,
}

impl Fabric {
    /// One schedule in five has no cards, unless it is `about_cards`.
    pub fn draw(rng: &mut Rng, nodes: usize, pace: Micros, about_cards: bool) -> Self {
        let most = rng.choice([0, 1, 2, 4, 8]).unwrap().max(2 * usize::from(about_cards));
        let draw = |_| {
            let cards = if most > 1 && rng.u32(..3) == 0 { rng.usize(1..=most) } else { most };
            let mut switches: Vec<_> = (0..cards).collect();
            if rng.u32(..3) == 0 {
                rng.shuffle(&mut switches);
            }
            switches
        };
        Self {
            switches: (0..nodes).map(draw).collect(),
            isolated: rng
                .choice([None, None, Some(Trouble::Reported), Some(Trouble::Silent)])
                .unwrap(),
            near: [rng.choice([1, 1, 2, 8]).unwrap(), rng.choice([1, 4, 8, 8]).unwrap()],
            rate: (HOST_SLOT_BYTES / rng.choice([1, 8]).unwrap()) as f64 / pace as f64,
            distance: pace * rng.choice([0, 0, 1]).unwrap(),
            ..Self::default()
        }
    }

    pub fn hardware(&self, node: usize) -> Option<Hardware> {
        let (count, near) = (self.switches[node].len(), self.near);
        let target = Remote { id: SegmentId(0), len: 0, nixl: None };
        let card = |index| CardInfo { name: format!("card{index}"), target: target.clone() };
        let locator = move |place: &Place| {
            let near = near[usize::from(place.gpu.is_none())].min(count) as u64;
            (0..near).map(|index| CardId((place.worker.0 + index) % count as u64)).collect()
        };
        let cards = (0..count).map(card).collect();
        (count > 0).then(|| Hardware { cards, locator: Box::new(locator), has_keys: true })
    }

    fn outages_of(&self, route: Route, now: Micros) -> impl Iterator<Item = &Outage> {
        let hits = move |outage: &Outage, here: usize| {
            outage.card == route[here] && outage.towards.is_none_or(|it| it == route[1 - here].1)
        };
        self.outages.iter().filter(move |it| now < it.until && (hits(it, 0) || hits(it, 1)))
    }

    /// What keeps a write from landing now, and until when.
    pub fn obstacle(&self, route: Route, now: Micros) -> Option<(Trouble, Micros)> {
        let stops =
            self.outages_of(route, now).filter(|it| !matches!(it.trouble, Trouble::Slow(_)));
        stops.map(|outage| (outage.trouble, outage.until)).next()
    }

    pub fn separates(&self, route: Route) -> Option<Trouble> {
        let [from, to] = route.map(|(node, card)| self.switches[node][card]);
        self.isolated.filter(|_| from != to)
    }

    /// How long until a write that is given to its card now has crossed the network.
    pub fn send(&mut self, route: Route, len: usize, now: Micros) -> Micros {
        let slowness = self.outages_of(route, now).map(|outage| match outage.trouble {
            Trouble::Slow(factor) => factor,
            _ => 1.0,
        });
        let takes = len as f64 / self.rate * slowness.fold(1.0, f64::max);
        let busy = self.busy_until.entry(route[0]).or_default();
        *busy = busy.max(now as f64) + takes;
        busy.ceil() as Micros - now + self.distance
    }
}

impl World {
    /// One of the node's cards, or one of its paths, fails or slows down for a while.
    pub fn trouble_a_card(&mut self, node: usize) {
        if let Some(card) = self.rng.choice(0..self.fabric.switches[node].len()) {
            self.trouble_card((node, card));
        }
    }

    pub fn trouble_card(&mut self, (node, card): (usize, usize)) {
        if self.weather.cards_only && self.fabric.switches[node][card] == 0 {
            return;
        }
        let trouble =
            self.pick([Trouble::Reported, Trouble::Reported, Trouble::Silent, Trouble::Slow(10.0)]);
        let (towards, lasts) = (self.one_in(4).then_some(card), self.spread(6 * SECOND));
        let outage = Outage { card: (node, card), towards, trouble, until: self.now + lasts };
        self.trace(Who::Nature, format_args!("{outage:?}"));
        self.weather.unsettle(outage.until);
        self.fabric.outages.push(outage);
    }

    /// As `planes::one_sided::scout` makes it.
    pub fn try_out(&mut self, agent: usize, Trial { link, pair, .. }: Trial) {
        let sink = self.wires[self.agents[agent].wires[&link]].sink();
        let [here, there] = [agent, sink].map(|agent| self.agents[agent].node);
        let route = [(here, pair.source.0 as usize), (there, pair.sink.0 as usize)];
        let passing = self.fabric.obstacle(route, self.now).map(|(trouble, _)| trouble);
        let lasting = self.fabric.separates(route);
        let delay = match lasting.or(passing) {
            Some(Trouble::Silent) => limits::TRIAL_WAIT.as_micros() as Micros,
            _ => 2 * self.fabric.distance + self.latency(here),
        };
        if lasting.is_some() {
            self.note("trial between two switches");
        } else if passing.is_some() {
            self.weather.unsettle(self.now + delay);
        }
        self.after(delay, Who::Agent(agent), move |world| {
            let failed = lasting.or(passing).is_some() || world.agents[sink].process.is_dead();
            let outcome = if failed { Err(ErrorKind::Transport.because("no way")) } else { Ok(()) };
            world.trace(Who::Agent(agent), format_args!("tried {pair:?} of {link:?}: {outcome:?}"));
            world.drive(agent, |core, now| core.tried(now, link, pair, outcome));
        });
    }
}
