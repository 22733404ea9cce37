//! A bad request gets a typed error that names the cause, writes nothing and harms no later one.

use std::time::Duration;

use kvferry::ErrorKind::*;
use kvferry::{Error, Key};
use kvferry_integration::{Geometry, Node, OfferArgs, PullArgs, Pulled, Sequence, Worker};

use crate::fixture::{Pair, assert_fails, attempt, close, sequences};

over!([tls, plain, tcp, quic, local]:
    the_ticket_of_an_ended_offer_says_how_it_ended,
    a_pull_for_another_prompt_is_refused_and_the_ticket_stays_good,
);

fn pull(pair: &Pair, ticket: &str, blocks: &[u32], args: PullArgs) -> Result<Pulled, Error> {
    pair.sink.pull_with([ticket], blocks, args)?.wait()
}

fn the_ticket_of_an_ended_offer_says_how_it_ended(route: &'static str) {
    let pair = Pair::new(route);
    let (sent, received) = sequences(&pair.source, &pair.sink, 100);
    let brief = OfferArgs { lease: Some(Duration::from_millis(1)), ..OfferArgs::default() };
    let expired = pair.source.offer_with(&sent, brief).unwrap();
    let [revoked, declined, used] = [(); 3].map(|()| pair.source.fill_and_offer(&sent));
    revoked.revoke();
    pair.sink.worker.decline([&declined.ticket]).unwrap();
    pair.sink.pull([&used.ticket], &received).wait().unwrap();
    pair.sink.write_canaries(&received.blocks);

    for (offer, kind, words) in [
        (expired, Expired, "expired"),
        (revoked, Revoked, "revoked"),
        (declined, UsedUp, "declined"),
        (used, UsedUp, "used up"),
    ] {
        offer.wait();
        pair.source.fill(&Sequence { seed: 0, ..sent.clone() });
        assert_fails(pair.sink.pull([&offer.ticket], &received).wait(), kind, words);
    }
    pair.sink.assert_untouched();
    pair.wait_idle();
}

fn a_pull_for_another_prompt_is_refused_and_the_ticket_stays_good(route: &'static str) {
    let pair = Pair::new(route);
    let (sent, received) = sequences(&pair.source, &pair.sink, 100);
    pair.source.fill(&sent);
    let args = OfferArgs { fingerprint: "this prompt".into(), ..OfferArgs::default() };
    let offer = pair.source.offer_with(&sent, args).unwrap();
    let pull = |fingerprint: &str, tokens| {
        let args = PullArgs { fingerprint: fingerprint.into(), tokens, ..PullArgs::default() };
        pull(&pair, &offer.ticket, &received.blocks, args)
    };
    assert_fails(pull("that prompt", None), FingerprintMismatch, "fingerprint");
    assert_fails(pull("", None), FingerprintMismatch, "fingerprint");
    assert_fails(pull("this prompt", Some(101)), TokenMismatch, "100 tokens");
    pair.sink.assert_untouched();

    pull("this prompt", None).unwrap();
    pair.sink.assert_holds_only(&received);
}

#[test]
fn a_malformed_or_oversized_ticket_is_refused() {
    let pair = Pair::new("quic");
    let (sent, received) = sequences(&pair.source, &pair.sink, 100);
    let good = pair.source.fill_and_offer(&sent).ticket;
    let mut flipped = good.clone();
    flipped.replace_range(20..21, if &good[20..21] == "A" { "B" } else { "A" });
    let address = pair.source.address().unwrap().to_string();
    let pull = |ticket: &str| pull(&pair, ticket, &received.blocks, PullArgs::default());
    for bad in ["", "nonsense", "kvf1_\u{0}\u{1f980}", &good[..good.len() - 2], &flipped, &address]
    {
        assert_fails(pull(bad), InvalidTicket, "malformed");
        assert_fails(pair.sink.worker.decline([bad]), InvalidTicket, "malformed");
    }
    assert_fails(pull(&good.repeat(10_000)), InvalidTicket, "past the limit");
    pair.sink.assert_untouched();

    pull(&format!(" {good}\r\n")).unwrap();
    pair.sink.assert_holds_only(&received);
}

