//! Gather and scatter on the CPU.
//!
//! Pool pages are cold and in no order, so the cost is the wait for memory. A tile is copied one
//! block at a time, and each load is paired with a prefetch of the same place in a later block.

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod fold;
mod lanes;
mod runs;
mod transpose;
mod vectors;
mod walk;

use std::ops::Range;

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use self::lanes::LINE;
use self::lanes::{Observer, PREFETCH_BYTES, copy_run};
pub use self::runs::{Run, checksum_runs, long_runs};
use self::vectors::{Vectorised, dispatch};
use self::walk::{Patch, Walk};
use super::checksum::Hasher;
use super::{Checksum, Direction, Tile};

/// Patches that are still to be copied when the pages of the next are looked up.
const SCOUT_LEAD: usize = 8;

/// How much is copied before it is checksummed: enough to hide the CRC's fixed cost, and
/// little enough to be in the L1 cache still.
const CHECKSUM_BYTES: usize = 16 << 10;

/// Copies `tiles` between their pools and the slot at address `slot`, and returns the slot's checksum.
///
/// # Safety
/// Every element that a tile names through `tables` is valid host memory, as is the tile's place in
/// the slot; the side that is written is writable, and overlaps nothing else that is named.
pub unsafe fn copy_host(
    direction: Direction,
    tiles: &[Tile],
    tables: &[Vec<u32>],
    slot: usize,
    checksum: Checksum,
) -> u64 {
    // SAFETY: the caller vouches for the memory.
    unsafe { dispatch(&Job { direction, tiles, tables, slot, checksum }) }
}

/// The arguments of [`copy_host`], whose obligations every method here shares.
struct Job<'a> {
    direction: Direction,
    tiles: &'a [Tile],
    tables: &'a [Vec<u32>],
    slot: usize,
    checksum: Checksum,
}

impl Vectorised for Job<'_> {
    #[inline(always)]
    unsafe fn run<const CLMUL: usize>(&self) -> u64 {
        let mut hasher = Hasher::new(self.checksum);
        for tile in self.tiles.iter().filter(|tile| tile.bytes() > 0) {
            // SAFETY: the caller's obligations.
            unsafe {
                match self.direction {
                    Direction::Gather => self.copy_tile::<CLMUL, true>(tile, &mut hasher),
                    Direction::Scatter => self.copy_tile::<CLMUL, false>(tile, &mut hasher),
                }
            }
        }
        hasher.finish()
    }
}

impl Job<'_> {
    #[inline(always)]
    unsafe fn copy_tile<const CLMUL: usize, const GATHER: bool>(
        &self,
        tile: &Tile,
        hasher: &mut Hasher,
    ) {
        let walk = Walk::new(tile, &self.tables[tile.table]);
        #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
        if let (Hasher::Crc(digest), Some(walk), 1..) = (&mut *hasher, walk.line_by_line(), CLMUL) {
            let mut fold = fold::Fold::<CLMUL>::new(digest);
            // SAFETY: the caller's obligations, and the set has the fold's instruction.
            unsafe { self.copy_patches::<CLMUL, GATHER>(tile, walk, &mut fold, None) };
            *digest = fold.finish();
            return;
        }
        // SAFETY: the caller's obligations.
        unsafe { self.copy_patches::<CLMUL, GATHER>(tile, walk, &mut (), Some(hasher)) }
    }

    /// The checksum is taken by the `observer`, or else by the `hasher`.
    #[inline(always)]
    unsafe fn copy_patches<const CLMUL: usize, const GATHER: bool>(
        &self,
        tile: &Tile,
        mut walk: Walk,
        observer: &mut impl Observer,
        mut hasher: Option<&mut Hasher>,
    ) {
        let (mut later, mut scout) = (walk.clone(), walk.clone());
        later.nth(PREFETCH_BYTES.div_ceil(walk.patch_bytes()) - 1);
        let (mut hashed, mut scouted) = (tile.offset, 0usize);
        while let Some(patch) = walk.next() {
            if scouted <= SCOUT_LEAD && walk.has_small_patches {
                scouted += scout.touch_pages();
            }
            scouted = scouted.saturating_sub(1);
            let ahead = later.next().map_or(0, |it| it.block.wrapping_sub(patch.block));
            // SAFETY: the patch is a part of the tile.
            unsafe { patch.copy::<GATHER>(tile, self.slot, ahead, observer) };

            let copied = walk.offset() / Tile::ALIGN * Tile::ALIGN;
            if let Some(hasher) = &mut hasher
                && walk.heads_at_once == 1
                && copied - hashed >= CHECKSUM_BYTES
            {
                // SAFETY: the piece is part of the tile.
                unsafe { self.checksum::<CLMUL>(hasher, hashed..copied) };
                hashed = copied;
            }
        }
        if let Some(hasher) = hasher {
            // SAFETY: the piece is the rest of the tile.
            unsafe { self.checksum::<CLMUL>(hasher, hashed..tile.offset + tile.bytes()) };
        }
    }

    /// Adds a piece of the slot that has been copied. The fold reads it where it is, whereas the
    /// `hasher`'s CRC would copy it first.
    #[inline(always)]
    unsafe fn checksum<const CLMUL: usize>(&self, hasher: &mut Hasher, mut piece: Range<usize>) {
        #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
        if let (Hasher::Crc(digest), true) = (&mut *hasher, CLMUL > 0 && piece.len() >= LINE) {
            let mut fold = fold::Fold::<CLMUL>::new(digest);
            while piece.len() >= LINE {
                // SAFETY: the line is a part of the piece, and the set has the fold's instruction.
                unsafe { fold.observe((self.slot + piece.start) as *const u8) };
                piece.start += LINE;
            }
            *digest = fold.finish();
        }
        // SAFETY: the caller vouches for the piece.
        unsafe { hasher.update(self.slot, piece.start, piece.len()) }
    }
}

