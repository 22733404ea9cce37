//! What a pool knows of keys that have no open offer.

use std::collections::{BTreeMap, VecDeque};

use super::releases::Releases;
use crate::limits;
use crate::wire::OfferEnd;
use crate::wire::ticket::Key;

#[derive(Debug)]
pub(super) enum Past {
    /// Decode spoke before the offer was made. With `doubtful`, it may have given up on an offer that
    /// never came, which must not end the offer of a retry.
    Early { releases: Releases, doubtful: bool },
    /// With `reusable`, another offer may follow.
    Ended { end: OfferEnd, reusable: bool },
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
        if !matches!(self.keys.get(&key), Some(Past::Ended { .. })) {
            if self.order.len() == limits::REMEMBERED_KEYS {
                self.order.pop_front().and_then(|oldest| self.keys.remove(&oldest));
            }
            self.order.push_back(key);
        }
        let early = || Past::Early { releases: Releases::default(), doubtful: false };
        self.keys.entry(key).or_insert_with(early)
    }

    pub fn get_mut(&mut self, key: &Key) -> Option<&mut Past> {
        self.keys.get_mut(key)
    }

    /// How the key's last offer ended.
    pub fn last_end(&self, key: &Key) -> Option<OfferEnd> {
        match self.keys.get(key)? {
            Past::Early { .. } => None,
            Past::Ended { end, .. } => Some(*end),
        }
    }

    /// Why a pull of the key need not wait for an offer, if so. One that is `patient` may be a retry,
    /// or another reader's, so what decode has said before does not concern it.
    pub fn verdict(&self, key: &Key, patient: bool) -> Option<OfferEnd> {
        match self.keys.get(key)? {
            Past::Early { releases, .. } => releases.unnamed_verdict().filter(|_| !patient),
            Past::Ended { end, reusable } => (!reusable).then_some(*end),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::geometry::Shard;

    #[test]
    fn only_the_latest_keys_are_remembered() {
        let mut history = History::default();
        let key = |n: usize| Key::new(n.to_le_bytes());
        for n in 0..=limits::REMEMBERED_KEYS {
            *history.entry(key(n)) = Past::Ended { end: OfferEnd::Revoked, reusable: false };
        }
        assert_eq!(history.verdict(&key(0), false), None);
        assert_eq!(history.verdict(&key(1), false), Some(OfferEnd::Revoked));
        assert_eq!(history.keys.len(), limits::REMEMBERED_KEYS);
    }

    #[test]
    fn early_releases_are_bounded_together_and_not_for_each_key() {
        let mut history = History::default();
        for n in 0..4 * limits::REMEMBERED_KEYS as u32 {
            let Past::Early { releases, .. } = history.entry(Key::new((n / 512).to_le_bytes()))
            else {
                unreachable!()
            };
            let rank = Shard { tp_rank: n % 512, tp_size: 1024, layers: 0..1, total_layers: 1 };
            releases.release_unnamed(&rank);
        }
        let ranks = history.keys.values().map(|past| match past {
            Past::Early { releases, .. } => releases.ranks(),
            Past::Ended { .. } => 0,
        });
        assert!((512..=limits::REMEMBERED_KEYS).contains(&ranks.sum()));
    }
}
