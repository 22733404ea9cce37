//! One schedule: a cluster works under faults, heals, works again, and is left with nothing.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt;

use fastrand::Rng;
use kvferry::Transport;
use kvferry_core::limits::CHANNEL_IDLE;

use crate::agent::Agent;
use crate::cards::Fabric;
use crate::channels::{Setup, Stream};
use crate::faults::{Fault, Weather};
use crate::figures::Log;
use crate::network::{Socket, Wire};
use crate::requests::Request;
use crate::site::Site;
use crate::time::{Agenda, Life, MS, Micros, Process, SECOND, Who};
use crate::worker::{Seat, Worker};

/// How often each thing of note has happened.
pub type Tally = BTreeMap<Cow<'static, str>, u64>;

/// Longer than any lease, timeout or stall.
const PATIENCE: Micros = 70 * SECOND;
/// A schedule with this many steps is spinning.
const STEPS: usize = 2_000_000;

pub struct World {
    pub rng: Rng,
    pub now: Micros,
    pub weather: Weather,
    /// The usual delay of a message, a copy or a write.
    pub pace: Micros,
    /// Whether the transport is RDMA, which allows the direct path.
    pub rdma: bool,
    /// Set if the agents have `tls` or `plain`.
    pub channels: Option<Setup>,
    /// Whether the faults are over, and the cluster has been calm since.
    pub healed: bool,
    /// Set in a directed test, whose pulls are long and whole, between host pools with full rings.
    pub log: Option<Log>,
    pub fabric: Fabric,
    pub sites: Vec<Site>,
    /// The present agent of each node.
    pub nodes: Vec<usize>,
    /// The present workers of each copy of the model, by rank.
    pub models: Vec<Vec<usize>>,
    pub agents: Vec<Agent>,
    pub workers: Vec<Worker>,
    pub sockets: Vec<Socket>,
    pub wires: Vec<Wire>,
    pub streams: Vec<Stream>,
    pub requests: Vec<Request>,
    agenda: Agenda,
    pub tally: Tally,
    tracing: bool,
}

impl World {
    pub fn run(seed: u64, tracing: bool) -> Tally {
        let mut world = Self::new(seed, tracing);
        world.await_calm();
        world.work_under_faults();
        world.upgrade();
        world.await_calm();
        world.healed = true;
        for source in 0..world.models.len() {
            world.request(source, (source + 1) % world.models.len(), false);
        }
        world.await_calm();
        world.assert_host_rings_have_reasons();
        if world.channels.is_some() && world.one_in(16) {
            world.outlast_channels();
        }

        world.models.concat().into_iter().for_each(|worker| world.kill_worker(worker));
        world.wait_for(Self::leftover);
        world.tally.insert("steps".into(), world.agenda.len() as u64);
        world.tally
    }

    /// With no processes yet.
    pub fn empty(rng: Rng, weather: Weather, sites: Vec<Site>, fabric: Fabric) -> Self {
        Self {
            now: 0,
            healed: false,
            nodes: vec![0; sites.len()],
            sites,
            weather,
            fabric,
            log: None,
            pace: 1,
            rdma: true,
            channels: None,
            models: Vec::new(),
            agents: Vec::new(),
            workers: Vec::new(),
            sockets: Vec::new(),
            wires: Vec::new(),
            streams: Vec::new(),
            requests: Vec::new(),
            agenda: Agenda::default(),
            tally: Tally::new(),
            tracing: false,
            rng,
        }
    }

    fn new(seed: u64, tracing: bool) -> Self {
        let mut rng = Rng::with_seed(seed);
        let (nodes, pace) = (rng.usize(2..=4), rng.choice([50, 500, 5 * MS, 10 * MS]).unwrap());
        let channels = Setup::draw(seed);
        let weather = match channels.is_none() && rng.u32(..5) == 0 {
            true => Weather::cards_only(nodes),
            false => Weather::draw(&mut rng, nodes),
        };
        let mut sites = Site::draw(&mut rng, nodes, &weather);
        let mut fabric = Fabric::draw(&mut rng, nodes, pace, weather.cards_only);
        let without_nixl = channels.as_ref().is_some_and(|setup| setup.transports.len() == 1);
        if without_nixl || weather.cards_only {
            sites.iter_mut().for_each(Site::make_flexible);
        }
        if without_nixl {
            fabric.switches.iter_mut().for_each(Vec::clear);
        }
        // A ring that must be on its GPU can use only one card, which has to reach every other.
        fabric.isolated.take_if(|_| sites.iter().any(Site::insists));
        let rdma = channels.as_ref().map_or(rng.bool(), |it| it.transports[0] == Transport::Rdma);
        let mut world =
            Self { pace, rdma, channels, tracing, ..Self::empty(rng, weather, sites, fabric) };
        (0..nodes).for_each(|node| world.start_agent(node));
        for model in 0..world.rng.usize(2..=3) {
            let ranks = world.pick([1, 1, 2, 2, 4]);
            let (home, scattered) = (model % nodes, world.one_in(3));
            world.models.push(vec![0; ranks]);
            for rank in 0..ranks {
                let node = if scattered { world.rng.usize(..nodes) } else { home };
                world.start_worker(Seat { node, model, rank });
            }
        }
        world
    }

