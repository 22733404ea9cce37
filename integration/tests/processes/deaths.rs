//! Each party, killed with bytes on the wire: the survivors get a typed error and free what they held.

use kvferry::ErrorKind::*;
use kvferry_integration::{Agent, Geometry, Memory, OfferArgs, Worker, wait_for};

use crate::fixture::{Halfway, Pair, assert_fails, assert_fails_with_any, sequences};

over!([tls, plain, tcp, quic]:
    killing_the_prefill_agent_fails_the_pull_and_ends_the_offer,
    killing_the_decode_agent_fails_the_pull_and_leaves_the_offer_to_another,
    a_cut_link_fails_the_pull_and_the_same_ticket_works_once_it_is_mended,
);
over!([tls, plain, tcp, quic, local]:
    killing_the_prefill_worker_fails_the_pull_and_frees_its_ring,
    killing_the_decode_worker_frees_its_ring_and_leaves_the_offer_to_another,
);

fn in_mid_transfer(route: &'static str) -> (Pair, Halfway) {
    let pair = Pair::new(route);
    pair.throttle();
    let halfway = pair.halfway();
    (pair, halfway)
}

fn killing_the_prefill_agent_fails_the_pull_and_ends_the_offer(route: &'static str) {
    let (pair, Halfway { offer, pull, received }) = in_mid_transfer(route);
    pair.prefill().kill();
    assert_eq!(offer.wait(), "agent_lost");
    assert_fails(pull.wait(), PeerUnavailable, &pair.prefill().address.to_string());
    let refused = pair.source.offer_with(&received, OfferArgs::default());
    assert_fails(refused.map(drop), AgentUnavailable, &pair.prefill().command.socket);
    pair.decode()
        .wait_status("forgetting the peer", |status| status.is_idle() && status.peers == 0);
}

fn killing_the_decode_agent_fails_the_pull_and_leaves_the_offer_to_another(route: &'static str) {
    let (pair, Halfway { offer, pull, received }) = in_mid_transfer(route);
    pair.decode().kill();
    assert_fails(pull.wait(), AgentUnavailable, &pair.decode().command.socket);
    pair.prefill().wait_status("forgetting the peer", |status| {
        (status.peers, status.legs, status.slots_in_use, status.offers) == (0, 0, 0, 1)
    });

    pair.unthrottle();
    let (_agent, sink) = pair.add_peer();
    Halfway { pull: sink.pull([&offer.ticket], &received), offer, received }.finish(&sink);
    pair.prefill().wait_idle();
}

fn killing_the_prefill_worker_fails_the_pull_and_frees_its_ring(route: &'static str) {
    let (pair, halfway) = in_mid_transfer(route);
    let before = pair.prefill().status();
    pair.source.worker.kill();
    assert_fails(halfway.pull.wait(), SourceLost, "worker");
    pair.wait_idle();
    let after = pair.prefill().status();
    assert_eq!(after.workers, before.workers - 1);
    assert!(after.ring_bytes < before.ring_bytes, "{after:?}");

    pair.sink.worker.kill();
    pair.agents.iter().for_each(wait_for_no_ring);
}

fn killing_the_decode_worker_frees_its_ring_and_leaves_the_offer_to_another(route: &'static str) {
    let (pair, Halfway { offer, received, .. }) = in_mid_transfer(route);
    pair.sink.worker.kill();
    pair.prefill().wait_status("closing the leg", |status| {
        (status.legs, status.slots_in_use, status.pulls, status.offers) == (0, 0, 0, 1)
    });
    if route != "local" {
        wait_for_no_ring(pair.decode());
    }

    pair.unthrottle();
    let sink = Worker::start(pair.decode()).register(&pair.sink.geometry);
    Halfway { pull: sink.pull([&offer.ticket], &received), offer, received }.finish(&sink);
    pair.wait_idle();
}

/// By the agent's account and by the kernel's.
#[track_caller]
fn wait_for_no_ring(agent: &Agent) {
    agent.wait_status("freeing the rings", |status| {
        status.is_idle() && (status.workers, status.ring_bytes) == (0, 0)
    });
    wait_for("unmapping the rings", || {
        let usage = agent.usage();
        if usage.shared_bytes < 512 << 10 { Ok(()) } else { Err(usage) }
    });
}

fn a_cut_link_fails_the_pull_and_the_same_ticket_works_once_it_is_mended(route: &'static str) {
    let (pair, Halfway { offer, pull, received }) = in_mid_transfer(route);
    pair.network().link_down(pair.prefill().node());
    assert_fails_with_any(pull.wait(), &[PeerUnavailable, Transport]);
    pair.prefill().wait_status("closing the leg", |status| status.legs == 0);

    pair.unthrottle();
    pair.network().link_up(pair.prefill().node());
    // The kernel drops packets until it has found the neighbour again, which a retry outlasts.
    offer.advance(None, None);
    wait_for("a retry", || pair.sink.pull([&offer.ticket], &received).wait());
    pair.sink.assert_holds_only(&received);
    assert_eq!(offer.wait(), "released");
    pair.wait_idle();
}

#[test]
fn the_agent_keeps_none_of_a_dead_workers_shared_pool() {
    let geometry = Geometry { memory: Memory::Shareable, direct: true, ..Geometry::default() };
    let pair = Pair::with("tcp", &geometry, |agent| agent);
    let (sent, received) = sequences(&pair.source, &pair.sink, 1000);
    let offer = pair.source.fill_and_offer(&sent);
    let pulled = pair.sink.pull([&offer.ticket], &received).wait().unwrap();
    assert_eq!(pulled.path, "staged", "the direct path is for RDMA alone");
    pair.sink.assert_holds_only(&received);

    let memfds = format!(
        "cd /proc/{}; (cat maps; ls -l fd) | grep 'memfd:kvferry ' || true",
        pair.prefill().pid()
    );
    assert_ne!(pair.prefill().node().run(&memfds), "");
    pair.source.worker.kill();
    wait_for("letting go of the worker's memory", || {
        let held = pair.prefill().node().run(&memfds);
        if held.is_empty() { Ok(()) } else { Err(held) }
    });
}
