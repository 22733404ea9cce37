//! Random pools and slots, and the slowest possible way to copy between them.

use fastrand::Rng;

use crate::copy::{Checksum, Direction, Tile, View, copy_host};

/// Pools and a slot in one buffer of random bytes, so that every byte outside the tiles is a canary.
/// Addresses are offsets into `memory`.
pub struct Case {
    pub memory: Vec<u8>,
    pub tiles: Vec<Tile>,
    pub tables: Vec<Vec<u32>>,
    pub slot: usize,
}

/// Axes from the outermost to the innermost: head-major, token-major, transposed, heads outside
/// blocks, and heads innermost.
const ORDERS: [[usize; 4]; 5] =
    [[0, 1, 2, 3], [0, 2, 1, 3], [0, 1, 3, 2], [1, 0, 2, 3], [0, 2, 3, 1]];

impl Case {
    pub fn random(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let mut case = Self { memory: Vec::new(), tiles: Vec::new(), tables: Vec::new(), slot: 0 };
        for _ in 0..rng.usize(1..4) {
            case.add_plane(&mut rng);
        }
        case.finish(&mut rng)
    }

    /// One tile for each `tile_tokens` tokens of one head-major bf16 plane, in shuffled blocks.
    pub fn paged(tiles: usize, tile_tokens: usize) -> Self {
        let mut rng = Rng::with_seed(0);
        let blocks = (tiles * tile_tokens).div_ceil(16);
        let view = View {
            addr: 0,
            element: 2,
            shape: [blocks, 2, 16, 128],
            strides: [8192, 4096, 256, 2],
        };
        let mut table: Vec<_> = (0..blocks as u32).collect();
        rng.shuffle(&mut table);
        let tokens = |i: usize| i * tile_tokens..(i + 1) * tile_tokens;
        let tiles =
            (0..tiles).map(|i| Tile { view, table: 0, heads: 0..2, tokens: tokens(i), offset: 0 });
        Self {
            memory: Vec::new(),
            tiles: tiles.collect(),
            tables: vec![table],
            slot: blocks * 8192,
        }
        .finish(&mut rng)
    }

    /// One tile over shuffled pages of one byte, which gives the longest table for its size.
    pub fn tiny_pages(blocks: usize) -> Self {
        let mut rng = Rng::with_seed(0);
        let view = View { addr: 0, element: 1, shape: [blocks, 1, 1, 1], strides: [1; 4] };
        let mut table: Vec<_> = (0..blocks as u32).collect();
        rng.shuffle(&mut table);
        let tiles = vec![Tile { view, table: 0, heads: 0..1, tokens: 0..blocks, offset: 0 }];
        Self { memory: Vec::new(), tiles, tables: vec![table], slot: blocks }.finish(&mut rng)
    }

    /// Appends a plane with a table of its own, and up to three tiles that do not overlap.
    fn add_plane(&mut self, rng: &mut Rng) {
        let usual = rng.bool();
        let mut pick = |usual_values: &[usize], limit: usize| {
            if usual { usual_values[rng.usize(..usual_values.len())] } else { rng.usize(1..=limit) }
        };
        let element = pick(&[1, 2, 2, 4, 8, 16], 16);
        let shape =
            [pick(&[4, 11], 12), pick(&[1, 2, 4], 3), pick(&[1, 16, 32], 40), pick(&[64, 128], 40)];
        let element = if rng.bool() { element } else { 1 << rng.u32(..3) };
        let (mut strides, mut extent) = ([0; 4], element);
        for axis in ORDERS[rng.usize(..ORDERS.len())].into_iter().rev() {
            // Gaps are where the other plane, or other layers, would be.
            strides[axis] = match rng.u32(..12) {
                0 => 2 * extent,
                1 if !usual => extent + rng.usize(1..20),
                _ => extent,
            };
            extent = strides[axis] * shape[axis];
        }
        let misalignment = if usual { 16 * rng.usize(..2) } else { rng.usize(..64) };
        let addr = self.slot.next_multiple_of(64) + 64 + misalignment;
        self.slot = addr + extent;

        let mut table: Vec<_> = (0..shape[0] as u32).collect();
        rng.shuffle(&mut table);
        let holes = rng.usize(..3);
        table.splice(..0, vec![u32::MAX; holes]);
        let (mut start, end) = (holes * shape[2], table.len() * shape[2]);
        table.push(u32::MAX);
        for _ in 0..rng.usize(1..4) {
            start += rng.usize(..=(end - start).min(shape[2])) * rng.usize(..2);
            let tokens = start..if rng.u32(..4) == 0 { end } else { rng.usize(start..=end) };
            let first_head = rng.usize(..shape[1]) * rng.usize(..2);
            let heads = first_head..rng.usize(first_head + 1..=shape[1]);
            start = tokens.end;
            let view = View { addr, element, shape, strides };
            self.tiles.push(Tile { view, table: self.tables.len(), heads, tokens, offset: 0 });
        }
        self.tables.push(table);
    }

    /// Puts the slot after the planes, and fills everything.
    fn finish(mut self, rng: &mut Rng) -> Self {
        self.slot = self.slot.next_multiple_of(Tile::ALIGN) + 64;
        let mut offset = 0;
        for tile in &mut self.tiles {
            tile.offset = offset + Tile::ALIGN * rng.usize(..2);
            offset = (tile.offset + tile.bytes()).next_multiple_of(Tile::ALIGN);
        }
        self.memory = vec![0; self.slot + offset + 64];
        rng.fill(&mut self.memory);
        self
    }

    /// The tiles, with the planes in a copy of `memory` at `base`.
    pub fn tiles_at(&self, base: usize) -> Vec<Tile> {
        let mut tiles = self.tiles.clone();
        tiles.iter_mut().for_each(|tile| tile.view.addr += base);
        tiles
    }

    /// The memory after an element-by-element copy.
    pub fn reference(&self, direction: Direction) -> Vec<u8> {
        let mut memory = self.memory.clone();
        for Tile { view, table, heads, tokens, offset } in &self.tiles {
            let mut slot = self.slot + offset;
            for head in heads.clone() {
                for token in tokens.clone() {
                    let block = self.tables[*table][token / view.shape[2]] as usize;
                    for dim in 0..view.shape[3] {
                        let index = [block, head, token % view.shape[2], dim];
                        let pool = (0..4).fold(view.addr, |at, i| at + index[i] * view.strides[i]);
                        let (from, to) = if direction == Direction::Gather {
                            (pool, slot)
                        } else {
                            (slot, pool)
                        };
                        memory.copy_within(from..from + view.element, to);
                        slot += view.element;
                    }
                }
            }
        }
        memory
    }

    /// Gives `copy` the tiles and slot of a line-aligned copy of the memory. Returns what it left.
    pub fn in_host_memory(&self, copy: impl FnOnce(&[Tile], usize) -> u64) -> (Vec<u8>, u64) {
        let mut buffer = vec![0u8; self.memory.len() + 64];
        let skip = buffer.as_ptr().align_offset(64);
        let memory = &mut buffer[skip..][..self.memory.len()];
        memory.copy_from_slice(&self.memory);
        let base = memory.as_mut_ptr() as usize;
        let checksum = copy(&self.tiles_at(base), base + self.slot);
        (memory.to_vec(), checksum)
    }

    pub fn on_cpu(&self, direction: Direction, checksum: Checksum) -> (Vec<u8>, u64) {
        // SAFETY: the tiles are within the memory, and do not overlap.
        self.in_host_memory(|tiles, slot| unsafe {
            copy_host(direction, tiles, &self.tables, slot, checksum)
        })
    }
}
