//! Ranges, entries and shapes that cannot be moved.

use std::ops::Range;

use kvferry::ErrorKind::*;
use kvferry::{Blocks, CpDivides, Group, Key};
use kvferry_core::engine::{NewOffer, NewPull};
use kvferry_core::wire::ticket::Ticket;

use crate::relay::new_offer;
use crate::scene::{BLOCKS, Scene, Shape, TOKENS, assert_names};

/// One worker offers each range, and the last worker has a pull of them all.
fn offered(ranges: &[Range<usize>]) -> (Scene, NewPull) {
    let mut scene = Scene::new(vec![Shape::default(); ranges.len() + 1]);
    let mut tickets = Vec::new();
    for (worker, range) in ranges.iter().enumerate() {
        let offer =
            NewOffer { first_token: range.start, ..new_offer(scene.key, BLOCKS, range.end) };
        scene.relay.offer(worker, offer).unwrap();
        tickets.push(scene.relay.ticket_from(worker, scene.key, range.start));
    }
    let pull = NewPull { tickets: Ticket::parse_all(tickets).unwrap(), ..scene.pull_of(&[0]) };
    (scene, pull)
}

fn all_layers(change: impl FnOnce(Group) -> Group) -> Shape {
    Shape { groups: Some(vec![change(Group::new(0..4))]), ..Shape::default() }
}

#[test]
fn offers_that_overlap_or_leave_a_gap_are_refused() {
    let cases = [
        (vec![0..4, 5..10], TokenMismatch, "leave a gap"),
        (vec![0..6, 5..10], TokenMismatch, "overlap"),
        (vec![0..3, 3..6, 7..10], TokenMismatch, "leave a gap"),
        (vec![0..4, 0..10], InvalidTicket, "overlap"),
        (vec![2..4, 4..10], TokenMismatch, "first offer starts at token 2"),
    ];
    for (ranges, kind, words) in cases {
        let (mut scene, pull) = offered(&ranges);
        scene.assert_refused(pull, kind, words);
    }
}

#[test]
fn a_range_outside_the_offer_is_refused_whatever_its_ticket_says() {
    let (mut scene, pull) = offered(std::slice::from_ref(&(4..8)));
    scene.assert_refused(
        NewPull { skip_tokens: 3, ..pull.clone() },
        TokenMismatch,
        "starts at token 4",
    );
    scene.assert_refused(scene.pull_of(&[0]), TokenMismatch, "starts at token 4");
    scene.assert_refused(
        NewPull { skip_tokens: 4, tokens: Some(9), ..pull },
        TokenMismatch,
        "has 8 tokens",
    );
    assert_names(
        scene.offer_with(|it| it.first_token = TOKENS + 1),
        InvalidArgument,
        "first_token is 11",
    );
}

#[test]
fn each_of_several_offers_has_its_own_fingerprint_checked() {
    let (mut scene, pull) = offered(&[0..4, 4..10]);
    let wrong = NewPull { later_fingerprints: vec![b"another".into()], ..pull.clone() };
    scene.assert_refused(wrong, FingerprintMismatch, "another prompt");
    let extra = NewPull { later_fingerprints: vec![Vec::new(); 2], ..pull };
    scene.assert_refused(extra, InvalidArgument, "got 3 fingerprints");
}

#[test]
fn an_earlier_offers_attachment_never_stands_in_for_the_last_ones() {
    let (mut scene, mut pull) = offered(std::slice::from_ref(&(4..10)));
    let key = Key::new("earlier");
    let earlier = NewOffer { attachment: b"stale".into(), ..new_offer(key, BLOCKS, 4) };
    scene.relay.offer(0, earlier).unwrap();
    pull.tickets.extend(scene.relay.tickets(&[0], key));
    let stats = scene.pull(1, pull).unwrap();
    assert_eq!((stats.sources, stats.attachment), (2, Vec::new()));
}

