//! How a caller describes a pool's place in the model.

use super::{Context, CpDivides};

/// Which part of the model a pool holds. The default is a whole, unsharded model.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct PoolOptions {
    pub(crate) kv_heads: Option<u32>,
    pub(crate) tp_rank: u32,
    pub(crate) tp_size: u32,
    pub(crate) cp_rank: u32,
    pub(crate) context: Context,
    pub(crate) first_layer: u32,
    pub(crate) total_layers: Option<u32>,
    pub(crate) groups: Option<Vec<Group>>,
    pub(crate) direct: bool,
}

impl Default for PoolOptions {
    fn default() -> Self {
        Self {
            kv_heads: None,
            tp_rank: 0,
            tp_size: 1,
            cp_rank: 0,
            context: Context::default(),
            first_layer: 0,
            total_layers: None,
            groups: None,
            direct: false,
        }
    }
}

impl PoolOptions {
    /// The KV heads of the whole model; 1 for MLA. Required when one of several ranks holds a single
    /// head, which may be its own or a replica.
    pub fn kv_heads(self, kv_heads: u32) -> Self {
        Self { kv_heads: Some(kv_heads), ..self }
    }

    /// This worker's tensor-parallel rank.
    pub fn tp_rank(self, tp_rank: u32) -> Self {
        Self { tp_rank, ..self }
    }

    /// The number of tensor-parallel ranks.
    pub fn tp_size(self, tp_size: u32) -> Self {
        Self { tp_size, ..self }
    }

    /// Makes this worker rank `cp_rank` of `cp_size` context-parallel ranks that have the same
    /// `tp_rank`, and take turns of `tokens` each. A rank's blocks hold its own tokens only, in order.
    pub fn cp_interleaved(self, cp_rank: u32, cp_size: u32, tokens: u32) -> Self {
        let interleave = (cp_size != 1).then_some(tokens);
        Self { cp_rank, context: Context { size: cp_size, interleave }, ..self }
    }

    /// As [`cp_interleaved`](Self::cp_interleaved), for ranks that each hold one stretch of a sequence:
    /// its length divided by `cp_size`, rounded up.
    pub fn cp_split(self, cp_rank: u32, cp_size: u32) -> Self {
        Self { cp_rank, context: Context { size: cp_size, interleave: None }, ..self }
    }

    /// The model's index of the pool's first layer.
    pub fn first_layer(self, first_layer: u32) -> Self {
        Self { first_layer, ..self }
    }

    /// The layers of the whole model. By default the pool's last layer is the model's last.
    pub fn total_layers(self, total_layers: u32) -> Self {
        Self { total_layers: Some(total_layers), ..self }
    }

    /// The cache groups of a hybrid model. Each layer belongs to exactly one, and offers and pulls
    /// pass one block table for each.
    pub fn groups(self, groups: impl IntoIterator<Item = Group>) -> Self {
        Self { groups: Some(groups.into_iter().collect()), ..self }
    }

    /// Lets the agent map the pool, so that RDMA can read long runs straight into their blocks. The
    /// planes must lie in shareable [`HostStorage`](crate::storage::HostStorage) or in
    /// [`DeviceStorage`](crate::storage::DeviceStorage).
    pub fn direct(self, direct: bool) -> Self {
        Self { direct, ..self }
    }
}

/// Layers that share a shape and a block table.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Group {
    pub(crate) layers: Vec<usize>,
    pub(crate) kv_heads: Option<u32>,
    pub(crate) window: Option<u32>,
    pub(crate) opaque: Option<String>,
    pub(crate) tokens_per_entry: u32,
    pub(crate) circular: Option<u32>,
    pub(crate) state: bool,
    pub(crate) replicated: bool,
    pub(crate) cp_divides: Option<CpDivides>,
}

impl Group {
    /// A group of full-attention layers, given as indices into the pool's own list of layers.
    pub fn new(layers: impl IntoIterator<Item = usize>) -> Self {
        Self {
            layers: layers.into_iter().collect(),
            kv_heads: None,
            window: None,
            opaque: None,
            tokens_per_entry: 1,
            circular: None,
            state: false,
            replicated: false,
            cp_divides: None,
        }
    }

    /// The model's KV heads in these layers, where they differ from the pool's.
    pub fn kv_heads(self, kv_heads: u32) -> Self {
        Self { kv_heads: Some(kv_heads), ..self }
    }

    /// Moves only the last `tokens` tokens. Table entries before the window may be holes.
    pub fn window(self, tokens: u32) -> Self {
        Self { window: Some(tokens), ..self }
    }

    /// For a compressed cache, which keeps one entry for every `tokens`. The planes' token axis then
    /// counts entries, while windows and calls still count tokens. A transfer must start between two
    /// entries, and end there too unless it ends with its offer.
    pub fn tokens_per_entry(self, tokens: u32) -> Self {
        Self { tokens_per_entry: tokens, ..self }
    }

    /// For a buffer that keeps token `t` in row `t % tokens` of its table's blocks. The last
    /// [`window`](Self::window) tokens move, by default all that it holds, whatever a pull skips. Both
    /// sides need the same window, but not the same length.
    pub fn circular(self, tokens: u32) -> Self {
        Self { circular: Some(tokens), ..self }
    }

    /// For a recurrent state. Its planes are `[blocks, heads, rows, dim]`, and its table names the one
    /// block that holds the state after the last token. The heads are resharded like attention's.
    pub fn state(self, state: bool) -> Self {
        Self { state, ..self }
    }

    /// Every rank holds all of the heads, as for the index of sparse attention.
    pub fn replicated(self, replicated: bool) -> Self {
        Self { replicated, ..self }
    }

    /// What context-parallel ranks divide in this group. If either side has such ranks, both must say
    /// the same.
    pub fn cp_divides(self, what: CpDivides) -> Self {
        Self { cp_divides: Some(what), ..self }
    }

    /// Moves whole pages unread, for a layout that is not known. Both sides must have the same `tag`,
    /// page shape and tensor-parallel size. A pull takes the pages that its own table names, each
    /// from the same index of the offer's table; holes may lead and trail.
    pub fn opaque(self, tag: impl Into<String>) -> Self {
        Self { opaque: Some(tag.into()), ..self }
    }
}
