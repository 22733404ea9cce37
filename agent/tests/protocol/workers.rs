//! Workers that send well-formed nonsense, or get stuck.

use kvferry::ErrorKind;
use kvferry_agent::protocol::peer::{ToSink, ToSource};
use kvferry_agent::protocol::{Action, limits};
use kvferry_core::limits::PAYLOAD_BYTES;
use kvferry_core::wire::local::{Chunk, Open, Run, Slot, ToAgent, ToWorker};
use kvferry_core::wire::{LegId, PoolId};

use crate::rig::*;

/// A worker that shares both its peers with the bystander says this, given the slot that it is to fill.
#[track_caller]
fn assert_is_cut_off(words: &str, nonsense: impl Fn(Worker, Pull, Slot, &Bystander) -> ToAgent) {
    let mut rig = Rig::new();
    let (bystander, worker) = (Bystander::new(&mut rig), rig.worker());
    let pull = rig.pull(worker, 9, open(PoolId(0)));
    rig.sink_says(bystander.sink, loan(worker.pool, 2, 4));
    rig.serve(bystander.sink, worker, 2, 0, 1);
    let slot = rig.fills(worker)[0].1;

    rig.says(worker, nonsense(worker, pull, slot, &bystander));
    assert_error(&rig.goodbyes(), ErrorKind::Protocol, words);
    assert_eq!(take!(rig, Action::HangUp(id) => *id), [worker.id]);
    assert_eq!(rig.refusals().len(), 1, "its own peer is told");
    bystander.assert_unharmed(&mut rig);
}

#[test]
fn a_worker_that_names_a_slot_it_was_not_given_is_cut_off() {
    let filled = |slot| ToAgent::Filled { slot, chunk: Some(chunk(1)) };
    assert_is_cut_off("not handed out", |_, _, _, other| filled(other.filling));
    assert_is_cut_off("not handed out", |_, _, slot, _| filled(Slot { index: 7, ..slot }));
    assert_is_cut_off("not handed out", |_, _, slot, _| ToAgent::Emptied { slot });
    assert_is_cut_off("not handed out", |_, _, _, other| ToAgent::Emptied { slot: other.granted });
}

#[test]
fn a_worker_that_overfills_a_slot_is_cut_off() {
    for chunk in [chunk(SLOT + 1), chunk(0), Chunk { payload: 2, ..chunk(1) }] {
        assert_is_cut_off("overflows", |_, _, slot, _| ToAgent::Filled {
            slot,
            chunk: Some(chunk.clone()),
        });
    }
}

#[test]
fn a_worker_that_pulls_into_the_pool_of_another_is_cut_off() {
    assert_is_cut_off("a pool of another", |_, _, _, other| ToAgent::Open {
        leg: LegId(0),
        pool: other.worker.pool,
        agent: address(9),
        open: open(PoolId(0)),
    });
}

#[test]
fn a_worker_is_cut_off_for_what_its_peer_would_blame_on_the_agent() {
    let (agent, large) = (address(9), || payload(PAYLOAD_BYTES + 1));
    assert_is_cut_off("opened twice", |Worker { pool, .. }, pull, _, _| ToAgent::Open {
        leg: pull.ours,
        pool,
        agent,
        open: open(pool),
    });
    assert_is_cut_off("out of turn", |_, pull, _, _| ToAgent::Ask {
        leg: pull.ours,
        question: payload(0),
    });
    assert_is_cut_off("too large", |Worker { pool, .. }, _, _, _| ToAgent::Open {
        leg: LegId(0),
        pool,
        agent,
        open: Open { request: large(), ..open(pool) },
    });
    assert_is_cut_off("too large", |_, _, slot, _| ToAgent::Filled {
        slot,
        chunk: Some(Chunk { contents: large(), ..chunk(1) }),
    });
    assert_is_cut_off("too large", |Worker { pool, .. }, _, _, _| ToAgent::Notify {
        agent,
        pool,
        notice: payload(limits::NOTICE_BYTES + 1),
    });
}

