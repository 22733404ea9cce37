//! What two pools must agree on for one layer to pass between them.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::DType;
use crate::error::{Result, ensure};
use crate::limits;

/// Where a pool sits among the ranks and stages of its model.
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
}

impl Spec {
    /// Names the first difference between the offering pool's layer and the pulling pool's.
    pub fn check_equal(&self, pulling: &Self, layer: u32) -> Result<()> {
        macro_rules! same {
            ($what:literal, $offered:expr, $wanted:expr) => {
                ensure!(
                    $offered == $wanted,
                    PoolMismatch,
                    "layer {layer}: the offering pool's {} is {:?} and the pulling pool's is {:?}; \
                     both workers must run the same model and cache settings",
                    $what,
                    $offered,
                    $wanted
                );
            };
        }
        same!("kind of cache", self.kind, pulling.kind);
        same!("number of planes", self.planes.len(), pulling.planes.len());
        same!("number of KV heads", self.kv_heads, pulling.kv_heads);
        for (offered, wanted) in self.planes.iter().zip(&pulling.planes) {
            same!("element type", offered.dtype, wanted.dtype);
            same!("head size", offered.dim, wanted.dim);
        }
        Ok(())
    }
}
