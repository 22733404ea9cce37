//! The staged path: the sender writes to slots that the receiver has lent it.

use std::thread::sleep;
use std::time::Duration;

use kvferry::{ErrorKind, Remedy};
use kvferry_core::limits::{HOST_SLOT_BYTES, SEGMENT_SLOTS};
use kvferry_integration::{Agent, Geometry, Layout, Offer, OfferArgs, Process, Pull, Sequence};

use crate::fixture::{Pair, sequences, until_in_time};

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
        let (offer, pull, received) = start_streaming(pair);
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
        let plug = |verb: &str| pair.at_prefill(&format!("tc qdisc {verb}"));
        // The link's counter, since the device counts nothing after the first packet that it refuses.
        let counter = "cat /sys/class/net/eth0/statistics/rx_bytes";
        let arrived = || pair.decode.node().run(counter).parse::<u64>().unwrap();
        until_in_time(|| {
            let segment = Segment::keep(&pair.decode);
            plug("add dev eth0 root plug limit 100000000");
            plug("change dev eth0 root plug release_indefinite");
            let (offer, pull, received) = start_streaming(pair);
            plug("change dev eth0 root plug block");
            offer.advance(None, None);
            sleep(Duration::from_millis(300));
            pair.signal_prefill("STOP", &pair.prefill);
            assert_eq!(pull.wait().unwrap_err().kind(), ErrorKind::PeerUnavailable);
            pair.decode.wait_idle();
            pair.sink.write_canaries(&received.blocks);

            let (contents, before) = (segment.checksum(), arrived());
            plug("change dev eth0 root plug release_indefinite");
            pair.prefill.thaw();
            offer.wait();
            pair.wait_idle();
            plug("del dev eth0 root");
            let late = arrived() - before;
            println!("{late} bytes came late");
            assert_eq!(segment.checksum(), contents, "a late write landed");
            pair.sink.assert_untouched();

            pair.source.wait_registered();
            pair.assert_serves("staged");
            // Far more than the agents' control messages.
            (late >= 64 << 10).then_some(()).ok_or(format!("only {late} bytes were held up"))
        });
    });
}

#[test]
#[ignore = "needs two RDMA nodes: run scripts/test-rdma"]
fn a_killed_sender_fails_the_pull_and_serves_again_once_restarted() {
    Pair::run("auto", &Geometry::default(), |pair| {
        let (offer, pull, _) = start_streaming(pair);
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
        let (offer, pull, received) = start_streaming(pair);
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

/// Starts a pull that has its first layer, is moving the next two, and cannot have its last yet.
fn start_streaming(pair: &Pair) -> (Offer, Pull, Sequence) {
    let (sent, received) = sequences(&pair.source, &pair.sink);
    pair.source.fill(&sent);
    pair.sink.write_canaries(&received.blocks);
    let lease = Some(Duration::from_secs(600));
    let args = OfferArgs { streamed: true, lease, ..OfferArgs::default() };
    let offer = pair.source.offer_with(&sent, args).unwrap();
    let pull = pair.sink.pull([&offer.ticket], &received);
    offer.advance(None, Some(3));
    pull.wait_layers(1).unwrap();
    (offer, pull, received)
}

/// The memory of an agent's only receive segment, kept after the agent has let go of it.
struct Segment<'a> {
    agent: &'a Agent,
    holder: Process,
}

impl<'a> Segment<'a> {
    fn keep(agent: &'a Agent) -> Self {
        let (pid, len) = (agent.pid(), SEGMENT_SLOTS * HOST_SLOT_BYTES);
        let found = agent.node().run(&format!("find -L /proc/{pid}/fd -maxdepth 1 -size {len}c"));
        assert_eq!(found.lines().count(), 1, "the agent's segments are {found:?}");
        Self { agent, holder: Process::start(agent.node(), "a holder", &format!("cat 3<{found}")) }
    }

    fn checksum(&self) -> String {
        self.agent.node().run(&format!("cksum /proc/{}/fd/3", self.holder.pid()))
    }
}
