//! Directed tests of more work than a link can carry, and of many bad peers. Every time in them is simulated.

use fastrand::Rng;

use crate::cards::{Outage, Trouble};
use crate::faults::Weather;
use crate::figures::{Log, TOKEN_BYTES, fabric};
use crate::site::Site;
use crate::time::{MS, Micros, SECOND};
use crate::worker::Seat;
use crate::world::World;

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

#[test]
fn with_twice_the_work_that_fits_nine_tenths_of_what_could_finish_does() {
    const FIT: usize = 20;
    // 200 Mb/s and 2 Gb/s, from one worker and from eight.
    for (rate, sources) in [(25.0, 1), (25.0, 8), (250.0, 8)] {
        let workers = [vec![0; sources], vec![1; 2]].concat();
        let mut world = cluster(sources as u64, rate, &workers, 2 * FIT);
        for request in 0..2 * FIT {
            world.request(request % sources, sources + request / sources % 2, false);
        }
        world.advance(((FIT * TOKENS * TOKEN_BYTES) as f64 / rate) as Micros + MS);
        let (done, status) = (world.successes(), world.agents[0].core.status());
        println!("{rate} B/µs, {sources} workers: {done} of {FIT}, {} queued", status.queued_legs);
        assert!((FIT * 9 / 10..=FIT).contains(&done), "overload finished {done} pulls");
        assert!(status.queued_legs as usize >= FIT / 2 && status.waited_seconds > 0.0);
    }
}

#[test]
fn sixteen_unreachable_sinks_leave_a_healthy_one_its_latency() {
    const BAD: usize = 16;
    let mut world = cluster(0, 5000.0, &(0..BAD + 2).collect::<Vec<_>>(), BAD);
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
    for node in 2..BAD + 2 {
        let until = world.now + 5 * SECOND;
        let outage = Outage { card: (node, 0), towards: None, trouble: Trouble::Silent, until };
        world.fabric.outages.push(outage);
        world.request(0, node, false);
    }
    world.advance(SECOND);
    let (beside, worst) = median(&mut world);
    println!("{normal} µs alone, and {beside} µs beside them, at worst {worst} µs");
    assert!(beside <= normal * 12 / 10 && worst <= 2 * normal, "bad peers delayed a good one");

    // Their writes land with other bytes than they began with, and every pull is checked.
    world.advance(6 * SECOND);
    assert_eq!(world.successes(), 10 + BAD, "a stalled pull was lost");
}
