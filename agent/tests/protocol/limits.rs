//! Past each limit comes a refusal that names it, at once, and others go on.

use kvferry::{Error, ErrorKind};
use kvferry_agent::protocol::limits::*;
use kvferry_agent::protocol::peer::{ToSink, ToSource};
use kvferry_agent::protocol::{Action, Purpose, RingId};
use kvferry_core::wire::local::{Memory, Run, ToAgent, ToWorker};
use kvferry_core::wire::{LegId, PoolId};

use crate::rig::*;

#[track_caller]
fn assert_limit(errors: &[Error], most: usize) {
    assert_error(errors, ErrorKind::Limit, &most.to_string());
}

fn notify(rig: &mut Rig, worker: Worker, port: usize) {
    rig.says(worker, ToAgent::Notify { agent: address(port), pool: PoolId(0), notice: payload(0) });
}

#[test]
fn workers_are_limited_until_one_leaves() {
    let Rig { mut core, now, .. } = Rig::new();
    let ids: Vec<_> = (0..WORKERS).map(|_| core.worker_connected(now, None, 2).unwrap()).collect();
    assert_limit(&[core.worker_connected(now, None, 2).unwrap_err()], WORKERS);
    core.worker_gone(now, ids[0]);
    core.worker_connected(now, None, 2).unwrap();
}

#[test]
fn the_pools_of_a_worker_are_limited() {
    let mut rig = Rig::new();
    let worker = rig.worker();
    let pools = (1000..).map(PoolId).take(POOLS_PER_WORKER);
    let errors: Vec<_> = pools.filter_map(|pool| rig.register(worker, pool, None).err()).collect();
    assert_limit(&errors, POOLS_PER_WORKER);
    rig.worker();
}

#[test]
fn the_rings_of_a_worker_are_limited() {
    let mut rig = Rig::new();
    let worker = rig.worker();
    let register = |index| rig.register(worker, PoolId(1000 + index as u64), gpu(index)).err();
    assert_limit(&(0..RINGS_PER_WORKER).filter_map(register).collect::<Vec<_>>(), RINGS_PER_WORKER);
}

#[test]
fn the_regions_of_a_direct_pool_are_limited() {
    let mut rig = Rig::new();
    let worker = rig.worker();
    let mut register = |regions| {
        (0..regions)
            .for_each(|_| rig.says(worker, ToAgent::Share { memory: Memory::Host, len: 1 }));
        rig.register(worker, PoolId(1000), None)
    };
    assert_limit(&[register(DIRECT_REGIONS + 1).unwrap_err()], DIRECT_REGIONS);
    register(DIRECT_REGIONS).unwrap();
}

#[test]
fn registering_and_closing_without_end_queues_only_so_much_work() {
    let mut rig = Rig::new();
    let worker = rig.worker();
    rig.holds_orders = |what| matches!(what, Purpose::Import(..));
    for pool in (1000..).map(PoolId).take(WITHDRAWN_PER_WORKER) {
        rig.says(worker, ToAgent::Share { memory: Memory::Host, len: REGION });
        rig.says(worker, ToAgent::Register { pool, gpu: None, host_ring: None });
        rig.says(worker, ToAgent::Unregister { pool });
    }
    assert_limit(&[rig.register(worker, PoolId(999), None).unwrap_err()], WITHDRAWN_PER_WORKER);
    rig.holds_orders = |_| false;
    rig.worker();
    let order = take!(rig, Action::Allocate(order) => order.clone()).remove(0);
    rig.core.allocated(rig.now, order.id, Ok(make(&order)));
    rig.register(worker, PoolId(999), None).unwrap();
}

#[test]
fn workers_that_come_and_go_without_end_queue_only_so_much_work() {
    let mut rig = Rig::new();
    let stayer = rig.worker();
    rig.holds_orders = |what| matches!(what, Purpose::Send);
    for _ in 0..WITHDRAWN {
        let worker = rig.unregistered_worker();
        rig.says(worker, ToAgent::Register { pool: worker.pool, gpu: None, host_ring: None });
        rig.core.worker_gone(rig.now, worker.id);
    }
    assert_limit(&[rig.register(stayer, PoolId(999), None).unwrap_err()], WITHDRAWN);
}