    /// Requests come in bursts, and faults strike while they run.
    fn work_under_faults(&mut self) {
        self.weather.raging = true;
        for _ in 0..self.rng.usize(1..=3) {
            for _ in 0..self.rng.usize(1..=4) {
                let (delay, models) = (self.rng.u64(..10 * self.pace), self.models.len());
                let source = self.rng.usize(..models);
                let sink = (source + self.pick([1, 1, 1, 1, 2])) % models;
                self.after(delay, Who::Nature, move |world| world.request(source, sink, true));
            }
            for _ in 0..self.rng.usize(1..=3) {
                let delay = self.rng.u64(..20 * self.pace);
                self.after(delay, Who::Nature, Fault::strike);
            }
            for _ in 0..if self.weather.may_bring(Fault::Card) { 3 } else { 0 } {
                let delay = self.rng.u64(..40 * self.pace);
                self.after(delay, Who::Nature, Fault::strike_a_card);
            }
            let pause = 40 * self.pace + self.spread(3 * SECOND);
            self.advance(pause);
        }
        self.weather.raging = false;
    }

    /// Channels that are left alone are closed, and the next request makes new ones.
    fn outlast_channels(&mut self) {
        self.advance(CHANNEL_IDLE.as_micros() as Micros * 5 / 4);
        assert!(self.streams.iter().all(Stream::is_closed), "an idle connection stays open");
        for &agent in &self.nodes {
            assert_eq!(self.agents[agent].core.status().channels, 0, "an idle channel is watched");
        }
        self.note("idle channels closed");
        self.request(0, 1, false);
        self.await_calm();
    }

    pub fn await_calm(&mut self) {
        self.wait_for(Self::unrest);
    }

    fn wait_for(&mut self, obstacle: fn(&Self) -> Option<&'static str>) {
        let limit = self.now + PATIENCE;
        while let Some(what) = obstacle(self) {
            if self.now > limit {
                let status = self.nodes.iter().map(|&agent| self.agents[agent].core.status());
                panic!("long after the last fault, {what}: {:?}", status.collect::<Vec<_>>());
            }
            self.advance(200 * MS);
        }
    }

    /// Why the cluster is not yet whole and idle.
    fn unrest(&self) -> Option<&'static str> {
        if self.now < self.weather.calm_at {
            return Some("a delayed step is due");
        }
        if !self.wires.iter().all(Wire::is_settled) {
            return Some("a link is half open");
        }
        let mut rails = self.wires.iter().filter_map(|wire| wire.rail.as_ref());
        if rails.any(|rail| rail.dooms_its_link() && !self.wires[rail.link].cut) {
            return Some("a link has lost a rail's connection");
        }
        let workers = self.models.iter().flatten().map(|&worker| &self.workers[worker]);
        let agents = self.nodes.iter().map(|&agent| &self.agents[agent]);
        workers.filter_map(Worker::unrest).chain(agents.filter_map(Agent::unrest)).next()
    }

    fn leftover(&self) -> Option<&'static str> {
        let watches = |&agent: &usize| self.agents[agent].core.status().channels > 0;
        if self.nodes.iter().any(watches) || !self.streams.iter().all(Stream::is_closed) {
            return Some("a channel outlives its workers");
        }
        let mut agents = self.nodes.iter().map(|&agent| &self.agents[agent]);
        agents
            .any(|agent| !agent.memory.is_empty() || !agent.gpu.is_empty())
            .then_some("memory outlives its worker")
    }

    pub fn advance(&mut self, by: Micros) {
        let until = self.now + by;
        while let Some((at, who, step)) = self.agenda.pop(until) {
            self.now = at;
            assert!(self.agenda.len() < STEPS, "the cluster is busy without end");
            match self.process(who).map(|process| &mut process.life) {
                None | Some(Life::Running) => step(self),
                Some(Life::Frozen(_, missed)) => missed.push(step),
                Some(Life::Dead) => {}
            }
        }
        self.now = until;
    }

    pub fn process(&mut self, who: Who) -> Option<&mut Process> {
        match who {
            Who::Agent(agent) => Some(&mut self.agents[agent].process),
            Who::Worker(worker) => Some(&mut self.workers[worker].process),
            Who::Nature => None,
        }
    }

    pub fn at(&mut self, at: Micros, who: Who, step: impl FnOnce(&mut Self) + 'static) {
        self.agenda.push(at.max(self.now), who, Box::new(step));
    }

    pub fn after(&mut self, delay: Micros, who: Who, step: impl FnOnce(&mut Self) + 'static) {
        self.at(self.now + delay, who, step);
    }

    /// As [`Self::after`], for a step before which the cluster does not count as calm.
    pub fn pending(&mut self, delay: Micros, who: Who, step: impl FnOnce(&mut Self) + 'static) {
        self.weather.unsettle(self.now + delay);
        self.after(delay, who, step);
    }

    /// How long one thing takes on a node.
    pub fn latency(&mut self, node: usize) -> Micros {
        if self.suffers(node, Fault::Lag, 60) {
            let lag = self.spread(4 * SECOND);
            self.weather.unsettle(self.now + lag + SECOND);
            return lag;
        }
        self.rng.u64(1..=self.pace)
    }

    /// A time up to `most`, as likely to be short as long.
    pub fn spread(&mut self, most: Micros) -> Micros {
        let most = most >> self.pick([0, 0, 2, 5, 8]);
        self.rng.u64(1..=most.max(1))
    }

    pub fn one_in(&mut self, odds: u32) -> bool {
        self.rng.u32(..odds) == 0
    }

    pub fn pick<T, const N: usize>(&mut self, choices: [T; N]) -> T {
        self.rng.choice(choices).unwrap()
    }

    pub fn note(&mut self, what: impl Into<Cow<'static, str>>) {
        *self.tally.entry(what.into()).or_default() += 1;
    }

    pub fn trace(&self, who: Who, what: fmt::Arguments) {
        if self.tracing {
            println!("{:>10} µs {who:?}: {what}", self.now);
        }
    }
}
