//! Pools on GPU 0. These run on loopback, so they need no namespace and no privilege.

use std::time::Duration;

use kvferry::ErrorKind::*;
use kvferry_integration::script::Command;
use kvferry_integration::{
    Geometry, Layout, Memory, OfferArgs, Pool, PullArgs, Sequence, Worker, wait_for,
};

use crate::fixture::{
    Pair, assert_fails, assert_fails_with_any, assert_mentions, sequences, transfer,
};

const ROUTES: [&str; 3] = ["tcp", "quic", "local"];

/// Far longer than a transfer that did not wait for it would take.
const SLOW: Duration = Duration::from_millis(700);

/// 128 MiB, which is more than one device slot.
fn pool(memory: Memory) -> Geometry {
    Geometry { memory, blocks: 512, dim: 128, ..Geometry::default() }
}

fn on_devices(route: &'static str, args: &str) -> Pair {
    Pair::on_loopback(route, [&pool(Memory::Device); 2], |agent| agent.args(args))
}

/// From one token to nearly the whole pool.
fn assert_moves(source: &Pool, sink: &Pool) {
    for tokens in [1, 100, 8001] {
        let (sent, received) = sequences(source, sink, tokens);
        sink.write_canaries(&(0..sink.geometry.blocks as u32).collect::<Vec<_>>());
        let offer = source.fill_and_offer(&sent);
        sink.pull([&offer.ticket], &received).wait().unwrap();
        sink.assert_holds_only(&received);
        assert_eq!(offer.wait(), "released");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn bytes_move_from_gpu_to_gpu() {
    for route in ROUTES {
        let pair = on_devices(route, "");
        assert_moves(&pair.source, &pair.sink);
        pair.wait_idle();
    }
}

#[test]
#[ignore = "needs a GPU"]
fn bytes_move_from_gpu_to_host_and_back() {
    for route in ROUTES {
        let host = Geometry { layout: Layout::TokenMajor, block_tokens: 24, ..pool(Memory::Host) };
        let pair = Pair::on_loopback(route, [&pool(Memory::Device), &host], |agent| agent);
        assert_moves(&pair.source, &pair.sink);
        assert_moves(&pair.sink, &pair.source);
        pair.wait_idle();
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_pools_work_through_host_rings_and_status_says_so() {
    for route in ROUTES {
        let pair = on_devices(route, "--device-ring host");
        assert_moves(&pair.source, &pair.sink);
        assert_mentions(&pair.prefill().status().rest["worker_details"].to_string(), "pinned");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_pools_may_differ_in_sharding_and_layout() {
    let pair = on_devices("tcp", "");
    let rank = |tp_rank| Geometry {
        tp_rank,
        tp_size: 2,
        layout: Layout::TokenMajor,
        ..pool(Memory::Device)
    };
    let (sent, received) = sequences(&pair.source, &pair.sink, 3001);
    let offers =
        [0, 1].map(|at| Worker::start(pair.prefill()).register(&rank(at)).fill_and_offer(&sent));
    pair.sink.pull(offers.iter().map(|offer| &offer.ticket), &received).wait().unwrap();
    pair.sink.assert_holds_only(&received);
}

fn fill_slowly(pool: &Pool, sequence: &Sequence, time: Duration) {
    let command = Command::FillSlowly { pool: pool.id, sequence: sequence.clone(), time };
    pool.worker.call::<()>(command).unwrap();
}

fn synchronize(pool: &Pool) {
    pool.worker.call::<()>(Command::Synchronize).unwrap();
}

#[test]
#[ignore = "needs a GPU"]
fn an_offer_behind_slow_gpu_work_sends_the_final_bytes() {
    let pair = on_devices("tcp", "");
    // Loading kernels and mapping rings can wait for the GPU, which would hide a missing fence.
    pair.assert_serves();
    for on_stream in [true, false] {
        let (sent, received) = sequences(&pair.source, &pair.sink, 100);
        fill_slowly(&pair.source, &sent, SLOW);
        let offer = pair.source.offer_with(&sent, OfferArgs { on_stream, ..OfferArgs::default() });
        pair.sink.pull([offer.unwrap().ticket], &received).wait().unwrap();
        pair.sink.assert_holds(&received);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_pull_into_blocks_with_gpu_work_pending_lands_after_it() {
    let pair = on_devices("tcp", "");
    pair.assert_serves();
    for on_stream in [true, false] {
        let (sent, received) = sequences(&pair.source, &pair.sink, 100);
        let offer = pair.source.fill_and_offer(&sent);
        fill_slowly(&pair.sink, &Sequence::new(0, [], 0), SLOW);
        let args = PullArgs { on_stream, ..PullArgs::default() };
        pair.sink.pull_with([&offer.ticket], &received.blocks, args).unwrap().wait().unwrap();
        synchronize(&pair.sink);
        pair.sink.assert_holds_only(&received);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_pull_cancelled_behind_slow_gpu_work_never_writes() {
    let pair = on_devices("tcp", "");
    pair.assert_serves();
    let (sent, received) = sequences(&pair.source, &pair.sink, 100);
    let offer = pair.source.fill_and_offer(&sent);
    fill_slowly(&pair.sink, &Sequence::new(0, [], 0), SLOW);
    let pull = pair.sink.pull([&offer.ticket], &received);
    pull.cancel();
    assert_fails(pull.wait(), Cancelled, "cancelled");
    synchronize(&pair.sink);
    pair.wait_idle();
    pair.sink.assert_untouched();
}

#[test]
#[ignore = "needs a GPU"]
fn agents_killed_during_gpu_kernels_crash_no_worker() {
    let mut pair = on_devices("tcp", "");
    let (sent, received) = sequences(&pair.source, &pair.sink, 8192);
    for victim in [0, 1, 0, 1] {
        wait_for("a transfer", || crate::fixture::attempt(&pair.source, &pair.sink));
        let models = [&pair.source, &pair.sink].map(|pool| pool.worker.register(&pool.geometry));
        pair.source.fill(&sent);
        // Enough work that gathers and scatters are running when the agent dies, and no pull can finish.
        let args = OfferArgs { streamed: true, on_stream: true, ..OfferArgs::default() };
        let offers: Vec<_> =
            (0..200).map(|_| pair.source.offer_with(&sent, args.clone()).unwrap()).collect();
        let pulls: Vec<_> =
            offers.iter().map(|offer| pair.sink.pull([&offer.ticket], &received)).collect();
        let before = pair.decode().status().bytes_received;
        offers.iter().for_each(|offer| offer.advance(None, Some(3)));
        pair.decode().wait_status("slots moving", |status| status.bytes_received > before);
        pair.agents[victim].kill();
        models
            .iter()
            .for_each(|model| fill_slowly(model, &sent.part(0..16), Duration::from_millis(10)));

        for pull in pulls {
            assert_fails_with_any(pull.wait(), &[AgentUnavailable, PeerUnavailable, Transport]);
        }
        offers.iter().for_each(|offer| offer.revoke());
        // A kernel that had faulted on the dead agent's ring would have broken the whole context.
        models.iter().for_each(synchronize);
        pair.agents[victim].restart();
        pair.source.wait_registered();
        pair.sink.wait_registered();
    }
    wait_for("a transfer", || crate::fixture::attempt(&pair.source, &pair.sink));
    transfer(&pair.source, &pair.sink, 8001);
    pair.wait_idle();
}

#[test]
#[ignore = "needs a GPU"]
fn a_killed_gpu_workers_rings_are_freed() {
    let pair = on_devices("tcp", "");
    let halfway = pair.halfway();
    pair.source.worker.kill();
    assert_fails(halfway.pull.wait(), SourceLost, "worker");
    pair.sink.worker.kill();
    for agent in &pair.agents {
        agent.wait_status("freeing the rings", |status| status.is_idle() && status.ring_bytes == 0);
    }
    let [source, sink] =
        [0, 1].map(|at| Worker::start(&pair.agents[at]).register(&pool(Memory::Device)));
    transfer(&source, &sink, 8001);
}
