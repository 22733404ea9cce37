//! The part of the status that is about network cards, and their rails to peers.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::protocol::card::{Counts, Moved};
use crate::protocol::source::PairState;
use crate::protocol::{CardId, Core, LinkId, RailId};

/// The bytes are those of the slots that the card has carried since the agent started.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CardStatus {
    pub name: String,
    pub state: CardState,
    pub bytes_sent: u64,
    pub bytes_received: u64,
    /// How many of its rails have failed.
    pub errors: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CardState {
    Up,
    /// A rail of the card has failed, and it has no other.
    Failed,
    /// It has been tried, and reaches no card of any connected peer.
    Unreachable,
}

/// A card here and a card of a peer's. The bytes count from when the rail was opened.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RailStatus {
    pub card: String,
    /// As the peer words it.
    pub peer_card: String,
    pub direction: RailDirection,
    pub state: RailState,
    pub bytes_sent: u64,
    pub bytes_received: u64,
}

/// What the card here does on a rail.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RailDirection {
    Sending,
    Receiving,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RailState {
    /// It carries slots whenever a leg needs it.
    Open,
    /// The two cards reach each other, but no leg has needed them.
    Reachable,
    Trying,
    Unreachable,
}

impl CardState {
    /// As in JSON.
    pub fn name(self) -> &'static str {
        match self {
            Self::Up => "up",
            Self::Failed => "failed",
            Self::Unreachable => "unreachable",
        }
    }
}

impl RailState {
    /// As in JSON.
    pub fn name(self) -> &'static str {
        match self {
            Self::Open => "open",
            Self::Reachable => "reachable",
            Self::Trying => "trying",
            Self::Unreachable => "unreachable",
        }
    }
}

impl Core {
    /// `rails` are those to all peers.
    pub(super) fn card_status(&self, counts: &[Counts], rails: &[&RailStatus]) -> Vec<CardStatus> {
        let cards = self.cx.hardware.iter().flat_map(|hardware| &hardware.cards);
        let status = cards.zip(counts).zip(&self.cx.health).map(|((card, counts), health)| {
            let mut own = rails.iter().filter(|rail| rail.card == card.name).peekable();
            let state = if health.troubled && health.open_rails == 0 {
                CardState::Failed
            } else if own.peek().is_some() && own.all(|it| it.state == RailState::Unreachable) {
                CardState::Unreachable
            } else {
                CardState::Up
            };
            CardStatus {
                name: card.name.clone(),
                state,
                bytes_sent: counts.carried.sent,
                bytes_received: counts.carried.received,
                errors: health.errors,
            }
        });
        status.collect()
    }

    pub(super) fn rail_status(&self, link: LinkId) -> Vec<RailStatus> {
        let receiving = self.sink.rails.of(link).filter(|rail| rail.id.is_some()).map(|rail| {
            let state = (RailDirection::Receiving, RailState::Open);
            self.one_rail((rail.card, &rail.from), state, rail.id)
        });
        self.sending_rails(link).into_iter().chain(receiving).collect()
    }

    /// Two cards that each have an open rail to another are left out. Such pairs are most of those
    /// that are ever tried, and nothing depends on them.
    fn sending_rails(&self, link: LinkId) -> Vec<RailStatus> {
        let Some(rails) = self.source.striping.rails.get(&link) else { return Vec::new() };
        let open = rails.pairs.iter().filter(|(_, state)| matches!(state, PairState::Open(..)));
        let (ours, theirs): (BTreeSet<_>, BTreeSet<_>) =
            open.map(|(pair, _)| (pair.source, pair.sink)).unzip();
        let shown = rails.pairs.iter().filter_map(|(pair, state)| {
            let (state, rail) = match *state {
                PairState::Open(rail, _) => (RailState::Open, Some(rail)),
                _ if ours.contains(&pair.source) && theirs.contains(&pair.sink) => return None,
                PairState::Reachable | PairState::Opening(_) => (RailState::Reachable, None),
                PairState::Trying { again: false, .. } => (RailState::Trying, None),
                PairState::Trying { .. } | PairState::Failed { .. } => {
                    (RailState::Unreachable, None)
                }
            };
            let cards = (pair.source, &*rails.theirs[pair.sink.0 as usize].name);
            Some(self.one_rail(cards, (RailDirection::Sending, state), rail))
        });
        shown.collect()
    }

    fn one_rail(
        &self,
        (card, peer_card): (CardId, &str),
        (direction, state): (RailDirection, RailState),
        rail: Option<RailId>,
    ) -> RailStatus {
        let moved = rail.map(|rail| self.cx.peek(card, |card| card.moved_on(rail)));
        let Moved { sent: bytes_sent, received: bytes_received } = moved.unwrap_or_default();
        let (card, peer_card) = (self.cx.card_name(card).into(), peer_card.into());
        RailStatus { card, peer_card, direction, state, bytes_sent, bytes_received }
    }
}
