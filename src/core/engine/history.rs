//! What a pool knows of keys that have no open offer, and which decode ranks are done with one.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use rangemap::RangeSet;

use crate::geometry::Shard;
use crate::limits;
use crate::wire::OfferEnd;
use crate::wire::ticket::Key;

/// Twice what one decode engine can have.
const MOST_RANKS: usize = 2 * limits::TP_SIZE as usize;

/// The decode ranks that have released an offer. They are not known beforehand: each release tells
/// how many there are.
#[derive(Debug, Default)]
pub(super) struct Releases {
    /// The released layers of each `(tp_size, tp_rank)`.
    layers: BTreeMap<(u32, u32), RangeSet<u32>>,
    /// The ranks whose next release comes from a pull for another prompt.
    strays: BTreeSet<(u32, u32)>,
    declined: bool,
    complete: bool,
}

impl Releases {
    pub fn release(&mut self, rank: &Shard) {
        let stray = self.strays.remove(&(rank.tp_size, rank.tp_rank));
        if stray || rank.check().is_err() || self.layers.len() > MOST_RANKS {
            return;
        }
        let Shard { tp_rank, tp_size, layers, total_layers } = rank.clone();
        self.layers.entry((tp_size, tp_rank)).or_default().insert(layers);
        let whole = |layers: &RangeSet<u32>| layers.gaps(&(0..total_layers)).next().is_none();
        self.complete |=
            (0..tp_size).all(|rank| self.layers.get(&(tp_size, rank)).is_some_and(whole));
    }

    pub fn void_next_release(&mut self, rank: &Shard) {
        if self.strays.len() <= MOST_RANKS {
            self.strays.insert((rank.tp_size, rank.tp_rank));
        }
    }

    pub fn decline(&mut self) {
        self.declined = true;
    }

    /// Why nobody will pull again, if so.
    pub fn verdict(&self) -> Option<OfferEnd> {
        match (self.complete, self.declined) {
            (true, _) => Some(OfferEnd::Released),
            (_, true) => Some(OfferEnd::Declined),
            _ => None,
        }
    }
}

#[derive(Debug)]
pub(super) enum Past {
    /// Decode spoke before the offer was made.
    Early(Releases),
    Ended(OfferEnd),
}

/// The latest keys that were mentioned or have ended.
#[derive(Debug, Default)]
pub(super) struct History {
    keys: BTreeMap<Key, Past>,
    order: VecDeque<Key>,
}

impl History {
    /// The key's entry, made if need be at the cost of the oldest. An early one grows with each
    /// release, so it takes a further place each time.
    pub fn entry(&mut self, key: Key) -> &mut Past {
        if !matches!(self.keys.get(&key), Some(Past::Ended(_))) {
            if self.order.len() == limits::REMEMBERED_KEYS {
                self.order.pop_front().and_then(|oldest| self.keys.remove(&oldest));
            }
            self.order.push_back(key);
        }
        self.keys.entry(key).or_insert_with(|| Past::Early(Releases::default()))
    }

    pub fn get_mut(&mut self, key: &Key) -> Option<&mut Past> {
        self.keys.get_mut(key)
    }

    /// Why a pull of the key cannot succeed, if that is known already.
    pub fn verdict(&self, key: &Key) -> Option<OfferEnd> {
        match self.keys.get(key)? {
            Past::Early(releases) => releases.verdict(),
            Past::Ended(end) => Some(*end),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_offer_is_released_only_by_every_rank_of_every_stage() {
        let mut releases = Releases::default();
        for (tp_rank, layers) in [(0, 0..3), (0, 0..3), (1, 3..8), (0, 3..8), (1, 0..3)] {
            assert_eq!(releases.verdict(), None);
            releases.release(&Shard { tp_rank, tp_size: 2, layers, total_layers: 8 });
        }
        assert_eq!(releases.verdict(), Some(OfferEnd::Released));
    }

    #[test]
    fn only_the_latest_keys_are_remembered() {
        let mut history = History::default();
        let key = |n: usize| Key::new(n.to_le_bytes());
        for n in 0..=limits::REMEMBERED_KEYS {
            *history.entry(key(n)) = Past::Ended(OfferEnd::Revoked);
        }
        assert_eq!(history.verdict(&key(0)), None);
        assert_eq!(history.verdict(&key(1)), Some(OfferEnd::Revoked));
        assert_eq!(history.keys.len(), limits::REMEMBERED_KEYS);
    }

    #[test]
    fn early_releases_are_bounded_together_and_not_for_each_key() {
        let mut history = History::default();
        for n in 0..4 * limits::REMEMBERED_KEYS as u32 {
            let Past::Early(releases) = history.entry(Key::new((n / 512).to_le_bytes())) else {
                unreachable!()
            };
            let rank = Shard { tp_rank: n % 512, tp_size: 1024, layers: 0..1, total_layers: 1 };
            releases.release(&rank);
        }
        let ranks = history.keys.values().map(|past| match past {
            Past::Early(releases) => releases.layers.len(),
            Past::Ended(_) => 0,
        });
        assert!((512..=limits::REMEMBERED_KEYS).contains(&ranks.sum()));
    }
}
