//! What two pools must agree on for one layer to pass between them.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::{CpDivides, DType};
use crate::error::{Result, ensure};
use crate::limits;

/// Where a pool sits among the ranks and stages of its model. Context-parallel ranks count among the
/// tensor-parallel ones here.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Shard {
    pub tp_rank: u32,
    pub tp_size: u32,
    pub layers: Range<u32>,
    pub total_layers: u32,
}

impl Shard {
    pub fn check(&self) -> Result<()> {
        let Self { tp_rank, tp_size, layers, total_layers } = self;
        ensure!(
            tp_rank < tp_size && *tp_size <= limits::TP_SIZE,
            InvalidLayout,
            "tp_rank {tp_rank} of tp_size {tp_size}: the rank must be below the size, and the size \
             at most {}",
            limits::TP_SIZE
        );
        ensure!(
            !layers.is_empty() && layers.end <= *total_layers && *total_layers <= limits::LAYERS,
            InvalidLayout,
            "layers {layers:?} of {total_layers}: a pool holds at least one layer, inside a model \
             of at most {}",
            limits::LAYERS
        );
        Ok(())
    }
}

/// A layer as the model defines it, whatever the layout, block size and sharding.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Spec {
    pub kv_heads: u32,
    pub planes: Vec<PlaneSpec>,
    pub kind: Kind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PlaneSpec {
    pub dtype: DType,
    pub dim: usize,
}

/// Which part of a sequence a layer keeps.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    Full,
    Window(u32),
    /// `pages` has the shape and the strides of each plane's page.
    Opaque {
        tag: String,
        tp_size: u32,
        pages: Vec<[[usize; 3]; 2]>,
    },

    // Version 3.
    /// With its window.
    Circular(u32),
    State {
        rows: usize,
    },
}

impl Kind {
    /// Whether each token has a place that no later one takes. Other kinds hold only what is true at
    /// the sequence's end.
    pub fn follows_tokens(&self) -> bool {
        matches!(self, Self::Full | Self::Window(_))
    }
}

/// What version 3 adds to a [`Spec`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Form {
    pub tokens_per_entry: u32,
    pub replicated: bool,
    pub cp_divides: CpDivides,
}

impl Default for Form {
    fn default() -> Self {
        Self::usual(&Kind::Full)
    }
}

impl Form {
    /// That of a group which is given no option but its kind.
    pub fn usual(kind: &Kind) -> Self {
        let cp_divides = match kind {
            Kind::Full | Kind::Window(_) => CpDivides::Tokens,
            Kind::Opaque { .. } => CpDivides::Heads,
            Kind::Circular(_) | Kind::State { .. } => CpDivides::Nothing,
        };
        Self { tokens_per_entry: 1, replicated: false, cp_divides }
    }

    /// As [`Spec::check_equal`]. `parallel` says that either pool has context-parallel ranks.
    pub fn check_equal(self, pulling: Self, layer: u32, parallel: bool) -> Result<()> {
        same(layer, "tokens_per_entry", self.tokens_per_entry, pulling.tokens_per_entry)?;
        same(layer, "setting of replicated", self.replicated, pulling.replicated)?;
        match parallel {
            true => same(layer, "cp_divides", self.cp_divides, pulling.cp_divides),
            false => Ok(()),
        }
    }
}

impl Spec {
    /// Names the first difference between the offering pool's layer and the pulling pool's.
    pub fn check_equal(&self, pulling: &Self, layer: u32) -> Result<()> {
        same(layer, "kind of cache", &self.kind, &pulling.kind)?;
        same(layer, "number of planes", self.planes.len(), pulling.planes.len())?;
        same(layer, "number of KV heads", self.kv_heads, pulling.kv_heads)?;
        self.planes.iter().zip(&pulling.planes).try_for_each(|(offered, wanted)| {
            same(layer, "element type", offered.dtype, wanted.dtype)?;
            same(layer, "head size", offered.dim, wanted.dim)
        })
    }
}

fn same<T: PartialEq + std::fmt::Debug>(
    layer: u32,
    what: &str,
    offered: T,
    wanted: T,
) -> Result<()> {
    ensure!(
        offered == wanted,
        PoolMismatch,
        "layer {layer}: the offering pool's {what} is {offered:?} and the pulling pool's is \
         {wanted:?}; both workers must run the same model and cache settings"
    );
    Ok(())
}
