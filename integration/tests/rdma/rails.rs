//! Two cards on each node, of which each reaches only its own twin. The cards' counters are the judge.

use std::time::{Duration, Instant};

use kvferry::Remedy;
use kvferry_integration::{Geometry, Identity, Offer, Pull, wait_for, wait_until};

use crate::cards::{CARDS, Card, Cut, DECODE, PREFILL, VERBS_MTU, packets_during};
use crate::fixture::{NODES, Pair, Segments, agent, sequences};

/// A card that comes back must be in use again within this.
const RETURN_LIMIT: Duration = Duration::from_secs(10);

/// A pull moves 31 MiB, and its last layer alone fills several slots.
fn pool() -> Geometry {
    Geometry { dim: 256, ..Geometry::default() }
}

fn on_both_cards() -> Pair {
    Pair::alone(["--path staged"; 2], &pool())
}

fn on_cards(cards: [Card; 2], geometry: &Geometry) -> Pair {
    let args = cards.map(|card| format!("--rdma-devices {}", card.name));
    Pair::alone([&args[0], &args[1]], geometry)
}

/// Makes a checked pull, and returns how much of it each card carried at most, in percent.
#[track_caller]
fn shares_of_a_pull(pair: &Pair) -> [u64; 2] {
    let (pulled, packets) = packets_during(|| pair.assert_serves("staged"));
    let shares = packets.map(|packets| (100 * packets * VERBS_MTU).div_ceil(pulled.bytes));
    assert!(shares[0] + shares[1] >= 100, "the cards carried only {shares:?} percent");
    shares
}

/// A tenth of a pull is far more than probes and acknowledgements come to.
fn in_use(shares: [u64; 2]) -> [bool; 2] {
    shares.map(|share| share >= 10)
}

/// Rails are found by trying them, so the first pulls may keep to one.
#[track_caller]
fn wait_for_a_pull_on_both_cards(pair: &Pair) {
    wait_for("one pull on both cards", || {
        let shares = shares_of_a_pull(pair);
        (in_use(shares) == [true; 2]).then_some(()).ok_or(shares)
    });
}

/// Lets a streamed pull go on, and cuts the link while it has a write on it, unless it ends first.
fn cut_under_a_write(card: Card, offer: &Offer, pull: &Pull) -> Option<Cut> {
    let held = card.hold();
    offer.advance(None, None);
    wait_until("a write on the link", || held.bytes() > 4 * VERBS_MTU || !pull.is_open());
    pull.is_open().then(|| card.cut())
}

/// Call it as soon as the card is back. Only a pull that starts in time counts.
#[track_caller]
fn assert_comes_back(pair: &Pair, card: usize) {
    let back = Instant::now();
    while !in_use(shares_of_a_pull(pair))[card] {
        assert!(back.elapsed() < RETURN_LIMIT, "{} is still not in use", CARDS[card].name);
    }
}

#[test]
#[ignore = "needs two nodes with Soft-RoCE: run scripts/test-rdma"]
fn on_soft_roce_one_pull_uses_both_cards() {
    wait_for_a_pull_on_both_cards(&on_both_cards());
}

#[test]
#[ignore = "needs two nodes with Soft-RoCE: run scripts/test-rdma"]
fn on_soft_roce_a_pull_survives_a_cut_in_either_link_and_the_card_comes_back() {
    let pair = on_both_cards();
    for (index, card) in CARDS.into_iter().enumerate() {
        wait_for_a_pull_on_both_cards(&pair);
        let cut = wait_for("a cut with a write on the link", || {
            let (offer, pull, received) = pair.start_streaming();
            let cut = cut_under_a_write(card, &offer, &pull);
            assert_eq!(pull.wait().unwrap().transport, "rdma");
            pair.sink.assert_holds_only(&received);
            assert_eq!(offer.wait(), "released");
            cut.ok_or("the pull was over before its link was cut")
        });
        assert!(in_use(shares_of_a_pull(&pair))[1 - index]);
        drop(cut);
        assert_comes_back(&pair, index);
    }
    pair.wait_idle();
}

