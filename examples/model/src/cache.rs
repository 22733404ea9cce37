//! A paged KV cache in one allocation, which kvferry reads and writes in place.

use std::cell::RefCell;
use std::num::NonZeroU32;

use anyhow::{Context, Result, ensure};
use candle_core::{Device, Tensor};
use clap::{Args, ValueEnum};
use kvferry::{Client, DType, Pool, PoolOptions};
use sha2::{Digest, Sha256};

use crate::config::Config;
use crate::memory::{Memory, Storage};

const ELEMENT: usize = size_of::<f32>();

#[derive(Args)]
pub struct CacheOptions {
    /// Where the KV cache is kept
    #[arg(long, value_enum, default_value = "host")]
    memory: Memory,
    /// Tokens in a block of the KV cache
    #[arg(long, value_name = "TOKENS", default_value = "16")]
    block_size: NonZeroU32,
    /// The order of a block's contents
    #[arg(long, value_enum, default_value = "head-major")]
    layout: Layout,
    /// Tokens that the KV cache holds: the longest prompt with its answer
    #[arg(long, value_name = "TOKENS", default_value = "4096")]
    context: NonZeroU32,
}

#[derive(Clone, Copy, ValueEnum)]
enum Layout {
    /// [heads, tokens, dim]
    HeadMajor,
    /// [tokens, heads, dim]
    TokenMajor,
}

#[derive(Clone, Copy)]
pub enum Half {
    Keys,
    Values,
}

/// Two planes for each layer, one after another, all of one shape.
pub struct Cache {
    storage: Storage,
    layers: usize,
    /// `[blocks, heads, tokens, dim]`
    shape: [usize; 4],
    /// In elements. The layouts differ in nothing else.
    strides: [usize; 4],
    free: RefCell<Vec<u32>>,
}

impl Cache {
    pub fn new(config: &Config, options: &CacheOptions) -> Result<Self> {
        let blocks = options.context.get().div_ceil(options.block_size.get());
        let (layers, heads, dim) = (config.num_hidden_layers, config.kv_heads(), config.head_dim());
        let tokens = options.block_size.get() as usize;
        let (head_stride, token_stride) = match options.layout {
            Layout::HeadMajor => (tokens * dim, dim),
            Layout::TokenMajor => (dim, heads * dim),
        };
        let block_stride = heads * tokens * dim;
        let storage =
            Storage::new(options.memory, layers * 2 * blocks as usize * block_stride * ELEMENT)?;

        // A serving engine's free list is in no order, so a sequence's blocks are scattered.
        let mut free: Vec<u32> = (0..blocks).collect();
        fastrand::shuffle(&mut free);
        Ok(Self {
            storage,
            layers,
            shape: [blocks as usize, heads, tokens, dim],
            strides: [block_stride, head_stride, token_stride, 1],
            free: RefCell::new(free),
        })
    }

    /// Describes the cache to kvferry: for each layer, a strided view of its keys and of its values.
    pub fn register(&self, client: &Client) -> Result<Pool> {
        let region = self.storage.region();
        let plane = |layer, half| {
            region.strided_plane(
                self.plane_offset(layer, half),
                DType::F32,
                self.shape,
                self.strides,
            )
        };
        let layers = (0..self.layers)
            .map(|layer| Ok([plane(layer, Half::Keys)?, plane(layer, Half::Values)?]))
            .collect::<Result<Vec<_>>>()?;
        Ok(client.register_blocking(layers, PoolOptions::default())?)
    }

    /// An empty sequence, or an error if it could not grow to `tokens`.
    pub fn sequence(&self, tokens: usize) -> Result<Sequence<'_>> {
        let room = self.free.borrow().len() * self.block_size();
        ensure!(
            tokens <= room,
            "the request needs {tokens} tokens of KV cache and there is room for {room}: \
             raise --context"
        );
        Ok(Sequence { cache: self, blocks: Vec::new(), len: 0, computed: 0 })
    }

    fn block_size(&self) -> usize {
        self.shape[2]
    }

    fn plane_offset(&self, layer: usize, half: Half) -> usize {
        (layer * 2 + half as usize) * self.shape[0] * self.strides[0] * ELEMENT
    }
}

