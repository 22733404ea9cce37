//! Pools on a GPU. The tests here and in `engine` run on a real one or an emulated one, on loopback,
//! so they need no namespace and no privilege. Those in `emulated` need its faults or its accounts.

mod emulated;
mod engine;
mod transfers;

use kvferry_integration::script::Command;
use kvferry_integration::{Agent, Geometry, Memory, Pool, Pulled};
use serde_json::Value;

use crate::fixture::{Pair, transfer};

/// 32 MiB, which is several slots of any kind.
fn pool(memory: Memory) -> Geometry {
    Geometry { memory, blocks: 128, dim: 128, ..Geometry::default() }
}

fn on_gpu() -> Geometry {
    pool(Memory::Device)
}

/// Nearly all of a pool's.
const MANY_TOKENS: usize = 2001;

/// `route` is a transport between two agents, or `local` for one agent that could use device rings.
fn pair(route: &'static str, geometries: [&Geometry; 2], args: &str) -> Pair {
    Pair::on_loopback(route, geometries, |mut agent| {
        if route == "local" {
            agent.args = "--transport tcp".into();
        }
        agent.args(args)
    })
}

fn on_devices() -> Pair {
    pair("tcp", [&on_gpu(); 2], "")
}

fn tell(pool: &Pool, command: Command) {
    pool.worker.call::<()>(command).unwrap();
}

/// The rings of all the agent's workers.
fn rings(agent: &Agent) -> Vec<Value> {
    let workers = agent.status().rest["worker_details"].as_array().unwrap().clone();
    workers.iter().flat_map(|worker| worker["rings"].as_array().unwrap().clone()).collect()
}

fn moved_through(agent: &Agent, ring: &str) -> u64 {
    agent.status().rest["moved_through"][ring].as_u64().unwrap()
}

/// Asserts that every byte of what `moves` pulls passes through these rings of the two agents.
#[track_caller]
fn assert_carried(by: [(&Agent, &str); 2], moves: impl FnOnce() -> Pulled) {
    let count = || by.map(|(agent, ring)| moved_through(agent, ring));
    let (before, pulled) = (count(), moves());
    let one_agent = by[0].0.address == by[1].0.address;
    assert_eq!(pulled.path, if one_agent { "local" } else { "staged" });
    let bytes = pulled.bytes * if one_agent && by[0].1 == by[1].1 { 2 } else { 1 };
    let moved = [0, 1].map(|side| count()[side] - before[side]);
    assert_eq!(moved, [bytes; 2], "{:#?}", by.map(|(agent, ring)| (ring, rings(agent))));
}

/// Moves a sequence, checks it, and asserts the ring at both ends.
#[track_caller]
fn assert_moves_through(ring: &str, source: (&Agent, &Pool), sink: (&Agent, &Pool)) {
    assert_carried([(source.0, ring), (sink.0, ring)], || transfer(source.1, sink.1, 100));
}

impl Pair {
    #[track_caller]
    fn assert_serves_on_device(&self) {
        assert_moves_through("device", (self.prefill(), &self.source), (self.decode(), &self.sink));
    }

    /// Asserts that nothing has ever left the device rings.
    #[track_caller]
    fn assert_stayed_on_device(&self) {
        for agent in &self.agents {
            assert!(moved_through(agent, "device") > 0 && moved_through(agent, "pinned_host") == 0);
        }
    }
}

/// Asserts that the agent has a pinned host ring for this cause, and that its reason has these words.
#[track_caller]
fn assert_fell_back(agent: &Agent, cause: &str, words: &str) {
    let rings = rings(agent);
    let fits = |ring: &Value| {
        let said = |text: &Value| text.as_str().is_some_and(|text| text.contains(words));
        ring["location"] == "pinned_host"
            && ring["fallback"]["cause"] == cause
            && said(&ring["fallback"]["detail"])
            && said(&ring["memory"])
    };
    assert!(rings.iter().any(fits), "no ring fell back for {cause} with {words:?}: {rings:#?}");
}
