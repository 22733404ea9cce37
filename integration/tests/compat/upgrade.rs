//! Agents are replaced one at a time, under workers that keep running and keep their pools.

use kvferry_integration::Memory;

use crate::release::Release::{New, Old};
use crate::release::{BOTH, Cluster};
use crate::requests::{assert_serves, decode_pool, prefill_pool};

over_each_transport!(
    host_pools_outlast_an_upgrade_and_a_rollback_of_each_agent,
    device_pools_outlast_an_upgrade_and_a_rollback_of_each_agent,
);

const PREFILL: usize = 0;
const DECODE: usize = 1;

fn host_pools_outlast_an_upgrade_and_a_rollback_of_each_agent(transport: &'static str) {
    roll(transport, Memory::Host);
}

fn device_pools_outlast_an_upgrade_and_a_rollback_of_each_agent(transport: &'static str) {
    roll(transport, Memory::Device);
}

fn roll(transport: &'static str, memory: Memory) {
    let cluster = Cluster::new(transport);
    let mut agents = [Old; 2].map(|release| cluster.agent(release));
    let pairs = BOTH.map(|release| {
        let source = cluster.worker(release, &agents[PREFILL]).register(&prefill_pool(memory));
        let sink = cluster.worker(release, &agents[DECODE]).register(&decode_pool(memory));
        assert_serves(&source, &sink);
        (release, [source, sink])
    });
    // Each agent is upgraded once beside an old peer, and once beside a new one.
    let steps = [(PREFILL, New), (DECODE, New), (PREFILL, Old), (DECODE, Old)];
    for (side, release) in steps.into_iter().chain([(DECODE, New), (PREFILL, New)]) {
        println!("{}'s agent becomes {release:?}", ["prefill", "decode"][side]);
        cluster.replace(&mut agents[side], release);
        for (workers, pools) in &pairs {
            println!("  {workers:?} workers");
            pools[side].wait_registered();
            assert_serves(&pools[PREFILL], &pools[DECODE]);
        }
        for agent in &agents {
            assert_eq!(agent.wait_idle().workers, 2);
        }
    }
}
