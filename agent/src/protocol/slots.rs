//! Passes to the right card what reaches the front thread about slots, and acts on the cards' reports.

use std::time::Instant;

use kvferry::Result;
use kvferry_core::wire::SegmentId;
use kvferry_core::wire::local::Slot;

use super::Core;
use super::action::Pair;
use super::card::Report;
use super::cards::SharedCard;
use super::ids::{CardId, LinkId, RailId};
use super::peer::{Claim, ToSink, Verdict};

impl Core {
    /// For the cards' own threads. After one has left something for the front, call `stirred`.
    pub fn cards(&self) -> &[SharedCard] {
        &self.cx.cards
    }

    /// Takes what the cards' threads have left for the front.
    pub fn stirred(&mut self, now: Instant) {
        self.cx.now = now;
        self.cx.each_card(|_| {});
    }

    /// The answer to an [`Action::Connect`](super::Action::Connect) whose claim is for a rail. Give the
    /// connection to the card that is named before taking the next action, or else close it.
    pub fn rail_connected(
        &mut self,
        now: Instant,
        link: LinkId,
        claim: &Claim,
        outcome: Result<Verdict, String>,
    ) -> Option<(CardId, RailId)> {
        self.cx.now = now;
        self.sink.rails.dialled((link, claim.rail?.id), outcome, &mut self.cx)
    }

    /// The same for a connection that has been told that its claim of a rail is accepted.
    pub fn rail_accepted(&mut self, now: Instant, claim: &Claim) -> Option<(CardId, RailId)> {
        self.cx.now = now;
        let (card, rail) = self.source.striping.admit(claim, &mut self.cx)?;
        self.source.unsettled.note(rail);
        Some((card, rail))
    }

    /// The answer to an [`Action::Try`](super::Action::Try).
    pub fn tried(&mut self, now: Instant, link: LinkId, pair: Pair, outcome: Result<()>) {
        self.cx.now = now;
        self.source.striping.tried(link, pair, outcome, &self.cx);
    }

    /// The answer to an [`Action::Reach`](super::Action::Reach).
    pub fn reached(&mut self, rail: RailId, segment: SegmentId, outcome: Result<()>) {
        let card = self.cx.card_where(|card| card.has_borrowed(rail, segment));
        self.cx.card(card, |card| card.reached(rail, segment, outcome));
    }

    /// The answer to an [`Action::Watch`](super::Action::Watch).
    pub fn peer_exited(&mut self, now: Instant, incarnation: u64) {
        self.cx.now = now;
        self.cx.each_card(|card| card.peer_exited(incarnation));
    }

    /// The answer to an [`Action::Inspect`](super::Action::Inspect).
    pub fn moving(&mut self, now: Instant, link: LinkId) {
        self.cx.now = now;
        self.cx.each_card(|card| card.writes_move(link));
        if self.cx.is_up(link) && self.cx.require_version_2(link).is_ok() {
            self.cx.tell_sink(link, ToSink::Writing);
        }
    }

    /// Whether the peer may now write `len` bytes to the slot, for a transport that can be told no.
    pub fn check_write(&self, link: LinkId, slot: Slot, len: usize) -> Result<()> {
        self.cx.peek(self.cx.owner_of(slot.segment), |card| card.check_write(link, slot, len))
    }

    /// The outcome of a write that the front thread was given. After a failed one nobody knows what has
    /// landed or will, so the link goes with it.
    pub fn written(&mut self, now: Instant, link: LinkId, slot: Slot, outcome: Result<()>) {
        self.cx.now = now;
        let card = self.cx.owner_of(slot.segment);
        match outcome {
            Ok(()) => self.cx.card(card, |card| card.written(link, slot, Ok(()))),
            // Unlike a write, a copy that has failed is over.
            Err(error) if link == LinkId::LOCAL => {
                if let Some(leg) = self.cx.card(card, |card| card.abandon(slot)) {
                    self.source.fail(leg, error, &mut self.cx);
                }
            }
            Err(error) => self.close_link(link, error),
        }
    }

    pub(super) fn take_report(&mut self, report: Report) {
        match report {
            Report::Act(action) => self.cx.act(action),
            Report::Doomed(link, error) => self.close_link(link, error),
            Report::Dismissed(worker, error) => self.dismiss(self.cx.now, worker, error),
            Report::RailDown(rail, ending) => {
                if !self.source.striping.rail_down(rail, &ending, &mut self.cx) {
                    self.sink.rails.rail_down(rail, &ending, &mut self.cx);
                }
            }
            Report::Moving(link) => self.moving(self.cx.now, link),
            Report::Paced(link) => self.source.striping.look_again(link, &mut self.cx),
            // A peer that may not be dialled now is tried again.
            Report::Absent(address) => drop(self.sink.routes.link(address, &mut self.cx)),
        }
    }
}
