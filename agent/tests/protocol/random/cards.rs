//! The monkey's part as the cards' threads, and as the far ends of their rails.

use kvferry_agent::protocol::peer::{Nearness, RailClaim, ToSink, ToSource};
use kvferry_agent::protocol::{Card, CardId, LinkId, RailId, RingId, WorkerId};
use kvferry_core::wire::LegId;
use kvferry_core::wire::local::{Slot, ToAgent};

use super::Monkey;
use crate::rails::{cards, claim_of};

impl Monkey {
    /// One turn of a card's thread. The front thread may not look until later.
    pub(super) fn on_card(&mut self, id: CardId, events: impl FnOnce(&mut Card)) {
        let (card, mut actions) = (self.core.cards()[id.0 as usize].clone(), Vec::new());
        let mut card = card.lock();
        card.begin(self.now);
        events(&mut card);
        let stirs = card.finish(&mut actions);
        drop(card);
        actions.into_iter().for_each(|action| self.take(action));
        if stirs && self.rng.bool() {
            self.core.stirred(self.now);
        }
    }

    /// On a link or on a rail, whichever it is.
    pub(super) fn hear_sink(&mut self, link: LinkId, message: ToSource) {
        match self.rails.get(&link) {
            Some(&(card, _)) => self.on_card(card, |card| card.hear_sink(link, Ok(message))),
            None => self.core.handle_as_source(self.now, link, message),
        }
    }

    pub(super) fn hear_source(&mut self, link: LinkId, message: ToSink) {
        match self.rails.get(&link) {
            Some(&(card, _)) => self.on_card(card, |card| card.hear_source(link, Ok(message))),
            None => self.core.handle_as_sink(self.now, link, message),
        }
    }

    /// By the socket, or now and then by the queue to any card.
    pub(super) fn hear_worker(&mut self, worker: WorkerId, message: ToAgent) {
        if self.cards == 0 || self.rng.u32(..4 * self.cards as u32) > 0 {
            return self.core.handle_worker(self.now, worker, message);
        }
        let card = CardId(self.rng.u64(..self.cards));
        self.on_card(card, |card| {
            if let Err(error) = card.handle_worker(worker, message) {
                card.dismiss(worker, error);
            }
        });
    }

    pub(super) fn written(&mut self, link: LinkId, slot: Slot) {
        let outcome = self.outcome(());
        match self.rails.get(&link) {
            Some(&(card, _)) => self.on_card(card, |card| card.written(link, slot, outcome)),
            None => self.core.written(self.now, link, slot, outcome),
        }
    }

    fn card(&mut self) -> CardId {
        CardId(if self.rng.u32(..40) == 0 { self.id() } else { self.rng.u64(..self.cards.max(1)) })
    }

    pub(super) fn rail_claim(&mut self) -> RailClaim {
        RailClaim { id: LinkId(self.rng.u64(..60)), card: self.card() }
    }

    pub(super) fn claim_rail(&mut self, link: LinkId, rail: RailClaim) {
        let opened = self.core.rail_accepted(self.now, &claim_of(link, rail));
        self.open_rail(opened, false);
    }

    pub(super) fn open_rail(&mut self, opened: Option<(CardId, RailId)>, pulls: bool) {
        if let Some((card, rail)) = opened {
            assert_eq!(self.rails.insert(rail, (card, pulls)), None);
        }
    }

    pub(super) fn sink_speaks_of_rails(&mut self, link: LinkId) {
        let message = match self.rng.u32(..40) {
            0 => ToSource::Cards(cards(self.rng.u64(..100))),
            1 => ToSource::NoRails,
            2 => ToSource::Pong,
            3 => {
                let rail = self.rail_claim();
                return self.claim_rail(link, rail);
            }
            _ => {
                let count = if self.rng.u32(..40) == 0 { 0 } else { self.rng.usize(1..4) };
                let cards = (0..count).map(|_| self.card()).collect();
                let near = Nearness { cards, others: self.rng.bool() };
                let (leg, ring) = (LegId(self.rng.u64(..200)), RingId(self.id()));
                ToSource::OpenStriped { leg, ring, open: self.open(), near }
            }
        };
        self.hear_sink(link, message);
    }

    pub(super) fn source_speaks_of_rails(&mut self, link: LinkId) {
        let message = match self.rng.u32(..8) {
            0 => ToSink::Retire,
            1 => ToSink::Ping,
            2 => ToSink::OpenRail {
                rail: self.rail_claim(),
                from: "€".repeat(self.rng.usize(..50)),
            },
            _ => ToSink::Widen { lane: self.lane(), segments: self.id() as u32 },
        };
        self.hear_source(link, message);
    }

    pub(super) fn disturb_a_rail(&mut self) {
        let Some((&rail, &(card, pulls))) = self.rng.choice(&self.rails) else { return };
        match (self.rng.u32(..8), pulls) {
            (0, _) => self.on_card(card, |card| card.rail_lost(rail)),
            (1..4, true) => self.source_says(rail),
            (1..3, false) => self.sink_says(rail),
            (_, true) => self.source_speaks_of_rails(rail),
            (_, false) => {
                let segment = self.slot().segment;
                self.hear_sink(rail, ToSource::Recall { segment });
            }
        }
    }
}
