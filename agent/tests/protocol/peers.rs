//! Peers that send well-formed nonsense, or go away.

use kvferry::ErrorKind;
use kvferry_agent::protocol::peer::{Lane, Lent, ToSink, ToSource};
use kvferry_agent::protocol::{Action, Cause, LinkId, RingId, limits};
use kvferry_core::limits::PAYLOAD_BYTES;
use kvferry_core::wire::local::{Chunk, Open, Run, Slot, ToAgent, ToWorker};
use kvferry_core::wire::{LegId, PoolId, SegmentId};

use crate::rig::*;

/// A source that the bystander also pulls from says these, given its leg and a slot that it was granted.
#[track_caller]
fn assert_source_is_cut_off(
    words: &str,
    nonsense: impl Fn(LegId, Slot, &Bystander) -> Vec<ToSink>,
) {
    let mut rig = Rig::new();
    let (bystander, worker) = (Bystander::new(&mut rig), rig.worker());
    let pull = rig.pull(worker, 3, open(PoolId(0)));
    for message in nonsense(pull.theirs, rig.lent(pull.link)[0], &bystander) {
        rig.source_says(pull.link, message);
    }
    assert_error(&rig.closes(), ErrorKind::Protocol, words);
    assert_error(&rig.failures(), ErrorKind::Protocol, words);
    bystander.assert_unharmed(&mut rig);
}

/// A sink with leg 1 open to the bystander's pool says these.
#[track_caller]
fn assert_sink_is_cut_off(words: &str, nonsense: impl Fn(PoolId) -> Vec<ToSource>) {
    let mut rig = Rig::new();
    let (bystander, link) = (Bystander::new(&mut rig), rig.sink());
    let pool = bystander.worker.pool;
    rig.sink_says(link, ToSource::Open { leg: LegId(1), ring: RingId(9), open: open(pool) });
    nonsense(pool).into_iter().for_each(|message| rig.sink_says(link, message));
    assert_error(&rig.closes(), ErrorKind::Protocol, words);
    assert_eq!(rig.core.status().legs, 2, "only the bystander's are left");
    bystander.assert_unharmed(&mut rig);
}

fn filled(leg: LegId, slot: Slot) -> ToSink {
    ToSink::Filled { leg, slot, chunk: chunk(1) }
}

#[test]
fn a_source_that_fills_a_slot_it_was_not_granted_is_cut_off() {
    let words = "a slot was not granted";
    assert_source_is_cut_off(words, |leg, _, other| vec![filled(leg, other.granted)]);
    assert_source_is_cut_off(words, |leg, _, other| vec![filled(leg, other.filling)]);
    assert_source_is_cut_off(words, |leg, slot, _| vec![filled(leg, Slot { index: 4, ..slot })]);
    assert_source_is_cut_off(words, |leg, slot, _| vec![filled(leg, slot), filled(leg, slot)]);
    assert_source_is_cut_off(words, |leg, slot, _| {
        vec![ToSink::Return { segment: slot.segment }, filled(leg, slot)]
    });
}

#[test]
fn a_source_that_carries_bytes_to_a_slot_it_was_not_granted_is_cut_off() {
    let (words, carry) = ("not granted", |slot, len| ToSink::Carry { slot, bytes: vec![7; len] });
    assert_source_is_cut_off(words, |_, _, other| vec![carry(other.granted, 1)]);
    assert_source_is_cut_off(words, |_, slot, _| vec![carry(slot, SLOT + 1)]);
    assert_source_is_cut_off(words, |leg, slot, _| vec![filled(leg, slot), carry(slot, 1)]);
}

#[test]
fn a_source_that_overfills_a_slot_is_cut_off() {
    assert_source_is_cut_off("not granted", |leg, slot, _| {
        vec![ToSink::Filled { leg, slot, chunk: chunk(SLOT + 1) }]
    });
    assert_source_is_cut_off("overflows", |leg, slot, _| {
        vec![ToSink::Filled { leg, slot, chunk: Chunk { payload: usize::MAX, ..chunk(1) } }]
    });
}

#[test]
fn a_source_that_returns_the_segment_of_another_is_cut_off() {
    assert_source_is_cut_off("was not lent", |_, _, other| {
        vec![ToSink::Return { segment: other.granted.segment }]
    });
}

#[test]
fn a_source_that_floods_a_worker_is_cut_off() {
    assert_source_is_cut_off("not asked for", |leg, _, _| {
        vec![ToSink::Reply { leg, reply: payload(0) }; 2]
    });
    assert_source_is_cut_off("too large", |leg, _, _| {
        vec![ToSink::Reply { leg, reply: payload(PAYLOAD_BYTES + 1) }]
    });
    assert_source_is_cut_off("too many regions", |leg, _, _| {
        vec![ToSink::Regions { leg, regions: vec![remote(1, 1); limits::DIRECT_REGIONS + 1] }]
    });
}

