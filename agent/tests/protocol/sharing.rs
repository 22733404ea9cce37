//! Which leg gets the next slot, and which lane the next segment.

use std::time::Duration;

use kvferry_agent::protocol::peer::{ToSink, ToSource};
use kvferry_agent::protocol::{Action, LinkId, limits};
use kvferry_core::limits::{DEVICE_SEGMENTS, HOST_SEND_SLOTS};
use kvferry_core::wire::local::{Backlog, ToAgent};
use kvferry_core::wire::{LegId, PoolId, SegmentId};

use crate::rig::*;

/// The order in which legs, each a priority and a number of slots, pass through one granted slot.
fn order(legs: &[(i8, usize)]) -> Vec<usize> {
    let mut rig = Rig::new();
    let (worker, link) = (rig.worker(), rig.sink());
    let serve = |&(priority, slots): &(i8, usize)| rig.serve(link, worker, 1, priority, slots);
    let legs: Vec<LegId> = legs.iter().map(serve).collect();
    rig.sink_says(link, loan(worker.pool, 1, 1));
    let mut order = Vec::new();
    while let [(leg, slot)] = rig.fills(worker)[..] {
        order.extend(legs.iter().position(|known| *known == leg));
        let slot = rig.send(worker, slot);
        rig.sink_says(link, ToSource::Credit { slot });
    }
    order
}

#[test]
fn a_higher_priority_is_sent_first() {
    assert_eq!(order(&[(-1, 2), (0, 2), (5, 2)]), [2, 2, 1, 1, 0, 0]);
}

#[test]
fn equal_priorities_go_in_order_of_arrival_but_a_small_pull_passes_a_large_one() {
    assert_eq!(order(&[(0, 3), (0, 2), (0, 3)]), [0, 0, 0, 1, 1, 2, 2, 2]);
    assert_eq!(order(&[(0, 6), (0, 1), (0, 1)]), [1, 0, 2, 0, 0, 0, 0, 0]);
}

/// Two workers that each have a long leg for one peer, whose rail writes a slot in 100 ms.
fn slow_rail() -> (Rig, LinkId, [Worker; 2]) {
    let mut rig = Rig::new();
    let (workers, link) = ([rig.worker(), rig.worker()], rig.sink());
    rig.sink_says(link, loan(workers[0].pool, 9, 1));
    rig.serve(link, workers[0], 9, 0, 1);
    let slot = rig.fills(workers[0])[0].1;
    rig.says(workers[0], ToAgent::Filled { slot, chunk: Some(chunk(SLOT)) });
    rig.wait(Duration::from_millis(100));
    rig.core.written(rig.now, link, slot, Ok(()));
    rig.settle();
    rig.actions.clear();
    (1..).zip(workers).for_each(|(ring, worker)| _ = rig.serve(link, worker, ring, 0, 6));
    (1..).zip(workers).for_each(|(ring, it)| rig.sink_says(link, loan(it.pool, ring, 4)));
    (rig, link, workers)
}

#[test]
fn the_order_holds_across_workers_that_share_a_slow_rail() {
    let (mut rig, link, [first, second]) = slow_rail();
    let mut filling = rig.fills(first);
    for _ in 2..6 {
        assert_eq!((filling.len(), rig.fills(second)), (2, vec![]));
        let slot = rig.send(first, filling.remove(0).1);
        rig.sink_says(link, ToSource::Credit { slot });
        filling.extend(rig.fills(first));
    }
    rig.send(first, filling[0].1);
    assert!(!rig.fills(second).is_empty());
}

#[test]
fn a_worker_that_fills_no_slot_does_not_keep_the_rail_from_the_next() {
    let (mut rig, _, [_, second]) = slow_rail();
    rig.wait(3 * limits::TICK);
    assert!(!rig.fills(second).is_empty());
}

#[test]
fn status_has_the_queue_of_rings_and_channels_together() {
    let mut rig = Rig::new();
    let (worker, link, second) = (rig.worker(), rig.sink(), Duration::from_secs(1));
    let queue = |rig: &Rig| {
        let status = rig.core.status();
        (status.queued_legs, status.longest_wait_seconds, status.waited_seconds)
    };
    (0..3).for_each(|_| _ = rig.serve(link, worker, 1, 0, 2));
    rig.wait(second);
    assert_eq!(queue(&rig), (3, 1.0, 0.0));
    rig.sink_says(link, loan(worker.pool, 1, 1));
    rig.says(worker, ToAgent::Backlog(Backlog { legs: 5, longest: 2 * second, waited: second }));
    assert_eq!(queue(&rig), (7, 2.0, 2.0));
    rig.core.worker_gone(rig.now, worker.id);
    rig.settle();
    assert_eq!(queue(&rig), (0, 0.0, 4.0));
}

