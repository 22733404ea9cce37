//! What a worker costs on its GPU, and that nothing makes it cost more.

use kvferry::ErrorKind::{PeerUnavailable, Transport};
use kvferry_integration::{Network, wait_for};

use super::*;
use crate::fixture::{Halfway, assert_fails_with_any, sequences};

const POOL: u64 = 32 * MIB;
const CONTEXT: u64 = 400 * MIB;

#[track_caller]
fn wait_until_used(machine: &Machine, gpu: usize, bytes: u64) {
    wait_for(&format!("GPU {gpu} holding {} MiB", bytes / MIB), || {
        let now = machine.gpu(gpu);
        if now.used == bytes { Ok(()) } else { Err(now) }
    });
}

/// Its worker sees only GPU 1, and calls it 0.
fn on_second_gpu(machine: &Machine, agent: AgentCommand) -> Member {
    Member::start(machine, agent, "CUDA_VISIBLE_DEVICES=1,0")
}

#[test]
#[ignore = "needs the emulated GPU"]
fn a_worker_costs_at_most_128_mib_all_taken_at_register() {
    let machine = Machine::new("");
    let decode = Member::new(&machine);
    let at_register = machine.gpu(0).used;
    let cost = at_register - POOL - 2 * CONTEXT;
    assert!((120 * MIB..=128 * MIB).contains(&cost), "a worker costs {} MiB", cost / MIB);
    assert_eq!(decode.agent.status().rest["device_bytes"], 120 * MIB);
    let allocations = || {
        let calls = [decode.agent.pid(), decode.pool.worker.pid()].map(|pid| machine.calls_of(pid));
        // Once in its life, UCX allocates one byte and frees it again.
        let counts = |call: &&Call| call.call == "cuMemAlloc" && call.bytes > Some(1);
        calls.iter().flatten().filter(counts).count()
    };
    let before = allocations();

    // More peers than there are segments, each with several pulls open, in both directions.
    let peers: Vec<_> = (0..6).map(|_| on_second_gpu(&machine, machine.agent(""))).collect();
    let pulls = peers.iter().flat_map(|peer| [&peer.pool; 3]).map(|source| {
        let (sent, received) = sequences(source, &decode.pool, 500);
        let offer = source.fill_and_offer(&sent);
        decode.pool.pull([offer.ticket], &received)
    });
    pulls.collect::<Vec<_>>().iter().for_each(|pull| drop(pull.wait().unwrap()));
    peers.iter().for_each(|peer| decode.assert_sends(peer, "device"));
    assert_eq!((machine.gpu(0).used, allocations()), (at_register, before));
}

#[test]
#[ignore = "needs the emulated GPU"]
fn the_agent_opens_no_context_for_rings_on_the_host() {
    for args in ["--transport tcp --device-ring host", "--transport quic"] {
        let machine = Machine::new("");
        let start = |_| {
            Member::start(&machine, AgentCommand { args: args.into(), ..machine.agent("") }, "")
        };
        let [prefill, decode] = [0, 1].map(start);
        prefill.assert_sends(&decode, "pinned_host");
        for agent in [&prefill.agent, &decode.agent] {
            let calls = machine.calls_of(agent.pid());
            assert!(calls.iter().all(|call| call.call != "cuDevicePrimaryCtxRetain"), "{calls:?}");
        }
        assert!(machine.gpu(0).used <= 2 * (CONTEXT + POOL + 8 * MIB));
    }
}

#[test]
#[ignore = "needs the emulated GPU"]
fn a_full_gpu_gets_a_pinned_ring_and_keeps_what_it_had_free() {
    let engine = (CONTEXT + POOL) / MIB;
    for (free, lacks) in [(0, "context"), (390, "context"), (512, "the ring")] {
        let machine = Machine::new(&format!("EMULATED_GPU_MIB={}", engine + free));
        let prefill = Member::new(&machine);
        assert_fell_back(&prefill.agent, "no_memory", lacks);
        assert_fell_back(&prefill.agent, "no_memory", "leave 640.0 MiB free");
        assert_eq!(machine.gpu(0).contexts, [prefill.pool.worker.pid()]);
        prefill.assert_sends(&on_second_gpu(&machine, machine.agent("")), "pinned_host");
    }
}

#[test]
#[ignore = "needs the emulated GPU"]
fn losing_a_prefill_node_20_times_leaves_decode_flat_and_on_the_device() {
    let machine = Machine::new("");
    let decode = Member::new(&machine);
    let (flat, mut node) = (machine.gpu(0).used, machine.agent(""));
    for _ in 0..20 {
        let prefill = on_second_gpu(&machine, node);
        let lost = Halfway::between(&prefill.pool, &decode.pool);
        prefill.agent.kill();
        prefill.pool.worker.kill();
        // Its successor tells decode at once, where silence would take 3 s.
        node = prefill.agent.command.clone();
        let successor = node.clone().start();
        assert_fails_with_any(lost.pull.wait(), &[PeerUnavailable, Transport]);
        assert_eq!(machine.gpu(0).used, flat);
        drop(successor);
    }
    on_second_gpu(&machine, node).assert_sends(&decode, "device");
    assert_eq!(decode.agent.wait_idle().rest["stranded_bytes"], 0);
    assert_eq!((machine.gpu(0).used, moved_through(&decode.agent, "pinned_host")), (flat, 0));
}

#[test]
#[ignore = "needs the emulated GPU"]
fn a_peer_that_is_cut_off_keeps_its_segment_until_it_is_back_or_dead() {
    let (machine, network) = (Machine::new(""), Network::create());
    let decode = Member::start(&machine, machine.agent_on(&network.add_node(), ""), "");
    let prefill = on_second_gpu(&machine, machine.agent_on(&network.add_node(), ""));
    let stranded = || decode.agent.status().rest["stranded_bytes"].as_u64().unwrap();
    for comes_back in [true, false] {
        let lost = Halfway::between(&prefill.pool, &decode.pool);
        network.link_down(prefill.agent.node());
        assert_fails_with_any(lost.pull.wait(), &[PeerUnavailable, Transport]);
        std::thread::sleep(std::time::Duration::from_secs(1));
        assert_eq!(stranded(), 24 * MIB, "a segment that a live peer has mapped was reused");
        match comes_back {
            true => network.link_up(prefill.agent.node()),
            false => prefill.agent.kill(),
        }
        decode.agent.wait_idle();
        assert_eq!(stranded(), 0);
    }
    assert_eq!(moved_through(&decode.agent, "pinned_host"), 0);
}

#[test]
#[ignore = "needs the emulated GPU"]
fn a_peer_keeps_no_memory_of_a_dead_worker_or_agent() {
    let machine = Machine::new("");
    let (prefill, decode) = (on_second_gpu(&machine, machine.agent("")), Member::new(&machine));
    let one_worker = machine.gpu(0).used;
    for _ in 0..3 {
        let pool = machine.worker(&decode.agent, "").register(&on_gpu());
        assert_moves_through("device", (&prefill.agent, &prefill.pool), (&decode.agent, &pool));
        pool.worker.kill();
        wait_until_used(&machine, 0, one_worker);
    }
    let _open = Halfway::between(&prefill.pool, &decode.pool);
    decode.agent.kill();
    decode.pool.worker.kill();
    wait_until_used(&machine, 0, 0);
}
