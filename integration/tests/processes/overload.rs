//! A source with more work than its link carries finishes pulls one after another. The claims count
//! bytes, not time.

use kvferry_integration::{Geometry, Pool, Pull, Sequence, Worker};

use crate::fixture::{Pair, small_slots};

over!([tls, plain, tcp, quic]: a_burst_finishes_in_order_of_arrival_and_shows_as_a_queue);
// Over `tls` and `plain`, two workers' bytes meet only in the network.
over!([tcp, quic]: the_order_holds_across_a_nodes_workers);

const PULLS: u32 = 12;
const BLOCKS: u32 = 64;
const TOKENS: usize = 1024;

fn pair(route: &'static str) -> Pair {
    let geometry = Geometry { blocks: (PULLS * BLOCKS) as usize, ..Geometry::default() };
    Pair::with(route, &geometry, small_slots)
}

/// Pulls from each of the sources in turn. When a third of the pulls are done, most of the rest have
/// had nothing, where taking turns would have moved nearly all of them.
fn assert_burst_keeps_order(pair: &Pair, sources: &[&Pool]) {
    pair.throttle();
    for source in sources {
        crate::fixture::transfer(source, &pair.sink, 256);
    }
    let offer = |(at, source): (u32, &&Pool)| {
        let sequence = Sequence::new(at.into(), at * BLOCKS..(at + 1) * BLOCKS, TOKENS);
        (source.fill_and_offer(&sequence), sequence)
    };
    let offers: Vec<_> = (0..PULLS).zip(sources.iter().cycle()).map(offer).collect();
    let before = pair.decode().status().bytes_received;
    let pulls: Vec<Pull> =
        offers.iter().map(|(offer, into)| pair.sink.pull([&offer.ticket], into)).collect();
    pair.prefill().wait_status("a queue", |status| {
        status.rest["queued_legs"].as_u64() > Some(0)
            && status.rest["longest_wait_seconds"].as_f64() > Some(0.0)
    });
    pulls[..PULLS as usize / 3].iter().for_each(|pull| _ = pull.wait().unwrap());
    let moved = pair.decode().status().bytes_received - before;
    let all = u64::from(PULLS) * pair.sink.geometry.bytes(TOKENS);
    assert!(moved < all * 3 / 4, "a third of the pulls took {moved} of {all} bytes");

    pair.unthrottle();
    for (pull, (_, sequence)) in pulls.iter().zip(&offers).skip(PULLS as usize / 3) {
        pull.wait().unwrap();
        pair.sink.assert_holds(sequence);
    }
    pair.prefill().wait_status("an empty queue", |status| {
        status.rest["queued_legs"] == 0 && status.rest["waited_seconds"].as_f64() > Some(1.0)
    });
}

fn a_burst_finishes_in_order_of_arrival_and_shows_as_a_queue(route: &'static str) {
    let pair = pair(route);
    assert_burst_keeps_order(&pair, &[&pair.source]);
}

fn the_order_holds_across_a_nodes_workers(route: &'static str) {
    let pair = pair(route);
    // With one pull for each, taking turns among the workers would finish them all together.
    let start = |_| Worker::start(pair.prefill()).register(&pair.source.geometry);
    let sources: Vec<_> = (0..PULLS).map(start).collect();
    assert_burst_keeps_order(&pair, &sources.iter().collect::<Vec<_>>());
}