#[test]
fn a_drain_waits_for_a_release_whose_peer_is_being_dialled_but_not_for_ever() {
    let mut rig = Rig::new();
    let worker = rig.worker();
    rig.answers_dials = false;
    notify(&mut rig, worker, 9);
    rig.core.drain();
    rig.says(worker, ToAgent::Draining);
    assert!(!rig.core.is_drained());
    rig.wait(LAST_CONNECT_WAIT);
    assert!(rig.core.is_drained());
}

#[test]
fn a_worker_that_pulls_without_end_is_refused_and_leaves_room_at_its_peer() {
    let mut rig = Rig::new();
    let (bystander, worker) = (Bystander::new(&mut rig), rig.worker());
    (0..=LEGS).for_each(|_| _ = rig.ask_for(worker, 9, open(PoolId(0))));
    assert_limit(&rig.failures(), LEGS);
    rig.pull(bystander.worker, 9, open(PoolId(0)));
    bystander.assert_unharmed(&mut rig);
    const { assert!(LEGS < LEGS_PER_PEER && LANES < LANES_PER_PEER) };
}

#[test]
fn a_peer_that_pulls_without_end_is_refused() {
    let mut rig = Rig::new();
    let (bystander, link) = (Bystander::new(&mut rig), rig.sink());
    for leg in (0..=LEGS_PER_PEER as u64).map(LegId) {
        rig.sink_says(
            link,
            ToSource::Open { leg, ring: RingId(1), open: open(bystander.worker.pool) },
        );
    }
    assert_limit(&rig.refusals(), LEGS_PER_PEER);
    rig.serve(bystander.sink, bystander.worker, 1, 0, 0);
    bystander.assert_unharmed(&mut rig);
}

#[test]
fn the_source_pools_of_a_ring_are_limited_until_one_is_done() {
    let mut rig = Rig::new();
    let worker = rig.worker();
    let legs: Vec<_> =
        (0..=LANES as u64).map(|pool| rig.ask_for(worker, 3, open(PoolId(pool)))).collect();
    assert_limit(&rig.failures(), LANES);
    rig.ask_for(worker, 3, open(PoolId(1)));
    rig.says(worker, ToAgent::Close { leg: legs[0] });
    rig.ask_for(worker, 3, open(PoolId(u64::MAX)));
    assert_eq!(rig.failures(), []);
}

#[test]
fn the_lanes_of_a_peer_are_limited_until_one_is_done() {
    let mut rig = Rig::new();
    let (worker, link) = (rig.worker(), rig.sink());
    let open = kvferry_core::wire::local::Open { eager: false, ..open(worker.pool) };
    let open =
        |leg, ring| ToSource::Open { leg: LegId(leg), ring: RingId(ring), open: open.clone() };
    (0..=LANES_PER_PEER as u64).for_each(|id| rig.sink_says(link, open(id, id)));
    assert_limit(&rig.refusals(), LANES_PER_PEER);
    rig.sink_says(link, open(u64::MAX, 1));
    rig.sink_says(link, ToSource::Close { leg: LegId(0) });
    rig.sink_says(link, open(0, u64::MAX));
    assert_eq!(rig.refusals(), []);
}

#[test]
fn the_running_reads_of_a_leg_are_limited() {
    let mut rig = Rig::new();
    let worker = rig.worker();
    let leg = rig.direct_pull(worker, 3, PoolId(0)).ours;
    let runs = vec![Run { from: (0, 0), to: (0, 0), len: 1 }];
    (0..=READS_PER_LEG).for_each(|_| rig.says(worker, ToAgent::Read { leg, runs: runs.clone() }));
    let refused =
        take!(rig, Action::ToWorker(_, ToWorker::Drained { outcome: Err(e), .. }) => e.clone());
    assert_limit(&refused, READS_PER_LEG as usize);
}

