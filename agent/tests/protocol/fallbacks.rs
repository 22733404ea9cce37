//! When a GPU's pool is given host memory, and the reason that it is told.

use kvferry::{Error, ErrorKind, Transport};
use kvferry_agent::protocol::DeviceRings::{Always, Never, WherePossible};
use kvferry_agent::protocol::peer::{Lent, Process, ToSink, ToSource};
use kvferry_agent::protocol::{Action, Cause, Fallback, Purpose, limits};
use kvferry_core::limits::DEVICE_SEGMENTS;
use kvferry_core::wire::PoolId;
use kvferry_core::wire::local::{ToAgent, ToWorker};

use crate::gpu::*;
use crate::rig::*;

#[track_caller]
fn assert_reason(rig: &Rig, cause: Cause, words: &str) {
    let why = rig.fallback().expect("a ring uses host memory");
    assert!(why.cause == cause && why.detail.contains(words), "{why:?}");
}

fn ask_to_register(rig: &mut Rig, host_ring: Option<&str>) {
    let (worker, host_ring) = (rig.unregistered_worker(), host_ring.map(String::from));
    rig.says(worker, ToAgent::Register { pool: worker.pool, gpu: gpu(0), host_ring });
}

/// For each answer to a registration, whether the pool can take the direct path.
fn registered(rig: &mut Rig) -> Vec<Result<bool, Error>> {
    take!(rig, Action::ToWorker(_, ToWorker::Registered { outcome, .. })
        => outcome.clone().map(|(_, direct)| direct))
}

#[test]
fn a_device_ring_is_ordered_whole_and_its_direct_pool_after_it() {
    use Purpose::{DeviceReceive as Receive, DeviceSend, Import};
    let mut rig = Rig::new();
    ask_to_register(&mut rig, None);
    assert!(matches!(
        rig.ordered[..],
        [DeviceSend, Receive, Receive, Receive, Receive, Import(..)]
    ));
    assert_eq!((registered(&mut rig), rig.fallback()), (vec![Ok(true)], None));
}

#[test]
fn a_ring_that_may_not_be_on_its_gpu_says_why_and_imports_no_pool() {
    for (transport, choice, host_ring, cause, words) in [
        (Transport::Rdma, Never, None, Cause::Configured, "--device-ring"),
        (Transport::Quic, WherePossible, None, Cause::Transport, "quic"),
        (Transport::Rdma, WherePossible, Some("a sandbox"), Cause::NoIpc, "a sandbox"),
    ] {
        let mut rig = Rig::with(transport, choice, Some(HERE));
        ask_to_register(&mut rig, host_ring);
        assert_reason(&rig, cause, words);
        assert!(rig.ordered.iter().all(is_for_host), "{:?}", rig.ordered);
        assert_eq!(registered(&mut rig), [Ok(false)]);
    }
}

#[test]
fn a_ring_that_its_gpu_cannot_make_says_why_and_imports_no_pool() {
    for cause in [Cause::NoMemory, Cause::Failed] {
        let mut rig = Rig::new();
        rig.holds_orders = is_for_device;
        ask_to_register(&mut rig, None);
        let order = take!(rig, Action::Allocate(order) => order.id)[0];
        match cause {
            Cause::Failed => rig.core.allocated(rig.now, order, Err(no_memory())),
            _ => rig.core.no_device_ring(rig.now, order, cause.because("there is no room")),
        }
        rig.settle();
        assert_reason(&rig, cause, "no room");
        assert!(!rig.ordered.iter().any(|what| matches!(what, Purpose::Import(..))));
        assert_eq!(registered(&mut rig), [Ok(false)]);
    }
}

#[test]
fn an_agent_that_insists_on_device_rings_refuses_a_pool_that_can_have_none() {
    for (host_ring, words) in [(Some("a sandbox"), "a sandbox"), (None, "no room")] {
        let mut rig = Rig::with(Transport::Rdma, Always, Some(HERE));
        rig.holds_orders = is_for_device;
        ask_to_register(&mut rig, host_ring);
        if host_ring.is_none() {
            rig.fail_order();
        }
        let errors: Vec<_> = registered(&mut rig).into_iter().filter_map(Result::err).collect();
        assert_error(&errors, ErrorKind::Memory, words);
        assert!(!rig.ordered.iter().any(is_for_host));
    }
}