#[test]
fn a_priority_holds_across_peers() {
    let mut rig = Rig::new();
    let worker = rig.worker();
    let mut peer = |priority| {
        let link = rig.sink();
        let leg = rig.serve(link, worker, 1, priority, 100);
        rig.sink_says(link, loan(worker.pool, 1, 31));
        leg
    };
    let [_, _, _, urgent] = [0, 0, 0, 1].map(&mut peer);
    let fills = rig.fills(worker);
    assert_eq!(fills.len(), HOST_SEND_SLOTS);
    rig.send(worker, fills[0].1);
    assert_eq!(rig.fills(worker)[0].0, urgent);
}

#[test]
fn a_frozen_sink_holds_half_of_the_send_slots_at_most() {
    let mut rig = Rig::new();
    let (worker, frozen, other) = (rig.worker(), rig.sink(), rig.sink());
    for ring in 1..=HOST_SEND_SLOTS as u64 {
        rig.sink_says(frozen, loan(worker.pool, ring, 4));
        rig.serve(frozen, worker, ring, i8::MAX, 100);
    }
    assert_eq!(rig.fills(worker).len(), HOST_SEND_SLOTS / 2);
    rig.sink_says(other, loan(worker.pool, 1, 4));
    rig.serve(other, worker, 1, i8::MIN, 100);
    assert_eq!(rig.fills(worker).len(), 4);
}

#[test]
fn no_slot_is_held_for_bytes_that_are_not_ready() {
    let mut rig = Rig::new();
    let (worker, link) = (rig.worker(), rig.sink());
    let leg = rig.serve(link, worker, 1, 0, 0);
    rig.sink_says(link, loan(worker.pool, 1, 4));
    assert_eq!(rig.fills(worker), []);
    rig.says(worker, ToAgent::Ready { leg, bytes: SLOT as u64 + 1 });
    assert_eq!(rig.fills(worker).len(), 2);
}

#[test]
fn a_frozen_source_holds_half_of_the_receive_segments_at_most() {
    let mut rig = Rig::new();
    let worker = rig.worker_on(gpu(0));
    let frozen = (0..10).map(|pool| rig.pull(worker, 3, open(PoolId(pool))).link).last().unwrap();
    rig.wait(limits::LOAN_IDLE);
    assert_eq!(rig.lent(frozen).len(), DEVICE_SEGMENTS / 2);
    let other = rig.pull(worker, 4, open(PoolId(0))).link;
    assert_eq!(rig.lent(other).len(), 1);
}

#[test]
fn a_full_ring_recalls_its_oldest_loan_and_then_the_next_if_that_is_not_answered() {
    let mut rig = Rig::new();
    let worker = rig.worker_on(gpu(0));
    let links = [3, 4, 5, 6, 7].map(|port| rig.pull(worker, port, open(PoolId(0))).link);
    let recalls = |rig: &mut Rig| take!(rig, Action::ToSource(link, ToSource::Recall { segment }) => (*link, *segment));
    let [first, second] = [0, 1].map(|index| (links[index], rig.lent(links[index])[0].segment));
    assert_eq!(recalls(&mut rig), [first]);
    rig.wait(limits::TICK);
    assert_eq!(recalls(&mut rig), [second]);
    rig.source_says(second.0, ToSink::Return { segment: second.1 });
    assert_eq!(rig.lent(links[4])[0].segment, second.1);
}

#[test]
fn a_busy_lane_returns_a_recalled_segment_after_its_turn_and_asks_again() {
    let mut rig = Rig::new();
    let (worker, link) = (rig.worker(), rig.sink());
    rig.sink_says(link, loan(worker.pool, 1, 1));
    rig.serve(link, worker, 1, 0, 100);
    rig.sink_says(link, ToSource::Recall { segment: SegmentId(1) });
    let mut step = |time| {
        rig.wait(time);
        let slot = rig.fills(worker)[0].1;
        let slot = rig.send(worker, slot);
        rig.sink_says(link, ToSource::Credit { slot });
        take!(rig, Action::ToSink(_, message) => message.clone())
    };
    assert_eq!(step(limits::LOAN_TURN / 2), []);
    assert!(matches!(step(limits::LOAN_TURN)[..], [ToSink::Return { .. }, ToSink::Need { .. }]));
}
