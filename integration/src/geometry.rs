//! Pools and sequences, as tests describe them to a worker.

use std::ops::Range;

use serde::{Deserialize, Serialize};

/// The order of a pool's axes in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Layout {
    /// `[layer, plane, block, head, token, dim]`
    HeadMajor,
    /// `[layer, plane, block, token, head, dim]`
    TokenMajor,
    /// `[layer, block, plane, head, token, dim]`
    Interleaved,
    /// `[block, layer, plane, head, token, dim]`
    CrossLayer,
}

/// Where a pool lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Memory {
    /// Private host memory.
    Host,
    /// Host memory that the agent can map, as a `direct` pool needs.
    Shareable,
    /// GPU 0.
    Device,
}

/// One rank's pool of bf16 elements. The default is 8 MiB: a whole model of 4 layers, with 64 blocks.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default)]
pub struct Geometry {
    /// The layers of the whole model.
    pub total_layers: usize,
    /// The layers that this pool holds, if not all.
    pub stage: Option<Range<usize>>,
    /// Planes in a layer.
    pub planes: usize,
    /// The KV heads of the whole model.
    pub kv_heads: usize,
    /// Elements in one token of one head.
    pub dim: usize,
    /// This pool's tensor-parallel rank.
    pub tp_rank: usize,
    /// The number of tensor-parallel ranks.
    pub tp_size: usize,
    /// Blocks in the pool.
    pub blocks: usize,
    /// Tokens in a block.
    pub block_tokens: usize,
    /// The order of the axes.
    pub layout: Layout,
    /// Where the pool lies.
    pub memory: Memory,
    /// Whether it opts in to the direct path.
    pub direct: bool,
}

impl Default for Geometry {
    fn default() -> Self {
        Self {
            total_layers: 4,
            stage: None,
            planes: 2,
            kv_heads: 8,
            dim: 64,
            tp_rank: 0,
            tp_size: 1,
            blocks: 64,
            block_tokens: 16,
            layout: Layout::HeadMajor,
            memory: Memory::Host,
            direct: false,
        }
    }
}

impl Geometry {
    /// The model's layers that the pool holds.
    pub fn layers(&self) -> Range<usize> {
        self.stage.clone().unwrap_or(0..self.total_layers)
    }

    /// The model's heads that the pool holds.
    pub fn heads(&self) -> Range<usize> {
        let first = self.tp_rank * self.kv_heads / self.tp_size;
        first..first + (self.kv_heads / self.tp_size).max(1)
    }

    /// Bytes in one token of one head.
    pub fn row_bytes(&self) -> usize {
        2 * self.dim
    }

    /// The pool's bytes for this many tokens.
    pub fn bytes(&self, tokens: usize) -> u64 {
        (self.layers().len() * self.planes * self.heads().len() * tokens * self.row_bytes()) as u64
    }
}

/// Some tokens of a sequence in a pool. A byte's value follows from the seed and from its layer,
/// plane, head and token in the model, so it is the same in every geometry.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Sequence {
    /// Tells sequences apart.
    pub seed: u64,
    /// The block table, from token 0.
    pub blocks: Vec<u32>,
    /// The tokens that are present.
    pub tokens: Range<usize>,
}

impl Sequence {
    /// The first `tokens` tokens.
    pub fn new(seed: u64, blocks: impl IntoIterator<Item = u32>, tokens: usize) -> Self {
        Self { seed, blocks: blocks.into_iter().collect(), tokens: 0..tokens }
    }

    /// The same table, with only `tokens` present.
    #[must_use]
    pub fn part(&self, tokens: Range<usize>) -> Self {
        Self { tokens, ..self.clone() }
    }
}
