//! Offers that serve several readers, and what goes with them.

use std::time::Duration;

use kvferry::ErrorKind::*;
use kvferry::OfferEnd::Released;
use kvferry::{Blocks, Group};
use kvferry_core::engine::{NewPull, Step};
use kvferry_core::limits::{ATTACHMENT_BYTES, NAME_BYTES, READERS};
use kvferry_core::wire::leg::{News, ReaderId};

use crate::relay::WAIT;
use crate::scene::{BLOCKS, Scene, Shape, assert_names};

fn whole(count: usize) -> Scene {
    Scene::new(vec![Shape::default(); count])
}

#[test]
fn two_half_finished_decoders_do_not_add_up_to_one() {
    let halves = [0, 1, 0, 1].map(|rank| Shape::default().rank(rank, 2));
    let mut scene = Scene::new([Shape::default()].into_iter().chain(halves));
    scene.offer(0);
    for (worker, reader) in [(1, "dies"), (4, "retries")] {
        scene.pull(worker, scene.pull_as(reader)).unwrap();
    }
    assert_eq!(scene.offer_endings(), []);
    scene.pull(3, scene.pull_as("retries")).unwrap();
    assert_eq!(scene.offer_endings(), [(0, Released)]);
}

#[test]
fn an_offer_ends_with_its_last_reader_however_often_another_pulls() {
    let mut scene = whole(2);
    scene.offer_with(|offer| offer.readers = Some(3)).unwrap();
    for reader in ["a", "a", "b", "a"] {
        scene.pull(1, scene.pull_as(reader)).unwrap();
        assert_eq!(scene.offer_endings(), []);
    }
    let (tickets, decline) =
        (scene.pull_of(&[0]).tickets, News::DeclineAs(ReaderId::new(Some("c"))));
    scene.relay.workers[1].engine.notify(&tickets, &decline).unwrap();
    assert_eq!(scene.offer_endings(), [(0, Released)]);
    assert_names(scene.pull(1, scene.pull_as("d")), UsedUp, "");
}

#[test]
fn an_offer_to_any_number_ends_only_with_its_lease() {
    let mut scene = whole(2);
    scene.offer_with(|offer| offer.readers = None).unwrap();
    let tickets = scene.pull_of(&[0]).tickets;
    scene.relay.workers[1].engine.notify(&tickets, &News::Decline).unwrap();
    for pull in [scene.pull_of(&[0]), scene.pull_as("a"), scene.pull_of(&[0])] {
        assert!(scene.pull(1, pull).unwrap().bytes > 0);
    }
    assert_eq!(scene.offer_endings(), []);
    scene.relay.settle_after(WAIT);
    assert_eq!(scene.offer_endings(), [(0, kvferry::OfferEnd::Expired)]);
}

#[test]
fn a_draft_layer_on_either_side_strands_nothing() {
    let with_draft = Shape { layers: 0..5, total_layers: 5, ..Shape::default() };
    for shapes in [[with_draft.clone(), Shape::default()], [Shape::default(), with_draft]] {
        let mut scene = Scene::new(shapes);
        scene.offer(0);
        scene.assert_refused(scene.pull_of(&[0]), PoolMismatch, "skip_layers");
        let stats = scene.pull(1, NewPull { skip_layers: vec![4], ..scene.pull_of(&[0]) }).unwrap();
        assert_eq!(stats.bytes, 4 * 2 * 4 * 10 * 16);
        assert_eq!(scene.offer_endings(), [(0, Released)]);
    }
}

#[test]
fn a_group_that_is_not_wanted_needs_no_table_and_is_not_written() {
    let shape = Shape::hybrid(|group: Group| group.window(4));
    let mut scene = Scene::new([shape.clone(), shape]);
    let table = BLOCKS.map(Some).to_vec();
    scene
        .offer_with(|offer| offer.blocks = Blocks::groups([table.clone(), table.clone()]))
        .unwrap();
    let (blocks, before) = (Blocks::groups([table, Vec::new()]), scene.memory(1));
    scene.pull(1, NewPull { blocks, skip_groups: vec![1], ..scene.pull_of(&[0]) }).unwrap();
    let (after, half) = (scene.memory(1), before.len() / 2);
    assert!(after[..half] != before[..half] && after[half..] == before[half..]);
    assert_eq!(scene.offer_endings(), [(0, Released)]);
}

#[test]
fn the_largest_attachment_holds_its_pull_open_until_the_last_step() {
    let (mut scene, attachment) =
        (whole(2), Vec::from_iter((0..ATTACHMENT_BYTES).map(|at| (at % 251) as u8)));
    let offer = scene.offer_with(|offer| offer.complete = false).unwrap();
    scene.relay.pull(1, scene.pull_of(&[0])).unwrap();
    let early = Step { layers: Some(3), attachment: vec![1], ..Step::default() };
    assert_names(scene.relay.advance(0, offer, early), InvalidArgument, "one attachment");
    assert_eq!(scene.pull_ending(Duration::ZERO), None);
    scene
        .relay
        .advance(0, offer, Step { attachment: attachment.clone(), ..Step::default() })
        .unwrap();
    assert!(scene.pull_ending(Duration::ZERO).unwrap().unwrap().attachment == attachment);
}

#[test]
fn another_prompts_pull_gets_no_attachment() {
    let mut scene = whole(2);
    scene.offer_with(|offer| offer.attachment = b"first token".into()).unwrap();
    let pull = NewPull { tokens: Some(10), skip_tokens: 10, ..scene.pull_as("cached") };
    let stray = NewPull { fingerprint: b"another".into(), ..pull.clone() };
    scene.assert_refused(stray, FingerprintMismatch, "another prompt");
    assert_eq!(scene.pull(1, pull).unwrap().attachment, b"first token");
}

#[test]
fn counts_names_and_attachments_past_their_limits_are_refused() {
    let (mut scene, long) = (whole(2), Some("x".repeat(NAME_BYTES + 1)));
    for readers in [0, READERS + 1] {
        assert_names(
            scene.offer_with(|it| it.readers = Some(readers)),
            InvalidArgument,
            "readers is",
        );
    }
    let huge = scene.offer_with(|offer| offer.attachment = vec![0; ATTACHMENT_BYTES + 1]);
    assert_names(huge, InvalidArgument, "attachment of 1048577 bytes");
    let named = scene.offer_with(|offer| offer.label.request_id = long.clone());
    assert_names(named, InvalidArgument, "request_id of 257 bytes");
    scene.offer(0);
    let mut pull = scene.pull_of(&[0]);
    scene.assert_refused(
        NewPull { reader: long.clone(), ..pull.clone() },
        InvalidArgument,
        "reader of 257",
    );
    scene.assert_refused(
        NewPull { skip_groups: vec![1], ..pull.clone() },
        InvalidArgument,
        "skip_groups",
    );
    scene.assert_refused(
        NewPull { skip_layers: vec![1024], ..pull.clone() },
        InvalidArgument,
        "skip_layers",
    );
    pull.label.request_id = long;
    scene.assert_refused(pull, InvalidArgument, "request_id of 257 bytes");
}
