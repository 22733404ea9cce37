//! Which transport a pair of agents uses: agreeing on one, stepping down, and trying again.

use kvferry::ErrorKind;
use kvferry::Transport::{self, Plain, Quic, Rdma, Tcp, Tls};
use kvferry_agent::protocol::limits::{LOAN_IDLE, STEP_UP, TICK};
use kvferry_agent::protocol::negotiation::Agreement;
use kvferry_agent::protocol::peer::{Greeting, Lent, Terms, ToSink, ToSource, Verdict};
use kvferry_agent::protocol::{Action, Cause, DeviceRings, Measure, PeerStatus, Purpose, RingId};
use kvferry_core::wire::local::{Open, Run, ToAgent, ToWorker};
use kvferry_core::wire::{LegId, PoolId};

use crate::rig::*;

const SOURCE: PoolId = PoolId(99);

fn agree(sink: &Terms, source: &[Transport]) -> kvferry::Result<Vec<Transport>> {
    Agreement::between(sink, &Terms::new(address(2), source)).map(|agreed| agreed.transports)
}

impl Rig {
    fn carried(&mut self) -> Vec<Transport> {
        take!(self, Action::ToWorker(_, ToWorker::Carried { transport, .. }) => *transport)
    }

    fn relayed(&mut self) -> Vec<Open> {
        take!(self, Action::ToSource(_, ToSource::Open { open, .. }) => open.clone())
    }

    fn peer(&self) -> PeerStatus {
        self.core.status().peer_details.remove(0)
    }

    fn step_downs(&self) -> usize {
        self.measures.iter().filter(|it| matches!(it, Measure::SteppedDown(_))).count()
    }
}

#[test]
fn the_sinks_order_decides_and_unknown_names_are_passed_over() {
    let mut sink = Terms::new(address(1), &[Quic, Rdma, Tls, Quic]);
    sink.transports.insert(0, "pigeon".into());
    assert_eq!(agree(&sink, &[Tls, Plain, Quic]), Ok(vec![Quic, Tls]));
}

#[test]
fn with_nothing_in_common_both_lists_are_named() {
    let error = agree(&Terms::new(address(1), &[Rdma, Tls]), &[Plain, Quic]).unwrap_err();
    let words = "127.0.0.1:1 uses rdma,tls and 127.0.0.1:2 uses plain,quic";
    assert_error(&[error], ErrorKind::Incompatible, words);
}

#[test]
fn an_agent_of_version_1_has_one_transport_and_no_channels() {
    let old = |transport| Terms::from(Greeting { address: address(1), transport });
    let agreed = Agreement::between(&old(Quic), &Terms::new(address(2), &[Tls, Quic]));
    assert_eq!(agreed, Ok(Agreement { transports: vec![Quic], device_loans: false }));
    assert!(agree(&old(Tls), &[Tls, Quic]).is_err());
}

#[test]
fn a_welcome_names_a_transport_that_the_workers_version_knows() {
    for (transports, version, named) in
        [(&[Tls, Tcp][..], 2, Tls), (&[Tls, Tcp], 1, Tcp), (&[Plain], 1, Quic)]
    {
        let mut rig = Rig::over(transports);
        rig.worker_version = version;
        rig.worker();
        assert_eq!(take!(rig, Action::ToWorker(_, ToWorker::Welcome(it)) => it.transport), [named]);
    }
}

#[test]
fn a_leg_waits_for_the_agreement_and_its_worker_is_told_what_carries_it() {
    let mut rig = Rig::over(&[Rdma, Tls, Quic]);
    (rig.answers_dials, rig.peer_transports) = (false, Some(vec![Quic]));
    let worker = rig.worker();
    rig.ask_for(worker, 2, Open { direct: true, ..open(SOURCE) });
    assert_eq!((rig.relayed(), rig.core.status().legs), (vec![], 1));
    let link = take!(rig, Action::Dial(link, _) => *link)[0];
    rig.answer_dial(link, address(2));
    rig.settle();
    assert_eq!((rig.carried(), rig.relayed()), (vec![Quic], vec![open(SOURCE)]));
    assert_eq!((rig.peer().transport, rig.peer().stepped_down), (Some(Quic), None));
}

#[test]
fn an_old_worker_on_either_side_goes_between_rings_or_is_told_to_upgrade() {
    for (transports, relayed) in [(&[Tls, Quic][..], 1), (&[Tls], 0)] {
        for pulls in [true, false] {
            let mut rig = Rig::over(transports);
            rig.worker_version = if pulls { 1 } else { 2 };
            let worker = rig.worker();
            for _ in 0..2 {
                rig.ask_for(worker, 2, open(SOURCE));
                rig.connects().iter().for_each(|it| _ = rig.answer(it, Ok(Verdict::OldWorker)));
                assert_eq!(rig.relayed().len(), relayed);
                assert_eq!(rig.carried().len(), if pulls { 0 } else { relayed });
                if relayed == 0 {
                    assert_error(&rig.failures(), ErrorKind::Incompatible, "upgrade the library");
                }
            }
            assert_eq!((rig.core.status().channels, rig.step_downs()), (0, 0));
        }
    }
}

