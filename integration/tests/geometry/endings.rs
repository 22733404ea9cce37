//! Who sends, and when offers and pulls end.

use std::time::Duration;

use kvferry::{ErrorKind, OfferEnd, Path};
use kvferry_core::engine::{Event, NewPull};
use kvferry_core::wire::leg::News;

use crate::relay::{Relay, WAIT};
use crate::scene::{Scene, Shape, TOKENS, assert_names};

/// `sources` ranks that have offered, and then `sinks` ranks, of a model with `kv_heads`.
fn ranks(kv_heads: u32, sources: u32, sinks: u32) -> (Scene, NewPull) {
    let side =
        |size| (0..size).map(move |rank| Shape { kv_heads, ..Shape::default() }.rank(rank, size));
    let mut scene = Scene::new(side(sources).chain(side(sinks)));
    let sources: Vec<_> = (0..sources as usize).collect();
    for &source in &sources {
        scene.offer(source);
    }
    let pull = scene.pull_of(&sources);
    (scene, pull)
}

#[test]
fn replicas_share_the_sending_evenly() {
    for (kv_heads, sources, sinks) in [(1, 4, 1), (1, 4, 2), (1, 4, 4), (1, 2, 8), (2, 8, 2)] {
        let (mut scene, pull) = ranks(kv_heads, sources, sinks);
        let pulled: u64 = (sources..sources + sinks)
            .map(|sink| scene.pull(sink as usize, pull.clone()).unwrap().bytes)
            .sum();
        for source in &scene.relay.workers[..sources as usize] {
            assert_eq!(source.sent, pulled / u64::from(sources), "{sources} to {sinks}");
        }
    }
}

#[test]
fn an_offer_waits_for_ranks_that_do_not_need_it() {
    let (mut scene, pull) = ranks(4, 2, 2);
    assert_eq!(scene.pull(2, pull.clone()).unwrap().sources, 1);
    assert_eq!(scene.offer_endings(), []);
    scene.pull(3, pull).unwrap();
    assert_eq!(scene.offer_endings(), [(0, OfferEnd::Released), (1, OfferEnd::Released)]);
}

#[test]
fn a_refused_pull_releases_nothing_and_can_be_retried() {
    let (mut scene, pull) = ranks(4, 1, 1);
    scene.pull(1, NewPull { fingerprint: vec![], ..pull.clone() }).unwrap_err();
    assert_eq!(scene.offer_endings(), []);
    scene.pull(1, pull).unwrap();
    assert_eq!(scene.offer_endings(), [(0, OfferEnd::Released)]);
}

#[test]
fn a_pull_that_skips_everything_succeeds_unanswered_and_releases() {
    let (mut scene, pull) = ranks(4, 1, 1);
    scene.relay.pull(1, NewPull { tokens: Some(TOKENS), skip_tokens: TOKENS, ..pull }).unwrap();
    let event = scene.relay.workers[1].engine.poll_event();
    assert!(
        matches!(&event, Some(Event::PullEnded(_, Ok(stats))) if stats.bytes == 0),
        "{event:?}"
    );
    assert_eq!(scene.offer_endings(), [(0, OfferEnd::Released)]);
}

#[test]
fn a_pull_for_another_prompt_releases_no_offer_that_it_did_not_need() {
    let (mut scene, pull) = ranks(4, 2, 2);
    let skipping = NewPull { tokens: Some(TOKENS), skip_tokens: TOKENS, ..pull.clone() };
    for sink in [2, 3] {
        scene.pull(sink, NewPull { fingerprint: b"another".into(), ..skipping.clone() }).unwrap();
    }
    assert_eq!(scene.offer_endings(), []);
    for sink in [2, 3] {
        assert!(scene.pull(sink, pull.clone()).unwrap().bytes > 0);
    }
    assert_eq!(scene.offer_endings(), [(0, OfferEnd::Released), (1, OfferEnd::Released)]);
}

#[test]
fn a_decline_ends_offers_that_exist_and_offers_still_to_come() {
    let mut scene = Scene::new([0, 1, 0].map(|rank| Shape::default().rank(rank, 2)));
    scene.offer(0);
    let tickets = scene.relay.tickets(&[0, 1], scene.key);
    scene.relay.workers[2].engine.notify(&tickets, &News::Decline).unwrap();
    assert_eq!(scene.offer_endings(), [(0, OfferEnd::Declined)]);
    scene.offer(1);
    assert_eq!(scene.offer_endings(), [(0, OfferEnd::Declined), (1, OfferEnd::Declined)]);
}

#[test]
fn renewals_stop_at_the_longest_lease() {
    let (mut scene, pull) = ranks(4, 1, 1);
    scene.relay.workers[1].engine.notify(&pull.tickets, &News::Renew(10 * WAIT)).unwrap();
    scene.relay.settle_after(Duration::ZERO);
    scene.relay.settle_after(2 * WAIT - Duration::from_nanos(1));
    assert_eq!(scene.offer_endings(), []);
    scene.relay.settle_after(Duration::from_nanos(1));
    assert_eq!(scene.offer_endings(), [(0, OfferEnd::Expired)]);
}

/// Runs a pull for ever more steps and then calls `interrupt`, until the pull ends by itself first.
fn at_every_step(
    direct: bool,
    mut interrupt: impl FnMut(&mut Scene, kvferry_core::engine::PullId),
) {
    for steps in 0.. {
        let relay = Relay::new(steps, 512, direct);
        let mut scene = Scene::on(relay, [Shape::default(), Shape::default()]);
        scene.offer(0);
        let pull = NewPull { timeout: 2 * WAIT, ..scene.pull_of(&[0]) };
        let pull = scene.relay.pull(1, pull).unwrap();
        for _ in 0..steps {
            scene.relay.step();
        }
        if scene.relay.workers[1].engine.holding().pulls == 0 {
            return assert!(steps > 5);
        }
        interrupt(&mut scene, pull);
    }
}

#[test]
fn a_lease_that_ends_before_the_last_read_fails_the_pull() {
    for direct in [false, true] {
        at_every_step(direct, |scene, _| {
            let read = scene.relay.workers[0].sent;
            match scene.pull_ending(WAIT).unwrap() {
                // The last gathers may have finished without the relay having heard of them.
                Ok(stats) if stats.path == Path::Staged => assert!(stats.bytes - read <= 3 * 512),
                Ok(stats) => assert_eq!(stats.bytes, read),
                failed => assert_names(failed, ErrorKind::Expired, "has expired"),
            }
            assert_eq!(scene.offer_endings(), [(0, OfferEnd::Expired)]);
        });
    }
}

#[test]
fn nothing_is_written_once_a_cancelled_pull_has_ended() {
    for direct in [false, true] {
        at_every_step(direct, |scene, pull| {
            let (now, cancelled) = (scene.relay.now, ErrorKind::Cancelled.because("cancelled"));
            scene.relay.workers[1].engine.end_pull(now, pull, cancelled);
            while scene.relay.workers[1].engine.holding().pulls > 0 {
                assert!(scene.relay.step());
            }
            let at_the_end = scene.memory(1);
            assert_eq!(scene.offer_endings(), [(0, OfferEnd::Released)]);
            assert_eq!(scene.memory(1), at_the_end);
            assert_eq!(scene.relay.slots_in_use(), 0);
        });
    }
}