impl Patch {
    /// Copies the patch, and prefetches the pool `ahead` bytes further on (modulo the address space).
    #[inline(always)]
    unsafe fn copy<const GATHER: bool>(
        &self,
        tile: &Tile,
        slot: usize,
        ahead: usize,
        observer: &mut impl Observer,
    ) {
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
                    transpose::copy::<GATHER>(pool, slot, tokens, dims, element, ahead);
                }
            } else if token_stride == row {
                copy_runs::<GATHER>(
                    pool,
                    slot,
                    Axis::ONE,
                    heads,
                    tokens.len * row,
                    ahead,
                    observer,
                );
            } else {
                match row {
                    128 => copy_runs::<GATHER>(pool, slot, tokens, heads, 128, ahead, observer),
                    256 => copy_runs::<GATHER>(pool, slot, tokens, heads, 256, ahead, observer),
                    512 => copy_runs::<GATHER>(pool, slot, tokens, heads, 512, ahead, observer),
                    _ => copy_runs::<GATHER>(pool, slot, tokens, heads, row, ahead, observer),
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
unsafe fn copy_runs<const GATHER: bool>(
    pool: *mut u8,
    slot: *mut u8,
    outer: Axis,
    inner: Axis,
    len: usize,
    ahead: usize,
    observer: &mut impl Observer,
) {
    let (mut pool_row, mut slot_row) = (pool, slot);
    for _ in 0..outer.len {
        let (mut pool, mut slot) = (pool_row, slot_row);
        for _ in 0..inner.len {
            // SAFETY: the caller vouches for every run.
            unsafe { copy_run::<GATHER>(pool, slot, len, ahead, observer) };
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

    #[test]
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    fn a_token_major_pool_is_checksummed_as_it_is_copied_unless_its_rows_are_short_or_ragged() {
        for (row, folded) in [(256, true), (128, true), (64, false), (160, false)] {
            let (shape, strides) = ([2, 3, 16, row], [48 * row, row, 3 * row, 1]);
            let view = crate::copy::View { addr: 0, element: 1, shape, strides };
            let tile = Tile { view, table: 0, heads: 0..3, tokens: 0..32, offset: 0 };
            assert_eq!(Walk::new(&tile, &[1, 0]).line_by_line().is_some(), folded, "{row}");
        }
    }

    /// `copy_host` runs only the widest set that the processor has.
    #[test]
    fn narrower_instruction_sets_copy_and_sum_alike() {
        for seed in 0..200 {
            let case = Case::random(seed);
            let algorithm = [Algorithm::Sum, Algorithm::Crc][seed as usize % 2];
            let checksum = Checksum { algorithm, seed };
            for direction in [Direction::Gather, Direction::Scatter] {
                let expected = case.on_cpu(direction, checksum);
                for run in vectors::Set::available() {
                    let got = case.in_host_memory(|tiles, slot| {
                        let job = Job { direction, tiles, tables: &case.tables, slot, checksum };
                        // SAFETY: a case's tiles are within its memory.
                        unsafe { run.on(&job) }
                    });
                    assert!(got == expected, "seed {seed}, {direction:?}");
                }
            }
        }
    }
}