/// One request's block table. Its blocks go back to the cache when it is dropped.
pub struct Sequence<'a> {
    cache: &'a Cache,
    blocks: Vec<u32>,
    len: usize,
    /// How many of the tokens went through the model in this process.
    pub computed: usize,
}

impl Sequence<'_> {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn blocks(&self) -> &[u32] {
        &self.blocks
    }

    /// Appends `count` tokens, whose KV the caller then computes or pulls.
    pub fn grow(&mut self, count: usize) -> Result<()> {
        while self.blocks.len() * self.cache.block_size() < self.len + count {
            let block = self.cache.free.borrow_mut().pop();
            self.blocks.push(block.context("the KV cache is full: raise --context")?);
        }
        self.len += count;
        Ok(())
    }

    /// Stores `[heads, n, dim]` as the last `n` tokens.
    pub fn write_tail(&self, layer: usize, half: Half, rows: &Tensor) -> Result<()> {
        let (_, count, dim) = rows.dims3()?;
        let values = rows.flatten_all()?.to_vec1::<f32>()?;
        for Run { offset, rows } in self.runs(layer, half, self.len - count) {
            let run: Vec<_> = rows.iter().map(|row| &values[row * dim..][..dim]).collect();
            self.cache.storage.write_at(offset, &run.concat())?;
        }
        Ok(())
    }

    /// All tokens, as `[heads, tokens, dim]`.
    pub fn read(&self, layer: usize, half: Half) -> Result<Tensor> {
        let [_, heads, _, dim] = self.cache.shape;
        Ok(Tensor::from_vec(self.gather(layer, half)?, (heads, self.len, dim), &Device::Cpu)?)
    }

    /// A hash of the sequence's KV that does not depend on block size or layout.
    pub fn digest(&self) -> Result<String> {
        let mut hash = Sha256::new();
        for layer in 0..self.cache.layers {
            for half in [Half::Keys, Half::Values] {
                hash.update(bytemuck::cast_slice(&self.gather(layer, half)?));
            }
        }
        Ok(hash.finalize().iter().map(|byte| format!("{byte:02x}")).collect())
    }

    fn gather(&self, layer: usize, half: Half) -> Result<Vec<f32>> {
        let [_, heads, _, dim] = self.cache.shape;
        let mut values = vec![0.0; heads * self.len * dim];
        for Run { offset, rows } in self.runs(layer, half, 0) {
            let mut run = vec![0.0; rows.len() * dim];
            self.cache.storage.read_at(offset, &mut run)?;
            for (row, from) in rows.iter().zip(run.chunks(dim)) {
                values[row * dim..][..dim].copy_from_slice(from);
            }
        }
        Ok(values)
    }

    /// The rows of the tokens from `first` on, in as few pieces as they can be copied in. A copy to
    /// or from a GPU costs much the same for one row as for a block.
    fn runs(&self, layer: usize, half: Half, first: usize) -> Vec<Run> {
        let row_bytes = self.cache.shape[3] * ELEMENT;
        let mut rows: Vec<_> = self.row_offsets(layer, half, first).zip(0..).collect();
        rows.sort_unstable();
        rows.chunk_by(|(offset, _), (next, _)| offset + row_bytes == *next)
            .map(|run| Run { offset: run[0].0, rows: run.iter().map(|(_, row)| *row).collect() })
            .collect()
    }

    /// Where each head keeps each token from `first` on, head by head.
    fn row_offsets(&self, layer: usize, half: Half, first: usize) -> impl Iterator<Item = usize> {
        let Cache { shape: [_, heads, block_size, _], strides, .. } = *self.cache;
        let plane = self.cache.plane_offset(layer, half);
        (0..heads).flat_map(move |head| {
            (first..self.len).map(move |token| {
                let block = self.blocks[token / block_size] as usize;
                let element =
                    block * strides[0] + head * strides[1] + token % block_size * strides[2];
                plane + element * ELEMENT
            })
        })
    }
}

impl Drop for Sequence<'_> {
    fn drop(&mut self) {
        self.cache.free.borrow_mut().append(&mut self.blocks);
    }
}

/// Rows that lie one after another in the cache. A row is one token of one head.
struct Run {
    /// Where the first starts, in bytes.
    offset: usize,
    /// The index of each in a `[heads, tokens]` tensor of rows.
    rows: Vec<usize>,
}
