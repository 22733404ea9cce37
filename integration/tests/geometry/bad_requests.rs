//! Offers and pulls that cannot be right are refused by name, before any byte is written.

use std::time::Duration;

use kvferry::ErrorKind::*;
use kvferry::{Blocks, DType, Group, Key, OfferEnd};
use kvferry_core::engine::{NewOffer, NewPull, Step};
use kvferry_core::limits;
use kvferry_core::wire::leg::News;
use kvferry_core::wire::ticket::Ticket;

use crate::relay::{WAIT, new_offer, new_pull};
use crate::scene::{BLOCKS, Scene, Shape, TOKENS, assert_names};

fn rank(tp_rank: u32, tp_size: u32) -> Shape {
    Shape::default().rank(tp_rank, tp_size)
}

/// Tables for a hybrid pool: the usual one, and then `second`.
fn tables(second: &[Option<u32>]) -> Blocks {
    Blocks::groups([BLOCKS.map(Some).to_vec(), second.to_vec()])
}

/// Worker 0 has offered `second` as the table of its second group.
fn hybrid(source: Shape, sink: Shape, second: &[Option<u32>]) -> Scene {
    let mut scene = Scene::new([source, sink]);
    scene.relay.offer(0, new_offer(scene.key, tables(second), TOKENS)).unwrap();
    scene
}

#[test]
fn a_malformed_or_oversized_ticket_is_refused_and_never_quoted() {
    let (scene, _) = Scene::offered();
    let good = scene.relay.ticket(0, scene.key);
    let address = good.parse::<Ticket>().unwrap().address.to_string();
    for bad in ["", "kvf1_", "héllo", &good[..good.len() - 1], &format!("{good}A"), &address] {
        let outcome = Ticket::parse_all([&good, bad]);
        assert!(!format!("{outcome:?}").contains(&good[5..20]));
        assert_names(outcome, InvalidTicket, "malformed");
    }
    assert_names(Ticket::parse_all([good.repeat(20)]), InvalidTicket, "past the limit of 512");
    assert_names(Ticket::parse_all([""; 0]), InvalidTicket, "between 1 and");
    assert_names(Ticket::parse_all(std::iter::repeat(&good)), InvalidTicket, "between 1 and");
}

#[test]
fn an_expired_or_revoked_ticket_is_refused() {
    let (mut scene, _) = Scene::offered();
    scene.relay.settle_after(WAIT);
    scene.assert_refused(scene.pull_of(&[0]), Expired, "has expired");

    let (mut scene, offer) = Scene::offered();
    scene.relay.workers[0].engine.end_offer(offer, OfferEnd::Revoked);
    scene.assert_refused(scene.pull_of(&[0]), Revoked, "was revoked");
}

#[test]
fn a_used_up_or_declined_ticket_is_refused() {
    let mut scene = Scene::new([(); 3].map(|()| Shape::default()));
    let before = scene.memory(2);
    scene.offer(0);
    scene.pull(1, scene.pull_of(&[0])).unwrap();
    assert_names(scene.pull(2, scene.pull_of(&[0])), UsedUp, "used up");
    assert_eq!(scene.memory(2), before);

    let (mut scene, _) = Scene::offered();
    let tickets = scene.relay.tickets(&[0], scene.key);
    scene.relay.workers[1].engine.notify(&tickets, &News::Decline).unwrap();
    scene.assert_refused(scene.pull_of(&[0]), UsedUp, "was declined");
}

#[test]
fn an_unknown_key_is_refused_once_its_offer_has_had_time_to_come() {
    let (mut scene, _) = Scene::offered();
    scene.relay.pull(1, new_pull(scene.relay.tickets(&[0], Key::new("other")), BLOCKS)).unwrap();
    assert_eq!(scene.pull_ending(Duration::ZERO), None);
    assert_names(scene.pull_ending(limits::OFFER_WAIT).unwrap(), UnknownOffer, "no offer");
    assert!(scene.is_untouched(1));
}

