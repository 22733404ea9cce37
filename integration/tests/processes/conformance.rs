//! What holds however the bytes travel.

use std::time::Duration;

use kvferry::{ErrorKind, Key};
use kvferry_integration::{Geometry, Layout, OfferArgs, PullArgs, Sequence, Worker};

use crate::fixture::{FOREVER, Pair, assert_fails, sequences, small_slots};

over!([tls, plain, tcp, quic, local, #[ignore = "needs libfabric: run scripts/test"] libfabric]:
    the_offered_bytes_arrive_and_nothing_else_is_written,
    a_pull_takes_only_the_tokens_that_it_names,
    pools_may_differ_in_sharding_block_size_and_layout,
    a_streamed_offer_is_read_only_as_far_as_it_has_advanced,
    a_pull_may_come_before_its_offer,
    pulls_in_both_directions_that_exceed_the_rings_all_finish,
    a_lease_that_ends_before_the_last_page_fails_the_pull,
    blocks_refilled_after_a_revoke_never_arrive,
    a_pull_that_timed_out_can_be_retried,
    decode_can_keep_a_lease_alive,
    no_way_of_giving_up_strands_a_block,
    cancelling_everything_frees_everything,
);

fn the_offered_bytes_arrive_and_nothing_else_is_written(route: &'static str) {
    let pair = Pair::new(route);
    for tokens in [1, 16, 17, 1023] {
        let (sent, received) = sequences(&pair.source, &pair.sink, tokens);
        let offer = pair.source.fill_and_offer(&sent);
        let pull = pair.sink.pull_with([&offer.ticket], &received.blocks, PullArgs::default());
        let pulled = pull.unwrap().wait().unwrap();
        pair.sink.assert_holds_only(&received);
        assert_eq!((pulled.tokens, pulled.bytes), (tokens, pair.sink.geometry.bytes(tokens)));
        assert_eq!(pulled.path, if route == "local" { "local" } else { "staged" });
        assert_eq!(pulled.transport, pair.transport);
        assert_eq!(offer.wait(), "released");

        assert!(pair.sink.difference(&Sequence { seed: 0, ..received.clone() }).is_some());
        pair.sink.write_canaries(&received.blocks);
    }
    assert_eq!(pair.decode().status().transport, pair.transport);
    pair.wait_idle();
}

fn a_pull_takes_only_the_tokens_that_it_names(route: &'static str) {
    let pair = Pair::new(route);
    let (sent, received) = sequences(&pair.source, &pair.sink, 500);
    let (offer, wanted) = (pair.source.fill_and_offer(&sent), received.part(37..411));
    let pulled = pair.sink.pull([&offer.ticket], &wanted).wait().unwrap();
    pair.sink.assert_holds_only(&wanted);
    assert_eq!(pulled.bytes, pair.sink.geometry.bytes(411 - 37));
}

fn pools_may_differ_in_sharding_block_size_and_layout(route: &'static str) {
    let pair = Pair::new(route);
    let ranks = |agent, tp_size, block_tokens, layout| {
        let rank =
            |tp_rank| Geometry { tp_rank, tp_size, block_tokens, layout, ..Geometry::default() };
        (0..tp_size)
            .map(|tp_rank| Worker::start(agent).register(&rank(tp_rank)))
            .collect::<Vec<_>>()
    };
    for (from, to) in [(4, 2), (1, 4)] {
        let sources = ranks(pair.prefill(), from, 16, Layout::TokenMajor);
        let sinks = ranks(pair.decode(), to, 24, Layout::CrossLayer);
        let (sent, received) = sequences(&sources[0], &sinks[0], 777);
        let offers: Vec<_> = sources.iter().map(|source| source.fill_and_offer(&sent)).collect();
        for sink in &sinks {
            assert!(offers.iter().all(|offer| offer.is_open()), "a rank has yet to pull");
            sink.pull(offers.iter().map(|offer| &offer.ticket), &received).wait().unwrap();
            sink.assert_holds_only(&received);
        }
        assert!(offers.iter().all(|offer| offer.wait() == "released"));
    }
}

fn a_streamed_offer_is_read_only_as_far_as_it_has_advanced(route: &'static str) {
    let pair = Pair::new(route);
    let (sent, received) = sequences(&pair.source, &pair.sink, 600);
    let args = OfferArgs { streamed: true, ..OfferArgs::default() };
    let offer = pair.source.offer_with(&sent, args).unwrap();
    let pull = pair.sink.pull([&offer.ticket], &received);
    for tokens in [5, 160, 333] {
        pair.source.fill(&sent.part(0..tokens));
        offer.advance(Some(tokens), None);
        let so_far = received.part(0..tokens);
        kvferry_integration::wait_for("the step", || {
            pair.sink.difference(&so_far).map_or(Ok(()), Err)
        });
        assert!(pull.is_open());
    }
    pair.source.fill(&sent);
    offer.advance(None, None);
    pull.wait().unwrap();
    pair.sink.assert_holds_only(&received);
}

fn a_pull_may_come_before_its_offer(route: &'static str) {
    let pair = Pair::new(route);
    let (sent, received) = sequences(&pair.source, &pair.sink, 100);
    pair.source.fill(&sent);
    let ticket = kvferry::ticket(&pair.source.address().unwrap(), &Key::new("a secret"));
    let pull = pair.sink.pull([&ticket], &received);
    pair.prefill().wait_status("the pull's arrival", |status| status.legs > 0);
    let args = OfferArgs { key: Some("a secret".into()), ..OfferArgs::default() };
    assert_eq!(pair.source.offer_with(&sent, args).unwrap().ticket, ticket);
    pull.wait().unwrap();
    pair.sink.assert_holds_only(&received);
}

fn pulls_in_both_directions_that_exceed_the_rings_all_finish(route: &'static str) {
    const EACH_WAY: u32 = 24;
    let geometry = Geometry { blocks: 2 * 12 * EACH_WAY as usize, ..Geometry::default() };
    let pair = Pair::with(route, &geometry, small_slots);
    let table = |index: u32| 12 * index..12 * (index + 1);
    let mut transfers = Vec::new();
    for index in 0..EACH_WAY {
        for (way, (from, to)) in
            [(&pair.source, &pair.sink), (&pair.sink, &pair.source)].into_iter().enumerate()
        {
            let seed = u64::from(2 * index) + way as u64;
            let offer = from.fill_and_offer(&Sequence::new(seed, table(index), 190));
            transfers.push((offer, to, Sequence::new(seed, table(EACH_WAY + index), 190)));
        }
    }
    // Both workers ask for everything before the first slot moves.
    pair.prefill().freeze();
    let pulls: Vec<_> =
        transfers.iter().map(|(offer, to, into)| to.pull([&offer.ticket], into)).collect();
    pair.prefill().thaw();
    for (pull, (offer, to, into)) in pulls.iter().zip(&transfers) {
        pull.wait().unwrap();
        to.assert_holds(into);
        assert_eq!(offer.wait(), "released");
    }
    assert!(geometry.bytes(190) * u64::from(EACH_WAY) > pair.decode().status().ring_bytes);
    pair.wait_idle();
}

fn a_lease_that_ends_before_the_last_page_fails_the_pull(route: &'static str) {
    let pair = Pair::new(route);
    let halfway = pair.halfway();
    halfway.offer.renew(Duration::from_millis(1)).unwrap();
    assert_eq!(halfway.offer.wait(), "expired");
    halfway.offer.advance(None, None);
    assert_fails(halfway.pull.wait(), ErrorKind::Expired, "lease");
    pair.wait_idle();
}

fn blocks_refilled_after_a_revoke_never_arrive(route: &'static str) {
    let geometry = Geometry { blocks: 256, ..Geometry::default() };
    let pair = Pair::with(route, &geometry, small_slots);
    let (sent, received) = sequences(&pair.source, &pair.sink, 4096);
    pair.source.fill(&sent);
    let args = OfferArgs { streamed: true, ..OfferArgs::default() };
    let offer = pair.source.offer_with(&sent, args).unwrap();
    let pull = pair.sink.pull([&offer.ticket], &received);
    offer.advance(None, Some(1));
    pull.wait_layers(1).unwrap();

    // All is ready to be read, but the rings are full, and hold less than what is left.
    pair.sink.worker.freeze();
    offer.advance(None, None);
    pair.prefill().wait_status("slots filling", |status| {
        status.slots_in_use > 0 || status.bytes_sent > geometry.bytes(1024)
    });
    offer.revoke();
    pair.source.fill(&Sequence { seed: 0, ..sent });
    pair.sink.worker.thaw();
    assert_fails(pull.wait(), ErrorKind::Revoked, "revoked");
    pair.wait_idle();
}

fn a_pull_that_timed_out_can_be_retried(route: &'static str) {
    let pair = Pair::new(route);
    let (sent, received) = sequences(&pair.source, &pair.sink, 100);
    pair.source.fill(&sent);
    let args = OfferArgs { streamed: true, ..OfferArgs::default() };
    let offer = pair.source.offer_with(&sent, args).unwrap();
    let args = PullArgs { timeout: Some(Duration::from_millis(100)), ..PullArgs::default() };
    let pull = pair.sink.pull_with([&offer.ticket], &received.blocks, args).unwrap();
    assert_fails(pull.wait(), ErrorKind::TimedOut, "timeout");

    offer.advance(None, None);
    let elsewhere =
        Sequence { blocks: received.blocks.iter().rev().copied().collect(), ..received };
    pair.sink.pull([&offer.ticket], &elsewhere).wait().unwrap();
    pair.sink.assert_holds_only(&elsewhere);
}

fn decode_can_keep_a_lease_alive(route: &'static str) {
    let pair = Pair::new(route);
    pair.assert_serves();
    let (sent, received) = sequences(&pair.source, &pair.sink, 100);
    pair.source.fill(&sent);
    let args = OfferArgs { lease: Some(Duration::from_millis(1500)), ..OfferArgs::default() };
    let [kept, left] = [(); 2].map(|()| pair.source.offer_with(&sent, args.clone()).unwrap());
    pair.sink.worker.renew([&kept.ticket], FOREVER).unwrap();
    assert_eq!(left.wait(), "expired");
    pair.sink.pull([&kept.ticket], &received).wait().unwrap();
    pair.sink.assert_holds(&received);
}

fn no_way_of_giving_up_strands_a_block(route: &'static str) {
    let pair = Pair::new(route);
    let (sent, received) = sequences(&pair.source, &pair.sink, 100);
    let held = OfferArgs { lease: Some(FOREVER), ..OfferArgs::default() };
    let offer = |args: &OfferArgs| pair.source.offer_with(&sent, args.clone()).unwrap();

    let unready = offer(&OfferArgs { streamed: true, ..held.clone() });
    pair.sink.pull([&unready.ticket], &received).cancel();
    assert_eq!(unready.wait(), "released", "cancelled while connecting");

    let unready = offer(&OfferArgs { streamed: true, ..held.clone() });
    let pull = pair.sink.pull([&unready.ticket], &received);
    pair.prefill()
        .wait_status("the pull's arrival", |status| status.legs > 0 && status.held_blocks > 0);
    pull.cancel();
    assert_fails(pull.wait(), ErrorKind::Cancelled, "cancelled");
    assert_eq!(unready.wait(), "released", "cancelled before the first byte");

    let early = kvferry::ticket(&pair.source.address().unwrap(), &Key::new("early"));
    pair.sink.pull([early], &received).cancel();
    let late = offer(&OfferArgs { key: Some("early".into()), ..held.clone() });
    assert_eq!(late.wait(), "released", "cancelled before the offer");

    let declined = offer(&held);
    pair.sink.worker.decline([&declined.ticket]).unwrap();
    assert_eq!(declined.wait(), "declined");

    let cached = offer(&held);
    let pulled = pair.sink.pull([&cached.ticket], &received.part(100..100)).wait().unwrap();
    assert_eq!((pulled.bytes, cached.wait().as_str()), (0, "released"), "a full prefix hit");

    let forgotten = offer(&OfferArgs { lease: Some(Duration::from_millis(50)), ..held });
    assert_eq!(forgotten.wait(), "expired");

    let halfway = pair.halfway();
    halfway.pull.cancel();
    assert_eq!(halfway.offer.wait(), "released", "cancelled in mid-transfer");
    pair.wait_idle();
}

fn cancelling_everything_frees_everything(route: &'static str) {
    let geometry = Geometry { blocks: 256, ..Geometry::default() };
    let pair = Pair::with(route, &geometry, |agent| agent);
    let args = OfferArgs { streamed: true, lease: Some(FOREVER), ..OfferArgs::default() };
    let transfers: Vec<_> = (0..256)
        .map(|block| {
            let sequence = Sequence::new(0, [block], 16);
            let offer = pair.source.offer_with(&sequence, args.clone()).unwrap();
            (pair.sink.pull([&offer.ticket], &sequence), offer)
        })
        .collect();
    pair.prefill().wait_status("every offer", |status| status.offers == 256);
    pair.decode()
        .wait_status("every pull", |status| status.pulls == 256 && status.held_blocks >= 256);
    transfers.iter().for_each(|(_, offer)| offer.advance(None, Some(3)));
    transfers.iter().for_each(|(pull, _)| pull.cancel());
    assert!(transfers.iter().all(|(_, offer)| offer.wait() == "released"));
    pair.wait_idle();
    pair.assert_serves();
}
