//! Device segments whose borrower is lost, and each proof that brings one back.

use std::time::Duration;

use kvferry::Transport::{self, Rdma, Tcp};
use kvferry_agent::protocol::DeviceRings::{Always, WherePossible};
use kvferry_agent::protocol::peer::{Lent, Process, ToSink, ToSource};
use kvferry_agent::protocol::{Action, Cause, LinkId, limits};
use kvferry_core::limits::DEVICE_SEGMENTS;
use kvferry_core::wire::{PoolId, SegmentId};

use crate::gpu::*;
use crate::rig::*;

/// Long enough for a dial, and for the grace after it.
const A_WHILE: Duration = Duration::from_secs(3);

/// An agent that has lent a device segment to the peer on port 3, and lost the link.
struct Loss {
    rig: Rig,
    worker: Worker,
    link: LinkId,
    segment: SegmentId,
}

fn lose(transport: Transport, peer: Option<Process>) -> Loss {
    let mut rig = Rig::with(transport, Always, peer);
    let worker = rig.worker_on(gpu(0));
    let link = rig.pull(worker, 3, open(PoolId(0))).link;
    let segment = rig.lent(link)[0].segment;
    rig.lose(link);
    Loss { rig, worker, link, segment }
}

/// Each link on which the agent has asked to settle, and the link that it asked about.
fn settles(rig: &mut Rig) -> Vec<(LinkId, LinkId)> {
    take!(rig, Action::ToSource(on, ToSource::Settle { link }) => (*on, *link))
}

fn restarted(process: Process) -> Option<Process> {
    Some(Process { incarnation: 100, ..process })
}

#[test]
fn a_segment_lost_to_a_card_on_another_machine_needs_only_a_new_key() {
    let Loss { mut rig, segment, .. } = lose(Rdma, Some(OTHER_MACHINE));
    rig.rekey(segment, false);
    rig.wait(limits::TICK);
    assert_eq!(rig.quarantined(), 1);
    rig.rekey(segment, true);
    assert_eq!((rig.quarantined(), rig.core.status().stranded_bytes), (0, 0));
}

#[test]
fn a_segment_lost_to_a_neighbour_waits_for_its_exit_and_the_grace() {
    let Loss { mut rig, .. } = lose(Tcp, Some(HERE));
    assert_eq!(take!(rig, Action::Watch { incarnation, pid } => (*incarnation, *pid)), [(3, 3)]);
    rig.peers = restarted(HERE);
    rig.core.peer_exited(rig.now, 4);
    rig.wait(A_WHILE);
    assert_eq!(rig.quarantined(), 1, "neither a successor nor another's exit is proof");

    rig.wait(limits::TICK / 2);
    rig.core.peer_exited(rig.now, 3);
    rig.wait(limits::TICK / 2);
    assert_eq!(rig.quarantined(), 1, "its last bytes may still land");
    rig.wait(limits::TICK);
    assert_eq!(rig.quarantined(), 0);
}

#[test]
fn a_new_key_is_no_proof_against_a_peer_that_may_share_the_machine() {
    for peer in [HERE, OTHER_NAMESPACE, Process::default()] {
        let Loss { mut rig, link, segment, .. } = lose(Rdma, Some(peer));
        rig.wait(A_WHILE);
        assert_eq!(take!(rig, Action::Rekey(id) => *id), []);
        let (next, lost) = settles(&mut rig)[0];
        assert_eq!(lost, their_name(link));
        rig.source_says(next, ToSink::Settled { link: lost });
        rig.wait(A_WHILE);
        rig.rekey(segment, true);
        assert_eq!(rig.quarantined(), 0);
    }
}

#[test]
fn only_the_borrower_can_settle_and_only_the_link_that_it_names() {
    let Loss { mut rig, worker, .. } = lose(Tcp, Some(OTHER_MACHINE));
    rig.wait(A_WHILE);
    let (next, lost) = settles(&mut rig)[0];
    let stranger = rig.pull(worker, 4, open(PoolId(0))).link;
    rig.source_says(stranger, ToSink::Settled { link: lost });
    rig.source_says(next, ToSink::Settled { link: their_name(next) });
    rig.wait(A_WHILE);
    assert_eq!(rig.quarantined(), 1);
    rig.source_says(next, ToSink::Settled { link: lost });
    rig.wait(A_WHILE);
    assert_eq!(rig.quarantined(), 0);
}

