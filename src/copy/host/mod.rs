//! Gather and scatter on the CPU.
//!
//! Pool pages are cold and in no order, so the cost is the wait for memory. A tile is copied one
//! block at a time, and each load is paired with a prefetch of the same place in a later block;
//! or, where the runs are long, several blocks are read side by side.

mod lanes;
mod transpose;
mod walk;

use self::lanes::{Lanes, Portable, STREAMS, copy_run, copy_streams};
use self::walk::{Patch, Walk};
use super::checksum::Hasher;
use super::{Checksum, Direction, Tile};

/// How far ahead of the copy the prefetches run.
const PREFETCH_BYTES: usize = 4096;

/// How much is copied before it is checksummed: enough to hide the CRC's fixed cost, and
/// little enough to be in the L1 cache still.
const CHECKSUM_BYTES: usize = 16 << 10;

/// Copies `tiles` between their pools and the slot at address `slot`, and returns the slot's checksum.
///
/// # Safety
/// Every element that a tile names through `tables` is valid host memory, as is the tile's place in
/// the slot; the side that is written is writable, and overlaps nothing else that is named.
pub(crate) unsafe fn copy_host(
    direction: Direction,
    tiles: &[Tile],
    tables: &[Vec<u32>],
    slot: usize,
    checksum: Checksum,
) -> u64 {
    let job = Job { direction, tiles, tables, slot, checksum };
    // SAFETY: the caller vouches for the memory, and each instruction set is detected before use.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        if lanes::Avx512::detected() {
            return job.run_avx512();
        } else if lanes::Avx2::detected() {
            return job.run_avx2();
        }
        job.run::<Portable>()
    }
}

/// The arguments of [`copy_host`], whose obligations every method here shares.
struct Job<'a> {
    direction: Direction,
    tiles: &'a [Tile],
    tables: &'a [Vec<u32>],
    slot: usize,
    checksum: Checksum,
}

impl Job<'_> {
    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx512f,avx512dq")]
    unsafe fn run_avx512(&self) -> u64 {
        // SAFETY: the caller's obligations, and the instructions are enabled.
        unsafe { self.run::<lanes::Avx512>() }
    }

    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2")]
    unsafe fn run_avx2(&self) -> u64 {
        // SAFETY: the caller's obligations, and the instructions are enabled.
        unsafe { self.run::<lanes::Avx2>() }
    }

    #[inline(always)]
    unsafe fn run<L: Lanes>(&self) -> u64 {
        let mut hasher = Hasher::new(self.checksum);
        for tile in self.tiles.iter().filter(|tile| tile.bytes() > 0) {
            // SAFETY: the caller's obligations.
            unsafe {
                match self.direction {
                    Direction::Gather => self.copy_tile::<L, true>(tile, &mut hasher),
                    Direction::Scatter => self.copy_tile::<L, false>(tile, &mut hasher),
                }
            }
        }
        L::fence();
        hasher.finish()
    }

    #[inline(always)]
    unsafe fn copy_tile<L: Lanes, const GATHER: bool>(&self, tile: &Tile, hasher: &mut Hasher) {
        let mut walk = Walk::new(tile, &self.tables[tile.table]);
        let (mut later, mut scout) = (walk.clone(), walk.clone());
        later.nth(PREFETCH_BYTES.div_ceil(walk.patch_bytes()) - 1);
        let (mut hashed, mut scouted) = (tile.offset, 0usize);
        loop {
            if scouted <= STREAMS && walk.has_small_patches() {
                scouted += scout.touch_pages();
            }
            // SAFETY: the patches are parts of the tile.
            unsafe {
                if GATHER && walk.has_streams() {
                    let patches: [_; STREAMS] = std::array::from_fn(|_| walk.advance());
                    let runs = patches.map(|patch| (patch.block, self.slot + patch.offset));
                    copy_streams::<L>(runs, walk.patch_bytes());
                    later.nth(STREAMS - 1);
                    scouted = scouted.saturating_sub(STREAMS);
                } else if let Some(patch) = walk.next() {
                    let ahead = later.next().map_or(0, |it| it.block.wrapping_sub(patch.block));
                    patch.copy::<L, GATHER>(tile, self.slot, ahead);
                    scouted = scouted.saturating_sub(1);
                } else {
                    break;
                }
            }
            let copied = walk.offset() / Tile::ALIGN * Tile::ALIGN;
            if walk.heads_at_once == 1 && copied - hashed >= CHECKSUM_BYTES {
                // SAFETY: the piece is part of the tile.
                unsafe { hasher.update(self.slot, hashed, copied - hashed) };
                hashed = copied;
            }
        }
        // SAFETY: the piece is the rest of the tile.
        unsafe { hasher.update(self.slot, hashed, tile.offset + tile.bytes() - hashed) };
    }
}

