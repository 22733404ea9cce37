//! A slow link is not a dead one, and a dead one leaves nothing behind that slows the next pull.

use std::time::{Duration, Instant};

use kvferry_integration::{Geometry, OfferArgs, PullArgs, wait_until};

use crate::fixture::{FOREVER, Pair, sequences};

over!([tls, plain, tcp, quic]:
    a_slot_may_take_longer_than_any_limit,
    no_connection_outlives_a_partition_to_hold_up_the_next_pull,
);

fn a_slot_may_take_longer_than_any_limit(route: &'static str) {
    // Slots this large are not split, so between rings the whole pull is one write.
    let pair = Pair::with(route, &Geometry::default(), |agent| agent.args("--slot-size 9MiB"));
    pair.assert_serves();
    let node = pair.prefill().node();
    node.run("tc qdisc add dev eth0 root tbf rate 3600kbit burst 128k latency 100ms");
    let (sent, received) = sequences(&pair.source, &pair.sink, 1024);
    pair.source.fill(&sent);
    let lease = OfferArgs { lease: Some(FOREVER), ..Default::default() };
    let offer = pair.source.offer_with(&sent, lease).unwrap();
    let args = PullArgs { timeout: Some(FOREVER), ..PullArgs::default() };
    let pull = pair.sink.pull_with([&offer.ticket], &received.blocks, args).unwrap();
    std::thread::sleep(Duration::from_secs(16));
    assert!(pull.is_open(), "{:?}", pull.wait());
    pull.wait().unwrap();
    pair.sink.assert_holds(&received);
}

/// TCP retries a connection at ever longer intervals, so one that is kept is slow to come back.
fn no_connection_outlives_a_partition_to_hold_up_the_next_pull(route: &'static str) {
    let pair = Pair::new(route);
    pair.assert_serves();
    pair.throttle();
    let (sent, received) = sequences(&pair.source, &pair.sink, 1024);
    let (offer, before) = (pair.source.fill_and_offer(&sent), pair.decode().status());
    let pull = pair.sink.pull([&offer.ticket], &received);
    pair.decode().wait_status("some bytes", |status| status.bytes_received > before.bytes_received);
    pair.network().link_down(pair.decode().node());
    pull.wait().unwrap_err();
    let lost = Instant::now();
    wait_until("no connection with bytes to send", || {
        // After a minute, the agent would let go of an abandoned write in any case.
        assert!(lost.elapsed() < Duration::from_secs(30), "a connection was kept");
        let listed = pair.prefill().node().run("ss -Htn state established");
        listed.lines().all(|line| line.split_whitespace().nth(1) == Some("0"))
    });
    pair.unthrottle();
    pair.network().link_up(pair.decode().node());
    pair.assert_serves();
}
