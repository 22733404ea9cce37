//! A deterministic simulation of agents and workers, built on their real state machines.
//!
//! One seed decides a whole schedule: the cluster, its requests, its faults and every delay. The
//! promises are asserted where they could break, at every step. docs/architecture.md says how to run it.

mod agent;
mod cache;
mod cards;
mod channels;
mod faults;
mod figures;
mod gpu;
mod memory;
mod network;
mod overload;
mod queues;
mod requests;
mod scale;
mod site;
mod time;
mod transport;
mod worker;
mod world;

use std::ops::Range;
use std::panic::catch_unwind;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use world::{Tally, World};

/// A few seconds' worth.
const QUICK_SCHEDULES: u64 = 1400;

/// What the quick share must come across, or it no longer tests what it claims to.
const EXPECTED: &[&str] = &[
    "pull: staged",
    "pull: direct",
    "pull: local",
    "pull: cancelled",
    "pull: corrupt",
    "pull: expired",
    "pull: fingerprint_mismatch",
    "pull: memory",
    "pull: peer_unavailable",
    "pull: revoked",
    "pull: source_lost",
    "pull: timed_out",
    "pull by one of two readers",
    "pull long before its offer",
    "pull of a later range",
    "pull of an offer to any number",
    "attachment in several pieces",
    "attachment with the last step",
    "ending reported",
    "offer: agent_lost",
    "offer: declined",
    "offer: expired",
    "offer: released",
    "agent drained",
    "overload weathered",
    "bad peers isolated",
    "copy outlived its agent",
    "layers arrived early",
    "segment recalled",
    "worker dismissed",
    "write carried by its link",
    "write landed in quarantine",
    "write: to a GPU by CUDA IPC",
    "write: to a GPU by RDMA",
    "write: to a GPU of the same agent",
    "write: to a GPU that insists",
    "write: to a device ring's host slots",
    "host memory: configured",
    "host memory: lost_peers",
    "host memory: no_ipc",
    "host memory: no_memory",
    "host memory: no_peer_access",
    "host memory: other_machine",
    "host memory: peer_on_host",
    "device segment turned down",
    "late write landed on a GPU",
    "lost link settled",
    "lost neighbour exited",
    "new key failed",
    "new key made",
    "ring back on its GPU",
    "write refused for its old key",
    "pull over tls",
    "pull over plain",
    "pull after a step down",
    "pull after a step down from rdma",
    "connection broken",
    "connection full",
    "connection stalled",
    "frame on a further connection",
    "frame refused as damaged",
    "frame unwanted",
    "idle channels closed",
    "host memory: other_card",
    "card's failure survived",
    "lane widened",
    "leg striped",
    "rail connection broken",
    "rail retired",
    "rails forsaken",
    "slot ahead of its reply",
    "slot gathered again",
    "trial between two switches",
    "write carried by its rail",
    "write held back",
    "write of a retired rail landed late",
];

fn variable(name: &str) -> Option<u64> {
    let value = std::env::var(name).ok()?;
    Some(value.parse().unwrap_or_else(|_| panic!("{name} must be a number, not {value:?}")))
}

/// Runs the seeds on every core, and stops at the first that fails.
fn run(seeds: Range<u64>, trace: bool) -> Tally {
    let next = AtomicU64::new(seeds.start);
    let share = || {
        let mut tally = Tally::new();
        loop {
            let seed = next.fetch_add(1, Relaxed);
            if seed >= seeds.end {
                return Ok(tally);
            }
            let schedule = || overload::run(seed).unwrap_or_else(|| World::run(seed, trace));
            let Ok(seen) = catch_unwind(schedule) else {
                next.store(seeds.end, Relaxed);
                return Err(seed);
            };
            add(&mut tally, seen);
        }
    };
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    std::thread::scope(|scope| {
        let threads: Vec<_> = (0..cores).map(|_| scope.spawn(share)).collect();
        let mut tally = Tally::new();
        for thread in threads {
            match thread.join().unwrap() {
                Ok(seen) => add(&mut tally, seen),
                Err(seed) => {
                    panic!("schedule {seed} failed; replay it with KVFERRY_SIM_SEED={seed}")
                }
            }
        }
        tally
    })
}

fn add(tally: &mut Tally, seen: Tally) {
    seen.into_iter().for_each(|(what, count)| *tally.entry(what).or_default() += count);
}

#[test]
fn the_promises_hold_in_every_schedule() {
    let (seed, count) = (variable("KVFERRY_SIM_SEED"), variable("KVFERRY_SIM_COUNT"));
    let replay = seed.is_some() && count.is_none();
    let (first, count) =
        (seed.unwrap_or(0), count.unwrap_or(if replay { 1 } else { QUICK_SCHEDULES }));
    let tally = run(first..first + count, replay);
    println!("{count} schedules passed, from seed {first}");
    tally.iter().for_each(|(what, count)| println!("{count:>12} {what}"));
    if count >= QUICK_SCHEDULES {
        let missing: Vec<_> = EXPECTED.iter().filter(|what| !tally.contains_key(**what)).collect();
        assert!(missing.is_empty(), "no schedule came across {missing:?}");
    }
}

#[test]
fn a_seed_replays_exactly() {
    assert_eq!(run(0..20, false), run(0..20, false));
}
