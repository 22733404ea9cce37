//! A worker's real pool, with what may be written to it and what it must then hold.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use fastrand::Rng;
use kvferry::{DType, PoolOptions, Region};
use kvferry_core::engine::Layout;

pub const LAYERS: usize = 2;
const PLANES: usize = 2;
const HEADS: usize = 4;
/// A cell is one token of one head.
pub const CELL_BYTES: usize = 8;

pub struct Cache {
    pub layout: Arc<Layout>,
    pub block_tokens: usize,
    cells: Arc<Vec<AtomicU64>>,
    /// The cells as they were after the last step.
    seen: Vec<u64>,
    /// For each token of each block, whether an open pull has asked for it.
    wanted: Vec<bool>,
    /// A stack, so that a block is used again as soon as it can be.
    free: Vec<u32>,
    heads: Range<usize>,
    /// The cells from one head to the next, and from one token to the next.
    strides: [usize; 2],
    junk: Rng,
}

/// Some tokens of a request, and the blocks that hold them.
#[derive(Clone)]
pub struct Sequence {
    pub request: usize,
    pub blocks: Vec<u32>,
    pub tokens: Range<usize>,
}

impl Cache {
    pub fn new(rng: &mut Rng, rank: usize, ranks: usize, tokens: usize) -> Self {
        let (heads, block_tokens) = (HEADS / ranks, rng.choice([2, 3, 4]).unwrap());
        let strides = if rng.bool() { [block_tokens, 1] } else { [1, heads] };
        let (blocks, plane) = (tokens / block_tokens, tokens * heads);
        let seen: Vec<_> = (0..LAYERS * PLANES * plane).map(|_| rng.u64(..)).collect();
        let cells = Arc::new(seen.iter().map(|&cell| AtomicU64::new(cell)).collect::<Vec<_>>());

        let (start, len) = (cells.as_ptr().cast_mut().cast(), cells.len() * CELL_BYTES);
        // SAFETY: the region owns the vector, whose cells are atomics and so may be written.
        let region = unsafe { Region::from_raw_parts(start, len, None, cells.clone()) };
        let dim = CELL_BYTES / DType::BF16.size();
        let view = |index: usize| {
            let shape = [blocks, heads, block_tokens, dim];
            let strides = [heads * block_tokens * dim, strides[0] * dim, strides[1] * dim, 1];
            region.strided_plane(index * plane * CELL_BYTES, DType::BF16, shape, strides).unwrap()
        };
        let layer = |layer| (0..PLANES).map(|plane| view(layer * PLANES + plane)).collect();
        let options = PoolOptions::default()
            .kv_heads(HEADS as u32)
            .tp_rank(rank as u32)
            .tp_size(ranks as u32);
        let layout = Layout::new((0..LAYERS).map(layer).collect(), &options).unwrap().into();

        let mut free: Vec<_> = (0..blocks as u32).collect();
        rng.shuffle(&mut free);
        let (heads, wanted) = (rank * heads..(rank + 1) * heads, vec![false; tokens]);
        Self { layout, block_tokens, cells, seen, wanted, free, heads, strides, junk: rng.fork() }
    }

    pub fn bytes(&self) -> u64 {
        (self.cells.len() * CELL_BYTES) as u64
    }

    pub fn cell(&self, offset: u64) -> &AtomicU64 {
        &self.cells[offset as usize / CELL_BYTES]
    }

    pub fn take(&mut self, request: usize, tokens: Range<usize>) -> Option<Sequence> {
        let rest = self.free.len().checked_sub(tokens.end.div_ceil(self.block_tokens))?;
        Some(Sequence { request, blocks: self.free.split_off(rest), tokens })
    }

    /// Takes blocks back and overwrites them at once, as their next request would.
    pub fn give_back(&mut self, sequence: Sequence) {
        self.set_wanted(&sequence, false);
        for (index, _) in self.contents(&sequence, LAYERS) {
            let junk = self.junk.u64(..);
            self.store(index, junk);
        }
        self.free.extend(sequence.blocks);
    }

    pub fn set_wanted(&mut self, sequence: &Sequence, wanted: bool) {
        for token in sequence.tokens.clone() {
            let block = sequence.blocks[token / self.block_tokens] as usize;
            self.wanted[block * self.block_tokens + token % self.block_tokens] = wanted;
        }
    }

    pub fn prefill(&mut self, sequence: &Sequence, layers: usize) {
        self.contents(sequence, layers).into_iter().for_each(|(at, value)| self.store(at, value));
    }

    pub fn holds(&self, sequence: &Sequence, layers: usize) -> bool {
        let contents = self.contents(sequence, layers);
        contents.into_iter().all(|(index, value)| self.cells[index].load(Relaxed) == value)
    }

    /// Call it after every step that can write to the pool.
    pub fn audit(&mut self) {
        let (heads, tokens) = (self.heads.len(), self.block_tokens);
        for (index, (cell, seen)) in self.cells.iter().zip(&mut self.seen).enumerate() {
            if cell.load(Relaxed) != *seen {
                *seen = cell.load(Relaxed);
                let block = index % (self.wanted.len() * heads) / (heads * tokens);
                let token = index / self.strides[1] % tokens;
                assert!(
                    self.wanted[block * tokens + token],
                    "token {token} of block {block} was written, which no open pull has asked for"
                );
            }
        }
    }

    fn store(&mut self, index: usize, value: u64) {
        self.cells[index].store(value, Relaxed);
        self.seen[index] = value;
    }

    /// The cells of a sequence's first layers, each with a value that no other cell ever has.
    fn contents(&self, sequence: &Sequence, layers: usize) -> Vec<(usize, u64)> {
        let (heads, tokens) = (self.heads.len(), self.block_tokens);
        let mut contents = Vec::with_capacity(layers * PLANES * heads * sequence.tokens.len());
        for token in sequence.tokens.clone() {
            let block = sequence.blocks[token / tokens] as usize;
            let start = block * heads * tokens + token % tokens * self.strides[1];
            for plane in 0..layers * PLANES {
                contents.extend(self.heads.clone().enumerate().map(|(own, head)| {
                    let name = sequence.request << 32 | plane << 24 | head << 16 | token;
                    (plane * self.wanted.len() * heads + start + own * self.strides[0], name as u64)
                }));
            }
        }
        contents
    }
}
