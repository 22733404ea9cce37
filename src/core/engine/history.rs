//! What a pool knows of keys that have no open offer, and which decode ranks are done with one.

use std::collections::{BTreeMap, VecDeque};

use rangemap::RangeSet;

use crate::geometry::Shard;
use crate::limits;
use crate::wire::OfferEnd;
use crate::wire::ticket::Key;

/// The decode ranks that have released an offer. They are not known beforehand: each release tells
/// how many there are.
#[derive(Debug, Default)]
pub(super) struct Releases {
    /// The released layers of each `(tp_size, tp_rank)`.
    layers: BTreeMap<(u32, u32), RangeSet<u32>>,
    declined: bool,
    complete: bool,
}

impl Releases {
    pub fn release(&mut self, rank: &Shard) {
        if rank.check().is_err() || self.layers.len() > 2 * limits::TP_SIZE as usize {
            return;
        }
        let Shard { tp_rank, tp_size, layers, total_layers } = rank.clone();
        self.layers.entry((tp_size, tp_rank)).or_default().insert(layers);
        let whole = |layers: &RangeSet<u32>| layers.gaps(&(0..total_layers)).next().is_none();
        self.complete |=
            (0..tp_size).all(|rank| self.layers.get(&(tp_size, rank)).is_some_and(whole));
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
    /// The key's entry, made if need be at the cost of the oldest.
    pub fn entry(&mut self, key: Key) -> &mut Past {
        if !self.keys.contains_key(&key) {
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
}
