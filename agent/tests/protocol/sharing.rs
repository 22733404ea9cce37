//! Which leg gets the next slot, and which lane the next segment.

use kvferry_agent::protocol::peer::{ToSink, ToSource};
use kvferry_agent::protocol::{Action, limits};
use kvferry_core::limits::{DEVICE_SEGMENTS, HOST_SEND_SLOTS};
use kvferry_core::wire::local::ToAgent;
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
fn equal_priorities_take_turns_so_a_small_pull_passes_a_large_one() {
    assert_eq!(order(&[(0, 5), (0, 1), (0, 2)]), [0, 1, 2, 0, 2, 0, 0, 0]);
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
