//! A source that is lent a device segment: reaching it, turning it down, and settling a lost link.

use kvferry::{ErrorKind, Transport};
use kvferry_agent::protocol::DeviceRings::{Always, WherePossible};
use kvferry_agent::protocol::peer::{Lent, ToSink, ToSource};
use kvferry_agent::protocol::{Action, Cause, LinkId, limits};
use kvferry_core::wire::SegmentId;

use crate::gpu::*;
use crate::rig::*;

const SEGMENT: SegmentId = SegmentId(1);

/// A GPU's worker has many bytes ready for a neighbour, which has lent a segment.
fn borrow(transport: Transport, lent: Lent) -> (Rig, Worker, LinkId) {
    let mut rig = Rig::with(transport, WherePossible, Some(HERE));
    let (worker, link) = (rig.worker_on(gpu(0)), rig.sink());
    rig.sink_says(link, loan_as(lent, worker.pool, SEGMENT.0));
    rig.serve(link, worker, SEGMENT.0, 0, 100);
    (rig, worker, link)
}

fn turned_down(rig: &mut Rig) -> Vec<Cause> {
    take!(rig, Action::ToSink(_, ToSink::Unsuitable { why, .. }) => why.cause)
}

fn settled(rig: &mut Rig) -> Vec<(LinkId, LinkId)> {
    take!(rig, Action::ToSink(on, ToSink::Settled { link }) => (*on, *link))
}

#[test]
fn a_segment_that_the_gpu_cannot_reach_is_turned_down_only_if_another_would_be_faster() {
    let insists = Lent::Device { handle: Some([7; 64]), insist: true };
    for (transport, lent, causes) in [
        (Transport::Tcp, NEARBY, vec![Cause::NoPeerAccess]),
        (Transport::Tcp, insists, vec![]),
        (Transport::Rdma, NEARBY, vec![]),
    ] {
        let (mut rig, worker, _) = borrow(transport, lent);
        assert_eq!(rig.fills(worker), []);
        rig.reach(Err(no_memory()));
        assert_eq!(rig.fills(worker).is_empty(), !causes.is_empty());
        assert_eq!(turned_down(&mut rig), causes);
    }
}

#[test]
fn a_host_pool_turns_a_device_segment_down_unless_rdma_writes_to_it() {
    for (transport, causes) in
        [(Transport::Tcp, vec![Cause::PeerOnHost]), (Transport::Rdma, vec![])]
    {
        let mut rig = Rig::with(transport, WherePossible, Some(HERE));
        let (worker, link) = (rig.worker(), rig.sink());
        rig.sink_says(link, loan_as(NEARBY, worker.pool, 1));
        rig.serve(link, worker, 1, 0, 1);
        assert_eq!(rig.fills(worker).is_empty(), !causes.is_empty());
        assert_eq!(turned_down(&mut rig), causes);
    }
}

#[test]
fn host_memory_is_written_from_the_gpu_over_rdma_or_by_an_agent_that_insists() {
    for (transport, choice) in [(Transport::Rdma, WherePossible), (Transport::Tcp, Always)] {
        let mut rig = Rig::with(transport, choice, Some(OTHER_MACHINE));
        let (worker, link) = (rig.worker_on(gpu(0)), rig.sink());
        rig.sink_says(link, loan(worker.pool, 1, 2));
        rig.serve(link, worker, 1, 0, 1);
        assert_eq!(rig.fills(worker).len(), 1);
        assert!(!rig.ordered.iter().any(is_for_host));
    }
}

#[test]
fn a_recalled_segment_that_is_slow_to_reach_is_still_used_and_then_left() {
    let (mut rig, worker, link) = borrow(Transport::Tcp, NEARBY);
    rig.sink_says(link, ToSource::Recall { segment: SEGMENT });
    rig.wait(2 * limits::LOAN_IDLE);
    rig.reach(Ok(()));
    let fills = rig.fills(worker);
    assert_eq!(fills.len(), 2);

    rig.wait(limits::LOAN_TURN);
    fills.into_iter().for_each(|(_, slot)| _ = rig.send(worker, slot));
    let ends = take!(rig, end @ (Action::Leave(..) | Action::ToSink(_, ToSink::Return { .. }))
        => matches!(end, Action::Leave(..)));
    assert_eq!(ends, [true, false], "it is left first, and returned second");
}

#[test]
fn a_recalled_segment_is_returned_although_its_lane_gets_no_send_slot() {
    let (mut rig, worker, link) = borrow(Transport::Tcp, NEARBY);
    // The first lane takes the link's share of the send slots.
    rig.reach(Ok(()));
    let segment = SegmentId(2);
    rig.sink_says(link, loan_as(NEARBY, worker.pool, segment.0));
    rig.serve(link, worker, segment.0, 0, 100);
    rig.reach(Ok(()));
    rig.sink_says(link, ToSource::Recall { segment });
    rig.wait(2 * limits::TICK);
    assert_eq!(take!(rig, Action::ToSink(_, ToSink::Return { segment }) => *segment), [segment]);
}

#[test]
fn a_link_is_closed_and_its_writes_have_ended_before_it_is_called_settled() {
    let (mut rig, _, lost) = borrow(Transport::Tcp, NEARBY);
    let next = rig.sink();
    rig.sink_says(next, ToSource::Settle { link: lost });
    assert_error(&rig.closes(), ErrorKind::Closed, "has lost it");
    assert_eq!(settled(&mut rig), []);
    rig.core.link_quiet(lost);
    rig.settle();
    assert_eq!(settled(&mut rig), [(next, lost)]);

    rig.sink_says(next, ToSource::Settle { link: lost });
    assert_eq!(settled(&mut rig), [(next, lost)], "a second question is answered at once");
}

#[test]
fn a_late_question_on_an_older_link_does_not_take_the_answer_from_the_newest() {
    let (mut rig, _, lost) = borrow(Transport::Tcp, NEARBY);
    let (older, newest) = (rig.sink(), rig.sink());
    rig.sink_says(newest, ToSource::Settle { link: lost });
    rig.sink_says(older, ToSource::Settle { link: lost });
    rig.core.link_quiet(lost);
    rig.settle();
    assert!(settled(&mut rig).contains(&(newest, lost)));
}
