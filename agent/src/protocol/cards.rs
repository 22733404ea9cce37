//! An agent's cards, as its front thread holds them.

use std::fmt;
use std::sync::Arc;

use kvferry::Error;
use parking_lot::Mutex;

use super::action::Place;
use super::card::Card;
use super::ids::CardId;
use super::peer::CardInfo;

/// A card's state, which its own thread and the front thread both drive. Neither does any I/O with
/// the lock held.
pub type SharedCard = Arc<Mutex<Card>>;

/// Names the cards that are nearest to a worker's memory, the best first.
pub type Locator = Box<dyn Fn(&Place) -> Vec<CardId>>;

/// The network cards of an agent that has any.
pub struct Hardware {
    pub cards: Vec<CardInfo>,
    pub locator: Locator,
    /// Whether a write needs its segment's key, so that a new key stops it.
    pub has_keys: bool,
}

impl fmt::Debug for Hardware {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.cards.fmt(f)
    }
}

/// How a card's rails have fared.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Health {
    pub errors: u64,
    pub open_rails: usize,
    /// Whether a rail has failed since one was last opened.
    pub troubled: bool,
}

impl Health {
    pub fn opened(&mut self, name: &str) {
        self.open_rails += 1;
        if std::mem::take(&mut self.troubled) {
            tracing::info!(card = name, "a card is in use again");
        }
    }

    /// A card that is lost takes a rail to every peer with it, so only the first is logged.
    pub fn failed(&mut self, name: &str, peer: std::net::SocketAddr, error: &Error) {
        self.errors += 1;
        if !std::mem::replace(&mut self.troubled, true) {
            let error = error.to_string();
            tracing::warn!(card = name, %peer, ?error, "a card, or its path to a peer, has failed");
        }
    }
}
