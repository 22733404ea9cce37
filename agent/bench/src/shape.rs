//! Where a benchmark's tokens lie in a pool. This shares no code with the library's planner.

use serde::{Deserialize, Serialize};

/// Elements in one head of one token.
pub const DIM: usize = 128;
/// Bytes in a bf16.
pub const ELEMENT: usize = 2;
/// Bytes in one head of one token.
pub const ROW: usize = DIM * ELEMENT;

/// The order of a pool's axes in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Order {
    /// `[layer, plane, block, head, token, dim]`
    HeadMajor,
    /// `[layer, plane, block, token, head, dim]`
    TokenMajor,
    /// `[layer, plane, block, head, dim, token]`
    Transposed,
    /// `[block, layer, plane, head, token, dim]`
    CrossLayer,
    /// `[layer, block, head, token, plane, dim]`
    Interleaved,
}

/// The pool of tensor-parallel rank 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Shape {
    pub layers: usize,
    /// Planes in a layer.
    pub planes: usize,
    /// The whole model's KV heads.
    pub kv_heads: usize,
    pub tp_size: usize,
    pub block_tokens: usize,
    pub order: Order,
    /// The pool has the fewest blocks that make this many bytes.
    pub least_bytes: usize,
}

impl Shape {
    pub fn heads(&self) -> usize {
        self.kv_heads / self.tp_size
    }

    /// Bytes in one block of one plane.
    pub fn page_bytes(&self) -> usize {
        self.heads() * self.block_tokens * ROW
    }

    pub fn all_planes(&self) -> usize {
        self.layers * self.planes
    }

    pub fn blocks(&self) -> usize {
        self.least_bytes.div_ceil(self.all_planes() * self.page_bytes())
    }

    pub fn bytes(&self) -> usize {
        self.blocks() * self.all_planes() * self.page_bytes()
    }

    /// One of the pool's planes, counted over all layers.
    pub fn view(&self, plane: usize) -> View {
        let (page, tokens, planes) = (self.page_bytes(), self.block_tokens, self.planes);
        let whole = self.blocks() * page;
        let (start, strides) = match self.order {
            Order::HeadMajor => (plane * whole, [page, tokens * ROW, ROW, ELEMENT]),
            Order::TokenMajor => (plane * whole, [page, ROW, self.heads() * ROW, ELEMENT]),
            Order::Transposed => (plane * whole, [page, tokens * ROW, ELEMENT, tokens * ELEMENT]),
            Order::CrossLayer => {
                (plane * page, [self.all_planes() * page, tokens * ROW, ROW, ELEMENT])
            }
            Order::Interleaved => (
                plane / planes * planes * whole + plane % planes * ROW,
                [planes * page, planes * tokens * ROW, planes * ROW, ELEMENT],
            ),
        };
        View { start, shape: [self.blocks(), self.heads(), tokens, DIM], strides }
    }

    /// Every block of the pool, in a new random order.
    pub fn shuffled(&self) -> Vec<u32> {
        let mut blocks: Vec<_> = (0..self.blocks() as u32).collect();
        fastrand::shuffle(&mut blocks);
        blocks
    }
}

/// A plane `[blocks, heads, tokens, dim]`, with its start and strides in bytes.
#[derive(Clone, Copy, Debug)]
pub struct View {
    pub start: usize,
    pub shape: [usize; 4],
    pub strides: [usize; 4],
}

impl View {
    fn row(&self, block: u32, head: usize, token: usize) -> usize {
        let [blocks, heads, tokens, _] = self.strides;
        self.start + block as usize * blocks + head * heads + token * tokens
    }
}

/// One sequence to move, in whole blocks.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Job {
    pub source: Shape,
    pub sink: Shape,
    /// What the source's memory was filled from.
    pub seed: u64,
    pub from: Vec<u32>,
    pub into: Vec<u32>,
    /// Empty until the sequence has been offered.
    pub ticket: String,
}

/// Bytes that are adjacent on both sides: the offset in the source, that in the sink, and the length.
pub type Run = (usize, usize, usize);

impl Job {
    pub fn tokens(&self) -> usize {
        self.into.len() * self.sink.block_tokens
    }

    pub fn bytes(&self) -> usize {
        self.into.len() * self.sink.all_planes() * self.sink.page_bytes()
    }

    /// The sink's pages that the job writes.
    pub fn pages(&self) -> impl Iterator<Item = Page<'_>> {
        (0..self.sink.all_planes()).flat_map(move |plane| {
            let (source, sink) = (self.source.view(plane), self.sink.view(plane));
            (0..self.into.len()).map(move |index| Page { job: self, source, sink, index })
        })
    }

    /// The job as descriptors, with neighbours merged. Neither side may be transposed.
    pub fn runs(&self) -> Vec<Run> {
        let mut runs: Vec<Run> = Vec::new();
        for (from, into) in self.pages().flat_map(Page::rows) {
            match runs.last_mut() {
                Some((source, sink, len)) if (*source + *len, *sink + *len) == (from, into) => {
                    *len += ROW;
                }
                _ => runs.push((from, into, ROW)),
            }
        }
        runs
    }
}

/// One block of one plane in the sink.
#[derive(Clone, Copy)]
pub struct Page<'a> {
    job: &'a Job,
    pub source: View,
    pub sink: View,
    index: usize,
}

impl Page<'_> {
    /// The page's first byte, and the distance to the end of its last element.
    pub fn extent(&self) -> (usize, usize) {
        let View { shape, strides, .. } = self.sink;
        let last: usize = (1..4).map(|axis| (shape[axis] - 1) * strides[axis]).sum();
        (self.sink.row(self.job.into[self.index], 0, 0), last + ELEMENT)
    }

    /// Where each row starts in the source and in the sink, in the sink's order.
    pub fn rows(self) -> impl Iterator<Item = (usize, usize)> {
        let Self { job, source, sink, index } = self;
        let [_, heads, tokens, _] = sink.shape;
        (0..heads * tokens).map(move |row| {
            let (head, token) = match job.sink.order {
                Order::TokenMajor => (row % heads, row / heads),
                _ => (row / tokens, row % tokens),
            };
            let (position, block_tokens) = (index * tokens + token, job.source.block_tokens);
            let from = source.row(job.from[position / block_tokens], head, position % block_tokens);
            (from, sink.row(job.into[index], head, token))
        })
    }
}
