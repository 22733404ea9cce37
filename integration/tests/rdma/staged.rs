//! The staged path: the sender writes to slots that the receiver has lent it.

use std::thread::sleep;
use std::time::Duration;

use kvferry::{ErrorKind, Remedy};
use kvferry_integration::{Geometry, Layout};

use crate::cards::CARDS;
use crate::fixture::{Pair, Segments, until_in_time};

#[test]
#[ignore = "needs two RDMA nodes: run scripts/test-rdma"]
fn unequal_geometries_are_staged() {
    let from = Geometry::default();
    let to = Geometry { blocks: 24, block_tokens: 48, layout: Layout::TokenMajor, ..from.clone() };
    Pair::run("auto", &from, |pair| {
        pair.assert_reshards(&from, &to, "staged");
    });
}

#[test]
#[ignore = "needs two RDMA nodes: run scripts/test-rdma"]
fn a_canary_survives_a_cancel_against_a_frozen_sender() {
    Pair::run("auto", &Geometry::default(), |pair| {
        let (offer, pull, received) = pair.start_streaming();
        pair.signal_prefill("STOP", &pair.prefill);
        offer.advance(None, None);
        pull.cancel();
        pair.sink.write_canaries(&received.blocks);
        pair.signal_prefill("CONT", &pair.prefill);
        assert_eq!(pull.wait().unwrap_err().kind(), ErrorKind::Cancelled);

        pair.wait_idle();
        pair.sink.assert_untouched();
        pair.source.wait_registered();
        pair.assert_serves("staged");
    });
}

/// A sender that thaws usually notices its lost link before it writes. So its writes are held up in the
/// network, which `tc` can do only for a software device.
#[test]
#[ignore = "needs two nodes with Soft-RoCE: run scripts/test-rdma"]
fn on_soft_roce_a_late_write_to_a_retired_segment_is_refused() {
    Pair::run("auto", &Geometry::default(), |pair| {
        until_in_time(|| {
            let segments = Segments::keep(&pair.decode);
            let (offer, pull, received) = pair.start_streaming();
            let held = CARDS[0].hold();
            offer.advance(None, None);
            sleep(Duration::from_millis(300));
            pair.signal_prefill("STOP", &pair.prefill);
            assert_eq!(pull.wait().unwrap_err().kind(), ErrorKind::PeerUnavailable);
            pair.decode.wait_idle();
            pair.sink.write_canaries(&received.blocks);

            segments.wipe();
            let late = held.release();
            pair.prefill.thaw();
            offer.revoke();
            pair.wait_idle();
            println!("{late} bytes came late");
            segments.assert_wiped();
            pair.sink.assert_untouched();

            pair.source.wait_registered();
            pair.assert_serves("staged");
            // Far more than the cards' own messages.
            (late >= 64 << 10).then_some(()).ok_or(format!("only {late} bytes were held up"))
        });
    });
}

#[test]
#[ignore = "needs two RDMA nodes: run scripts/test-rdma"]
fn a_killed_sender_fails_the_pull_and_serves_again_once_restarted() {
    Pair::run("auto", &Geometry::default(), |pair| {
        let (offer, pull, _) = pair.start_streaming();
        pair.prefill.kill();
        let error = pull.wait().unwrap_err();
        assert_eq!(error.remedy(), Remedy::Retry, "{error}");
        assert_eq!(offer.wait(), "agent_lost");
        pair.decode.wait_idle();

        pair.prefill.restart();
        pair.source.wait_registered();
        pair.assert_serves("staged");
    });
}

#[test]
#[ignore = "needs two RDMA nodes: run scripts/test-rdma"]
fn a_sender_outlives_a_killed_receiver_and_serves_it_again_once_restarted() {
    Pair::run("auto", &Geometry::default(), |pair| {
        let (offer, pull, received) = pair.start_streaming();
        pair.decode.kill();
        offer.advance(None, None);
        assert_eq!(pull.wait().unwrap_err().kind(), ErrorKind::AgentUnavailable);
        pair.prefill
            .wait_status("giving up", |status| (status.legs, status.slots_in_use) == (0, 0));

        pair.decode.restart();
        pair.sink.wait_registered();
        pair.sink.pull([&offer.ticket], &received).wait().unwrap();
        pair.sink.assert_holds_only(&received);
    });
}
