//! Every mix of old and new workers and agents, all running at once as they do during an upgrade.

use kvferry_integration::{Agent, Geometry, Memory, Pool};

use crate::release::Release::{self, New, Old};
use crate::release::{BOTH, Cluster};
use crate::requests::{assert_serves, decode_pool, prefill_pool};

over_each_transport!(
    host_pools_work_in_all_16_mixes_of_two_agents,
    host_pools_work_in_all_8_mixes_of_one_agent,
    device_pools_work_in_all_16_mixes_of_two_agents,
    device_pools_work_in_all_8_mixes_of_one_agent,
);

fn host_pools_work_in_all_16_mixes_of_two_agents(transport: &'static str) {
    two_agents(transport, Memory::Host);
}

fn host_pools_work_in_all_8_mixes_of_one_agent(transport: &'static str) {
    one_agent(transport, Memory::Host);
}

fn device_pools_work_in_all_16_mixes_of_two_agents(transport: &'static str) {
    two_agents(transport, Memory::Device);
}

fn device_pools_work_in_all_8_mixes_of_one_agent(transport: &'static str) {
    one_agent(transport, Memory::Device);
}

fn two_agents(transport: &'static str, memory: Memory) {
    let cluster = Cluster::new(transport);
    let side = |geometry| {
        BOTH.map(|release| {
            let agent = cluster.agent(release);
            (release, pools(&cluster, &agent, &geometry), agent)
        })
    };
    let (prefills, decodes) = (side(prefill_pool(memory)), side(decode_pool(memory)));
    for (from, sources, prefill) in &prefills {
        for (to, sinks, decode) in &decodes {
            println!("{from:?} prefill agent, {to:?} decode agent");
            let agents = [(*from, prefill), (*to, decode)];
            let before = agents.map(|(_, agent)| agent.status().rest);
            assert_all_serve(sources, sinks);
            let ring = expected_ring(memory, transport, [*from, *to]);
            for ((release, agent), before) in agents.into_iter().zip(before) {
                let after = agent.wait_idle().rest;
                // An old agent does not say which rings it has used.
                if release == New {
                    let [before, after] = [&before, &after].map(|it| &it["moved_through"]);
                    let kinds = after.as_object().unwrap().keys();
                    let used: Vec<_> = kinds.filter(|kind| before[kind] != after[kind]).collect();
                    assert_eq!(used, [ring], "{before}, then {after}");
                }
            }
        }
    }
}

/// The ring that a new agent uses. An old peer must not cost it its device rings with a new one.
fn expected_ring(memory: Memory, transport: &str, agents: [Release; 2]) -> &'static str {
    match memory {
        Memory::Device if transport == "tcp" && !agents.contains(&Old) => "device",
        Memory::Device => "pinned_host",
        _ => "host",
    }
}

fn one_agent(transport: &'static str, memory: Memory) {
    let cluster = Cluster::new(transport);
    for release in BOTH {
        println!("{release:?} agent");
        let agent = cluster.agent(release);
        let [sources, sinks] =
            [prefill_pool(memory), decode_pool(memory)].map(|pool| pools(&cluster, &agent, &pool));
        assert_all_serve(&sources, &sinks);
        agent.wait_idle();
    }
}

type Pools = [(Release, Pool); 2];

/// The pools of an old and of a new worker.
fn pools(cluster: &Cluster, agent: &Agent, geometry: &Geometry) -> Pools {
    BOTH.map(|release| (release, cluster.worker(release, agent).register(geometry)))
}

fn assert_all_serve(sources: &Pools, sinks: &Pools) {
    for (from, source) in sources {
        for (to, sink) in sinks {
            println!("  {from:?} prefill worker, {to:?} decode worker");
            assert_serves(source, sink);
        }
    }
}
