//! Directed tests of striping and failover, between two nodes with fast cards. Every time in them is
//! simulated, so they measure the protocol's decisions, and not this machine.

use fastrand::Rng;
use kvferry_agent::protocol::peer::{ToSink, ToSource};
use kvferry_agent::protocol::{Action, CardState};
use kvferry_core::wire::local::ToWorker;

use crate::cards::{Fabric, Outage, Trouble};
use crate::faults::Weather;
use crate::scale::SCALE;
use crate::site::Site;
use crate::time::{MS, Micros, SECOND, Who};
use crate::worker::Seat;
use crate::world::World;

/// 400 Gb/s, in bytes a microsecond.
const RATE: f64 = 50_000.0;
pub const TOKEN_BYTES: usize = 128 * SCALE;
/// Tokens that make 768 MiB, and an eighth of that.
const LONG: usize = 3072;
const SHORT: usize = LONG / 8;
const SOURCE: usize = 0;
const SINK: usize = 1;

/// What a directed test has seen of its latest pull.
#[derive(Default)]
pub struct Log {
    pub tokens: usize,
    /// How many further requests a pool has room for.
    pub spare: usize,
    /// When each pull has succeeded.
    pub ends: Vec<Micros>,
    pub began: Micros,
    pub ended: Option<Micros>,
    pub front_events: u64,
    /// The front threads' actions that are about one slot.
    front_slots: u64,
    writing: u32,
    most_writing: u32,
    /// When each write has succeeded.
    written: Vec<Micros>,
}

impl Log {
    pub fn front_does(&mut self, action: &Action) {
        self.front_slots += u64::from(matches!(
            action,
            Action::Write(_)
                | Action::Store(..)
                | Action::ToWorker(_, ToWorker::Fill { .. } | ToWorker::Arrived { .. })
                | Action::ToSink(_, ToSink::Filled { .. })
                | Action::ToSource(_, ToSource::Credit { .. })
        ));
    }

    pub fn write_began(&mut self) {
        self.writing += 1;
        self.most_writing = self.most_writing.max(self.writing);
    }

    pub fn write_ended(&mut self, now: Micros, succeeded: bool) {
        self.writing = self.writing.saturating_sub(1);
        self.written.extend(succeeded.then_some(now));
    }

    fn took(&self) -> Micros {
        self.ended.unwrap() - self.began
    }

    /// In bytes a microsecond.
    fn rate(&self) -> f64 {
        (self.tokens * TOKEN_BYTES) as f64 / self.took() as f64
    }
}

pub fn fabric(cards: usize, near: usize) -> Fabric {
    let mut fabric = Fabric::default();
    (fabric.switches, fabric.near) = (vec![(0..cards).collect(); 2], [near; 2]);
    (fabric.rate, fabric.distance) = (RATE, 2);
    fabric
}

/// Two nodes with a worker each, on which a copy or a wake-up takes up to 10 µs.
fn pair(seed: u64, fabric: Fabric, tokens: usize) -> World {
    let sites = vec![Site::apart(0), Site::apart(1)];
    let mut world = World::empty(Rng::with_seed(seed), Weather::cards_only(2), sites, fabric);
    (world.pace, world.log) = (10, Some(Log { tokens, ..Log::default() }));
    for node in [SOURCE, SINK] {
        world.start_agent(node);
        world.models.push(vec![0]);
        world.start_worker(Seat { node, model: node, rank: 0 });
    }
    world.await_calm();
    world
}

impl World {
    /// The pull must succeed, with the right bytes.
    fn timed_pull(&mut self) -> Log {
        let tokens = self.log.as_ref().unwrap().tokens;
        let fresh = || Log { tokens, ..Log::default() };
        self.log = Some(fresh());
        self.request(SOURCE, SINK, false);
        while self.log.as_ref().unwrap().ended.is_none() {
            self.advance(100);
        }
        self.advance(MS + 4 * self.fabric.distance);
        self.log.replace(fresh()).unwrap()
    }

    fn trouble(&mut self, after: Micros, card: (usize, usize), trouble: Trouble, lasts: Micros) {
        self.after(after, Who::Nature, move |world| {
            let until = world.now + lasts;
            world.fabric.outages.push(Outage { card, towards: None, trouble, until });
        });
    }

    /// What each of the source's cards has sent so far.
    fn sent(&self) -> Vec<u64> {
        self.agents[SOURCE].core.status().cards.iter().map(|card| card.bytes_sent).collect()
    }

    fn cards_used_by_a_pull(&mut self) -> usize {
        let before = self.sent();
        self.timed_pull();
        self.sent().iter().zip(before).filter(|(now, before)| **now > *before).count()
    }

    fn errors(&self) -> u64 {
        self.agents[SOURCE].core.status().cards.iter().map(|card| card.errors).sum()
    }
}

#[test]
fn a_card_that_reports_its_failure_stalls_a_pull_for_at_most_50_ms() {
    // With one near card, the pull has to find another rail, connect it, and get slots on it.
    for (near, isolated) in
        [(8, None), (1, None), (8, Some(Trouble::Silent)), (1, Some(Trouble::Silent))]
    {
        let mut worst = 0;
        for (seed, node) in [SOURCE, SINK].into_iter().enumerate() {
            let mut world = pair(seed as u64, fabric(8, near), SHORT);
            world.fabric.isolated = isolated;
            world.timed_pull();
            let healthy = world.timed_pull().took();
            world.trouble(healthy / 2, (node, 1), Trouble::Reported, 10 * SECOND);
            worst = worst.max(world.timed_pull().took().saturating_sub(healthy));
            assert!(world.errors() > 0 && world.tally["slot gathered again"] > 0);
        }
        println!("{near} near cards, isolated: {}: {worst} µs longer", isolated.is_some());
        assert!(worst <= 50 * MS);
    }
}

