//! A frozen process is worse than a dead one: it closes nothing, and may write when it thaws.

use kvferry::ErrorKind::*;
use kvferry_integration::{Geometry, Offer, Sequence};

use crate::fixture::{
    Halfway, Pair, assert_fails, assert_fails_with_any, sequences, small_slots, transfer,
};

over!([tls, plain, tcp, quic]:
    a_canary_survives_a_cancel_against_a_frozen_sender,
    a_sender_given_up_for_dead_cannot_spoil_blocks_or_rings_when_it_thaws,
    cancel_returns_and_holds_with_the_local_agent_frozen,
    revoke_returns_and_holds_with_the_local_agent_frozen,
    a_frozen_local_agent_ends_its_workers_pulls,
);
over!([tls, plain, tcp, quic, local]:
    a_frozen_prefill_worker_fails_the_pull_and_comes_back_when_it_thaws,
    a_frozen_decode_worker_holds_nothing_of_the_source,
);

/// Freezes prefill's agent, and its worker if that is who sends, with more ready to be sent.
fn freeze_the_sender(route: &'static str) -> (Pair, Halfway) {
    let pair = Pair::new(route);
    pair.throttle();
    let halfway = pair.halfway();
    pair.prefill().freeze();
    halfway.offer.advance(None, None);
    if pair.bypasses_agents() {
        pair.source.worker.freeze();
    }
    (pair, halfway)
}

fn thaw_the_sender(pair: &Pair) {
    pair.source.worker.thaw();
    pair.prefill().thaw();
}

/// Makes the rest of the offer ready, where a frozen process on the way keeps it from arriving.
fn advance_behind_the_frozen(pair: &Pair, offer: &Offer) {
    if !pair.bypasses_agents() {
        offer.advance(None, None);
    }
}

fn a_canary_survives_a_cancel_against_a_frozen_sender(route: &'static str) {
    let (pair, Halfway { offer, pull, received }) = freeze_the_sender(route);
    pull.cancel();
    pair.sink.write_canaries(&received.blocks);
    assert_fails(pull.wait(), Cancelled, "cancelled");

    thaw_the_sender(&pair);
    assert_eq!(offer.wait(), "released");
    pair.wait_idle();
    pair.sink.assert_untouched();
    pair.unthrottle();
    transfer(&pair.source, &pair.sink, 1000);
}

fn a_sender_given_up_for_dead_cannot_spoil_blocks_or_rings_when_it_thaws(route: &'static str) {
    let (pair, Halfway { offer, pull, received }) = freeze_the_sender(route);
    assert_fails(pull.wait(), PeerUnavailable, &pair.prefill().address.to_string());
    pair.sink.write_canaries(&received.blocks);

    // Another peer keeps the same worker's slots busy while the late writes land.
    let (_agent, other) = pair.add_peer();
    let next = pair.sink.worker.register(&pair.sink.geometry);
    transfer(&other, &next, 1000);
    pair.unthrottle();
    thaw_the_sender(&pair);
    for _ in 0..5 {
        transfer(&other, &next, 1000);
    }
    offer.revoke();
    pair.wait_idle();
    pair.sink.assert_untouched();

    pair.source.wait_registered();
    transfer(&pair.source, &pair.sink, 1000);
}

fn cancel_returns_and_holds_with_the_local_agent_frozen(route: &'static str) {
    let pair = Pair::new(route);
    let Halfway { offer, pull, received } = pair.halfway();
    pair.decode().freeze();
    advance_behind_the_frozen(&pair, &offer);
    pull.cancel();
    // Had cancel waited for the agent, its silence would have ended the pull another way.
    assert_fails(pull.wait(), Cancelled, "cancelled");
    assert!(pair.sink.address().is_ok(), "cancel returned only once the agent was given up");
    pair.sink.write_canaries(&received.blocks);
    offer.advance(None, None);

    pair.decode().thaw();
    assert_eq!(offer.wait(), "released");
    pair.wait_idle();
    pair.sink.assert_untouched();
}

fn revoke_returns_and_holds_with_the_local_agent_frozen(route: &'static str) {
    let pair = Pair::new(route);
    let (sent, received) = sequences(&pair.source, &pair.sink, 1000);
    pair.assert_serves();
    pair.sink.write_canaries(&(0..64).collect::<Vec<_>>());
    let offer = pair.source.fill_and_offer(&sent);
    pair.prefill().freeze();
    if pair.bypasses_agents() {
        // Nothing would hold the pull up, so it could finish first.
        offer.revoke();
    }
    let pull = pair.sink.pull([&offer.ticket], &received);
    offer.revoke();
    assert_eq!(offer.wait(), "revoked");
    assert!(pair.source.address().is_ok(), "revoke returned only once the agent was given up");
    pair.source.fill(&Sequence { seed: 0, ..sent });

    pair.prefill().thaw();
    assert_fails(pull.wait(), Revoked, "revoked");
    pair.sink.assert_untouched();
    pair.wait_idle();
}

fn a_frozen_local_agent_ends_its_workers_pulls(route: &'static str) {
    let pair = Pair::new(route);
    let inbound = pair.halfway();
    let spare = pair.sink.worker.register(&Geometry::default());
    let outbound = spare.fill_and_offer(&inbound.received);
    pair.decode().freeze();
    advance_behind_the_frozen(&pair, &inbound.offer);
    assert_fails(inbound.pull.wait(), AgentUnavailable, "silent");
    assert!(outbound.is_open());
    outbound.revoke();
    pair.sink.write_canaries(&inbound.received.blocks);

    pair.decode().thaw();
    pair.sink.wait_registered();
    inbound.offer.revoke();
    pair.wait_idle();
    pair.sink.assert_untouched();
    pair.assert_serves();
}

fn a_frozen_prefill_worker_fails_the_pull_and_comes_back_when_it_thaws(route: &'static str) {
    let pair = Pair::new(route);
    let address = pair.source.address().unwrap();
    let Halfway { offer, pull, received } = pair.halfway();
    pair.source.worker.freeze();
    assert_fails(pull.wait(), SourceLost, "worker");
    pair.decode().wait_status("the pull's end", |now| now.pulls + now.legs + now.slots_in_use == 0);

    pair.source.worker.thaw();
    pair.prefill().wait_status("the offer being back", |now| now.offers == 1);
    pair.source.wait_registered();
    Halfway { pull: pair.sink.pull([&offer.ticket], &received), offer, received }
        .finish(&pair.sink);
    pair.wait_idle();
    assert_eq!(pair.source.address().unwrap(), address);
    pair.assert_serves();
}

fn a_frozen_decode_worker_holds_nothing_of_the_source(route: &'static str) {
    let geometry = Geometry { total_layers: 2, dim: 256, ..Geometry::default() };
    let pair = Pair::with(route, &geometry, small_slots);
    let Halfway { offer, pull, received } = pair.halfway();
    pair.prefill().wait_status("the leg", |status| status.legs > 0);
    pair.sink.worker.freeze();
    // The last layer is larger than a receive segment, so the pull cannot finish from what has arrived.
    advance_behind_the_frozen(&pair, &offer);
    pair.prefill()
        .wait_status("closing the leg", |status| (status.legs, status.slots_in_use) == (0, 0));

    pair.sink.worker.thaw();
    assert_fails_with_any(pull.wait(), &[AgentUnavailable]);
    pair.sink.wait_registered();
    offer.advance(None, None);
    pair.sink.pull([&offer.ticket], &received).wait().unwrap();
    pair.sink.assert_holds_only(&received);
    pair.wait_idle();
}