#[test]
fn another_fingerprint_is_refused() {
    let (mut scene, _) = Scene::offered();
    for fingerprint in [&b""[..], b"promp", b"prompT"].map(Vec::from) {
        let pull = NewPull { fingerprint, ..scene.pull_of(&[0]) };
        scene.assert_refused(pull, FingerprintMismatch, "another fingerprint");
    }
}

#[test]
fn tickets_whose_fingerprints_or_lengths_differ_are_refused() {
    for tokens in [None, Some(4)] {
        let mut scene = Scene::new([rank(0, 2), rank(1, 2), Shape::default()]);
        scene.offer(0);
        let other = NewOffer { fingerprint: vec![1], ..new_offer(scene.key, BLOCKS, TOKENS) };
        scene.relay.offer(1, other).unwrap();
        let pull = NewPull { tokens, ..scene.pull_of(&[0, 1]) };
        scene.assert_refused(pull, FingerprintMismatch, "another fingerprint");

        let mut scene = Scene::new([rank(0, 2), rank(1, 2), Shape::default()]);
        scene.offer(0);
        scene.relay.offer(1, new_offer(scene.key, BLOCKS, TOKENS - 1)).unwrap();
        let pull = NewPull { tokens, ..scene.pull_of(&[0, 1]) };
        scene.assert_refused(pull, TokenMismatch, "differ in length");
    }
}

#[test]
fn taking_or_skipping_more_than_was_offered_is_refused() {
    let (mut scene, _) = Scene::offered();
    for (tokens, skip_tokens, kind, words) in [
        (Some(11), 0, TokenMismatch, "has 10 tokens, fewer than the 11"),
        (None, 11, TokenMismatch, "has 10 tokens, fewer than the 11"),
        (None, usize::MAX, TokenMismatch, "has 10 tokens"),
        (Some(4), 5, InvalidArgument, "skip_tokens is 5"),
        (Some(0), 0, InvalidArgument, "0 tokens"),
        (Some(usize::MAX), 0, InvalidArgument, "out of range"),
    ] {
        scene.assert_refused(NewPull { tokens, skip_tokens, ..scene.pull_of(&[0]) }, kind, words);
    }
}