#[test]
fn a_closed_tcp_port_steps_down_and_is_tried_again_with_no_pull_waiting() {
    let mut rig = Rig::over(&[Tls, Plain, Quic]);
    let worker = rig.worker();
    rig.ask_for(worker, 2, open(SOURCE));
    let connect = rig.connects()[0];
    assert!(!connect.last_resort);
    rig.answer(&connect, Err("no answer".into()));
    assert_eq!((rig.carried(), rig.failures()), (vec![Quic], vec![]));
    let step = rig.peer().stepped_down.unwrap();
    assert!(step.from == Tls && step.why.contains("TCP port 2 (no answer)"), "{step:?}");

    for outcome in [Err("no answer".into()), Ok(Verdict::Reachable)] {
        rig.wait(STEP_UP - TICK);
        assert!(rig.connects().is_empty());
        rig.wait(TICK);
        let trial = rig.connects()[0];
        assert_eq!((trial.claim.channel, trial.connections), (None, 1));
        rig.ask_for(worker, 2, open(SOURCE));
        assert_eq!(rig.carried(), [Quic]);
        rig.answer(&trial, outcome);
    }
    rig.channel(worker, 2, SOURCE);
    assert_eq!((rig.peer().transport, rig.peer().stepped_down), (Some(Tls), None));
    assert_eq!(rig.step_downs(), 1);
}

#[test]
fn a_single_transport_never_steps_down() {
    let mut rig = Rig::over(&[Plain]);
    let worker = rig.worker();
    for _ in 0..2 {
        rig.ask_for(worker, 2, open(SOURCE));
        let connect = rig.connects()[0];
        assert!(connect.last_resort);
        rig.answer(&connect, Err("no answer".into()));
        assert_error(&rig.failures(), ErrorKind::Transport, "TCP port 2");
    }

    let mut rig = Rig::over(&[Rdma]);
    let worker = rig.worker();
    let link = rig.pull(worker, 2, open(SOURCE)).link;
    rig.core.link_down(rig.now, link, &ErrorKind::Transport.because("a write failed"), false);
    rig.pull(worker, 2, open(SOURCE));
    assert_eq!((rig.peer().transport, rig.step_downs()), (Some(Rdma), 0));
}

#[test]
fn a_link_whose_rdma_fails_is_dialled_without_it_for_a_while() {
    let mut rig = Rig::over(&[Rdma, Quic]);
    let worker = rig.worker();
    let first = rig.pull(worker, 2, open(SOURCE));
    rig.core.link_down(rig.now, first.link, &ErrorKind::Transport.because("it failed"), false);
    rig.settle();
    let (second, leg) =
        take!(rig, Action::ToSource(link, ToSource::Open { leg, .. }) => (*link, *leg))[0];
    assert_eq!((rig.carried(), rig.failures()), (vec![Quic], vec![]));
    assert_eq!((rig.peer().stepped_down.unwrap().from, rig.step_downs()), (Rdma, 1));

    // The leg that is open stays on its link, which is closed once nothing uses it.
    rig.source_says(second, ToSink::Reply { leg, reply: payload(0) });
    rig.wait(2 * STEP_UP);
    assert_ne!(rig.pull(worker, 2, open(SOURCE)).link, second);
    assert_eq!((rig.peer().transport, rig.peer().stepped_down), (Some(Rdma), None));
    assert_eq!((rig.closes(), rig.failures()), (vec![], vec![]));
    rig.says(worker, ToAgent::Close { leg: first.ours });
    rig.wait(3 * LOAN_IDLE);
    assert_eq!(take!(rig, Action::Close(link, _) => *link), [second]);
}

#[test]
fn a_failed_direct_read_steps_down_too() {
    let mut rig = Rig::over(&[Rdma, Quic]);
    let worker = rig.worker();
    let leg = rig.direct_pull(worker, 2, SOURCE).ours;
    rig.says(worker, ToAgent::Read { leg, runs: vec![Run { from: (0, 0), to: (0, 0), len: 8 }] });
    let read = take!(rig, Action::Read(read) => read.id)[0];
    rig.core.drained(rig.now, read, Err(ErrorKind::Transport.because("it failed")));
    rig.settle();
    rig.pull(worker, 2, open(SOURCE));
    assert_eq!((rig.carried(), rig.step_downs()), (vec![Quic], 1));
}

#[test]
fn a_device_ring_uses_host_slots_on_a_link_over_quic() {
    let mut rig = Rig::over(&[Rdma, Quic]);
    rig.peer_transports = Some(vec![Quic]);
    let (worker, sink) = (rig.worker_on(gpu(0)), rig.sink());
    rig.pull(worker, 2, open(SOURCE));
    let lent = take!(rig, Action::ToSource(_, ToSource::LendAs { lent, .. }) => lent.clone());
    assert!(matches!(&lent[..], [Lent::Host(why)] if why.cause == Cause::Transport), "{lent:?}");

    rig.sink_says(sink, loan(worker.pool, 1, 4));
    rig.serve(sink, worker, 1, 0, 1);
    assert!(matches!(rig.ordered.last(), Some(Purpose::Send)));
    let slot = rig.fills(worker)[0].1;
    rig.send(worker, slot);
    assert_eq!(rig.core.status().moved_through.pinned_host, SLOT as u64);
}

#[test]
fn a_ring_that_must_be_on_its_gpu_fails_only_the_legs_over_quic() {
    let mut rig = Rig::over(&[Rdma, Quic]);
    rig.core = rig.core.with_gpus(DeviceRings::Always, HERE);
    rig.peer_transports = Some(vec![Quic]);
    let (worker, sink) = (rig.worker_on(gpu(0)), rig.sink());
    rig.ask_for(worker, 2, open(SOURCE));
    assert_error(&rig.failures(), ErrorKind::Memory, "--device-ring");
    rig.sink_says(sink, ToSource::Open { leg: LegId(1), ring: RingId(1), open: open(worker.pool) });
    assert_error(&rig.refusals(), ErrorKind::Memory, "--device-ring");
}

#[test]
fn an_agent_with_no_nixl_transport_makes_no_device_ring() {
    let mut rig = Rig::over(&[Tls, Quic]);
    rig.worker_on(gpu(0));
    let ring = rig.core.status().worker_details.remove(0).rings.remove(0);
    assert_eq!((ring.device_bytes, ring.fallback.unwrap().cause), (0, Cause::Transport));
}