#[test]
fn a_key_that_was_never_offered_is_refused() {
    let pair = Pair::new("quic");
    let (sent, received) = sequences(&pair.source, &pair.sink, 100);
    let other = pair.source.fill_and_offer(&sent);
    let guess = kvferry::ticket(&pair.source.address().unwrap(), &Key::new("a guess"));
    assert_fails(pair.sink.pull([guess], &received).wait(), UnknownOffer, "no offer");
    pair.sink.assert_untouched();
    assert!(other.is_open());
}

#[test]
fn the_ticket_of_a_closed_pool_is_refused() {
    let pair = Pair::new("quic");
    let (sent, received) = sequences(&pair.source, &pair.sink, 100);
    let pool = pair.source.worker.register(&pair.source.geometry);
    let ticket = kvferry::ticket(&pool.address().unwrap(), &Key::random());
    close(pool);
    let _other = pair.source.fill_and_offer(&sent);
    assert_fails(pair.sink.pull([ticket], &received).wait(), SourceLost, "pool");
    pair.sink.assert_untouched();
}

#[test]
fn a_block_table_that_is_short_out_of_range_or_repeats_is_refused() {
    let pair = Pair::new("quic");
    let sent = Sequence::new(1, [5, 6, 7], 40);
    let offer = pair.source.fill_and_offer(&sent);
    for (blocks, words) in [
        (&[1, 2][..], "too short"),
        (&[], "too short"),
        (&[1, 2, 64], "out of range"),
        (&[1, 2, u32::MAX], "out of range"),
        (&[1, 2, 1], "repeats destination block 1"),
    ] {
        // Without `tokens`, the length is known only once the source has answered.
        for tokens in [Some(40), None] {
            let args = PullArgs { tokens, ..PullArgs::default() };
            assert_fails(pull(&pair, &offer.ticket, blocks, args), InvalidBlocks, words);
        }
    }
    for (blocks, words) in [(vec![1, 2], "too short"), (vec![1, 2, 64], "out of range")] {
        let offer = pair.source.offer_with(&Sequence::new(1, blocks, 40), OfferArgs::default());
        assert_fails(offer.map(drop), InvalidBlocks, words);
    }
    pair.sink.assert_untouched();

    let received = Sequence::new(1, [1, 2, 3], 40);
    pair.sink.pull([&offer.ticket], &received).wait().unwrap();
    pair.sink.assert_holds_only(&received);
    pair.wait_idle();
}

#[test]
fn pools_of_different_models_are_refused() {
    let pair = Pair::new("quic");
    let model = Geometry::default;
    for other in [
        Geometry { dim: 32, ..model() },
        Geometry { planes: 1, ..model() },
        Geometry { kv_heads: 4, ..model() },
    ] {
        let sink = pair.sink.worker.register(&other);
        assert_fails(attempt(&pair.source, &sink), PoolMismatch, "layer 0");
    }
    let deeper = pair.sink.worker.register(&Geometry { total_layers: 5, ..model() });
    let offer = pair.source.fill_and_offer(&Sequence::new(1, [0], 16));
    let refusal = deeper.pull_with([&offer.ticket], &[0], PullArgs::default());
    assert_fails(refusal.map(drop), PoolMismatch, "layers");
    pair.assert_serves();
}

#[test]
fn one_bad_ticket_among_good_ones_writes_nothing() {
    let pair = Pair::new("quic");
    let rank = |tp_rank| Geometry { tp_rank, tp_size: 2, ..Geometry::default() };
    let sequence = Sequence::new(1, 0..8, 128);
    let [good, bad] =
        [0, 1].map(|at| pair.source.worker.register(&rank(at)).fill_and_offer(&sequence));
    let alone = pair.sink.pull_with([&good.ticket], &sequence.blocks, PullArgs::default());
    assert_fails(alone.map(drop), Uncovered, "rank");
    bad.revoke();
    assert_fails(pair.sink.pull([&good.ticket, &bad.ticket], &sequence).wait(), Revoked, "revoked");
    pair.sink.assert_untouched();
    assert!(good.is_open());
}

#[test]
fn with_no_agent_on_the_socket_a_worker_is_told_how_to_start_one() {
    let node = Node::loopback();
    let socket = format!("{}/agent.sock", node.new_dir());
    assert_fails(Worker::connect(&node, &socket, "").map(drop), AgentUnavailable, "kvferry agent");
    node.write(&socket, b"a plain file");
    assert_fails(Worker::connect(&node, &socket, "").map(drop), AgentUnavailable, &socket);
}