/// Tables that neither side may use for the usual sequence.
fn bad_tables() -> [(Blocks, &'static str); 5] {
    [
        ([5, 0].into(), "too short: it has 2 entries and the tokens need 3"),
        ([5, 0, 8].into(), "is 8, out of range for a pool of 8 blocks"),
        ([5, 0, u32::MAX].into(), "out of range"),
        (Blocks::groups([[Some(5), None, Some(2)]]), "hole at entry 1"),
        (tables(&[]), "2 block tables for a pool with 1"),
    ]
}

#[test]
fn a_bad_destination_table_is_refused_whether_or_not_the_length_is_given() {
    let (mut scene, _) = Scene::offered();
    for tokens in [None, Some(TOKENS)] {
        let pull = NewPull { tokens, ..scene.pull_of(&[0]) };
        for (blocks, words) in bad_tables() {
            scene.assert_refused(NewPull { blocks, ..pull.clone() }, InvalidBlocks, words);
        }
        for skip_tokens in [0, 4] {
            let pull = NewPull { blocks: [5, 0, 5].into(), skip_tokens, ..pull.clone() };
            scene.assert_refused(pull, InvalidBlocks, "repeats destination block 5");
        }
    }
}

#[test]
fn a_bad_offer_is_refused_and_holds_nothing() {
    let mut scene = Scene::new([Shape::default()]);
    let good = new_offer(scene.key, BLOCKS, TOKENS);
    for (blocks, words) in bad_tables() {
        let offer = NewOffer { blocks, ..good.clone() };
        assert_names(scene.relay.offer(0, offer), InvalidBlocks, words);
    }
    for (offer, words) in [
        (NewOffer { tokens: 0, ..good.clone() }, "0 tokens"),
        (NewOffer { lease: Duration::ZERO, ..good.clone() }, "lease of 0"),
        (NewOffer { max_lease: Duration::MAX, ..good.clone() }, "max_lease"),
        (NewOffer { lease: 3 * WAIT, ..good.clone() }, "longer than max_lease"),
        (NewOffer { fingerprint: vec![0; 1025], ..good.clone() }, "pass a hash"),
    ] {
        assert_names(scene.relay.offer(0, offer), InvalidArgument, words);
    }
    assert_eq!(scene.relay.workers[0].engine.holding(), Default::default());
    scene.offer(0);
    assert_names(scene.relay.offer(0, good), InvalidArgument, "a key of its own");
}

#[test]
fn tickets_that_leave_a_head_or_layer_uncovered_are_refused() {
    let first_stage = Shape { layers: 0..3, ..Shape::default() };
    let mut scene = Scene::new([rank(0, 2), first_stage, Shape::default()]);
    scene.offer(0);
    scene.offer(1);
    scene.assert_refused(scene.pull_of(&[0]), Uncovered, "KV heads 2..4 of layer 0");
    scene.assert_refused(scene.pull_of(&[1]), Uncovered, "no ticket covers layer 3");
    scene.assert_refused(scene.pull_of(&[0, 1]), InvalidTicket, "one prefill only");
}

#[test]
fn a_pool_of_another_model_is_refused() {
    let usual = Shape::default;
    for (source, words) in [
        (Shape { dtype: DType::F16, ..usual() }, "element type is F16"),
        (Shape { dim: 16, ..usual() }, "head size is 16"),
        (Shape { kv_heads: 2, ..usual() }, "KV heads is 2"),
        (Shape { kv_heads: 8, ..usual() }, "KV heads is 8"),
        (Shape { planes: 1, ..usual() }, "planes is 1"),
        (Shape { layers: 0..5, total_layers: 5, ..usual() }, "a model of 5 layers"),
        (Shape { kv_heads: 3, ..rank(0, 3) }, "size of 3 does not fit 4 KV heads"),
        (Shape { groups: Some(vec![Group::new(0..4).window(4)]), ..usual() }, "Window(4)"),
    ] {
        let mut scene = Scene::new([source, usual()]);
        scene.offer(0);
        scene.assert_refused(scene.pull_of(&[0]), PoolMismatch, words);
    }
}

#[test]
fn opaque_pages_go_only_to_an_equal_layout_at_the_final_length() {
    let state = |tag: &str| Shape::hybrid(|group| group.opaque(tag));
    for (sink, tokens, kind, words) in [
        (state("other"), None, PoolMismatch, "\"other\""),
        (Shape::hybrid(|group| group), Some(4), PoolMismatch, "kind of cache"),
        (state("ssm").rank(0, 2), None, PoolMismatch, "tensor-parallel size 1 to 2"),
        (state("ssm"), Some(4), TokenMismatch, "cannot stop at 4"),
    ] {
        let mut scene = hybrid(state("ssm"), sink, &[Some(1)]);
        let pull = NewPull { blocks: tables(&[Some(1)]), tokens, ..scene.pull_of(&[0]) };
        scene.assert_refused(pull, kind, words);
    }
}

#[test]
fn a_group_that_either_table_leaves_uncovered_is_refused() {
    let state = || Shape::hybrid(|group| group.opaque("ssm"));
    let mut scene = hybrid(state(), state(), &[None, Some(1)]);
    for tokens in [None, Some(TOKENS)] {
        for (second, kind, words) in [
            (&[Some(1)][..], TokenMismatch, "lacks the window or pages"),
            (&[None, None, Some(1)], TokenMismatch, "lacks the window or pages"),
            (&[None], InvalidBlocks, "names no page"),
            (&[], InvalidBlocks, "names no page"),
        ] {
            let pull = NewPull { blocks: tables(second), tokens, ..scene.pull_of(&[0]) };
            scene.assert_refused(pull, kind, words);
        }
    }

    let window = || Shape::hybrid(|group| group.window(4));
    let mut scene = hybrid(window(), window(), &[None, Some(1), Some(3)]);
    let earlier = NewPull { blocks: tables(&[Some(1)]), tokens: Some(4), ..scene.pull_of(&[0]) };
    scene.assert_refused(earlier, TokenMismatch, "lacks the window");
    let holed = NewPull { blocks: tables(&[None, None, Some(3)]), ..scene.pull_of(&[0]) };
    scene.assert_refused(holed, InvalidBlocks, "hole at entry 1");
}

#[test]
fn overlaid_groups_may_not_share_a_destination_block() {
    let shape = || Shape { overlaid: true, ..Shape::hybrid(|group| group) };
    let mut scene = hybrid(shape(), shape(), &[1, 3, 4].map(Some));
    let pull = NewPull { blocks: tables(&[1, 3, 0].map(Some)), ..scene.pull_of(&[0]) };
    scene.assert_refused(pull, InvalidBlocks, "block 0 of group 0 and block 0 of group 1");
}

#[test]
fn a_pull_may_not_write_over_the_prefix_of_an_overlaid_group() {
    let shape = || Shape { overlaid: true, ..Shape::hybrid(|group| group) };
    let mut scene = hybrid(shape(), shape(), &[1, 3, 4].map(Some));
    let blocks = tables(&[1, 3, 5].map(Some));
    let pull = NewPull { blocks, skip_tokens: 4, ..scene.pull_of(&[0]) };
    scene.assert_refused(pull.clone(), InvalidBlocks, "block 5 of group 0 and block 5 of group 1");
    let pull = NewPull { blocks: tables(&[2, 3, 4].map(Some)), ..pull };
    scene.assert_refused(pull, InvalidBlocks, "block 2 of group 1 and block 2 of group 0");
}

#[test]
fn a_read_only_pool_offers_but_does_not_pull() {
    let read_only = || Shape { read_only: true, ..Shape::default() };
    let mut scene = Scene::new([read_only(), Shape::default(), read_only()]);
    scene.offer(0);
    scene.assert_refused(scene.pull_of(&[0]), InvalidLayout, "read-only");
    scene.pull(1, scene.pull_of(&[0])).unwrap();
}

#[test]
fn an_advance_past_the_end_or_the_table_is_refused_and_changes_nothing() {
    let mut scene = Scene::new([Shape::default(), Shape::default()]);
    let offer = NewOffer { complete: false, ..new_offer(scene.key, [5], TOKENS) };
    let offer = scene.relay.offer(0, offer).unwrap();
    scene.relay.pull(1, scene.pull_of(&[0])).unwrap();
    let mut advance = |tokens, layers, tail: &[u32]| {
        let (tokens, layers, tail) = (Some(tokens), Some(layers), Some(tail.into()));
        scene.relay.advance(0, offer, Step { tokens, layers, tail, ..Step::default() })
    };
    assert_names(advance(11, 4, &[0, 2]), InvalidArgument, "11 tokens in 4 layers is past the end");
    assert_names(advance(10, 5, &[0, 2]), InvalidArgument, "5 layers is past the end");
    assert_names(advance(5, 1, &[]), InvalidBlocks, "too short: it has 1 entries");
    assert_names(advance(10, 4, &[0]), InvalidBlocks, "too short: it has 2 entries");
    assert_names(advance(10, 4, &[0, 8]), InvalidBlocks, "out of range");

    assert_eq!(scene.pull_ending(Duration::ZERO), None);
    assert!(scene.is_untouched(1));
    assert_eq!(scene.relay.workers[0].engine.holding().blocks, 1);
}
