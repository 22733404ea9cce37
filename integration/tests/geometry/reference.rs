//! What every byte of a pool must hold, worked out one element at a time.
//!
//! Nothing here comes from the library's planner. An element's value is a hash of its place in the
//! model, and every other byte is noise, so a read that is early or astray shows as well as a write.

use std::ops::Range;
use std::sync::Arc;

use fastrand::Rng;
use kvferry::{DeviceStorage, HostStorage, Plane, Region};

use crate::case::Case;
use crate::model::{Keeps, Kind};
use crate::rank::{CacheGroup, Rank};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Memory {
    Host,
    Device,
}

#[derive(Clone)]
pub enum Storage {
    Host(Arc<HostStorage>),
    Device(Arc<DeviceStorage>),
}

impl Storage {
    pub fn new(memory: Memory, bytes: &[u8]) -> Self {
        let storage = match memory {
            Memory::Host => Self::Host(HostStorage::new(bytes.len()).unwrap().into()),
            Memory::Device => Self::Device(DeviceStorage::new(bytes.len(), 0).unwrap().into()),
        };
        storage.write(0, bytes);
        storage
    }

    pub fn region(&self) -> Region {
        match self {
            Self::Host(storage) => Region::new(storage.clone()),
            Self::Device(storage) => Region::new(storage.clone()),
        }
    }

    pub fn read(&self, offset: usize, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        match self {
            Self::Host(storage) => storage.read_at(offset, &mut bytes).unwrap(),
            Self::Device(storage) => storage.read_at(offset, &mut bytes).unwrap(),
        }
        bytes
    }

    pub fn write(&self, offset: usize, bytes: &[u8]) {
        match self {
            Self::Host(storage) => storage.write_at(offset, bytes).unwrap(),
            Self::Device(storage) => storage.write_at(offset, bytes).unwrap(),
        }
    }
}

/// A rank's memory, and an image of what it must hold.
pub struct Cache<'a> {
    case: &'a Case,
    pub rank: &'a Rank,
    storages: Vec<Storage>,
    image: Vec<Vec<u8>>,
    /// The tokens that prefill has written to each layer.
    computed: Vec<usize>,
    /// The bytes that a pull must bring.
    pub expected_bytes: u64,
    /// The model's layers that a pull leaves out.
    skipped: &'a [u32],
}

/// The prefill and the decode caches of a case. `memory` is asked once for each.
pub fn caches(case: &Case, mut memory: impl FnMut() -> Memory) -> [Vec<Cache<'_>>; 2] {
    let noise = &mut Rng::with_seed(!case.seed);
    let [prefill, mut decode] = [&case.prefill, &case.decode].map(|ranks| {
        ranks.iter().map(|rank| Cache::new(case, rank, memory(), noise)).collect::<Vec<_>>()
    });
    for (rank, cache) in decode.iter_mut().enumerate() {
        cache.skipped = &case.reader(rank).skip_layers;
        for layer in 0..cache.rank.layers.len() {
            cache.expected_bytes += cache.paint(layer, cache.pulled_tokens(layer));
        }
    }
    [prefill, decode]
}

impl<'a> Cache<'a> {
    fn new(case: &'a Case, rank: &'a Rank, memory: Memory, noise: &mut Rng) -> Self {
        let mut image: Vec<_> = rank.regions.iter().map(|&len| vec![0; len]).collect();
        image.iter_mut().for_each(|bytes| noise.fill(bytes));
        let storages = image.iter().map(|bytes| Storage::new(memory, bytes)).collect();
        let computed = vec![0; rank.layers.len()];
        Self { case, rank, storages, image, computed, expected_bytes: 0, skipped: &[] }
    }

    pub fn planes(&self) -> Vec<Vec<Plane>> {
        let layers = self.rank.layers.clone().zip(&self.rank.planes).map(|(layer, planes)| {
            let dtype = self.case.model.kind(layer).dtype;
            let planes = planes.iter().map(|plane| {
                let region = self.storages[plane.region].region();
                region.strided_plane(plane.offset, dtype, plane.shape, plane.strides).unwrap()
            });
            planes.collect()
        });
        layers.collect()
    }

    /// Its storages as the library numbers them: in the order in which the planes name them.
    pub fn shared(&self) -> Vec<Storage> {
        let mut order = Vec::new();
        for plane in self.rank.planes.iter().flatten() {
            if !order.contains(&plane.region) {
                order.push(plane.region);
            }
        }
        order.into_iter().map(|region| self.storages[region].clone()).collect()
    }

    /// Plays the prefill: the first `layers` get their first `tokens`. Layers that do not keep every
    /// token stay noise until the final length.
    pub fn compute(&mut self, tokens: usize, layers: usize) {
        for layer in 0..layers {
            let kind = self.case.model.kind(self.rank.layers.start + layer);
            let Range { start, end } = self.rank.tokens;
            if kind.keeps == Keeps::All || tokens == end {
                let done =
                    self.computed[layer].max(start).max(kind.first_kept(self.case.taken.min(end)));
                self.paint(layer, done..tokens);
                self.computed[layer] = done.max(tokens);
            }
        }
        self.storages.iter().zip(&self.image).for_each(|(storage, bytes)| storage.write(0, bytes));
    }

