//! One tensor of a layer's cache, and its size.

use std::ops::RangeInclusive;

use crate::plan::KvDtype;
use crate::plan::config::Config;
use kvferry_core::error::Result;

/// A number of heads or channels, with the field that gives it, for messages.
#[derive(Clone, Debug, PartialEq)]
pub(in crate::plan) struct Count {
    pub value: u128,
    pub field: String,
}

/// A tensor of entries × heads × values. Ranks divide the heads, and copy them once there are more
/// ranks than heads.
#[derive(Clone, Debug)]
pub(in crate::plan) struct Store {
    pub(super) entries: Entries,
    pub(super) heads: u128,
    pub(super) values: u128,
    pub(super) width: Width,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Entries {
    /// One for each token, up to this many.
    Latest(u128),
    /// One for each whole run of this many tokens.
    Every(u128),
    /// This many, whatever the context.
    Fixed(u128),
}

/// The type of a store's values.
#[derive(Clone, Copy, Debug)]
pub(super) enum Width {
    Kv,
    /// The type that the model computes in.
    Compute,
    F32,
}

impl Count {
    pub(super) fn read(config: &Config, field: &str, range: RangeInclusive<u128>) -> Result<Self> {
        Ok(Self { value: config.required(field, range)?, field: config.name(field) })
    }
}

impl Store {
    /// A store that every rank holds whole.
    pub(super) fn whole(entries: Entries, values: u128, width: Width) -> Self {
        Self { entries, heads: 1, values, width }
    }

    /// The bytes on one of `ranks` tensor-parallel ranks.
    pub fn bytes(&self, ctx: u64, ranks: u128, kv_dtype: KvDtype) -> u128 {
        let entries = match self.entries {
            Entries::Latest(most) => most.min(ctx.into()),
            Entries::Every(tokens) => u128::from(ctx) / tokens,
            Entries::Fixed(entries) => entries,
        };
        let width = match self.width {
            Width::Kv => kv_dtype.bytes(),
            Width::Compute => kv_dtype.compute_bytes(),
            Width::F32 => KvDtype::F32.bytes(),
        };
        entries * self.heads.div_ceil(ranks) * self.values * width
    }
}
