//! Rails: the orders of events between a card's thread and the front that could bring a wrong byte.

use kvferry::ErrorKind;
use kvferry_agent::protocol::peer::{
    CardInfo, Claim, Lane, Lent, Nearness, RailClaim, ToSink, ToSource, Verdict,
};
use kvferry_agent::protocol::{Action, Card, CardId, Hardware, LinkId, RailId, RingId, limits};
use kvferry_core::wire::local::{Slot, ToAgent};
use kvferry_core::wire::{LegId, PoolId};

use crate::gpu::loan_as;
use crate::rig::*;

pub fn cards(count: u64) -> Vec<CardInfo> {
    (0..count).map(|card| CardInfo { name: format!("card{card}"), target: remote(0, 0) }).collect()
}

/// Every card is near every worker.
pub fn hardware(count: u64) -> Hardware {
    let locator = Box::new(move |_: &_| (0..count).map(CardId).collect());
    Hardware { cards: cards(count), locator, has_keys: true }
}

pub fn claim_of(link: LinkId, rail: RailClaim) -> Claim {
    let transport = kvferry::Transport::Tls;
    Claim { link, secret: SECRET, transport, channel: None, rail: Some(rail) }
}

fn rig_with_a_card() -> Rig {
    let mut rig = Rig::new();
    rig.core = rig.core.with_hardware(hardware(1));
    rig
}

impl Rig {
    /// One turn of the card's thread.
    fn on_card(&mut self, events: impl FnOnce(&mut Card)) {
        let card = self.core.cards()[0].clone();
        let mut card = card.lock();
        card.begin(self.now);
        events(&mut card);
        card.finish(&mut self.actions);
        drop(card);
        self.core.stirred(self.now);
        self.settle();
    }

    /// A peer opens leg 1 to the worker, and is asked for a rail.
    fn ask_for_rail(&mut self, worker: Worker) -> Claim {
        let link = self.sink();
        self.sink_says(link, ToSource::Cards(cards(1)));
        let (near, open) = (Nearness { cards: vec![CardId(0)], others: true }, open(worker.pool));
        self.sink_says(link, ToSource::OpenStriped { leg: LegId(1), ring: RingId(1), open, near });
        for pair in take!(self, Action::Try(trial) => trial.pair) {
            self.core.tried(self.now, link, pair, Ok(()));
            self.settle();
        }
        claim_of(link, take!(self, Action::ToSink(_, ToSink::OpenRail { rail, .. }) => *rail)[0])
    }

    /// The worker pulls over a rail. Returns the link, the rail, the leg and a granted slot.
    fn pull_over_rail(&mut self, worker: Worker) -> (LinkId, RailId, LegId, Slot) {
        self.ask_for(worker, 2, open(PoolId(9)));
        let (link, leg, ring) = take!(self, Action::ToSource(link, ToSource::OpenStriped { leg, ring, .. })
            => (*link, *leg, *ring))[0];
        let rail = RailClaim { id: LinkId(77), card: CardId(0) };
        self.source_says(link, ToSink::OpenRail { rail, from: String::new() });
        let claim = take!(self, Action::Connect(connect) => connect.claim)[0];
        let accepted = Ok(Verdict::Accepted { version: 2 });
        let (_, rail) = self.core.rail_connected(self.now, link, &claim, accepted).unwrap();
        let need = ToSink::Need { lane: Lane { source: PoolId(9), ring } };
        self.on_card(|card| card.hear_source(rail, Ok(need)));
        (link, rail, leg, self.lent(rail)[0])
    }
}

#[test]
fn a_leg_is_asked_of_a_restarted_agent_again_only_if_none_of_its_slots_has_arrived() {
    for arrived in [false, true] {
        let mut rig = rig_with_a_card();
        let worker = rig.worker();
        let (link, rail, leg, slot) = rig.pull_over_rail(worker);
        if arrived {
            let filled = ToSink::Filled { leg, slot, chunk: chunk(1) };
            rig.on_card(|card| card.hear_source(rail, Ok(filled)));
        }
        rig.core.link_down(rig.now, link, &ErrorKind::PeerUnavailable.because("restarted"), true);
        rig.settle();
        let again = take!(rig, Action::ToSource(_, ToSource::OpenStriped { .. }) => ());
        assert_eq!((again.len(), rig.failures().len()), if arrived { (0, 1) } else { (1, 0) });
    }
}

#[test]
fn a_write_that_outlives_its_leg_keeps_its_slot_until_the_sink_grants_it_again() {
    let mut rig = rig_with_a_card();
    let worker = rig.worker();
    let claim = rig.ask_for_rail(worker);
    let (_, rail) = rig.core.rail_accepted(rig.now, &claim).unwrap();
    rig.settle();
    rig.on_card(|card| card.hear_sink(rail, Ok(loan(worker.pool, 1, 1))));
    let (_, slot) = rig.fills(worker)[0];
    let filled = ToAgent::Filled { slot, chunk: Some(chunk(1)) };
    rig.on_card(|card| card.handle_worker(worker.id, filled).unwrap());

    // So short a write travels on the rail's connection, where the card's next could overtake it.
    rig.sink_says(claim.link, ToSource::Close { leg: LegId(1) });
    let (near, open) = (Nearness { cards: vec![CardId(0)], others: true }, open(worker.pool));
    rig.sink_says(claim.link, ToSource::OpenStriped { leg: LegId(2), ring: RingId(1), open, near });
    rig.on_card(|card| card.written(rail, slot, Ok(())));
    assert_eq!(rig.fills(worker), []);

    let slot = take!(rig, Action::ToSink(_, ToSink::Filled { slot, .. }) => *slot)[0];
    rig.on_card(|card| card.hear_sink(rail, Ok(ToSource::Credit { slot })));
    assert_eq!(rig.fills(worker).len(), 1);
}