    fn pulled_tokens(&self, layer: usize) -> Range<usize> {
        let (Range { start, end }, layer) =
            (self.rank.tokens.clone(), self.rank.layers.start + layer);
        let skipped = self.skipped.contains(&(layer as u32));
        if skipped { 0..0 } else { start.max(self.case.model.kind(layer).first_kept(end))..end }
    }

    /// Puts a layer's true values into the image, and counts their bytes.
    fn paint(&mut self, layer: usize, tokens: Range<usize>) -> u64 {
        let mut bytes = 0;
        visit(self.case, self.rank, layer, tokens, |region, offset, value| {
            self.image[region][offset..][..value.len()].copy_from_slice(value);
            bytes += value.len() as u64;
        });
        bytes
    }

    fn contents(&self) -> Vec<Vec<u8>> {
        let regions = self.storages.iter().zip(&self.image);
        regions.map(|(storage, image)| storage.read(0, image.len())).collect()
    }

    /// Checks that these layers hold all that the pull must bring them.
    pub fn assert_pulled(&self, layers: Range<usize>) {
        let contents = self.contents();
        for layer in layers {
            visit(self.case, self.rank, layer, self.pulled_tokens(layer), |region, at, value| {
                assert!(contents[region][at..].starts_with(value), "layer {layer} is not in place");
            });
        }
    }

    /// Checks every byte, inside the request and outside it.
    pub fn assert_right(&self) {
        for (region, (found, image)) in self.contents().iter().zip(&self.image).enumerate() {
            if found != image {
                let at = found.iter().zip(image).position(|(found, right)| found != right).unwrap();
                panic!("byte {at} of region {region} is wrong in {:?}", self.rank);
            }
        }
    }
}

/// Calls `each` with the region, offset and true value of every element that holds `tokens` in a
/// rank's `layer`, once the sequence has reached their end. States, opaque pages and circular buffers
/// count as holding any token.
fn visit(
    case: &Case,
    rank: &Rank,
    layer: usize,
    tokens: Range<usize>,
    mut each: impl FnMut(usize, usize, &[u8]),
) {
    let (group, model_layer) = (rank.group_of(layer), rank.layers.start + layer);
    let kind = case.model.kind(model_layer);
    let (size, rows) = (kind.dtype.size(), rows(kind, rank, group, &tokens));
    for (index, plane) in rank.planes[layer].iter().enumerate() {
        // One row of the pool is at `[entry, head, token]`, and is known to the model as `name`.
        let mut row = |[entry, head, token]: [usize; 3], name: [usize; 4]| {
            let block = group.table[entry].expect("no hole is needed") as usize;
            let row = [model_layer, index].into_iter().chain(name).fold(case.seed, mix);
            for dim in 0..plane.shape[3] {
                let at = [block, head, token, dim];
                let element: usize = at.iter().zip(plane.strides).map(|(at, by)| at * by).sum();
                let value = (u128::from(mix(row, dim)) * 0x1_0000_0000_0000_0001).to_le_bytes();
                each(plane.region, plane.offset + element * size, &value[..size]);
            }
        };
        if !kind.is_opaque() {
            for (own, head) in kind.heads(rank.seat).enumerate() {
                for &(at, [entry, length]) in &rows {
                    let (place, within) = (at / group.block_tokens, at % group.block_tokens);
                    row([place, own, within], [head, entry, length, 0]);
                }
            }
        } else if !tokens.is_empty() {
            let owner = mix(mix(tokens.end as u64, rank.seat.tp_rank), rank.seat.cp_rank) as usize;
            for entry in (0..group.table.len()).filter(|&entry| group.table[entry].is_some()) {
                for at in 0..plane.shape[1] * plane.shape[2] {
                    let (outer, inner) = (at / plane.shape[2], at % plane.shape[2]);
                    row([entry, outer, inner], [owner, entry, outer, inner]);
                }
            }
        }
    }
}

/// Each row of a rank's blocks that holds any of `tokens`, with its entry and the length of the
/// sequence that the entry's value stands for. An entry changes with each of its tokens, and a state
/// with every token.
fn rows(
    kind: &Kind,
    rank: &Rank,
    group: &CacheGroup,
    tokens: &Range<usize>,
) -> Vec<(usize, [usize; 2])> {
    let end = tokens.end;
    match kind.keeps {
        _ if end == 0 => Vec::new(),
        Keeps::State(rows) => (0..rows).map(|row| (row, [row, end])).collect(),
        Keeps::Circular(_) => (kind.first_kept(end)..end)
            .map(|token| (token % group.capacity, [token, end]))
            .collect(),
        _ if tokens.is_empty() => Vec::new(),
        _ => {
            let held = kind.entries(rank.seat, rank.tokens.end).enumerate();
            let covered =
                held.map(|(row, it)| (row, it, it * kind.per_entry..(it + 1) * kind.per_entry));
            let reached = covered.filter(|(_, _, it)| it.start < end && tokens.start < it.end);
            reached.map(|(row, entry, it)| (row, [entry, it.end.min(end)])).collect()
        }
    }
}

fn mix(hash: u64, word: usize) -> u64 {
    let hash = (hash ^ word as u64).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (hash ^ (hash >> 29)).wrapping_mul(0xbf58_476d_1ce4_e5b9).rotate_left(32)
}
