//! Pulls that come before their offers, under keys that both sides derive.

use std::time::Duration;

use kvferry::ErrorKind::*;
use kvferry::{Key, OfferEnd};
use kvferry_core::engine::{Event, NewPull};
use kvferry_core::wire::PoolId;

use crate::scene::{Scene, Shape, TOKENS, assert_names};

const NOW: Duration = Duration::ZERO;
const MINUTE: Duration = Duration::from_secs(60);

fn scene() -> Scene {
    let key = Key::derive([7; 16], "an API client's id").unwrap();
    let mut scene = Scene::new([Shape::default(), Shape::default()]);
    scene.key = key;
    scene
}

fn patient(scene: &Scene) -> NewPull {
    NewPull { offer_wait: MINUTE, timeout: 2 * MINUTE, ..scene.pull_as("decode") }
}

#[test]
fn prefill_learns_what_a_waiting_pull_skips_and_offers_only_the_rest() {
    let mut scene = scene();
    scene.relay.workers[0].engine.watch(PoolId(0), scene.key).unwrap();
    scene.relay.pull(1, NewPull { skip_tokens: 6, ..patient(&scene) }).unwrap();
    assert_eq!(scene.pull_ending(NOW), None);
    let Some((0, Event::PullsWait(_, Ok(pulls)))) = scene.relay.events.pop_front() else {
        panic!("the watch has not ended")
    };
    assert_eq!(
        (pulls.len(), pulls[0].skip_tokens, pulls[0].reader.as_deref()),
        (1, 6, Some("decode"))
    );

    assert_eq!(scene.pull_ending(MINUTE - Duration::from_secs(1)), None);
    scene.offer_with(|offer| offer.first_token = 6).unwrap();
    assert_eq!(scene.pull_ending(NOW).unwrap().unwrap().bytes, 4 * 2 * 4 * 4 * 16);
    assert_eq!(scene.relay.workers[0].engine.waiting(PoolId(0), scene.key), Ok(Vec::new()));
}

#[test]
fn a_pull_waits_no_longer_than_it_was_told_to() {
    for wait in [NOW, MINUTE] {
        let mut scene = scene();
        scene.relay.pull(1, NewPull { offer_wait: wait, ..patient(&scene) }).unwrap();
        scene.relay.settle_after(NOW);
        assert_names(scene.pull_ending(wait).unwrap(), UnknownOffer, "none came within");
        assert!(scene.is_untouched(1));
    }
}

#[test]
fn an_id_serves_a_retry_once_its_offer_has_ended() {
    let mut scene = scene();
    let first = scene.offer(0);
    assert_names(scene.offer_with(|_| {}), InvalidArgument, "key is in use");
    scene.relay.workers[0].engine.end_offer(first, OfferEnd::Revoked);
    for _ in 0..2 {
        scene.relay.pull(1, patient(&scene)).unwrap();
        assert_eq!(scene.pull_ending(NOW), None);
        scene.offer(0);
        assert!(scene.pull_ending(NOW).unwrap().unwrap().bytes > 0);
    }
}

#[test]
fn a_pull_that_gave_up_does_not_end_the_offer_of_its_retry() {
    for pull in [patient, |scene: &Scene| scene.pull_of(&[0])] {
        let mut scene = scene();
        let first = scene.relay.pull(1, pull(&scene)).unwrap();
        scene.relay.settle_after(NOW);
        scene.relay.workers[1].engine.end_pull(
            scene.relay.now,
            first,
            Cancelled.because("aborted"),
        );
        assert_names(scene.pull_ending(NOW).unwrap(), Cancelled, "aborted");
        scene.relay.pull(1, pull(&scene)).unwrap();
        assert_eq!(scene.pull_ending(NOW), None);
        scene.offer(0);
        assert!(scene.pull_ending(NOW).unwrap().unwrap().bytes > 0);
    }
}

#[test]
fn a_rank_that_is_done_before_another_offers_counts_at_each_use_of_the_id() {
    let mut scene = Scene::new([0, 1, 0, 1].map(|rank| Shape::default().rank(rank, 2)));
    scene.key = self::scene().key;
    for _ in 0..3 {
        for rank in 0..2 {
            scene.offer(rank);
            assert!(scene.pull(2 + rank, scene.pull_of(&[0, 1])).unwrap().bytes > 0);
        }
        assert_eq!(scene.offer_endings(), [0, 1].map(|rank| (rank, OfferEnd::Released)));
        scene.relay.events.clear();
    }
}

#[test]
fn a_pull_that_needs_nothing_ends_only_the_offer_of_its_own_prompt() {
    for own in [true, false] {
        let mut scene = scene();
        let mut hit = NewPull { tokens: Some(TOKENS), skip_tokens: TOKENS, ..scene.pull_of(&[0]) };
        hit.fingerprint.extend((!own).then_some(b'!'));
        assert_eq!(scene.pull(1, hit).unwrap().sources, 0);
        scene.offer(0);
        assert_eq!(scene.offer_endings().len(), usize::from(own));
    }
}

#[test]
fn two_prompts_under_one_id_never_meet() {
    let mut scene = scene();
    assert_names(
        scene.offer_with(|it| it.fingerprint.clear()),
        InvalidArgument,
        "needs a fingerprint",
    );
    scene.relay.pull(1, NewPull { fingerprint: b"another".into(), ..patient(&scene) }).unwrap();
    scene.relay.settle_after(NOW);
    scene.offer(0);
    assert_names(scene.pull_ending(NOW).unwrap(), FingerprintMismatch, "another prompt");
    assert!(scene.is_untouched(1) && scene.offer_endings().is_empty());
}
