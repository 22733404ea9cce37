//! Bytes arrive, through the rings that they should.

use std::time::Duration;

use kvferry::ErrorKind::{
    self, AgentUnavailable, InvalidLayout, PeerUnavailable, Revoked, SourceLost, Transport,
};
use kvferry_integration::script::Mistake;
use kvferry_integration::{Layout, Node, OfferArgs, Program, Worker, wait_for};

use super::*;
use crate::fixture::{assert_fails, assert_fails_with_any, attempt, sequences};

/// From one token to nearly the whole pool.
#[track_caller]
fn assert_moves(source: &Pool, sink: &Pool, by: [(&Agent, &str); 2]) {
    for tokens in [1, 100, MANY_TOKENS] {
        let (sent, received) = sequences(source, sink, tokens);
        sink.write_canaries(&(0..sink.geometry.blocks as u32).collect::<Vec<_>>());
        let offer = source.fill_and_offer(&sent);
        assert_carried(by, || sink.pull([&offer.ticket], &received).wait().unwrap());
        sink.assert_holds_only(&received);
        assert_eq!(offer.wait(), "released");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn bytes_move_from_gpu_to_gpu() {
    for (route, ring) in [("tcp", "device"), ("local", "device"), ("quic", "pinned_host")] {
        let pair = pair(route, [&on_gpu(); 2], "");
        assert_moves(&pair.source, &pair.sink, [(pair.prefill(), ring), (pair.decode(), ring)]);
        match ring {
            "device" => assert!(rings(pair.decode()).iter().all(|it| it["location"] == "device")),
            _ => assert_fell_back(pair.decode(), "transport", "quic"),
        }
        pair.wait_idle();
    }
}

#[test]
#[ignore = "needs a GPU"]
fn bytes_move_from_gpu_to_host_and_back() {
    let host = Geometry { layout: Layout::TokenMajor, block_tokens: 24, ..pool(Memory::Host) };
    let device_only = "--device-ring device";
    for (route, args) in
        [("tcp", ""), ("local", ""), ("quic", ""), ("tcp", device_only), ("local", device_only)]
    {
        let pair = pair(route, [&on_gpu(), &host], args);
        let ring = if args == device_only { "device" } else { "pinned_host" };
        let by = [(pair.prefill(), ring), (pair.decode(), "host")];
        assert_moves(&pair.source, &pair.sink, by);
        assert_moves(&pair.sink, &pair.source, by);
        if route != "quic" && args != device_only {
            assert_fell_back(pair.prefill(), "peer_on_host", "the offering pool is there");
        }
        pair.wait_idle();
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_pools_work_over_channels() {
    let host = Geometry { layout: Layout::TokenMajor, block_tokens: 24, ..pool(Memory::Host) };
    for (route, other) in [("tls", on_gpu()), ("plain", on_gpu()), ("tls", host)] {
        let pair = pair(route, [&on_gpu(), &other], "--connections 2");
        for (source, sink) in [(&pair.source, &pair.sink), (&pair.sink, &pair.source)] {
            for tokens in [1, MANY_TOKENS] {
                assert_eq!(crate::fixture::transfer(source, sink, tokens).transport, route);
            }
        }
        pair.wait_idle();
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_pools_work_through_host_rings_and_status_says_so() {
    for route in ["tcp", "local"] {
        let pair = pair(route, [&on_gpu(); 2], "--device-ring host");
        let by = [(pair.prefill(), "pinned_host"), (pair.decode(), "pinned_host")];
        assert_moves(&pair.source, &pair.sink, by);
        assert_fell_back(pair.prefill(), "configured", "--device-ring is host");
        assert_eq!(pair.prefill().status().rest["device_bytes"], 0);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_pools_may_differ_in_sharding_and_layout() {
    let pair = on_devices();
    let rank = |tp_rank| Geometry { tp_rank, tp_size: 4, layout: Layout::TokenMajor, ..on_gpu() };
    let (sent, received) = sequences(&pair.source, &pair.sink, MANY_TOKENS);
    // More sources than the two device segments that one peer may have at once.
    let offer = |at| Worker::start(pair.prefill()).register(&rank(at)).fill_and_offer(&sent);
    let offers = [0, 1, 2, 3].map(offer);
    let tickets = offers.iter().map(|offer| &offer.ticket);
    let by = [(pair.prefill(), "device"), (pair.decode(), "device")];
    assert_carried(by, || pair.sink.pull(tickets, &received).wait().unwrap());
    pair.sink.assert_holds_only(&received);
}

#[test]
#[ignore = "needs a GPU"]
fn memory_that_is_not_where_the_worker_says_is_refused_by_name() {
    let pair = on_devices();
    for (mistake, kind, words) in [
        (Mistake::HostAsDevice, InvalidLayout, "is no GPU's address"),
        (Mistake::PinnedAsDevice, InvalidLayout, "is no GPU's address"),
        (Mistake::DeviceAsHost, InvalidLayout, "name its device"),
        (Mistake::PastTheEnd, InvalidLayout, "past the end of its allocation"),
        (Mistake::AbsentDevice, ErrorKind::Memory, "there is no GPU 99"),
    ] {
        assert_fails(pair.sink.worker.call::<()>(Command::RegisterWrongly(mistake)), kind, words);
    }
    pair.assert_serves_on_device();
}

#[test]
#[ignore = "needs a GPU"]
fn a_cuda_error_in_one_worker_fails_its_transfers_alone() {
    let pair = on_devices();
    let [source, sink] = [0, 1].map(|at| Worker::start(&pair.agents[at]).register(&on_gpu()));
    let (from_broken, into_broken) = (
        crate::fixture::Halfway::between(&source, &pair.sink),
        crate::fixture::Halfway::between(&pair.source, &sink),
    );
    tell(&sink, Command::Fault);
    into_broken.offer.advance(None, None);
    assert_fails(into_broken.pull.wait(), ErrorKind::Memory, "ILLEGAL_ADDRESS");
    tell(&source, Command::Fault);
    let advance =
        Command::Advance { offer: from_broken.offer.id, tokens: None, layers: None, blocks: None };
    assert_fails(source.worker.call::<()>(advance), ErrorKind::Memory, "ILLEGAL_ADDRESS");
    from_broken.offer.revoke();
    assert_fails_with_any(from_broken.pull.wait(), &[Revoked, ErrorKind::Memory]);
    pair.assert_serves_on_device();
}

#[test]
#[ignore = "needs a GPU"]
fn agents_killed_during_gpu_kernels_crash_no_worker() {
    let mut pair = on_devices();
    let (sent, received) = sequences(&pair.source, &pair.sink, MANY_TOKENS);
    let models = [&pair.source, &pair.sink].map(|pool| pool.worker.register(&pool.geometry));
    for victim in [0, 1, 0, 1] {
        wait_for("a transfer", || attempt(&pair.source, &pair.sink));
        pair.source.fill(&sent);
        // Enough work that gathers and scatters are running when the agent dies, and no pull can finish.
        let args = OfferArgs { streamed: true, on_stream: true, ..OfferArgs::default() };
        let offers: Vec<_> =
            (0..200).map(|_| pair.source.offer_with(&sent, args.clone()).unwrap()).collect();
        let pulls: Vec<_> =
            offers.iter().map(|offer| pair.sink.pull([&offer.ticket], &received)).collect();
        let before = moved_through(pair.decode(), "device");
        offers.iter().for_each(|offer| offer.advance(None, Some(3)));
        wait_for("slots moving", || {
            (moved_through(pair.decode(), "device") > before).then_some(()).ok_or(())
        });
        pair.agents[victim].kill();
        for model in &models {
            let (sequence, time) = (sent.part(0..16), Duration::from_millis(10));
            tell(model, Command::FillSlowly { pool: model.id, sequence, time });
        }

        for pull in pulls {
            assert_fails_with_any(pull.wait(), &[AgentUnavailable, PeerUnavailable, Transport]);
        }
        offers.iter().for_each(|offer| offer.revoke());
        // A kernel that had faulted on the dead agent's ring would have broken the whole context.
        models.iter().for_each(|model| tell(model, Command::Synchronize));
        pair.agents[victim].restart();
        pair.source.wait_registered();
        pair.sink.wait_registered();
    }
    wait_for("a transfer", || attempt(&pair.source, &pair.sink));
    pair.assert_serves_on_device();
    pair.wait_idle();
}

/// The new rings get the addresses of the old ones, which no cache of UCX's may remember.
#[test]
#[ignore = "needs a GPU"]
fn a_killed_gpu_workers_rings_are_freed_and_its_successor_gets_right_bytes() {
    let pair = on_devices();
    let halfway = pair.halfway();
    // They keep the agents' contexts open, as the other workers of a node would.
    let _others = [0, 1].map(|at| Worker::start(&pair.agents[at]).register(&on_gpu()));
    let both = pair.decode().status().ring_bytes;
    pair.source.worker.kill();
    assert_fails(halfway.pull.wait(), SourceLost, "worker");
    pair.sink.worker.kill();
    for _ in 0..2 {
        for agent in &pair.agents {
            agent.wait_status("freeing the rings", |now| {
                now.is_idle() && now.ring_bytes == both / 2
            });
        }
        let [source, sink] = [0, 1].map(|at| Worker::start(&pair.agents[at]).register(&on_gpu()));
        let by = [(pair.prefill(), "device"), (pair.decode(), "device")];
        assert_carried(by, || transfer(&source, &sink, MANY_TOKENS));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn the_benchmark_names_its_ring_and_what_that_costs() {
    let node = Node::loopback();
    let bench = |variables: &str, flags: &str| -> Value {
        let flags =
            format!("--memory device --workload runs-256 --transport tcp --rounds 1 {flags}");
        let line =
            format!("env {variables} {} bench {flags} --json", node.program(Program::Kvferry));
        serde_json::from_str(&node.run(&line)).unwrap()
    };
    let report = bench("", "--no-baseline");
    assert_eq!((&report["verified"], &report["ring"]), (&true.into(), &"device".into()));
    assert!((1..=128 << 20).contains(&report["device_bytes"].as_u64().unwrap()), "{report:#}");

    let report = bench("KVFERRY_DEVICE_RING=host", "--no-baseline");
    assert_eq!((&report["ring"], &report["device_bytes"]), (&"pinned_host".into(), &0.into()));
    assert_eq!(report["fallback"]["cause"], "configured");
}
