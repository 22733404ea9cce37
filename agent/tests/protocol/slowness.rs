//! No limit ends a transfer that makes progress, and each still ends one that makes none.

use kvferry::{ErrorKind, Transport};
use kvferry_agent::protocol::peer::{ToSink, ToSource};
use kvferry_agent::protocol::{Action, DeviceRings, LinkId, limits};
use kvferry_core::wire::PoolId;
use kvferry_core::wire::local::ToAgent;

use crate::rig::*;

/// An agent with one write running.
fn writing(transport: Transport, peers_are_new: bool) -> (Rig, LinkId) {
    let peers = peers_are_new.then_some(OTHER_MACHINE);
    let mut rig = Rig::with(transport, DeviceRings::WherePossible, peers);
    let Bystander { worker, filling, sink, .. } = Bystander::new(&mut rig);
    rig.says(worker, ToAgent::Filled { slot: filling, chunk: Some(chunk(SLOT)) });
    (rig, sink)
}

#[test]
fn a_write_over_tcp_may_take_any_time_while_its_bytes_move() {
    let (mut rig, sink) = writing(Transport::Tcp, true);
    for _ in 0..20 {
        rig.wait(limits::OVERDUE_WRITE);
        assert_eq!(take!(rig, Action::Inspect(link, _) => *link), [sink]);
        rig.core.moving(rig.now, sink);
    }
    rig.wait(limits::WRITE_STALL - limits::TICK);
    assert_eq!(rig.closes(), []);
    rig.wait(limits::TICK);
    assert_error(&rig.closes(), ErrorKind::Transport, "has not moved");
    assert_eq!(take!(rig, Action::Sever(peer) => *peer), [address(2)]);
}

#[test]
fn a_write_over_quic_lasts_as_long_as_its_link_and_only_a_new_sink_is_told() {
    for is_new in [true, false] {
        let (mut rig, _) = writing(Transport::Quic, is_new);
        rig.wait(10 * limits::OVERDUE_WRITE);
        let told = take!(rig, Action::ToSink(_, ToSink::Writing) => ()).len();
        assert_eq!((rig.closes(), told), (vec![], if is_new { 10 } else { 0 }));
    }
}

#[test]
fn a_source_keeps_a_recalled_segment_while_it_shows_progress() {
    let mut rig = Rig::new();
    let worker = rig.worker();
    let pull = rig.pull(worker, 3, open(PoolId(0)));
    let slot = rig.lent(pull.link)[0];
    rig.core.worker_gone(rig.now, worker.id);
    for sign in [ToSink::Writing, ToSink::Filled { leg: pull.theirs, slot, chunk: chunk(1) }] {
        rig.wait(limits::RECALL_STALL - limits::TICK);
        rig.source_says(pull.link, sign);
    }
    rig.wait(limits::RECALL_STALL - limits::TICK);
    assert_eq!(rig.closes(), []);
    rig.wait(limits::TICK);
    assert_error(&rig.closes(), ErrorKind::PeerUnavailable, "not returned");
}

#[test]
fn a_worker_that_fills_its_slots_slowly_is_kept() {
    let mut rig = Rig::new();
    let (worker, link) = (rig.worker(), rig.sink());
    rig.sink_says(link, loan(worker.pool, 1, 4));
    rig.serve(link, worker, 1, 0, 4);
    let fills = rig.fills(worker);
    assert_eq!(fills.len(), 4);
    for (_, slot) in fills {
        rig.wait(limits::FILL_STALL - limits::TICK);
        assert_eq!(rig.goodbyes(), []);
        let slot = rig.send(worker, slot);
        rig.sink_says(link, ToSource::Credit { slot });
    }
}