#[test]
fn a_card_that_fails_silently_stalls_a_pull_for_at_most_three_seconds() {
    for near in [8, 1] {
        let mut world = pair(0, fabric(8, near), SHORT);
        world.timed_pull();
        let healthy = world.timed_pull().took();
        world.trouble(healthy / 2, (SOURCE, 1), Trouble::Silent, 60 * SECOND);
        let stall = world.timed_pull().took() - healthy;
        println!("{near} near cards: {stall} µs longer");
        // An agent's clock may be a tenth slow.
        assert!(world.errors() > 0 && stall <= 3100 * MS);
    }
}

#[test]
fn with_one_of_eight_cards_at_a_tenth_of_its_speed_a_pull_gets_80_percent_of_their_sum() {
    for node in [SOURCE, SINK] {
        let mut world = pair(node as u64, fabric(8, 8), LONG);
        world.trouble(0, (node, 3), Trouble::Slow(10.0), 100 * SECOND);
        let shares = [(); 3].map(|()| world.timed_pull().rate() / (7.1 * RATE));
        println!("node {node}'s card is slow, and three pulls get {shares:.3?} of the sum");
        assert!(shares.iter().all(|share| (0.8..=1.0).contains(share)));
    }
}

#[test]
fn a_card_that_slows_down_between_two_pulls_holds_up_only_the_first() {
    let mut world = pair(0, fabric(8, 8), LONG);
    world.timed_pull();
    let healthy = world.timed_pull().rate() / (8.0 * RATE);
    world.trouble(0, (SOURCE, 3), Trouble::Slow(10.0), 100 * SECOND);
    let shares = [(); 2].map(|()| world.timed_pull().rate() / (7.1 * RATE));
    println!("{healthy:.3} of the sum before, and {shares:.3?} after");
    // The first waits for the slots that the card was given before anybody knew.
    assert!(healthy >= 0.8 && shares[0] >= 0.5 && shares[1] >= 0.8);
}

#[test]
fn the_slots_in_flight_grow_with_the_rate_and_the_delay() {
    let measure = |rate, distance| {
        let mut world = pair(0, fabric(1, 1), LONG / 2);
        (world.fabric.rate, world.fabric.distance) = (rate, distance);
        world.timed_pull();
        let log = world.timed_pull();
        let lent = world.agents[SINK].core.status().lent_segments;
        let (writes, share) = (log.most_writing, log.rate() / rate);
        println!(
            "{rate} B/µs, {distance} µs: {lent} segments, {writes} writes, {share:.3} of the rate"
        );
        (lent, writes, share)
    };
    let (near, far, slow) = (measure(RATE, 2), measure(RATE, 100), measure(RATE / 20.0, 100));
    for less in [near, slow] {
        assert!(far.0 > less.0 && far.1 >= less.1);
    }
    assert!(far.1 > slow.1);
    assert!([near, far, slow].iter().all(|(.., share)| *share >= 0.8));
}

#[test]
fn a_card_that_returns_is_used_again_within_10_s() {
    for trouble in [Trouble::Reported, Trouble::Silent] {
        for (node, isolated) in [(SOURCE, None), (SINK, None), (SOURCE, Some(Trouble::Silent))] {
            let mut world = pair(0, fabric(8, 8), SHORT);
            world.fabric.isolated = isolated;
            assert_eq!(world.cards_used_by_a_pull(), 8);
            let back = world.now + 6 * SECOND;
            world.trouble(0, (node, 3), trouble, 6 * SECOND);
            while world.now < back - SECOND {
                assert!(world.cards_used_by_a_pull() >= 7);
                world.advance(SECOND / 2);
            }
            while world.cards_used_by_a_pull() < 8 || world.now < back {
                assert!(world.now < back + 10 * SECOND, "{trouble:?} at node {node}, {isolated:?}");
                world.advance(SECOND / 2);
            }
            println!("{trouble:?} at node {node}: in use {} ms later", (world.now - back) / MS);
            let cards = world.agents[SOURCE].core.status().cards;
            assert!(world.errors() > 0 && cards.iter().all(|card| card.state == CardState::Up));
        }
    }
}

#[test]
fn no_slot_passes_a_front_thread_on_rails_with_connections() {
    let measure = |cards, tokens| {
        let mut world = pair(0, fabric(cards, cards), tokens);
        world.timed_pull();
        let Log { front_slots, front_events, written, .. } = world.timed_pull();
        let slots = written.len();
        println!("{cards} cards, {slots} slots: {front_events} events, {front_slots} about slots");
        (front_slots, front_events, slots)
    };
    let (short, long, without_cards) = (measure(2, SHORT), measure(2, LONG), measure(0, SHORT));
    assert_eq!((short.0, long.0), (0, 0));
    assert!(long.2 >= 4 * short.2 && long.1 < 2 * short.1);
    assert!(without_cards.0 >= without_cards.2 as u64);
}
