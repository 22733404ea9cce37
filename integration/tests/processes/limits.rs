//! What an agent and a worker use, and what happens at the limits.

use std::time::Duration;

use kvferry::ErrorKind::*;
use kvferry_integration::script::Command;
use kvferry_integration::{AgentCommand, Geometry, OfferArgs, Sequence, Worker};

use crate::fixture::{
    FOREVER, Pair, assert_fails, assert_mentions, close, sequences, small_slots, transfer,
};

over!([tls, plain, tcp, quic]:
    transfers_need_no_locked_memory,
    a_hundred_thousand_shuffled_pages_arrive_and_the_call_waits_for_nobody,
    an_agents_memory_follows_neither_the_pool_nor_the_request,
    an_idle_agent_neither_spins_nor_hoards,
);

/// The capability would lift the limit for root.
const NO_MEMLOCK: &str =
    "prlimit --memlock=0 setpriv --bounding-set -ipc_lock --inh-caps -ipc_lock";

fn transfers_need_no_locked_memory(route: &'static str) {
    let limited = |agent| AgentCommand { wrapper: NO_MEMLOCK.into(), ..agent };
    let pair = Pair::with(route, &Geometry::default(), limited);
    let worker = Worker::connect(pair.decode().node(), &pair.decode().command.socket, NO_MEMLOCK);
    transfer(&pair.source, &worker.unwrap().register(&Geometry::default()), 1000);
    assert_mentions(&pair.prefill().status().rest["worker_details"].to_string(), "unlocked");
}

fn a_hundred_thousand_shuffled_pages_arrive_and_the_call_waits_for_nobody(route: &'static str) {
    let geometry =
        Geometry { kv_heads: 1, dim: 16, block_tokens: 4, blocks: 12_500, ..Geometry::default() };
    let pair = Pair::with(route, &geometry, |agent| agent);
    let (sent, received) = sequences(&pair.source, &pair.sink, 50_000);
    pair.source.fill(&sent);
    pair.agents.iter().for_each(|agent| agent.freeze());
    let offer = pair.source.offer_with(&sent, OfferArgs::default()).unwrap();
    let pull = pair.sink.pull([&offer.ticket], &received);
    pair.agents.iter().for_each(|agent| agent.thaw());
    pull.wait().unwrap();
    pair.sink.assert_holds(&received);
}

fn an_agents_memory_follows_neither_the_pool_nor_the_request(route: &'static str) {
    let pair = Pair::with(route, &Geometry::default(), small_slots);
    let held =
        || pair.agents.iter().map(|agent| (agent.status().ring_bytes, agent.usage().private_bytes));
    transfer(&pair.source, &pair.sink, 1024);
    let before: Vec<_> = held().collect();

    let large = Geometry { blocks: 1024, ..Geometry::default() };
    let [source, sink] = [&pair.source, &pair.sink].map(|pool| pool.worker.register(&large));
    let bytes = transfer(&source, &sink, 16 * 1024).bytes;
    for ((rings, own), (rings_now, own_now)) in before.into_iter().zip(held()) {
        // The new source pool may be lent a receive segment of its own.
        assert!(rings_now <= rings + bytes / 32, "rings grew from {rings} to {rings_now}");
        assert!(own_now <= own + bytes / 8, "memory grew from {own} to {own_now}");
    }
}

fn an_idle_agent_neither_spins_nor_hoards(route: &'static str) {
    let pair = Pair::new(route);
    transfer(&pair.source, &pair.sink, 1000);
    pair.wait_idle();
    let usage = || [pair.prefill().usage(), pair.decode().usage(), pair.sink.worker.usage()];
    let before = usage();
    std::thread::sleep(Duration::from_secs(3));
    for (before, after) in before.into_iter().zip(usage()) {
        // Processor time, which load on the machine does not stretch: 1% of a core.
        assert!(after.cpu - before.cpu <= Duration::from_millis(30), "{before:?}, then {after:?}");
        assert!(after.private_bytes < 100_000_000, "{after:?}");
    }
}

#[test]
fn a_worker_never_loads_nixl_or_ucx() {
    let pair = Pair::new("tcp");
    pair.assert_serves();
    let maps = |pid| pair.decode().node().run(&format!("grep -o '[^/]*$' /proc/{pid}/maps"));
    for library in ["libnixl", "libucp"] {
        assert_mentions(&maps(pair.decode().pid()), library);
        assert!(!maps(pair.sink.worker.pid()).contains(library));
    }
}

#[test]
fn a_forked_child_neither_uses_the_client_nor_hides_its_parents_death() {
    let pair = Pair::new("tcp");
    let halfway = pair.halfway();
    let in_child = pair.source.worker.call::<()>(Command::Fork { pool: pair.source.id });
    assert_fails(in_child, Closed, "fork");
    halfway.finish(&pair.sink);

    // While the agent is frozen it can count no silence, so only a closed socket can tell it.
    pair.prefill().freeze();
    pair.source.worker.kill();
    let peers = pair
        .prefill()
        .node()
        .run("ss --unix --no-header state established | grep -c 'agent.sock.*\\* *0 *$' || true");
    assert_eq!(peers, "1", "the child still has the worker's end of the socket");
    pair.prefill().thaw();
    pair.prefill()
        .wait_status("the worker's end", |status| (status.workers, status.ring_bytes) == (0, 0));
}

#[test]
fn ten_thousand_registrations_leave_mappings_and_descriptors_flat() {
    let pair = Pair::new("tcp");
    let (agent, worker) = (pair.prefill(), &pair.source.worker);
    let tiny = Geometry { total_layers: 1, kv_heads: 1, blocks: 1, ..Geometry::default() };
    let cycle = |times| {
        (0..times).for_each(|_| close(worker.register(&tiny)));
        pair.assert_serves();
        [agent.usage(), worker.usage()]
    };
    for (before, after) in cycle(100).into_iter().zip(cycle(10_000)) {
        let flat = after.descriptors <= before.descriptors
            && after.mappings <= before.mappings + 16
            && after.private_bytes <= before.private_bytes + (2 << 20);
        assert!(flat, "{before:?}, then {after:?}");
    }
}

#[test]
fn an_offer_past_the_limit_is_refused_until_another_ends() {
    let pair = Pair::new("quic");
    let args = OfferArgs { lease: Some(FOREVER), ..OfferArgs::default() };
    let offer = || pair.source.offer_with(&Sequence::new(0, [0], 1), args.clone());
    let open: Vec<_> =
        (0..kvferry_core::limits::OPEN_TRANSFERS).map(|_| offer().unwrap()).collect();
    assert_fails(offer().map(drop), Limit, "16384");
    open[0].revoke();
    pair.assert_serves();
}
