//! What a worker's caller knows of its transfers. It keeps their deadlines by the manual's rules, apart
//! from the engine.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use kvferry::Key;
use kvferry_core::engine::{OfferId, PullId};
use kvferry_core::wire::frame::Message;
use kvferry_core::wire::leg::{News, Notice, Reply, Request};
use kvferry_core::wire::local::{Slot, ToAgent, ToWorker};
use kvferry_core::wire::{ChannelId, LegId, PoolId};

use crate::cache::Sequence;

#[derive(Default)]
pub struct Ledger {
    /// Keys are counted anew for each pool, so only its id tells an old ticket from a new one.
    pub keys: u64,
    pub offers: BTreeMap<OfferId, Offered>,
    pub pulls: BTreeMap<PullId, Pulling>,
    legs: BTreeMap<LegId, (PoolId, Key)>,
    /// Those on channels, by the pulling worker's names for them.
    channel_legs: BTreeMap<(ChannelId, LegId), (PoolId, Key)>,
    fills: BTreeMap<Slot, LegId>,
    /// The legs of its pulls that have been answered, and the card of each one's latest slot.
    answered: BTreeSet<LegId>,
    cards: BTreeMap<LegId, usize>,
}

pub struct Offered {
    pub name: (PoolId, Key),
    pub sequence: Sequence,
    pub deadline: Instant,
    pub last_deadline: Instant,
}

pub struct Pulling {
    pub sequence: Sequence,
    pub deadline: Instant,
    pub right_fingerprint: bool,
}

impl Offered {
    pub fn extend(&mut self, now: Instant, until: Instant) {
        if now < self.deadline {
            self.deadline = self.deadline.max(until).min(self.last_deadline);
        }
    }
}

impl Ledger {
    pub fn hear(&mut self, now: Instant, message: &ToWorker) {
        match message {
            ToWorker::Open { leg, open } => {
                self.legs.insert(*leg, (open.source, open.request.read::<Request>().unwrap().key));
            }
            ToWorker::Fill { leg, slot, .. } => drop(self.fills.insert(*slot, *leg)),
            ToWorker::Reply { leg, .. } => drop(self.answered.insert(*leg)),
            ToWorker::Notify { pool, notice } => {
                if let Notice { key, news: News::Renew(lease) } = notice.read().unwrap() {
                    let offers =
                        self.offers.values_mut().filter(|offer| offer.name == (*pool, key));
                    offers.for_each(|offer| offer.extend(now, now + lease));
                }
            }
            _ => {}
        }
    }

    /// What is of note in a slot's arrival by a card's queue.
    pub fn arrived_by(&mut self, leg: LegId, card: usize) -> Option<&'static str> {
        let striped = self.cards.insert(leg, card).is_some_and(|before| before != card);
        let early = !self.answered.contains(&leg);
        early.then_some("slot ahead of its reply").or(striped.then_some("leg striped"))
    }

    pub fn hear_peer(&mut self, channel: ChannelId, message: &Message) {
        if let Message::Open { leg, open } = message {
            let key = open.request.read::<Request>().unwrap().key;
            self.channel_legs.insert((channel, *leg), (open.source, key));
        }
    }

    pub fn forget_legs(&mut self) {
        self.channel_legs.clear();
        self.legs.clear();
        self.fills.clear();
    }

    /// The library vouches for bytes only while their lease holds.
    pub fn assert_leased(&self, now: Instant, message: &ToAgent) {
        let leg = match message {
            ToAgent::Filled { slot, chunk: Some(_) } => &self.fills[slot],
            ToAgent::Reply { leg, reply } if reply.read() == Ok(Reply::Confirmed) => leg,
            _ => return,
        };
        self.assert_holds(now, self.legs[leg]);
    }

    pub fn assert_frame_leased(&self, now: Instant, channel: ChannelId, leg: LegId) {
        self.assert_holds(now, self.channel_legs[&(channel, leg)]);
    }

    fn assert_holds(&self, now: Instant, name: (PoolId, Key)) {
        let holds = |offer: &Offered| offer.name == name && now < offer.deadline;
        assert!(self.offers.values().any(holds), "bytes were vouched for after their lease");
    }

    /// With no copy or read running, nothing is overdue, and the engine will wake in time for the rest.
    pub fn assert_punctual(&self, now: Instant, wake: Option<Instant>) {
        let leases = self.offers.values().map(|offer| offer.deadline);
        if let Some(first) = leases.chain(self.pulls.values().map(|pull| pull.deadline)).min() {
            assert!(now < first, "a transfer is open past its deadline");
            assert!(wake.is_some_and(|wake| wake <= first), "no timer is set for a deadline");
        }
    }
}