#[test]
fn carried_bytes_are_stored_in_a_returned_segment_only_for_a_worker_that_waits_for_them() {
    let mut rig = rig_with_a_card();
    let worker = rig.worker();
    let (_, rail, leg, wanted) = rig.pull_over_rail(worker);
    rig.on_card(|card| {
        for (leg, slot) in [(leg, wanted), (LegId(99), Slot { index: 1, ..wanted })] {
            card.hear_source(rail, Ok(ToSink::Carry { slot, bytes: vec![1] }));
            card.hear_source(rail, Ok(ToSink::Filled { leg, slot, chunk: chunk(1) }));
        }
        card.hear_source(rail, Ok(ToSink::Return { segment: wanted.segment }));
    });
    assert_eq!(take!(rig, Action::Store(_, slot, _) => *slot), [wanted]);
}

#[test]
fn a_rail_whose_connection_is_on_its_way_is_settled_only_once_it_cannot_write() {
    for admitted in [false, true] {
        let mut rig = rig_with_a_card();
        let worker = rig.worker();
        let claim = rig.ask_for_rail(worker);
        let (next, lost) = (rig.sink(), claim.rail.unwrap().id);
        let settled =
            |rig: &mut Rig| take!(rig, Action::ToSink(_, ToSink::Settled { link }) => *link);
        rig.sink_says(next, ToSource::Settle { link: lost });
        assert_eq!(settled(&mut rig), []);
        if admitted {
            rig.core.rail_accepted(rig.now, &claim).unwrap();
        }
        rig.lose(claim.link);
        if admitted {
            assert_eq!(settled(&mut rig), []);
            rig.core.link_quiet(lost);
            rig.settle();
        }
        assert_eq!(settled(&mut rig), [lost]);
    }
}

#[test]
fn a_need_that_came_too_late_for_one_leg_is_repeated_for_the_next() {
    let mut rig = rig_with_a_card();
    let worker = rig.worker();
    let claim = rig.ask_for_rail(worker);
    rig.core.rail_accepted(rig.now, &claim).unwrap();
    let needs = |rig: &mut Rig| {
        rig.settle();
        rig.on_card(|_| {});
        take!(rig, Action::ToSink(_, ToSink::Need { .. }) => ()).len()
    };
    assert_eq!(needs(&mut rig), 1);
    rig.sink_says(claim.link, ToSource::Close { leg: LegId(1) });
    let (near, open) = (Nearness { cards: vec![CardId(0)], others: true }, open(worker.pool));
    rig.sink_says(claim.link, ToSource::OpenStriped { leg: LegId(2), ring: RingId(1), open, near });
    assert_eq!(needs(&mut rig), 1);
}

#[test]
fn a_new_leg_waits_for_a_pair_that_failed_before_its_time_to_be_tried_again() {
    let mut rig = rig_with_a_card();
    let (worker, link) = (rig.worker(), rig.sink());
    rig.sink_says(link, ToSource::Cards(cards(2)));
    let open_leg = |rig: &mut Rig, leg| {
        let (near, open) = (Nearness { cards: vec![CardId(0)], others: true }, open(worker.pool));
        rig.sink_says(link, ToSource::OpenStriped { leg, ring: RingId(1), open, near });
    };
    let fail_trials = |rig: &mut Rig| {
        for pair in take!(rig, Action::Try(trial) => trial.pair) {
            rig.core.tried(rig.now, link, pair, Err(ErrorKind::Transport.because("down")));
            rig.settle();
        }
    };
    open_leg(&mut rig, LegId(1));
    fail_trials(&mut rig);
    rig.sink_says(link, ToSource::Close { leg: LegId(1) });
    fail_trials(&mut rig);

    rig.wait(std::time::Duration::from_millis(1));
    open_leg(&mut rig, LegId(2));
    assert_eq!(rig.closes(), []);
    fail_trials(&mut rig);
    assert_error(&rig.closes(), ErrorKind::Transport, "no network card");
}

#[test]
fn a_loan_goes_back_if_its_worker_dies_before_the_front_hears_that_the_way_must_be_opened() {
    let mut rig = Rig::new();
    let locator = Box::new(|_: &_| vec![CardId(1)]);
    rig.core = rig.core.with_hardware(Hardware { locator, ..hardware(2) });
    let worker = rig.worker_on(gpu(0));
    let claim = rig.ask_for_rail(worker);
    let (_, rail) = rig.core.rail_accepted(rig.now, &claim).unwrap();
    rig.settle();
    let (card, lent) =
        (rig.core.cards()[1].clone(), Lent::Device { handle: Some([0; 64]), insist: false });
    card.lock().hear_sink(rail, Ok(loan_as(lent, worker.pool, 1)));
    assert!(card.lock().finish(&mut rig.actions));

    rig.core.worker_gone(rig.now, worker.id);
    rig.settle();
    for segment in take!(rig, Action::Reach(reach) => reach.to.id) {
        rig.core.reached(rail, segment, Ok(()));
    }
    rig.wait(2 * limits::LOAN_IDLE);
    card.lock().finish(&mut rig.actions);
    assert_eq!(take!(rig, Action::ToSink(_, ToSink::Return { segment }) => segment.0), [1]);
}