#[test]
fn only_the_replies_that_a_sink_expects_are_passed_on() {
    let mut rig = Rig::new();
    let Bystander { worker, served, .. } = Bystander::new(&mut rig);
    (0..3).for_each(|_| rig.says(worker, ToAgent::Reply { leg: served, reply: payload(0) }));
    assert_eq!(take!(rig, Action::ToSink(_, ToSink::Reply { .. }) => ()).len(), 1);
}

#[test]
fn the_handles_of_another_worker_do_nothing() {
    let mut rig = Rig::new();
    let (bystander, worker) = (Bystander::new(&mut rig), rig.worker());
    let (served, pool) = (bystander.served, bystander.worker.pool);
    assert_error(
        &[rig.register(worker, pool, None).unwrap_err()],
        ErrorKind::AgentUnavailable,
        "this id",
    );
    rig.actions.clear();
    for message in [
        ToAgent::Unregister { pool },
        ToAgent::Close { leg: bystander.pull.ours },
        ToAgent::Ask { leg: bystander.pull.ours, question: payload(0) },
        ToAgent::Reply { leg: served, reply: payload(0) },
        ToAgent::Ready { leg: served, bytes: u64::MAX },
        ToAgent::Refuse { leg: served, error: ErrorKind::Revoked.because("no") },
    ] {
        rig.says(worker, message);
    }
    assert!(rig.actions.is_empty(), "{:?}", rig.actions);
    bystander.assert_unharmed(&mut rig);
}

#[test]
fn a_read_outside_either_pool_is_refused() {
    let mut rig = Rig::new();
    let worker = rig.worker();
    let leg = rig.direct_pull(worker, 3, PoolId(0)).ours;
    let whole = Run { from: (0, 0), to: (0, 0), len: REGION };
    for run in [
        Run { from: (0, 1), ..whole },
        Run { to: (0, 1), ..whole },
        Run { from: (1, 0), ..whole },
        Run { to: (1, 0), ..whole },
        Run { to: (0, u64::MAX), ..whole },
        Run { len: 0, ..whole },
    ] {
        rig.says(worker, ToAgent::Read { leg, runs: vec![whole, run] });
        let refused =
            take!(rig, Action::ToWorker(_, ToWorker::Drained { outcome: Err(e), .. }) => e.clone());
        assert_error(&refused, ErrorKind::Protocol, "outside");
    }
    rig.says(worker, ToAgent::Read { leg, runs: vec![whole] });
    assert_eq!(take!(rig, Action::Read(read) => read.runs.clone()), [[whole]]);
}

#[test]
fn a_worker_is_not_hung_up_on_while_a_read_may_land_in_its_pool() {
    let mut rig = Rig::new();
    let worker = rig.worker();
    let leg = rig.direct_pull(worker, 3, PoolId(0)).ours;
    rig.says(worker, ToAgent::Read { leg, runs: vec![Run { from: (0, 0), to: (0, 0), len: 1 }] });
    let (read, region) = take!(rig, Action::Read(read) => (read.id, read.to[0]))[0];
    let releases = |rig: &mut Rig| {
        rig.settle();
        let released = rig.actions.iter().filter(|action| match action {
            Action::Free { segment, .. } => *segment == region,
            other => {
                matches!(other, Action::HangUp(_) | Action::ToSource(_, ToSource::Close { .. }))
            }
        });
        released.count()
    };
    rig.core.dismiss(rig.now, worker.id, ErrorKind::Limit.because("enough"));
    assert_eq!(releases(&mut rig), 0);
    rig.core.drained(rig.now, read, Ok(1));
    assert_eq!(releases(&mut rig), 3);
}

#[test]
fn a_worker_that_sits_on_a_slot_is_cut_off_before_its_sink_closes_the_link() {
    let mut rig = Rig::new();
    let Bystander { sink, .. } = Bystander::new(&mut rig);
    rig.sink_says(sink, ToSource::Recall { segment: kvferry_core::wire::SegmentId(1) });
    rig.wait(limits::RECALL_STALL - limits::TICK);
    assert_error(&rig.goodbyes(), ErrorKind::AgentUnavailable, "did not fill a slot");
    assert_eq!(take!(rig, Action::ToSink(link, ToSink::Return { .. }) => *link), [sink]);
}