#[test]
fn the_peers_that_are_pulled_from_are_limited() {
    let mut rig = Rig::new();
    let (worker, other) = (rig.worker(), rig.worker());
    let direct = kvferry_core::wire::local::Open { direct: true, ..open(PoolId(0)) };
    (0..PEERS).for_each(|peer| _ = rig.ask_for(worker, 10 + peer, direct.clone()));
    rig.ask_for(other, 9, direct.clone());
    assert_limit(&rig.failures(), PEERS);
    rig.pull(other, 10, direct);
}

#[test]
fn callers_are_limited_and_take_no_room_from_pulls() {
    let mut rig = Rig::new();
    let worker = rig.worker();
    rig.pull(worker, 3, open(PoolId(0)));
    let links: Vec<_> = (0..3 * PEERS).map_while(|_| rig.accept(2)).collect();
    assert_eq!(links.len(), PEERS);
    rig.pull(worker, 4, open(PoolId(0)));
    rig.lose(links[0]);
    rig.sink();
}

#[test]
fn dials_are_limited_and_notices_leave_half_of_them_to_pulls() {
    let mut rig = Rig::new();
    let worker = rig.worker();
    rig.answers_dials = false;
    (0..DIALS).for_each(|peer| notify(&mut rig, worker, 1000 + peer));
    assert_eq!(take!(rig, Action::Dial(..) => ()).len(), DIALS / 2);
    (0..=DIALS / 2).for_each(|peer| _ = rig.ask_for(worker, 10 + peer, open(PoolId(0))));
    assert_limit(&rig.failures(), DIALS);
}

/// A notice has no answer: past the limit it is dropped, and its offer ends with its lease.
#[test]
fn waiting_notices_are_limited_in_number_and_in_age() {
    let mut rig = Rig::new();
    let worker = rig.worker();
    rig.answers_dials = false;
    for peer in 1..=NOTICES / NOTICES_PER_PEER + 1 {
        (0..=NOTICES_PER_PEER).for_each(|_| notify(&mut rig, worker, 10 + peer));
        rig.actions.clear();
        assert_eq!(rig.core.status().notices as usize, NOTICES.min(peer * NOTICES_PER_PEER));
    }
    rig.wait(NOTICE_LIFE);
    assert_eq!(rig.core.status().notices, 0);
}

#[test]
fn a_congested_worker_or_peer_is_given_no_new_request_until_it_catches_up() {
    let mut rig = Rig::new();
    let bystander = Bystander::new(&mut rig);
    let Bystander { worker, sink, pull, .. } = bystander;
    for congested in [true, false] {
        rig.core.worker_congested(worker.id, congested);
        rig.core.link_congested(pull.link, congested);
        rig.sink_says(
            sink,
            ToSource::Open { leg: LegId(0), ring: RingId(7), open: open(worker.pool) },
        );
        rig.ask_for(worker, 9, open(PoolId(0)));
        if congested {
            assert_limit(&rig.refusals(), CONGESTED_BYTES);
            assert_limit(&rig.failures(), CONGESTED_BYTES);
        }
    }
    assert_eq!((rig.refusals(), rig.failures()), (vec![], vec![]));
    bystander.assert_unharmed(&mut rig);
}

#[test]
fn idle_loans_and_links_are_given_up() {
    let mut rig = Rig::new();
    let Bystander { worker, filling, pull, .. } = Bystander::new(&mut rig);
    rig.send(worker, filling);
    rig.says(worker, ToAgent::Close { leg: pull.ours });
    let returns = |rig: &mut Rig| take!(rig, Action::ToSink(_, ToSink::Return { .. }) => ()).len();
    rig.wait(LOAN_IDLE - TICK);
    assert_eq!(returns(&mut rig), 0);
    rig.wait(TICK);
    assert_eq!((returns(&mut rig), rig.closes()), (1, vec![]));
    rig.wait(LINK_IDLE);
    assert_error(&rig.closes(), ErrorKind::Closed, "idle");
}