impl Patch {
    /// Copies the patch, and prefetches the pool `ahead` bytes further on (modulo the address space).
    #[inline(always)]
    unsafe fn copy<L: Lanes, const GATHER: bool>(&self, tile: &Tile, slot: usize, ahead: usize) {
        let [_, head_stride, token_stride, dim_stride] = tile.view.strides;
        let (element, dim) = (tile.view.element, tile.view.shape[3]);
        let row = dim * element;
        let pool = (self.block + self.skipped * token_stride) as *mut u8;
        let slot = (slot + self.offset) as *mut u8;
        let heads = Axis { len: self.heads, pool: head_stride, slot: tile.tokens.len() * row };
        let tokens = Axis { len: self.tokens, pool: token_stride, slot: row };
        let dims = Axis { len: dim, pool: dim_stride, slot: element };
        // SAFETY: each branch visits exactly the patch's elements, on both sides.
        unsafe {
            if !tile.view.rows_are_dense() {
                for head in 0..heads.len {
                    let (pool, slot) = (pool.add(head * heads.pool), slot.add(head * heads.slot));
                    transpose::copy::<L, GATHER>(pool, slot, tokens, dims, element, ahead);
                }
            } else if token_stride == row {
                copy_runs::<L, GATHER>(pool, slot, Axis::ONE, heads, tokens.len * row, ahead);
            } else {
                match row {
                    128 => copy_runs::<L, GATHER>(pool, slot, tokens, heads, 128, ahead),
                    256 => copy_runs::<L, GATHER>(pool, slot, tokens, heads, 256, ahead),
                    512 => copy_runs::<L, GATHER>(pool, slot, tokens, heads, 512, ahead),
                    _ => copy_runs::<L, GATHER>(pool, slot, tokens, heads, row, ahead),
                }
            }
        }
    }
}

/// One axis of a patch, with its stride in bytes on each side.
#[derive(Clone, Copy)]
struct Axis {
    len: usize,
    pool: usize,
    slot: usize,
}

impl Axis {
    const ONE: Self = Self { len: 1, pool: 0, slot: 0 };
}

/// Copies a run of `len` bytes for each index of two axes.
#[inline(always)]
unsafe fn copy_runs<L: Lanes, const GATHER: bool>(
    pool: *mut u8,
    slot: *mut u8,
    outer: Axis,
    inner: Axis,
    len: usize,
    ahead: usize,
) {
    let (mut pool_row, mut slot_row) = (pool, slot);
    for _ in 0..outer.len {
        let (mut pool, mut slot) = (pool_row, slot_row);
        for _ in 0..inner.len {
            // SAFETY: the caller vouches for every run.
            unsafe { copy_run::<L, GATHER>(pool, slot, len, ahead) };
            (pool, slot) = (pool.wrapping_add(inner.pool), slot.wrapping_add(inner.slot));
        }
        (pool_row, slot_row) =
            (pool_row.wrapping_add(outer.pool), slot_row.wrapping_add(outer.slot));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::copy::Algorithm;
    use crate::copy::tests::case::Case;

    /// `copy_host` runs only the widest set that the processor has.
    #[test]
    fn narrower_instruction_sets_copy_and_sum_alike() {
        let mut runs: Vec<fn(&Job) -> u64> = Vec::new();
        // SAFETY: a case's tiles are within its memory.
        runs.push(|job| unsafe { job.run::<Portable>() });
        #[cfg(target_arch = "x86_64")]
        if lanes::Avx2::detected() {
            // SAFETY: as above, and AVX2 was detected.
            runs.push(|job| unsafe { job.run_avx2() });
        }
        for seed in 0..200 {
            let case = Case::random(seed);
            let checksum = Checksum { algorithm: Algorithm::Sum, seed };
            for direction in [Direction::Gather, Direction::Scatter] {
                let expected = case.on_cpu(direction, checksum);
                for run in &runs {
                    let got = case.in_host_memory(|tiles, slot| {
                        run(&Job { direction, tiles, tables: &case.tables, slot, checksum })
                    });
                    assert!(got == expected, "seed {seed}, {direction:?}");
                }
            }
        }
    }
}