#[test]
fn another_incarnation_on_the_borrowers_address_ends_the_quarantine() {
    let far = Some(OTHER_MACHINE);
    for (borrower, successor, left) in [
        (far.clone(), restarted(OTHER_MACHINE), 0),
        (far.clone(), None, 0),
        (None, far, 0),
        // Two agents of the first release cannot be told apart.
        (None, None, 1),
    ] {
        let Loss { mut rig, .. } = lose(Tcp, borrower);
        rig.peers = successor;
        rig.wait(A_WHILE);
        assert_eq!((rig.quarantined(), settles(&mut rig)), (left, vec![]));
    }
}

#[test]
fn a_borrower_that_stays_away_is_dialled_ever_less_often_but_for_good() {
    let Loss { mut rig, .. } = lose(Tcp, Some(OTHER_MACHINE));
    rig.answers_dials = false;
    let mut dials = 0;
    for _ in 0..600 {
        rig.wait(Duration::from_secs(1));
        for link in take!(rig, Action::Dial(link, _) => *link) {
            rig.lose(link);
            dials += 1;
        }
    }
    assert!((10..60).contains(&dials), "{dials}");
    (rig.answers_dials, rig.peers) = (true, restarted(OTHER_MACHINE));
    rig.wait(limits::LOST_RETRY + A_WHILE);
    assert_eq!(rig.quarantined(), 0);
}

#[test]
fn a_ring_whose_device_segments_are_all_lost_uses_host_memory_until_one_is_back() {
    let mut rig = Rig::with(Tcp, WherePossible, Some(HERE));
    let worker = rig.worker_on(gpu(0));
    let budget = rig.core.status().device_bytes;
    let lost: Vec<_> = (0..DEVICE_SEGMENTS).map(|at| rig.lend_device(worker, 3 + at)).collect();
    lost.iter().for_each(|(link, _)| rig.lose(*link));
    let link = rig.pull(worker, 9, open(PoolId(0))).link;
    let (host, lent) = rig.loan_to(link);
    assert!(matches!(lent, Lent::Host(why) if why.cause == Cause::LostPeers));

    rig.core.peer_exited(rig.now, 3);
    rig.wait(A_WHILE);
    assert_eq!(take!(rig, Action::ToSource(_, ToSource::Recall { segment }) => *segment), [host]);
    rig.source_says(link, ToSink::Return { segment: host });
    assert_eq!(rig.lend_device(worker, 9).1, lost[0].1);
    assert_eq!(rig.core.status().device_bytes, budget);
    assert_eq!(rig.ordered.iter().filter(|what| is_for_device(what)).count(), 1 + DEVICE_SEGMENTS);
}

#[test]
fn an_agent_that_insists_on_device_rings_waits_for_a_lost_segment() {
    let mut rig = Rig::with(Tcp, Always, Some(HERE));
    let worker = rig.worker_on(gpu(0));
    let lost: Vec<_> = (0..DEVICE_SEGMENTS).map(|at| rig.lend_device(worker, 3 + at)).collect();
    lost.iter().for_each(|(link, _)| rig.lose(*link));
    let link = rig.pull(worker, 9, open(PoolId(0))).link;
    rig.wait(A_WHILE);
    assert_eq!(rig.lent(link), []);
    rig.core.peer_exited(rig.now, 4);
    rig.wait(A_WHILE);
    assert_eq!(rig.loan_to(link).0, lost[1].1);
    assert!(!rig.ordered.iter().any(is_for_host));
}

#[test]
fn a_segment_in_quarantine_outlives_its_worker_until_it_is_safe() {
    for transport in [Tcp, Rdma] {
        let Loss { mut rig, worker, segment, .. } = lose(transport, Some(HERE));
        rig.core.worker_gone(rig.now, worker.id);
        rig.wait(A_WHILE);
        assert!(!rig.freed().contains(&segment));
        assert!(rig.core.status().stranded_bytes > 0);
        rig.core.peer_exited(rig.now, 3);
        rig.wait(A_WHILE);
        assert_eq!((rig.freed(), rig.core.status().stranded_bytes), (vec![segment], 0));
    }
}

#[test]
fn a_segment_that_is_getting_a_new_key_outlives_its_worker_until_the_answer() {
    for succeeds in [true, false] {
        let Loss { mut rig, worker, segment, .. } = lose(Rdma, Some(OTHER_MACHINE));
        rig.core.worker_gone(rig.now, worker.id);
        rig.wait(A_WHILE);
        assert!(!rig.freed().contains(&segment));
        rig.rekey(segment, succeeds);
        assert_eq!((rig.freed(), rig.quarantined()), (vec![segment], 0));
    }
}
