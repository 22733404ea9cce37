//! How KV heads are divided among tensor-parallel ranks.

use std::ops::Range;

use crate::error::{Result, ensure};

/// One set of KV heads spread over `tp_size` ranks.
///
/// KV shards over heads and never wider: once there are more ranks than heads, `replication`
/// consecutive ranks hold the same head.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sharding {
    /// How many different pieces there are.
    pub shards: u32,
    /// How many ranks hold each piece.
    pub replication: u32,
    /// How many heads each rank holds.
    pub heads_per_rank: u32,
}

impl Sharding {
    pub fn new(kv_heads: u32, tp_size: u32) -> Result<Self> {
        let (shards, larger) = (kv_heads.min(tp_size), kv_heads.max(tp_size));
        ensure!(
            shards > 0 && larger.is_multiple_of(shards),
            InvalidLayout,
            "a tensor-parallel size of {tp_size} does not fit {kv_heads} KV heads: \
             one must be a positive multiple of the other"
        );
        Ok(Self { shards, replication: tp_size / shards, heads_per_rank: kv_heads / shards })
    }

    /// The model's heads that `rank` holds.
    pub fn heads(self, rank: u32) -> Range<u32> {
        let first = rank / self.replication * self.heads_per_rank;
        first..first + self.heads_per_rank
    }

    /// The ranks that hold `head`.
    pub fn holders(self, head: u32) -> Range<u32> {
        let first = head / self.heads_per_rank * self.replication;
        first..first + self.replication
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn heads_are_split_until_each_rank_has_one_and_then_replicated() {
        assert_eq!(Sharding::new(6, 3).unwrap().heads(2), 4..6);
        let wide = Sharding::new(8, 16).unwrap();
        assert_eq!((wide.shards, wide.replication), (8, 2));
        assert_eq!(wide.heads(5), 2..3);
        assert_eq!(wide.holders(2), 4..6);
    }

    #[test]
    fn a_size_that_does_not_fit_the_heads_is_refused() {
        for (heads, tp) in [(6, 4), (4, 6), (0, 1), (1, 0)] {
            assert!(Sharding::new(heads, tp).is_err(), "{heads} heads, {tp} ranks");
        }
    }
}
