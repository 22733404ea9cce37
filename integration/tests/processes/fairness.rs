//! No peer, worker or pull makes another wait for it. Each claim is about order, not about time.

use kvferry_integration::{Geometry, Sequence, Worker};

use crate::fixture::{Halfway, Pair, sequences, small_slots, transfer};

over!([tls, plain, tcp, quic]:
    a_frozen_source_delays_no_other_source,
    a_small_pull_overtakes_a_huge_one,
    many_peers_that_all_pull_from_each_other_at_once_get_their_bytes,
);
// Over `tls` and `plain` a frozen agent holds up no bytes at all.
over!([tcp, quic]: a_frozen_decode_agent_delays_no_other_decoder);
over!([tls, plain, tcp, quic, local]: a_frozen_decode_worker_delays_no_other_worker);

fn a_frozen_source_delays_no_other_source(route: &'static str) {
    let pair = Pair::new(route);
    let (_agent, healthy) = pair.add_peer();
    let sink = pair.sink.worker.register(&pair.sink.geometry);
    pair.throttle();
    let stuck = pair.halfway();
    pair.prefill().freeze();
    transfer(&healthy, &sink, 1000);
    assert!(stuck.pull.is_open(), "the healthy pull waited until the frozen peer was given up");
}

/// Several pulls that could fill the source's send ring many times over, and are not yet ready.
fn greedy_pulls(pair: &Pair) -> Vec<Halfway> {
    let geometry = Geometry { total_layers: 2, dim: 256, ..Geometry::default() };
    let [source, sink] = [&pair.source, &pair.sink].map(|pool| pool.worker.register(&geometry));
    let Halfway { offer, pull, received } = Halfway::between(&source, &sink);
    let again = |_| {
        let args = kvferry_integration::OfferArgs { streamed: true, ..Default::default() };
        let offer = source.offer_with(&received, args).unwrap();
        let sink = pair.sink.worker.register(&geometry);
        Halfway { pull: sink.pull([&offer.ticket], &received), offer, received: received.clone() }
    };
    let mut all: Vec<_> = (0..2).map(again).collect();
    all.push(Halfway { offer, pull, received });
    pair.prefill().wait_status("every pull", |status| status.legs >= 3);
    all
}

fn a_frozen_decode_agent_delays_no_other_decoder(route: &'static str) {
    let pair = Pair::new(route);
    let (_agent, healthy) = pair.add_peer();
    let stuck = greedy_pulls(&pair);
    pair.decode().freeze();
    stuck.iter().for_each(|halfway| halfway.offer.advance(None, None));
    transfer(&pair.source, &healthy, 1000);
    assert!(pair.prefill().status().legs >= 3, "the healthy pull waited for the frozen peer's end");
}

fn a_frozen_decode_worker_delays_no_other_worker(route: &'static str) {
    let pair = Pair::new(route);
    let healthy = Worker::start(pair.decode()).register(&pair.sink.geometry);
    let stuck = greedy_pulls(&pair);
    pair.sink.worker.freeze();
    stuck.iter().for_each(|halfway| halfway.offer.advance(None, None));
    transfer(&pair.source, &healthy, 1000);
    assert_eq!(
        pair.decode().status().pulls,
        3,
        "the healthy pull waited for the frozen worker's end"
    );
}

fn a_small_pull_overtakes_a_huge_one(route: &'static str) {
    let pair = Pair::with(route, &Geometry { blocks: 513, ..Geometry::default() }, small_slots);
    let (huge, small) = (Sequence::new(1, 0..512, 8192), Sequence::new(2, [512], 16));
    let offers = [&huge, &small].map(|sequence| pair.source.fill_and_offer(sequence));
    pair.throttle();
    let behind = pair.sink.pull([&offers[0].ticket], &huge);
    pair.decode().wait_status("the huge pull moving", |status| status.bytes_received > 0);
    pair.sink.pull([&offers[1].ticket], &small).wait().unwrap();
    let moved = pair.decode().status().bytes_received;
    assert!(moved < pair.sink.geometry.bytes(8192) / 4, "the small pull waited for {moved} bytes");

    pair.unthrottle();
    behind.wait().unwrap();
    pair.sink.assert_holds(&huge);
    pair.sink.assert_holds(&small);
}

fn many_peers_that_all_pull_from_each_other_at_once_get_their_bytes(route: &'static str) {
    let pair = Pair::new(route);
    let more: Vec<_> = (0..3).map(|_| pair.add_peer()).collect();
    let pools = more.iter().map(|(_, pool)| pool).chain([&pair.source, &pair.sink]);
    let sources: Vec<_> = pools.collect();
    let mut transfers = Vec::new();
    for (at, source) in sources.iter().enumerate() {
        let (sent, received) = sequences(source, source, 300);
        for (_, other) in sources.iter().enumerate().filter(|(other, _)| *other != at) {
            let sink = other.worker.register(&other.geometry);
            transfers.push((source.fill_and_offer(&sent), sink, received.clone()));
        }
    }
    // Every two agents then dial each other at the same moment.
    let agents = || more.iter().map(|(agent, _)| agent).chain(&pair.agents);
    agents().for_each(|agent| agent.freeze());
    let pulls: Vec<_> =
        transfers.iter().map(|(offer, sink, into)| sink.pull([&offer.ticket], into)).collect();
    agents().for_each(|agent| agent.thaw());
    for (pull, (offer, sink, into)) in pulls.iter().zip(&transfers) {
        pull.wait().unwrap();
        sink.assert_holds_only(into);
        assert_eq!(offer.wait(), "released");
    }
    for agent in agents() {
        agent.wait_status("four idle peers", |status| status.is_idle() && status.peers == 4);
    }
}