#[test]
#[ignore = "needs two nodes with Soft-RoCE: run scripts/test-rdma"]
fn on_soft_roce_a_write_held_back_on_either_link_lands_nowhere() {
    let pair = on_both_cards();
    for (index, card) in CARDS.into_iter().enumerate() {
        wait_for_a_pull_on_both_cards(&pair);
        wait_for("a write that is held back", || {
            let (offer, pull, received) = pair.start_streaming();
            let lent = Segments::keep(&pair.decode);
            let held = card.hold();
            offer.advance(None, None);
            assert_eq!(pull.wait().unwrap().transport, "rdma");
            pair.sink.assert_holds_only(&received);
            assert_eq!(offer.wait(), "released");

            // The engine reuses the blocks. The agent may have replaced segments, so both lots count.
            pair.sink.write_canaries(&received.blocks);
            let segments = [lent, Segments::keep(&pair.decode)];
            segments.iter().for_each(Segments::wipe);
            let late = held.release();
            segments.iter().for_each(Segments::assert_wiped);
            pair.sink.assert_untouched();
            (late >= 64 << 10).then_some(()).ok_or(format!("only {late} bytes were held back"))
        });
        assert_comes_back(&pair, index);
    }
    pair.wait_idle();
}

/// Each of `nodes` cannot open its first card, so the second carries everything.
fn assert_works_with_an_unopenable_card_on(nodes: &[usize]) {
    let _hidden: Vec<_> = nodes.iter().map(|&node| CARDS[0].make_unopenable(node)).collect();
    let pair = Pair::alone(["--path staged"; 2], &Geometry::default());
    assert_eq!(in_use(shares_of_a_pull(&pair)), [false, true]);
    for &node in nodes {
        let log = [&pair.prefill, &pair.decode][node].log();
        let lines: Vec<_> = log.lines().filter(|line| line.contains(CARDS[0].name)).collect();
        assert!(matches!(lines[..], [line] if line.contains("cannot be opened")), "{log}");
    }
}

#[test]
#[ignore = "needs two nodes with Soft-RoCE: run scripts/test-rdma"]
fn on_soft_roce_a_card_that_neither_node_can_open_is_left_out() {
    assert_works_with_an_unopenable_card_on(&[PREFILL, DECODE]);
}

#[test]
#[ignore = "needs two nodes with Soft-RoCE: run scripts/test-rdma"]
fn on_soft_roce_a_card_that_one_node_cannot_open_is_left_out() {
    assert_works_with_an_unopenable_card_on(&[PREFILL]);
    assert_works_with_an_unopenable_card_on(&[DECODE]);
}

#[test]
#[ignore = "needs two nodes with Soft-RoCE: run scripts/test-rdma"]
fn on_soft_roce_a_named_card_that_is_down_or_unopenable_stops_the_start() {
    let command =
        agent(&NODES[DECODE], &Identity::create(), "auto").args("--rdma-devices rxe0,rxe1");
    let assert_refuses = |cause| {
        let refusal = command.refusal();
        assert!(refusal.contains("names rxe1") && refusal.contains(cause), "{refusal}");
    };
    let cut = CARDS[1].cut();
    assert_refuses("rxe1:1 is DOWN");
    drop(cut);
    let _hidden = CARDS[1].make_unopenable(DECODE);
    assert_refuses("cannot be opened");
}

#[track_caller]
fn assert_a_pull_fails(pair: &Pair) {
    let (sent, received) = sequences(&pair.source, &pair.sink);
    pair.sink.write_canaries(&received.blocks);
    let offer = pair.source.fill_and_offer(&sent);
    let error = pair.sink.pull([&offer.ticket], &received).wait().unwrap_err();
    assert_eq!(error.remedy(), Remedy::Retry, "{error}");
    pair.sink.assert_untouched();
    offer.revoke();
}

#[test]
#[ignore = "needs two nodes with Soft-RoCE: run scripts/test-rdma"]
fn on_soft_roce_only_the_named_card_is_used_even_while_its_link_is_cut() {
    let pair = on_cards([CARDS[1]; 2], &Geometry::default());
    assert_eq!(in_use(shares_of_a_pull(&pair)), [false, true]);
    let (offer, pull, _) = pair.start_streaming();
    let cut = cut_under_a_write(CARDS[1], &offer, &pull).expect("the pull is still open");
    assert_eq!(pull.wait().unwrap_err().remedy(), Remedy::Retry);
    offer.revoke();
    assert_a_pull_fails(&pair);
    drop(cut);

    wait_for("the link's return", || {
        let (sent, received) = sequences(&pair.source, &pair.sink);
        let offer = pair.source.fill_and_offer(&sent);
        let pulled = pair.sink.pull([&offer.ticket], &received).wait();
        offer.revoke();
        pulled
    });
    assert_eq!(in_use(shares_of_a_pull(&pair)), [false, true]);
}

#[test]
#[ignore = "needs two nodes with Soft-RoCE: run scripts/test-rdma"]
fn on_soft_roce_cards_of_different_rails_do_not_reach_each_other() {
    let pair = on_cards(CARDS, &Geometry::default());
    assert_eq!(packets_during(|| assert_a_pull_fails(&pair)).1, [0, 0]);
}
