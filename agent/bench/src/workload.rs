//! The transfers that are measured.

use bytesize::ByteSize;

use crate::shape::{Job, Order, ROW, Shape};

pub const GIB: usize = 1 << 30;
/// Holds the pool of any workload here, which is 1 GiB rounded up to whole blocks.
pub const ROOM: usize = GIB + (16 << 20);

/// Llama 3.1 8B on one GPU.
pub const LLAMA_8B: Shape = Shape {
    layers: 32,
    planes: 2,
    kv_heads: 8,
    tp_size: 1,
    block_tokens: 16,
    order: Order::HeadMajor,
    least_bytes: GIB,
};
/// One of the eight ranks of Llama 3.1 70B.
pub const LLAMA_70B: Shape = Shape { layers: 80, tp_size: 8, ..LLAMA_8B };

/// The workloads that have names on the command line.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Standard {
    /// Llama 3.1 8B, 2,048 tokens: 8,192 pages of 32 KiB
    #[value(name = "paged-32k")]
    Paged32k,
    /// Llama 3.1 70B, one rank of 8, 4,096 tokens: 40,960 pages of 4 KiB
    #[value(name = "paged-4k")]
    Paged4k,
    /// Llama 3.1 8B, token-major, to one rank of 8, 1,024 tokens: 65,536 separate pieces of 256 B
    #[value(name = "runs-256")]
    Runs256,
    /// Large pages, from no particular model: 512 pages of 512 KiB
    #[value(name = "paged-512k")]
    Paged512k,
}

impl Standard {
    pub fn workload(self) -> Workload {
        let token_major = Shape { order: Order::TokenMajor, ..LLAMA_8B };
        match self {
            Self::Paged32k => Workload::new("paged-32k", LLAMA_8B, LLAMA_8B, 2048),
            Self::Paged4k => Workload::new("paged-4k", LLAMA_70B, LLAMA_70B, 4096),
            Self::Runs256 => {
                Workload::new("runs-256", token_major, Shape { tp_size: 8, ..token_major }, 1024)
            }
            Self::Paged512k => Workload::of_pages("paged-512k", 512 << 10, 512),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Workload {
    pub name: String,
    pub source: Shape,
    pub sink: Shape,
    pub tokens: usize,
}

impl Workload {
    pub fn new(name: impl Into<String>, source: Shape, sink: Shape, tokens: usize) -> Self {
        Self { name: name.into(), source, sink, tokens }
    }

    /// `pages` pages of `page` bytes each, between like pools.
    fn of_pages(name: impl Into<String>, page: usize, pages: usize) -> Self {
        let shape = Shape { layers: 16, block_tokens: page / ROW, ..LLAMA_70B };
        Self::new(name, shape, shape, pages / shape.all_planes() * shape.block_tokens)
    }

    /// Pages from 256 B to 2 MiB. Each size moves 128 MiB, or 16,384 pages if that is less.
    pub fn sweep() -> Vec<Self> {
        let sized = |page: usize| {
            let pages = ((128 << 20) / page).min(16_384);
            let name = format!("pages of {}", ByteSize(page as u64)).replace(".0", "");
            Self::of_pages(name, page, pages)
        };
        [256, 1 << 10, 4 << 10, 16 << 10, 64 << 10, 256 << 10, 2 << 20].map(sized).into()
    }

    pub fn bytes(&self) -> usize {
        self.tokens * self.sink.all_planes() * self.sink.heads() * ROW
    }

    /// The bytes that lie together on both sides, when both have the same order and block size.
    pub fn run_bytes(&self) -> usize {
        match self.source.heads() == self.sink.heads() {
            true => self.sink.page_bytes(),
            false => ROW,
        }
    }

    /// The same with about a quarter of the tokens.
    pub fn shortened(&self) -> Self {
        let tokens = (self.tokens / 4).next_multiple_of(self.sink.block_tokens);
        Self { tokens, ..self.clone() }
    }

    /// `count` sequences on freshly shuffled blocks, no two of which share a block in the sink.
    pub fn jobs(&self, seed: u64, count: usize) -> Vec<Job> {
        let Self { source, sink, tokens, .. } = *self;
        let (from, into) = (source.shuffled(), sink.shuffled());
        let from = from.chunks_exact(tokens / source.block_tokens).cycle();
        let tables = from.zip(into.chunks_exact(tokens / sink.block_tokens)).take(count);
        let job = |(from, into): (&[u32], &[u32])| Job {
            source,
            sink,
            seed,
            from: from.into(),
            into: into.into(),
            ticket: String::new(),
        };
        let jobs: Vec<_> = tables.map(job).collect();
        assert_eq!(jobs.len(), count, "the pools of {} are too small", self.name);
        jobs
    }
}