#[test]
fn over_tcp_a_source_that_cuda_ipc_cannot_reach_is_lent_host_memory() {
    for (peer, cause, words) in [
        (OTHER_MACHINE, Cause::OtherMachine, "different machines"),
        (OTHER_NAMESPACE, Cause::NoPeerAccess, "different PID namespaces"),
        (Process::default(), Cause::NoPeerAccess, "/proc"),
    ] {
        let mut rig = Rig::with(Transport::Tcp, WherePossible, Some(peer));
        let worker = rig.worker_on(gpu(0));
        let link = rig.pull(worker, 3, open(PoolId(0))).link;
        assert_reason(&rig, cause, words);
        assert_eq!(rig.loan_to(link).1, Lent::Host(rig.fallback().unwrap()));
    }
}

#[test]
fn only_a_neighbour_is_given_a_segments_ipc_handle() {
    for (peer, near) in [(HERE, true), (OTHER_NAMESPACE, false), (OTHER_MACHINE, false)] {
        for (transport, choice) in [(Transport::Rdma, WherePossible), (Transport::Tcp, Always)] {
            let mut rig = Rig::with(transport, choice, Some(peer.clone()));
            let worker = rig.worker_on(gpu(0));
            let link = rig.pull(worker, 3, open(PoolId(0))).link;
            let (segment, lent) = rig.loan_to(link);
            let handle = near.then_some([segment.0 as u8; 64]);
            assert_eq!(lent, Lent::Device { handle, insist: choice == Always });
            assert!(!rig.ordered.iter().any(is_for_host));
        }
    }
}

#[test]
fn a_source_of_the_first_release_is_lent_host_memory_in_its_own_words() {
    let mut rig = Rig::with(Transport::Rdma, WherePossible, None);
    let worker = rig.worker_on(gpu(0));
    rig.pull(worker, 3, open(PoolId(0)));
    assert_eq!(take!(rig, Action::ToSource(_, ToSource::Lend { .. }) => ()).len(), 1);
    assert_reason(&rig, Cause::OldPeer, "upgrade");
}

#[test]
fn over_tcp_a_sink_that_lends_host_memory_is_written_from_host_slots() {
    let far = Lent::Host(Cause::OtherMachine.because("far away"));
    let full = Lent::Host(Cause::NoMemory.because("no room"));
    for (peer, lent, cause, words) in [
        (None, None, Cause::OldPeer, "upgrade"),
        (Some(HERE), None, Cause::PeerOnHost, "the pulling pool"),
        (Some(HERE), Some(far), Cause::OtherMachine, "far away"),
        (Some(HERE), Some(full), Cause::PeerOnHost, "the peer uses host memory: no room"),
    ] {
        let mut rig = Rig::with(Transport::Tcp, WherePossible, peer);
        let (worker, link) = (rig.worker_on(gpu(0)), rig.sink());
        let plain = loan(worker.pool, 1, 2);
        rig.sink_says(link, lent.map_or(plain, |lent| loan_as(lent, worker.pool, 1)));
        assert_eq!(rig.fallback(), None, "nothing is to be sent yet");
        rig.serve(link, worker, 1, 0, 1);
        assert_reason(&rig, cause, words);
        let newest = take!(rig, Action::ToWorker(_, ToWorker::Segment { id, .. }) => *id).pop();
        assert_eq!(Some(rig.fills(worker)[0].1.segment), newest);
    }
}

#[test]
fn a_lane_whose_source_turns_a_device_segment_down_tries_again_later() {
    let mut rig = Rig::with(Transport::Tcp, WherePossible, Some(HERE));
    let worker = rig.worker_on(gpu(0));
    let link = rig.pull(worker, 3, open(PoolId(0))).link;
    let (segment, lane) = take!(rig, Action::ToSource(_, ToSource::LendAs { segment, lane, .. })
        => (segment.id, *lane))[0];
    let why = Cause::NoPeerAccess.because("no way");
    rig.source_says(link, ToSink::Unsuitable { segment, why: why.clone() });
    rig.source_says(link, ToSink::Need { lane });
    let (host, lent) = rig.loan_to(link);
    assert_eq!(lent, Lent::Host(why));

    let recalls =
        |rig: &mut Rig| take!(rig, Action::ToSource(_, ToSource::Recall { segment }) => *segment);
    rig.wait(limits::DEVICE_RETRY - limits::TICK);
    assert_eq!(recalls(&mut rig), []);
    rig.wait(limits::TICK);
    assert_eq!(recalls(&mut rig), [host]);
    rig.source_says(link, ToSink::Return { segment: host });
    rig.source_says(link, ToSink::Need { lane });
    assert!(matches!(rig.loan_to(link).1, Lent::Device { .. }));
}

