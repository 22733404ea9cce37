//! What a pool knows of keys that have no open offer.

use std::collections::{BTreeMap, VecDeque};
use std::mem::take;

use super::releases::Releases;
use crate::limits;
use crate::wire::OfferEnd;
use crate::wire::leg::News;
use crate::wire::ticket::Key;

#[derive(Debug, Default)]
struct Past {
    /// How its last offer ended, and whether another may follow.
    end: Option<(OfferEnd, bool)>,
    /// All that decode has said before the first offer.
    releases: Releases,
    /// What it has said since the last offer that holds for any offer of the same prompt. A pull that
    /// gave up, or that an earlier offer served, must not end the offer of a retry.
    unneeded: Vec<([u8; 16], News)>,
}

/// The latest keys that were mentioned or have ended.
#[derive(Debug, Default)]
pub(super) struct History {
    keys: BTreeMap<Key, Past>,
    order: VecDeque<Key>,
}

impl History {
    /// The key's entry, made if need be. An entry grows with each release, so it takes a further place
    /// each time, at the cost of the oldest.
    fn entry(&mut self, key: Key) -> &mut Past {
        if self.order.len() == limits::REMEMBERED_KEYS {
            self.order.pop_front().and_then(|oldest| self.keys.remove(&oldest));
        }
        self.order.push_back(key);
        self.keys.entry(key).or_default()
    }

    /// Whether the key has had its only offer.
    pub fn is_spent(&self, key: &Key) -> bool {
        matches!(self.keys.get(key), Some(Past { end: Some((_, false)), .. }))
    }

    pub fn ended(&mut self, key: Key, end: OfferEnd, reusable: bool) {
        *self.entry(key) = Past { end: Some((end, reusable)), ..Past::default() };
    }

    /// Keeps what decode says of an offer that may be yet to come.
    pub fn foresee(&mut self, key: Key, news: News) {
        let is_first = self.last_end(&key).is_none();
        match news {
            News::Renew(_) | News::Expect { .. } => {}
            News::Done { unneeded: true, fingerprint, .. } if !self.is_spent(&key) => {
                let past = self.entry(key);
                past.releases.count(&news);
                past.unneeded.push((fingerprint, news));
            }
            _ if is_first => self.entry(key).releases.count(&news),
            _ => {}
        }
    }

    /// The releases that a new offer starts with. `fingerprint` is the digest of a reusable offer's.
    pub fn take_releases(&mut self, key: &Key, fingerprint: Option<[u8; 16]>) -> Releases {
        let Some(past) = self.keys.get_mut(key) else { return Releases::default() };
        let (all, unneeded) = (take(&mut past.releases), take(&mut past.unneeded));
        let Some(own) = fingerprint else { return all };
        let mut releases = Releases::default();
        unneeded.iter().filter(|(theirs, _)| *theirs == own).for_each(|(_, it)| releases.count(it));
        releases
    }

    /// How the key's last offer ended.
    pub fn last_end(&self, key: &Key) -> Option<OfferEnd> {
        Some(self.keys.get(key)?.end?.0)
    }

    /// Why a pull of the key need not wait for an offer, if so. One that is `patient` may be a retry,
    /// or another reader's, so what decode has said before does not concern it.
    pub fn verdict(&self, key: &Key, patient: bool) -> Option<OfferEnd> {
        let past = self.keys.get(key)?;
        match past.end {
            None => past.releases.unnamed_verdict().filter(|_| !patient),
            Some((end, reusable)) => (!reusable).then_some(end),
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
            history.ended(key(n), OfferEnd::Revoked, false);
        }
        assert_eq!(history.verdict(&key(0), false), None);
        assert_eq!(history.verdict(&key(1), false), Some(OfferEnd::Revoked));
        assert_eq!(history.keys.len(), limits::REMEMBERED_KEYS);
    }

    #[test]
    fn early_releases_are_bounded_together_and_not_for_each_key() {
        let mut history = History::default();
        for n in 0..4 * limits::REMEMBERED_KEYS as u32 {
            let rank = Shard { tp_rank: n % 512, tp_size: 1024, layers: 0..1, total_layers: 1 };
            history.foresee(Key::new((n / 512).to_le_bytes()), News::Release(rank));
        }
        let ranks = history.keys.values().map(|past| past.releases.ranks());
        assert!((512..=limits::REMEMBERED_KEYS).contains(&ranks.sum()));
    }
}