#[test]
fn a_source_cannot_touch_the_legs_of_another() {
    let mut rig = Rig::new();
    let bystander = Bystander::new(&mut rig);
    let (link, leg) = (rig.pull(bystander.worker, 3, open(PoolId(0))).link, bystander.pull.theirs);
    let slot = rig.lent(link)[0];
    rig.source_says(link, ToSink::Refuse { leg, error: ErrorKind::Revoked.because("no") });
    rig.source_says(link, ToSink::Reply { leg, reply: payload(0) });
    rig.source_says(link, filled(leg, slot));
    assert!(rig.core.check_write(link, bystander.granted, 1).is_err());
    bystander.assert_unharmed(&mut rig);
}

#[test]
fn a_sink_that_lends_impossible_slots_is_cut_off() {
    let big = SLOT as u64 * 64;
    for (len, slots, slot_len, free) in [
        (big, 0, SLOT, 0),
        (big, 32, SLOT, 1),
        (big, 4, SLOT, 16),
        (big, 4, 1, 1),
        (big, 4, usize::MAX, 1),
        (SLOT as u64, 2, SLOT, 1),
    ] {
        let (lane, segment) = (Lane::default(), remote(1, len));
        let lend = ToSource::Lend { lane, segment, slots, slot_len, free };
        assert_sink_is_cut_off("impossible slots", |_| vec![lend.clone()]);
    }
}

#[test]
fn a_sink_that_grants_a_slot_twice_is_cut_off() {
    assert_sink_is_cut_off("lent twice", |pool| vec![loan(pool, 1, 4); 2]);
    for index in [0, 4, u32::MAX] {
        let slot = Slot { segment: SegmentId(1), index };
        assert_sink_is_cut_off("granted twice", |pool| {
            vec![loan(pool, 1, 4), ToSource::Credit { slot }]
        });
    }
}

#[test]
fn a_sink_that_floods_a_worker_is_cut_off() {
    let (leg, ring) = (LegId(1), RingId(1));
    assert_sink_is_cut_off("opened twice", |pool| {
        vec![ToSource::Open { leg, ring, open: open(pool) }]
    });
    assert_sink_is_cut_off("asked twice", |_| vec![ToSource::Ask { leg, question: payload(0) }; 2]);
    assert_sink_is_cut_off("too large", |pool| {
        let open = Open { request: payload(PAYLOAD_BYTES + 1), ..open(pool) };
        vec![ToSource::Open { leg: LegId(2), ring, open }]
    });
    assert_sink_is_cut_off("too large", |pool| {
        vec![ToSource::Notify { id: 0, pool, notice: payload(limits::NOTICE_BYTES + 1) }]
    });
}

#[test]
fn a_source_that_turns_down_a_segment_it_cannot_is_cut_off() {
    let unsuitable = |slot: Slot| {
        vec![ToSink::Unsuitable { segment: slot.segment, why: Cause::NoIpc.because("") }]
    };
    assert_source_is_cut_off("was not lent", |_, _, other| unsuitable(other.granted));
    assert_source_is_cut_off("in host memory was turned down", |_, slot, _| unsuitable(slot));
}

#[test]
fn a_sink_that_asks_to_settle_a_link_it_cannot_have_lost_is_cut_off() {
    // The agent's link to itself, the one that it has dialled, and the asker's own.
    for link in [LinkId::LOCAL, LinkId(2), LinkId(3)] {
        assert_sink_is_cut_off("cannot have lost", |_| vec![ToSource::Settle { link }]);
    }
}

#[test]
fn a_sink_cannot_close_the_link_of_another_by_settling_it() {
    let mut rig = Rig::new();
    let bystander = Bystander::new(&mut rig);
    let stranger = rig.accept(7).unwrap();
    rig.core.introduce(stranger, SECRET);
    rig.sink_says(stranger, ToSource::Settle { link: bystander.sink });
    assert_error(&rig.closes(), ErrorKind::Protocol, "cannot have lost");
    bystander.assert_unharmed(&mut rig);
}

#[test]
fn a_peer_of_the_first_release_that_speaks_version_2_is_cut_off() {
    let mut rig = Rig::new();
    rig.peers = None;
    let (worker, link) = (rig.worker(), LinkId(99));
    let lend = crate::gpu::loan_as(Lent::Device { handle: None, insist: false }, worker.pool, 1);
    for message in [lend, ToSource::Settle { link }] {
        let sink = rig.sink();
        rig.sink_says(sink, message);
        assert_error(&rig.closes(), ErrorKind::Protocol, "version 2");
    }
    let unsuitable = ToSink::Unsuitable { segment: SegmentId(2), why: Cause::NoIpc.because("") };
    for message in [unsuitable, ToSink::Settled { link }] {
        let source = rig.pull(worker, 3, open(PoolId(0))).link;
        rig.source_says(source, message);
        assert_error(&rig.closes(), ErrorKind::Protocol, "version 2");
    }
}