#[test]
fn a_state_moves_even_if_every_token_is_skipped() {
    for shape in [all_layers(|group| group.state(true)), all_layers(|group| group.circular(4))] {
        for tokens in [None, Some(TOKENS)] {
            let mut scene = Scene::new(vec![shape.clone(); 2]);
            scene.offer_with(|it| (it.blocks, it.first_token) = ([1].into(), TOKENS)).unwrap();
            let pull =
                NewPull { blocks: [2].into(), skip_tokens: TOKENS, tokens, ..scene.pull_of(&[0]) };
            assert_eq!(scene.pull(1, pull).unwrap().bytes, 4 * 2 * 4 * 4 * 16);
        }
    }
}

#[test]
fn a_part_of_an_entry_cannot_be_moved() {
    let mut scene = Scene::new(vec![all_layers(|group| group.tokens_per_entry(4)); 2]);
    assert_names(scene.offer_with(|it| it.first_token = 6), InvalidArgument, "inside an entry");
    scene.offer(0);
    for tokens in [None, Some(TOKENS)] {
        let pull = NewPull { skip_tokens: 6, tokens, ..scene.pull_of(&[0]) };
        scene.assert_refused(pull, InvalidArgument, "inside an entry");
    }
    let pull = NewPull { tokens: Some(9), ..scene.pull_of(&[0]) };
    scene.assert_refused(pull, TokenMismatch, "stop at 8, or at the offer's end");
}

#[test]
fn a_state_or_a_circular_buffer_is_true_only_at_the_end() {
    for shape in [all_layers(|group| group.state(true)), all_layers(|group| group.circular(4))] {
        let mut scene = Scene::new(vec![shape; 2]);
        scene.offer_with(|offer| offer.blocks = [1].into()).unwrap();
        let pull = NewPull { blocks: [2].into(), tokens: Some(8), ..scene.pull_of(&[0]) };
        scene.assert_refused(pull, TokenMismatch, "cannot stop at 8");
        let pull = NewPull { blocks: Blocks::groups([[None]]), ..scene.pull_of(&[0]) };
        scene.assert_refused(pull, InvalidBlocks, "hole");
    }
}

#[test]
fn both_sides_must_keep_the_same_kind_of_cache() {
    let others = [
        (all_layers(|group| group.tokens_per_entry(2)), "tokens_per_entry"),
        (all_layers(|group| group.replicated(true)), "replicated"),
        (all_layers(|group| group.circular(12)), "kind of cache"),
        (
            Shape { context: (0, 2, 1), ..all_layers(|it| it.cp_divides(CpDivides::Nothing)) },
            "cp_divides",
        ),
    ];
    for (other, words) in others {
        let mut scene = Scene::new([Shape::default(), other]);
        scene.offer(0);
        scene.assert_refused(scene.pull_of(&[0]), PoolMismatch, words);
    }
}

#[test]
fn every_context_parallel_ranks_ticket_is_needed() {
    let rank = |rank| Shape { context: (rank, 2, 1), ..Shape::default() };
    let mut scene = Scene::new([rank(0), rank(1), Shape::default()]);
    scene.offer(0);
    scene.assert_refused(scene.pull_of(&[0]), Uncovered, "cp_rank 1 of 2");
}

#[test]
fn groups_and_ranks_that_make_no_sense_are_refused() {
    let shapes = [
        (all_layers(|group| group.tokens_per_entry(0)), "tokens_per_entry 0"),
        (all_layers(|group| group.state(true).tokens_per_entry(2)), "only 1 for a state"),
        (all_layers(|group| group.state(true).window(2)), "can have no window"),
        (all_layers(|group| group.circular(4).window(5)), "cannot hold a window of 5"),
        (all_layers(|group| group.circular(0)), "cannot hold"),
        (
            all_layers(|group| group.state(true).cp_divides(CpDivides::Tokens)),
            "cannot divide its tokens",
        ),
        (
            Shape { context: (0, 2, 3), ..all_layers(|group| group.tokens_per_entry(2)) },
            "cuts entries",
        ),
        (Shape { context: (2, 2, 1), ..Shape::default() }, "cp_rank"),
        (Shape { context: (0, 2, 0), ..Shape::default() }, "cp_"),
    ];
    for (shape, words) in shapes {
        assert_names(Scene::new([]).add(shape), InvalidLayout, words);
    }
}
