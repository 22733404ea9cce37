//! Processes that do not run for a while, as under a debugger or on an overloaded machine.

use std::thread::sleep;
use std::time::Duration;

use kvferry::ErrorKind::*;
use kvferry_core::limits::SILENCE;
use kvferry_integration::{Geometry, Offer, OfferArgs, Sequence, wait_until};

use crate::fixture::{FOREVER, Pair, assert_fails, sequences};

over!([tls, plain, tcp, quic]:
    an_idle_offer_outlives_a_pause_of_its_agent,
    an_idle_offer_outlives_a_pause_of_its_worker_and_hears_what_came_meanwhile,
    a_longer_silence_carries_a_pull_over_a_pause_of_any_process,
    a_paused_agent_does_not_blame_its_peer,
);
over!([tcp, quic]: an_offer_kept_over_a_pause_ends_if_the_agent_has_died_meanwhile);

const PAUSE: Duration = SILENCE.saturating_add(Duration::from_millis(1500));

fn idle_offer(pair: &Pair) -> (Offer, Sequence) {
    let (sent, received) = sequences(&pair.source, &pair.sink, 100);
    pair.source.fill(&sent);
    let args = OfferArgs { lease: Some(FOREVER), ..OfferArgs::default() };
    (pair.source.offer_with(&sent, args).unwrap(), received)
}

#[track_caller]
fn assert_can_be_pulled(pair: &Pair, (offer, received): &(Offer, Sequence)) {
    pair.sink.write_canaries(&received.blocks);
    pair.sink.pull([&offer.ticket], received).wait().unwrap();
    pair.sink.assert_holds(received);
    assert_eq!(offer.wait(), "released");
}

fn an_idle_offer_outlives_a_pause_of_its_agent(route: &'static str) {
    let pair = Pair::new(route);
    pair.assert_serves();
    let idle = idle_offer(&pair);
    pair.prefill().freeze();
    wait_until("the agent's silence", || pair.source.address().is_err());
    let refused = pair.source.offer_with(&idle.1, OfferArgs::default());
    assert_fails(refused.map(drop), AgentUnavailable, "--silence");
    sleep(Duration::from_secs(1));
    pair.prefill().thaw();
    pair.source.wait_registered();
    assert_can_be_pulled(&pair, &idle);
}

fn an_idle_offer_outlives_a_pause_of_its_worker_and_hears_what_came_meanwhile(route: &'static str) {
    let pair = Pair::new(route);
    pair.assert_serves();
    let ((declined, _), idle) = (idle_offer(&pair), idle_offer(&pair));
    pair.prefill().wait_status("the last pull's end", |now| (now.offers, now.legs) == (2, 0));
    pair.source.worker.freeze();
    sleep(PAUSE);
    pair.sink.worker.decline([&declined.ticket]).unwrap();
    assert_eq!(pair.prefill().status().offers, 2);
    pair.source.worker.thaw();
    assert_eq!(declined.wait(), "declined");
    assert_can_be_pulled(&pair, &idle);
}

fn an_offer_kept_over_a_pause_ends_if_the_agent_has_died_meanwhile(route: &'static str) {
    let pair = Pair::new(route);
    let halfway = pair.halfway();
    pair.source.worker.freeze();
    pair.prefill().wait_status("dropping the worker", |now| now.workers == 0);
    pair.prefill().kill();
    pair.source.worker.thaw();
    assert_eq!(halfway.offer.wait(), "agent_lost");
}

fn a_longer_silence_carries_a_pull_over_a_pause_of_any_process(route: &'static str) {
    let pair = Pair::with(route, &Geometry::default(), |agent| agent.args("--silence 60s"));
    let halfway = pair.halfway();
    // Each of the two that run has a silent agent or worker, and one has a silent peer.
    pair.source.worker.freeze();
    pair.decode().freeze();
    sleep(PAUSE);
    pair.source.worker.thaw();
    pair.decode().thaw();
    halfway.finish(&pair.sink);
}

/// Its worker is paused with it, as when a whole machine is, and must not blame the agent's silence.
fn a_paused_agent_does_not_blame_its_peer(route: &'static str) {
    let pair = Pair::new(route);
    let halfway = pair.halfway();
    pair.sink.worker.freeze();
    pair.decode().freeze();
    pair.prefill().wait_status("the link timing out", |now| now.peers == 0);
    sleep(Duration::from_secs(1));
    pair.sink.worker.thaw();
    pair.decode().thaw();
    assert_fails(halfway.pull.wait(), AgentUnavailable, "this node's agent was paused");
    pair.assert_serves();
}