#[test]
fn a_sink_that_lends_without_end_is_cut_off() {
    let loans =
        |pool| (100..).take(limits::LOANS_PER_LINK + 1).map(|id| loan(pool, id, 4)).collect();
    assert_sink_is_cut_off("too many segments", loans);
}

#[test]
fn a_sink_cannot_touch_the_legs_or_loans_of_another() {
    let mut rig = Rig::new();
    let (bystander, link) = (Bystander::new(&mut rig), rig.sink());
    (0..=rig.fresh()).for_each(|leg| rig.sink_says(link, ToSource::Close { leg: LegId(leg) }));
    rig.sink_says(link, ToSource::Credit { slot: Slot { segment: SegmentId(1), index: 0 } });
    rig.sink_says(link, ToSource::Recall { segment: SegmentId(1) });
    bystander.assert_unharmed(&mut rig);
}

#[test]
fn a_ticket_of_an_earlier_incarnation_is_refused() {
    let mut rig = Rig::new();
    let (old, link) = (rig.worker(), rig.sink());
    rig.core.worker_gone(rig.now, old.id);
    rig.worker();
    rig.sink_says(link, ToSource::Open { leg: LegId(1), ring: RingId(1), open: open(old.pool) });
    assert_error(&rig.refusals(), ErrorKind::SourceLost, "restarted");
}

#[test]
fn a_lost_source_leaves_its_segment_in_quarantine() {
    let mut rig = Rig::new();
    let worker = rig.worker();
    let lost = rig.pull(worker, 3, open(PoolId(0))).link;
    let old = rig.lent(lost)[0].segment;
    rig.lose(lost);
    assert_eq!(
        take!(rig, Action::Free { segment, quarantined } => (*segment, *quarantined)),
        [(old, true)]
    );
    let next = rig.pull(worker, 3, open(PoolId(0))).link;
    assert_ne!(rig.lent(next)[0].segment, old);
}

#[test]
fn a_pool_is_asked_for_a_direct_leg_only_if_it_has_regions() {
    let mut rig = Rig::new();
    let (worker, link, without) = (rig.worker(), rig.sink(), PoolId(99));
    rig.register(worker, without, None).unwrap();
    for pool in [worker.pool, without] {
        let (leg, open) = (LegId(pool.0), Open { direct: true, ..open(pool) });
        rig.sink_says(link, ToSource::Open { leg, ring: RingId(1), open });
    }
    let asked = take!(rig, Action::ToWorker(_, ToWorker::Open { open, .. }) => open.direct);
    assert_eq!(asked, [true, false]);
}

#[test]
fn nothing_is_lent_to_a_lost_source_whose_read_still_runs() {
    let mut rig = Rig::new();
    let worker = rig.worker_on(gpu(0));
    // Two lanes take the peer's share of the ring, so the third waits.
    (0..3).for_each(|pool| _ = rig.pull(worker, 3, open(PoolId(pool))));
    let pull = rig.direct_pull(worker, 3, PoolId(2));
    rig.says(
        worker,
        ToAgent::Read { leg: pull.ours, runs: vec![Run { from: (0, 0), to: (0, 0), len: 1 }] },
    );
    // Another peer leaves a segment free.
    let other = rig.pull(worker, 4, open(PoolId(0))).link;
    let segment = rig.lent(other)[0].segment;
    rig.source_says(other, ToSink::Return { segment });

    rig.lose(pull.link);
    assert_eq!(rig.core.status().lent_segments, 0);
}

#[test]
fn a_source_that_keeps_a_recalled_segment_is_cut_off_in_time() {
    let mut rig = Rig::new();
    let worker = rig.worker();
    rig.pull(worker, 3, open(PoolId(0)));
    rig.core.worker_gone(rig.now, worker.id);
    rig.wait(limits::RECALL_STALL - limits::TICK);
    assert_eq!(rig.closes(), []);
    rig.wait(limits::TICK);
    assert_error(&rig.closes(), ErrorKind::PeerUnavailable, "not returned");
    assert_eq!(rig.core.status().lent_segments, 0);
}

#[test]
fn a_write_that_never_ends_costs_only_its_link() {
    let mut rig = Rig::new();
    let Bystander { worker, filling, served, .. } = Bystander::new(&mut rig);
    rig.says(worker, ToAgent::Filled { slot: filling, chunk: Some(chunk(SLOT)) });
    rig.wait(limits::WRITE_STALL);
    assert_error(&rig.closes(), ErrorKind::Transport, "did not finish");
    assert_eq!(take!(rig, Action::ToWorker(_, ToWorker::Close { leg }) => *leg), [served]);
    let status = rig.core.status();
    assert_eq!((status.slots_in_use, status.workers, status.legs), (0, 1, 1));
}
