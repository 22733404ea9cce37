//! Schedules with more work than a link can carry, or with many bad peers. Every time in them is simulated.

use fastrand::Rng;

use crate::cards::{Outage, Trouble};
use crate::faults::Weather;
use crate::figures::{Log, TOKEN_BYTES, fabric};
use crate::site::Site;
use crate::time::{MS, Micros, SECOND};
use crate::worker::Seat;
use crate::world::{Tally, World};

/// Tokens that make 15 MiB, and fill blocks of any of the sizes that are drawn.
const TOKENS: usize = 60;

/// Nodes with one card each, of `rate` bytes a microsecond. Each worker is a model of its own, and
/// `workers` has its node.
fn cluster(seed: u64, rate: f64, workers: &[usize], spare: usize) -> World {
    let nodes = workers.iter().max().unwrap() + 1;
    let (mut fabric, mut log) = (fabric(1, 1), Log::default());
    (fabric.switches, fabric.rate) = (vec![vec![0]; nodes], rate);
    (log.tokens, log.spare) = (TOKENS, spare);
    let sites = (0..nodes as u8).map(Site::apart).collect();
    let mut world = World::empty(Rng::with_seed(seed), Weather::cards_only(nodes), sites, fabric);
    (world.pace, world.log) = (10, Some(log));
    (0..nodes).for_each(|node| world.start_agent(node));
    for (model, &node) in workers.iter().enumerate() {
        world.models.push(vec![0]);
        world.start_worker(Seat { node, model, rank: 0 });
    }
    world.await_calm();
    world
}

impl World {
    fn successes(&self) -> usize {
        self.log.as_ref().unwrap().ends.len()
    }
}

/// With twice the work that fits, nine tenths of what could finish does.
fn overload(seed: u64, rate: f64, sources: usize, sinks: usize) -> World {
    const FIT: usize = 20;
    let workers = [vec![0; sources], vec![1; sinks]].concat();
    let mut world = cluster(seed, rate, &workers, 2 * FIT);
    for request in 0..2 * FIT {
        world.request(request % sources, sources + request / sources % sinks, false);
    }
    world.advance(((FIT * TOKENS * TOKEN_BYTES) as f64 / rate) as Micros + MS);
    let (done, status) = (world.successes(), world.agents[0].core.status());
    let setting = format!("{rate} B/µs, {sources} workers to {sinks}");
    assert!((FIT * 9 / 10..=FIT).contains(&done), "overload finished {done} pulls, at {setting}");
    assert!(status.queued_legs as usize >= FIT / 2 && status.waited_seconds > 0.0);
    world.note("overload weathered");
    world
}

/// Beside `bad` unreachable sinks, a healthy one keeps its latency to within a fifth.
fn isolation(seed: u64, bad: usize) -> World {
    let mut world = cluster(seed, 5000.0, &(0..bad + 2).collect::<Vec<_>>(), bad);
    let median = |world: &mut World| {
        let mut times = [(); 5].map(|()| {
            let (began, before) = (world.now, world.successes());
            world.request(0, 1, false);
            while world.successes() == before {
                world.advance(50);
            }
            let took = world.now - began;
            world.advance(MS);
            took
        });
        times.sort_unstable();
        (times[2], times[4])
    };
    let (normal, _) = median(&mut world);
    for node in 2..bad + 2 {
        let until = world.now + 5 * SECOND;
        let outage = Outage { card: (node, 0), towards: None, trouble: Trouble::Silent, until };
        world.fabric.outages.push(outage);
        world.request(0, node, false);
    }
    world.advance(SECOND);
    let (beside, worst) = median(&mut world);
    assert!(
        beside <= normal * 12 / 10 && worst <= 2 * normal,
        "bad peers delayed a good one: {normal} µs alone, {beside} µs beside {bad}, at worst {worst} µs"
    );

    // Their writes land with other bytes than they began with, and every pull is checked.
    world.advance(6 * SECOND);
    assert_eq!(world.successes(), 10 + bad, "a stalled pull was lost");
    world.note("bad peers isolated");
    world
}

/// These take far more steps than other schedules, so one seed in this many is of each kind.
const RARITY: u64 = 250;

/// Runs the seed's schedule if it is one of these two, with its sizes drawn.
pub fn run(seed: u64) -> Option<Tally> {
    let mut rng = Rng::with_seed(seed);
    let world = match RARITY - seed % RARITY {
        // From 200 Mb/s to 2 Gb/s.
        1 => overload(seed, rng.u8(25..=250).into(), rng.usize(1..=8), rng.usize(1..=2)),
        2 => isolation(seed, rng.usize(2..=16)),
        _ => return None,
    };
    Some(world.tally)
}

#[test]
fn with_twice_the_work_that_fits_nine_tenths_of_what_could_finish_does() {
    for (rate, sources) in [(25.0, 1), (25.0, 8), (250.0, 8)] {
        let done = overload(sources as u64, rate, sources, 2).successes();
        println!("{rate} B/µs, {sources} workers: {done} pulls finished");
    }
}

#[test]
fn sixteen_unreachable_sinks_leave_a_healthy_one_its_latency() {
    isolation(0, 16);
}
