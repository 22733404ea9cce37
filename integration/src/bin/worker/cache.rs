//! A pool's memory and its expected contents, worked out with none of the library's geometry.

use std::sync::Arc;

use kvferry::{
    Client, DType, DeviceStorage, HostOptions, HostStorage, Memset, Pool, PoolOptions, Region,
    Result,
};
use kvferry_integration::{Geometry, Layout, Memory, Sequence};

const CANARY: u8 = 0xca;
/// What a source has around its tokens. Were it a canary, a copy that ran over would go unseen.
const PADDING: u8 = 0x5a;

enum Storage {
    Host(Arc<HostStorage>),
    Device(Arc<DeviceStorage>),
}

/// A page is one block of one plane of one layer. It is contiguous in every layout.
#[derive(Clone, Copy, Debug)]
struct Page {
    layer: usize,
    plane: usize,
    /// The block's place in its table.
    entry: usize,
    offset: usize,
}

pub struct Cache {
    geometry: Geometry,
    storage: Storage,
    page_bytes: usize,
    /// Pages from one layer, plane and block to the next.
    pages_between: [usize; 3],
    /// Rows from one head and token to the next, within a page.
    rows_between: [usize; 2],
}

impl Cache {
    pub fn new(geometry: Geometry) -> Self {
        let Geometry { planes, blocks, block_tokens, layout, memory, .. } = geometry;
        let (layers, heads) = (geometry.layers().len(), geometry.heads().len());
        let len = geometry.bytes(blocks * block_tokens) as usize;
        let storage = if memory == Memory::Device {
            let storage = DeviceStorage::new(len, 0).expect("a GPU");
            storage.memset(CANARY, 0, len).expect("the range fits");
            Storage::Device(Arc::new(storage))
        } else {
            let options = HostOptions::default().shareable(memory == Memory::Shareable);
            let storage = HostStorage::with_options(len, &options).expect("host memory");
            storage.memset(CANARY, 0, len).expect("the range fits");
            Storage::Host(Arc::new(storage))
        };
        Self {
            storage,
            page_bytes: heads * block_tokens * geometry.row_bytes(),
            pages_between: match layout {
                Layout::HeadMajor | Layout::TokenMajor => [planes * blocks, blocks, 1],
                Layout::Interleaved => [planes * blocks, 1, planes],
                Layout::CrossLayer => [planes, 1, layers * planes],
            },
            rows_between: if layout == Layout::TokenMajor { [1, heads] } else { [block_tokens, 1] },
            geometry,
        }
    }

    /// Another cache of this geometry, full of canaries.
    pub fn blank_copy(&self) -> Self {
        Self::new(self.geometry.clone())
    }

    pub fn device(&self) -> Arc<DeviceStorage> {
        let Storage::Device(storage) = &self.storage else { panic!("the pool is not on a GPU") };
        storage.clone()
    }

    pub fn register(&self, client: &Client) -> Result<Pool> {
        let geometry = &self.geometry;
        let Geometry { planes, blocks, block_tokens, dim, .. } = *geometry;
        let region = match &self.storage {
            Storage::Host(storage) => Region::new(storage.clone()),
            Storage::Device(storage) => Region::new(storage.clone()),
        };
        let shape = [blocks, geometry.heads().len(), block_tokens, dim];
        let ([.., block], [head, token]) = (self.pages_between, self.rows_between);
        let strides = [block * self.page_bytes / 2, head * dim, token * dim, 1];
        let layers = geometry.layers().map(|layer| {
            let offsets = (0..planes).map(|plane| self.offset(layer, plane, 0));
            offsets.map(|at| region.strided_plane(at, DType::BF16, shape, strides)).collect()
        });
        let options = PoolOptions::default()
            .kv_heads(geometry.kv_heads as u32)
            .tp_rank(geometry.tp_rank as u32)
            .tp_size(geometry.tp_size as u32)
            .first_layer(geometry.layers().start as u32)
            .total_layers(geometry.total_layers as u32)
            .direct(geometry.direct);
        client.register_blocking(layers.collect::<Result<Vec<Vec<_>>>>()?, options)
    }

    pub fn fill(&self, sequence: &Sequence) {
        self.write(sequence, PADDING);
    }

    pub fn write_canaries(&self, blocks: &[u32]) {
        self.write(&Sequence::new(0, blocks.iter().copied(), 0), CANARY);
    }

    fn write(&self, sequence: &Sequence, around: u8) {
        let mut bytes = vec![0; self.page_bytes];
        for page in self.pages(&sequence.blocks) {
            self.render(sequence, page, around, &mut bytes);
            let written = match &self.storage {
                Storage::Host(storage) => storage.write_at(page.offset, &bytes),
                Storage::Device(storage) => storage.write_at(page.offset, &bytes),
            };
            written.expect("the page is in the pool");
        }
    }

    pub fn difference(&self, sequence: &Sequence) -> Option<String> {
        let (mut expected, mut found) = (vec![0; self.page_bytes], vec![0; self.page_bytes]);
        self.pages(&sequence.blocks).find_map(|page| {
            self.render(sequence, page, CANARY, &mut expected);
            let read = match &self.storage {
                Storage::Host(storage) => storage.read_at(page.offset, &mut found),
                Storage::Device(storage) => storage.read_at(page.offset, &mut found),
            };
            read.expect("the page is in the pool");
            (expected != found).then(|| {
                let at = expected.iter().zip(&found).take_while(|(a, b)| a == b).count();
                format!("byte {at} of {page:?} is {:#04x}, not {:#04x}", found[at], expected[at])
            })
        })
    }

    fn offset(&self, layer: usize, plane: usize, block: usize) -> usize {
        let [layers, planes, blocks] = self.pages_between;
        let layer = layer - self.geometry.layers().start;
        (layer * layers + plane * planes + block * blocks) * self.page_bytes
    }

    fn pages(&self, blocks: &[u32]) -> impl Iterator<Item = Page> {
        let planes = |layer| (0..self.geometry.planes).map(move |plane| (layer, plane));
        self.geometry.layers().flat_map(planes).flat_map(move |(layer, plane)| {
            blocks.iter().enumerate().map(move |(entry, &block)| {
                assert!((block as usize) < self.geometry.blocks, "the pool has no block {block}");
                Page { layer, plane, entry, offset: self.offset(layer, plane, block as usize) }
            })
        })
    }

    fn render(&self, sequence: &Sequence, page: Page, around: u8, bytes: &mut [u8]) {
        bytes.fill(around);
        let (row_bytes, block_tokens) = (self.geometry.row_bytes(), self.geometry.block_tokens);
        let first = page.entry * block_tokens;
        let tokens =
            sequence.tokens.start.max(first)..sequence.tokens.end.min(first + block_tokens);
        for (index, head) in self.geometry.heads().enumerate() {
            let place = [page.layer, page.plane, head];
            let seed = place.iter().fold(sequence.seed, |seed, &at| mix(seed) ^ at as u64);
            for token in tokens.clone() {
                let row = index * self.rows_between[0] + (token - first) * self.rows_between[1];
                fastrand::Rng::with_seed(mix(mix(seed) ^ token as u64))
                    .fill(&mut bytes[row * row_bytes..][..row_bytes]);
            }
        }
    }
}

fn mix(seed: u64) -> u64 {
    fastrand::Rng::with_seed(seed).u64(..)
}
