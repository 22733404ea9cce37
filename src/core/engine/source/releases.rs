//! Which readers are done with an offer. A reader is one decode engine, with all of its ranks.

use std::collections::{BTreeMap, BTreeSet};

use rangemap::RangeSet;

use crate::error::{Result, ensure};
use crate::geometry::Shard;
use crate::limits;
use crate::wire::OfferEnd;
use crate::wire::leg::{News, ReaderId};

/// Of all readers that are not done yet: sixteen engines of the largest size.
const MOST_RANKS: usize = 16 * limits::TP_SIZE as usize;
/// For each reader that an offer can ask for, one that died first.
const MOST_READERS: usize = 2 * limits::READERS;

/// The ranks that have released an offer. They are not known beforehand: each release tells how many
/// its reader has.
#[derive(Debug, Default)]
pub(super) struct Releases {
    readers: BTreeMap<ReaderId, Reader>,
    /// The entries in all the readers' `layers`.
    ranks: usize,
    /// How many readers have an `end`, and whether any of those has released.
    done: usize,
    released: bool,
    /// The ranks whose next release comes from a pull for another prompt.
    strays: BTreeSet<(u32, u32)>,
}

#[derive(Debug, Default)]
struct Reader {
    /// The released layers of each `(tp_size, tp_rank)`.
    layers: BTreeMap<(u32, u32), RangeSet<u32>>,
    end: Option<OfferEnd>,
}

impl Releases {
    /// Makes room for a reader that is about to be served.
    pub fn admit(&mut self, reader: ReaderId) -> Result<()> {
        ensure!(
            self.readers.len() < MOST_READERS || self.readers.contains_key(&reader),
            Limit,
            "the offer has had {MOST_READERS} readers, which is the limit; give all ranks of an \
             engine the same reader, or offer to any number"
        );
        self.readers.entry(reader).or_default();
        Ok(())
    }

    pub fn count(&mut self, news: &News) {
        match news {
            News::Release(rank) => self.release_unnamed(rank),
            News::Done { reader, rank, unwanted, .. } => self.release(*reader, rank, unwanted),
            News::Decline => self.decline(ReaderId::default()),
            News::DeclineAs(reader) => self.decline(*reader),
            News::Renew(_) | News::Expect { .. } => {}
        }
    }

    /// A release by a pull that names no reader.
    fn release_unnamed(&mut self, rank: &Shard) {
        if !self.strays.remove(&(rank.tp_size, rank.tp_rank)) {
            self.release(ReaderId::default(), rank, &[]);
        }
    }

    /// `unwanted` has a bit for each of the model's layers that needs no release.
    fn release(&mut self, id: ReaderId, rank: &Shard, unwanted: &[u8]) {
        if rank.check().is_err() || self.ranks >= MOST_RANKS || self.admit(id).is_err() {
            return;
        }
        let reader = self.readers.entry(id).or_default();
        if reader.end == Some(OfferEnd::Released) {
            return;
        }
        let Shard { tp_rank, tp_size, layers, total_layers } = rank.clone();
        let released = reader.layers.entry((tp_size, tp_rank)).or_insert_with(|| {
            self.ranks += 1;
            RangeSet::new()
        });
        released.insert(layers);
        let bits = (0..8 * unwanted.len() as u32)
            .filter(|at| unwanted[*at as usize / 8] >> (at % 8) & 1 == 1);
        released.extend(bits.map(|layer| layer..layer + 1));

        let whole = |layers: &RangeSet<u32>| layers.gaps(&(0..total_layers)).next().is_none();
        if (0..tp_size).all(|rank| reader.layers.get(&(tp_size, rank)).is_some_and(whole)) {
            self.ranks -= std::mem::take(&mut reader.layers).len();
            self.done += usize::from(reader.end.replace(OfferEnd::Released).is_none());
            self.released = true;
        }
    }

    pub fn void_next_release(&mut self, rank: &Shard) {
        if self.strays.len() <= MOST_RANKS {
            self.strays.insert((rank.tp_size, rank.tp_rank));
        }
    }

    fn decline(&mut self, id: ReaderId) {
        if self.admit(id).is_ok()
            && let Some(Reader { end: end @ None, .. }) = self.readers.get_mut(&id)
        {
            *end = Some(OfferEnd::Declined);
            self.done += 1;
        }
    }

    /// Why nobody will pull an offer for this many readers again, if so.
    pub fn verdict(&self, readers: usize) -> Option<OfferEnd> {
        let end = if self.released { OfferEnd::Released } else { OfferEnd::Declined };
        (self.done >= readers).then_some(end)
    }

    /// Why the reader that has no name will not pull again, if so.
    pub fn unnamed_verdict(&self) -> Option<OfferEnd> {
        self.readers.get(&ReaderId::default())?.end
    }

    #[cfg(test)]
    pub fn ranks(&self) -> usize {
        self.ranks
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rank(tp_rank: u32, layers: std::ops::Range<u32>) -> Shard {
        Shard { tp_rank, tp_size: 2, layers, total_layers: 8 }
    }

    #[test]
    fn an_offer_is_released_only_by_every_rank_of_every_stage() {
        let mut releases = Releases::default();
        for (tp_rank, layers) in [(0, 0..3), (0, 0..3), (1, 3..8), (0, 3..8), (1, 0..3)] {
            assert_eq!(releases.verdict(1), None);
            releases.release_unnamed(&rank(tp_rank, layers));
        }
        assert_eq!(releases.verdict(1), Some(OfferEnd::Released));
    }

    #[test]
    fn readers_share_no_release_and_none_counts_twice() {
        let ([a, b, c], mut releases) =
            (["a", "b", "c"].map(|name| ReaderId::new(Some(name))), Releases::default());
        releases.release(a, &rank(0, 0..8), &[]);
        releases.release(b, &rank(1, 0..8), &[]);
        assert_eq!(releases.verdict(1), None);
        for _ in 0..2 {
            (0..2).for_each(|tp_rank| releases.release(b, &rank(tp_rank, 0..8), &[]));
            releases.decline(b);
        }
        assert_eq!((releases.verdict(1), releases.verdict(2)), (Some(OfferEnd::Released), None));
        releases.decline(c);
        assert_eq!(releases.verdict(2), Some(OfferEnd::Released));
    }

    #[test]
    fn a_reader_past_the_limit_is_refused() {
        let (mut releases, reader) =
            (Releases::default(), |n: usize| ReaderId::new(Some(&n.to_string())));
        (0..MOST_READERS).try_for_each(|n| releases.admit(reader(n))).unwrap();
        assert!(releases.admit(reader(MOST_READERS)).is_err() && releases.admit(reader(0)).is_ok());
    }
}
