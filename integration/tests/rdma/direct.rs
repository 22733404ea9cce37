//! The direct path: the card reads the source's blocks straight into the sink's.

use std::cell::OnceCell;
use std::thread::sleep;
use std::time::Duration;

use kvferry::{ErrorKind, Key};
use kvferry_integration::{Geometry, Layout, Offer, OfferArgs, Pool, Pull, Sequence, wait_until};

use crate::fixture::{Pair, assert_moves, direct_pool, sequences, until_in_time};

#[test]
#[ignore = "needs two RDMA nodes: run scripts/test-rdma"]
fn auto_reads_directly_only_long_runs_between_pools_that_opted_in() {
    Pair::run("auto", &direct_pool(), |pair| {
        pair.assert_serves("direct");

        let short_runs = Geometry { layout: Layout::TokenMajor, ..direct_pool() };
        assert_moves(&pair.source, &pair.sink.worker.register(&short_runs), "staged");
        let private = Geometry { direct: false, ..direct_pool() };
        assert_moves(&pair.source, &pair.sink.worker.register(&private), "staged");
        assert_moves(&pair.source.worker.register(&private), &pair.sink, "staged");
    });
}

#[test]
#[ignore = "needs two RDMA nodes: run scripts/test-rdma"]
fn unequal_geometries_are_read_directly() {
    let from = Geometry { total_layers: 2, ..direct_pool() };
    let to = Geometry { blocks: 24, block_tokens: 48, layout: Layout::CrossLayer, ..from.clone() };
    Pair::run("direct", &from, |pair| {
        pair.assert_reshards(&from, &to, "direct");
    });
}

#[test]
#[ignore = "needs two RDMA nodes: run scripts/test-rdma"]
fn a_pull_that_read_after_the_lease_ended_fails() {
    with_a_held_pull(|pair, held| {
        held.offer.renew(Duration::from_millis(1)).map_err(|error| error.to_string())?;
        assert_eq!(held.offer.wait(), "expired");
        // The engine reuses a block, and decode has not heard.
        held.first.write_canaries(&held.sent.blocks[1..2]);
        let landed = held.start_reads();
        pair.signal_prefill("CONT", &pair.prefill);

        let error = held.pull.wait().expect_err("the pull succeeded");
        landed?;
        (error.kind() == ErrorKind::Expired).then_some(()).ok_or(error.to_string())
    });
}

#[test]
#[ignore = "needs two RDMA nodes: run scripts/test-rdma"]
fn a_canary_survives_a_cancel_during_the_reads() {
    with_a_held_pull(|pair, held| {
        held.start_reads()?;
        held.pull.cancel();
        pair.sink.write_canaries(&held.received.blocks);
        pair.signal_prefill("CONT", &pair.prefill);
        pair.decode.wait_idle();
        pair.sink.assert_untouched();

        let error = held.pull.wait().expect_err("the pull succeeded");
        (error.kind() == ErrorKind::Cancelled).then_some(()).ok_or(error.to_string())
    });
}

#[test]
#[ignore = "needs two RDMA nodes: run scripts/test-rdma"]
fn a_source_killed_during_the_reads_fails_the_pull_and_serves_again_once_restarted() {
    with_a_held_pull(|pair, held| {
        held.start_reads()?;
        pair.prefill.kill();
        let error = held.pull.wait().expect_err("the pull succeeded");
        assert_eq!(error.remedy(), kvferry::Remedy::Retry, "{error}");
        pair.sink.write_canaries(&held.received.blocks);
        pair.prefill.restart();
        pair.sink.assert_untouched();
        Ok(())
    });
}

/// Runs a scenario on a [`Held`] pull, and then checks that all is given back and the next pull works.
fn with_a_held_pull(scenario: impl Fn(&mut Pair, &Held) -> Result<(), String>) {
    Pair::run("direct", &direct_pool(), |pair| {
        // Also connects the devices, which takes both agents.
        pair.assert_serves("direct");
        let stage = |layers| Geometry { stage: Some(layers), ..direct_pool() };
        let first = pair.source.worker.register(&stage(0..3));
        let second = pair.sink.worker.register(&stage(3..4));
        until_in_time(|| {
            let held = Held::start(pair, &first, &second);
            let outcome = scenario(pair, &held);
            pair.prefill.thaw();
            held.offer.revoke();
            held.second_offer.get().into_iter().for_each(Offer::revoke);
            pair.wait_idle();
            first.wait_registered();
            pair.source.wait_registered();
            pair.assert_serves("direct");
            outcome
        });
    });
}

/// A direct pull that its source has accepted, that has read nothing, and whose source's agent is frozen.
///
/// Reads start once every source has accepted. The second source, which holds the last layer on decode's
/// own node, has yet to make its offer.
struct Held {
    first: Pool,
    second: Pool,
    sink: Pool,
    sent: Sequence,
    received: Sequence,
    offer: Offer,
    second_key: String,
    second_offer: OnceCell<Offer>,
    pull: Pull,
}

impl Held {
    fn start(pair: &Pair, first: &Pool, second: &Pool) -> Self {
        let [first, second, sink] = [first, second, &pair.sink].map(Pool::clone);
        let (sent, received) = sequences(&first, &sink);
        sink.write_canaries(&received.blocks);
        second.fill(&sent);
        let offer = first.fill_and_offer(&sent);

        let second_key = format!("sequence {}", sent.seed);
        let ticket = kvferry::ticket(&second.address().unwrap(), &Key::new(second_key.clone()));
        let pull = sink.pull([&offer.ticket, &ticket], &received);
        // Nothing shows the acceptance. If it takes longer, nothing is read and the test tries again.
        sleep(Duration::from_millis(700));
        pair.signal_prefill("STOP", &pair.prefill);
        let second_offer = OnceCell::new();
        Self { first, second, sink, sent, received, offer, second_key, second_offer, pull }
    }

    /// Returns once the first read has landed, which the frozen agent had no part in.
    fn start_reads(&self) -> Result<(), String> {
        let args = OfferArgs { key: Some(self.second_key.clone()), ..OfferArgs::default() };
        self.second_offer.get_or_init(|| self.second.offer_with(&self.sent, args).unwrap());
        let canaries = Sequence::new(0, [self.received.blocks[0]], 0);
        let landed = || self.sink.difference(&canaries).is_some_and(|at| at.contains("layer: 0,"));
        wait_until("a read landing", || landed() || !self.pull.is_open());
        landed().then_some(()).ok_or_else(|| format!("nothing was read: {:?}", self.pull.wait()))
    }
}
