//! Peers that have stopped, however many, keep neither send slots nor receive segments from the others.

use kvferry_agent::protocol::peer::{ToSink, ToSource};
use kvferry_agent::protocol::{Action, LinkId, limits};
use kvferry_core::limits::{HOST_SEGMENTS, HOST_SEND_SLOTS};
use kvferry_core::wire::local::{Slot, ToAgent, ToWorker};
use kvferry_core::wire::{LegId, PoolId};

use crate::rig::*;

/// A new peer with a long leg and four granted slots.
fn peer(rig: &mut Rig, worker: Worker) -> (LinkId, LegId) {
    let link = rig.sink();
    rig.sink_says(link, loan(worker.pool, 1, 4));
    (link, rig.serve(link, worker, 1, 0, 100))
}

/// The worker fills all that it is asked to. Returns the writes that begin, none of which ends.
fn fill_all(rig: &mut Rig, worker: Worker) -> Vec<(LinkId, Slot)> {
    for (_, slot) in rig.fills(worker) {
        rig.says(worker, ToAgent::Filled { slot, chunk: Some(chunk(SLOT)) });
    }
    take!(rig, Action::Write(write) => (write.link, write.from))
}

fn unsent(rig: &mut Rig) -> usize {
    take!(rig, Action::ToWorker(_, ToWorker::Unsent { .. }) => ()).len()
}

/// Ends a write, and returns the payload that its sink is told of, which grants the slot again.
fn finish(rig: &mut Rig, (link, slot): (LinkId, Slot)) -> usize {
    rig.core.written(rig.now, link, slot, Ok(()));
    rig.settle();
    let (slot, payload) = take!(rig, Action::ToSink(_, ToSink::Filled { slot, chunk, .. }) => (*slot, chunk.payload))
        [0];
    rig.sink_says(link, ToSource::Credit { slot });
    payload
}

#[test]
fn a_healthy_sink_gets_its_slots_at_once_beside_forty_frozen_ones() {
    let mut rig = Rig::new();
    let worker = rig.worker();
    (0..40).for_each(|_| _ = peer(&mut rig, worker));
    for _ in 0..4 {
        fill_all(&mut rig, worker);
        rig.wait(limits::TICK);
    }
    fill_all(&mut rig, worker);
    let (healthy, _) = peer(&mut rig, worker);
    let first = fill_all(&mut rig, worker);
    assert_eq!(first.iter().map(|write| write.0).collect::<Vec<_>>(), [healthy]);
    assert_eq!(finish(&mut rig, first[0]), SLOT);
    let next = fill_all(&mut rig, worker);
    assert_eq!(next.iter().map(|write| write.0).collect::<Vec<_>>(), [healthy; 4]);
}

#[test]
fn a_write_that_lost_its_slot_counts_for_nothing_and_its_slow_rail_then_keeps_what_it_gets() {
    let mut rig = Rig::new();
    let worker = rig.worker();
    (0..4).for_each(|_| _ = peer(&mut rig, worker));
    let stalled = fill_all(&mut rig, worker);
    assert_eq!(stalled.len(), HOST_SEND_SLOTS);
    rig.wait(limits::TICK);
    peer(&mut rig, worker);
    let taken = fill_all(&mut rig, worker)[0].1;
    let empty: Vec<_> = stalled.into_iter().filter(|write| finish(&mut rig, *write) == 0).collect();
    assert!(empty.iter().any(|write| write.1 == taken));
    assert_eq!(empty.len(), unsent(&mut rig));

    // All four are slow now, and together get half.
    let (prompt, slow): (Vec<_>, Vec<_>) =
        fill_all(&mut rig, worker).into_iter().partition(|write| write.0 == LinkId(5));
    assert_eq!((slow.len(), prompt.len()), (HOST_SEND_SLOTS / 2, 3));
    (0..20).for_each(|_| _ = peer(&mut rig, worker));
    for _ in 0..4 {
        fill_all(&mut rig, worker);
        rig.wait(limits::TICK);
    }
    slow.into_iter().for_each(|write| assert_eq!(finish(&mut rig, write), SLOT));
}

#[test]
fn a_worker_of_the_first_release_is_never_asked_to_gather_again() {
    let mut rig = Rig::new();
    rig.worker_version = 1;
    let worker = rig.worker();
    (0..5).for_each(|_| _ = peer(&mut rig, worker));
    fill_all(&mut rig, worker);
    rig.wait(4 * limits::TICK);
    assert_eq!((unsent(&mut rig), rig.fills(worker)), (0, vec![]));
}

#[test]
fn a_ring_makes_up_for_segments_that_frozen_sources_keep_and_shrinks_when_they_thaw() {
    let mut rig = Rig::new();
    let worker = rig.worker();
    let mut loans = Vec::new();
    for port in 3..7 {
        for pool in 0..HOST_SEGMENTS as u64 / 4 {
            let pull = rig.pull(worker, port, open(PoolId(pool)));
            loans.push((pull.link, rig.lent(pull.link)[0].segment));
        }
    }
    let full = rig.core.status().ring_bytes;
    let healthy = rig.pull(worker, 9, open(PoolId(0))).link;
    rig.wait(limits::TICK);
    assert_eq!(rig.lent(healthy).len(), 1);
    assert!(rig.core.status().ring_bytes > full);

    for (link, segment) in loans {
        rig.source_says(link, ToSink::Return { segment });
    }
    rig.wait(limits::TICK);
    assert_eq!((rig.core.status().ring_bytes, rig.closes()), (full, vec![]));
}