#[test]
fn a_peers_reason_is_cut_short_wherever_it_is_kept_or_passed_on() {
    for cause in [Cause::NoPeerAccess, Cause::Failed] {
        let why = Fallback { cause, detail: "€".repeat(100_000).into() };
        let mut rig = Rig::with(Transport::Tcp, WherePossible, Some(HERE));
        let (worker, sink) = (rig.worker_on(gpu(0)), rig.sink());
        rig.sink_says(sink, loan_as(Lent::Host(why.clone()), worker.pool, 1));
        rig.serve(sink, worker, 1, 0, 1);
        assert!(rig.fallback().unwrap().detail.len() <= MOST_DETAIL);

        let (source, segment) = rig.lend_device(worker, 3);
        rig.source_says(source, ToSink::Unsuitable { segment, why });
        rig.pull(worker, 3, open(PoolId(0)));
        let (_, lent) = rig.loan_to(source);
        assert!(matches!(lent, Lent::Host(why) if why.detail.len() <= MOST_DETAIL));
        // The loan, the lane and the ring each keep one copy.
        // The ring's own reason is shared by the front thread and the card, and so is printed twice.
        assert!(format!("{:?}", rig.core).matches('€').count() * '€'.len_utf8() <= 4 * MOST_DETAIL);
    }
}

#[test]
fn a_host_segment_has_its_reason_although_its_lane_has_gone() {
    let mut rig = Rig::with(Transport::Tcp, WherePossible, Some(OTHER_MACHINE));
    let worker = rig.worker_on(gpu(0));
    rig.holds_orders = is_for_host;
    let leg = rig.pull(worker, 3, open(PoolId(0))).ours;
    rig.says(worker, ToAgent::Close { leg });
    let order = take!(rig, Action::Allocate(order) => order.clone()).remove(0);
    rig.core.allocated(rig.now, order.id, Ok(make(&order)));
    assert_reason(&rig, Cause::OtherMachine, "different machines");
}

#[test]
fn a_sink_with_no_host_memory_fails_only_the_pulls_that_need_it() {
    let mut rig = Rig::with(Transport::Tcp, WherePossible, Some(OTHER_MACHINE));
    let worker = rig.worker_on(gpu(0));
    rig.holds_orders = is_for_host;
    let far = rig.pull(worker, 3, open(PoolId(0)));
    rig.answers_dials = false;
    let near = rig.pull(worker, 4, open(PoolId(0)));
    rig.fail_order();
    assert_eq!(take!(rig, Action::ToWorker(_, ToWorker::Failed { leg, .. }) => *leg), [far.ours]);

    rig.peers = Some(HERE);
    rig.answer_dial(near.link, address(4));
    rig.settle();
    assert!(matches!(rig.loan_to(near.link).1, Lent::Device { .. }));
}

#[test]
fn a_source_with_no_host_memory_refuses_only_the_pulls_that_need_it() {
    let mut rig = Rig::with(Transport::Tcp, WherePossible, Some(HERE));
    let (worker, far, near) = (rig.worker_on(gpu(0)), rig.sink(), rig.sink());
    rig.holds_orders = is_for_host;
    let not_ready = rig.serve(near, worker, 1, 0, 0);
    rig.sink_says(near, loan_as(NEARBY, worker.pool, 1));
    rig.sink_says(far, loan(worker.pool, 1, 2));
    rig.serve(far, worker, 1, 0, 1);
    rig.fail_order();
    assert_eq!(take!(rig, Action::ToSink(link, ToSink::Refuse { .. }) => *link), [far]);

    rig.says(worker, ToAgent::Ready { leg: not_ready, bytes: 1 });
    rig.reach(Ok(()));
    assert_eq!(rig.fills(worker)[0].0, not_ready);
}

#[test]
fn frozen_sources_that_hold_every_device_segment_delay_another_only_briefly() {
    let mut rig = Rig::new();
    let worker = rig.worker_on(gpu(0));
    let frozen: Vec<_> = (0..DEVICE_SEGMENTS).map(|at| rig.lend_device(worker, 3 + at)).collect();
    let link = rig.pull(worker, 9, open(PoolId(0))).link;
    rig.wait(limits::TICK * DEVICE_SEGMENTS as u32);
    let (host, lent) = rig.loan_to(link);
    assert!(matches!(lent, Lent::Host(why) if why.cause == Cause::LostPeers));

    rig.source_says(frozen[0].0, ToSink::Return { segment: frozen[0].1 });
    rig.wait(limits::TICK);
    let recalls =
        take!(rig, Action::ToSource(to, ToSource::Recall { segment }) if *to == link => *segment);
    assert_eq!(recalls, [host]);
}
