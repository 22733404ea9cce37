//! After a restart on the same address, old tickets are refused and the next request works, with no operator.

use kvferry::ErrorKind::*;
use kvferry_integration::{Geometry, Worker, wait_until};

use crate::fixture::{Halfway, Pair, assert_fails, assert_fails_with_any, sequences, transfer};

over!([tls, plain, tcp, quic]:
    a_prefill_agent_restarted_while_idle_serves_the_next_request,
    a_prefill_agent_restarted_in_the_handshake_serves_the_next_request,
    a_prefill_agent_restarted_in_mid_transfer_serves_the_next_request,
    a_restarted_decode_agent_can_pull_the_same_ticket_again,
    a_restarted_prefill_worker_serves_new_tickets_and_no_old_one,
    restarts_of_a_peer_leave_nothing_behind,
    lost_links_to_a_living_peer_leave_no_connection_behind,
);

fn restart_prefill(pair: &mut Pair) {
    let address = pair.source.address().ok();
    pair.agents[0].restart();
    pair.prefill().wait_status("the worker's return", |status| status.workers == 1);
    pair.source.wait_registered();
    assert!(address.is_none_or(|before| Ok(before) == pair.source.address()));
}

fn a_prefill_agent_restarted_while_idle_serves_the_next_request(route: &'static str) {
    let mut pair = Pair::new(route);
    pair.assert_serves();
    let (sent, received) = sequences(&pair.source, &pair.sink, 100);
    let old = pair.source.fill_and_offer(&sent);
    restart_prefill(&mut pair);
    pair.assert_serves();

    pair.sink.write_canaries(&received.blocks);
    assert_fails(pair.sink.pull([&old.ticket], &received).wait(), SourceLost, "lost its agent");
    pair.sink.assert_canaries(received.blocks);
    pair.wait_idle();
}

fn a_prefill_agent_restarted_in_the_handshake_serves_the_next_request(route: &'static str) {
    let mut pair = Pair::new(route);
    let (sent, received) = sequences(&pair.source, &pair.sink, 100);
    let old = pair.source.fill_and_offer(&sent);
    pair.prefill().freeze();
    let pull = pair.sink.pull([&old.ticket], &received);
    pair.decode().wait_status("dialling", |status| status.legs == 1);
    restart_prefill(&mut pair);
    assert_fails_with_any(pull.wait(), &[SourceLost, PeerUnavailable]);
    pair.sink.assert_untouched();
    pair.assert_serves();
    pair.wait_idle();
}

fn a_prefill_agent_restarted_in_mid_transfer_serves_the_next_request(route: &'static str) {
    let mut pair = Pair::new(route);
    pair.throttle();
    let halfway = pair.halfway();
    restart_prefill(&mut pair);
    pair.unthrottle();
    assert_fails_with_any(halfway.pull.wait(), &[PeerUnavailable]);
    transfer(&pair.source, &pair.sink, 1000);
    pair.wait_idle();
}

fn a_restarted_decode_agent_can_pull_the_same_ticket_again(route: &'static str) {
    let mut pair = Pair::new(route);
    pair.throttle();
    let Halfway { offer, pull, received } = pair.halfway();
    pair.agents[1].restart();
    pair.unthrottle();
    assert_fails_with_any(pull.wait(), &[AgentUnavailable]);

    pair.sink.wait_registered();
    pair.sink.write_canaries(&received.blocks);
    let again = Halfway { pull: pair.sink.pull([&offer.ticket], &received), offer, received };
    again.finish(&pair.sink);
    assert_eq!(again.offer.wait(), "released");
    pair.wait_idle();
}

fn a_restarted_prefill_worker_serves_new_tickets_and_no_old_one(route: &'static str) {
    let mut pair = Pair::new(route);
    pair.assert_serves();
    let (sent, received) = sequences(&pair.source, &pair.sink, 100);
    let args =
        kvferry_integration::OfferArgs { key: Some("request 1".into()), ..Default::default() };
    let old = pair.source.offer_with(&sent, args.clone()).unwrap();
    pair.source.worker.kill();
    pair.source = Worker::start(pair.prefill()).register(&Geometry::default());

    // Even the same key in the same blocks is another offer.
    pair.source.fill(&sent);
    let new = pair.source.offer_with(&sent, args).unwrap();
    pair.sink.write_canaries(&received.blocks);
    assert_fails(pair.sink.pull([&old.ticket], &received).wait(), SourceLost, "pool");
    pair.sink.assert_canaries(received.blocks.clone());
    pair.sink.pull([&new.ticket], &received).wait().unwrap();
    pair.sink.assert_holds(&received);
    pair.wait_idle();
}

fn restarts_of_a_peer_leave_nothing_behind(route: &'static str) {
    let mut pair = Pair::new(route);
    let mut restart = |times| {
        for _ in 0..times {
            let halfway = pair.halfway();
            restart_prefill(&mut pair);
            halfway.pull.cancel();
            pair.sink.worker.decline([halfway.offer.ticket]).unwrap();
            kvferry_integration::wait_for("the next request", || {
                crate::fixture::attempt(&pair.source, &pair.sink)
            });
        }
        let status = pair
            .decode()
            .wait_status("one idle peer", |status| status.is_idle() && status.peers == 1);
        (status.ring_bytes, pair.decode().usage().descriptors)
    };
    let (before, after) = (restart(1), restart(3));
    assert!(
        after.0 <= before.0 && after.1 <= before.1,
        "rings and descriptors: {before:?}, {after:?}"
    );
}

fn lost_links_to_a_living_peer_leave_no_connection_behind(route: &'static str) {
    let pair = Pair::new(route);
    let sockets = || {
        let usage = [pair.prefill().usage(), pair.decode().usage()];
        usage.map(|it| it.descriptors - it.memory_files)
    };
    let lose_link = || {
        pair.assert_serves();
        pair.decode().freeze();
        pair.prefill().wait_status("the loss of the link", |status| status.peers == 0);
        wait_until("the agent's silence", || pair.sink.address().is_err());
        pair.decode().thaw();
        pair.sink.wait_registered();
        kvferry_integration::wait_for("the next request", || {
            crate::fixture::attempt(&pair.source, &pair.sink)
        });
    };
    lose_link();
    let before = sockets();
    (0..2).for_each(|_| lose_link());
    wait_until("as few descriptors as before", || {
        pair.assert_serves();
        sockets().iter().zip(before).all(|(now, before)| *now <= before)
    });
}
