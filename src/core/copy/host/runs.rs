//! Tiles that lie in a pool as a few long runs, which the kernel can send or receive where they are.

use super::lanes::{LINE, Observer, PREFETCH_BYTES, prefetch};
use super::vectors::{Vectorised, dispatch};
use super::walk::Walk;
use crate::copy::checksum::Hasher;
use crate::copy::{Algorithm, Checksum, Tile};

/// From this length on, a run is sent faster from where it lies than through a buffer. Shorter ones
/// gain more from the gather's prefetches than they lose by its copy.
const SHORTEST_RUN: usize = 16 << 10;

/// Well within what one system call takes.
const MOST_RUNS: usize = 512;

/// Consecutive bytes of host memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Run {
    pub addr: usize,
    pub len: usize,
}

impl Run {
    pub fn of(bytes: &[u8]) -> Self {
        Self { addr: bytes.as_ptr() as usize, len: bytes.len() }
    }
}

/// The tiles' bytes in the order that a slot has them, if they are long runs of whole lines.
pub fn long_runs(tiles: &[Tile], tables: &[Vec<u32>]) -> Option<Vec<Run>> {
    let mut runs = Vec::new();
    for tile in tiles {
        let (view, row) = (&tile.view, tile.view.shape[3] * tile.view.element);
        let walk = Walk::new(tile, &tables[tile.table]);
        let in_order = view.rows_are_dense() && view.strides[2] == row && walk.heads_at_once == 1;
        if !in_order || !row.is_multiple_of(LINE) || view.shape[2] * row < SHORTEST_RUN {
            return None;
        }
        runs.extend(
            walk.map(|patch| Run {
                addr: patch.block + patch.skipped * row,
                len: patch.tokens * row,
            }),
        );
    }
    (runs.len() <= MOST_RUNS).then_some(runs)
}

/// The [`Algorithm::Crc`] that a slot with these bytes would have.
///
/// # Safety
/// The runs are readable, and are whole lines. There is at least one.
pub unsafe fn checksum_runs(runs: &[Run], seed: u64) -> u64 {
    // SAFETY: the caller's obligations.
    unsafe { dispatch(&InPlace { runs, seed }) }
}

struct InPlace<'a> {
    runs: &'a [Run],
    seed: u64,
}

impl Vectorised for InPlace<'_> {
    #[inline(always)]
    unsafe fn run<const FOLDS: bool, const WIDE: bool>(&self) -> u64 {
        let mut hasher = Hasher::new(Checksum { algorithm: Algorithm::Crc, seed: self.seed });
        #[cfg(target_arch = "x86_64")]
        if let (Hasher::Crc(digest), true) = (&hasher, FOLDS) {
            let mut fold = super::fold::Fold::<WIDE>::new(digest);
            // SAFETY: the caller's obligations, and the set has the fold's instruction.
            unsafe { self.observe(&mut fold) };
            return fold.finish().finalize();
        }
        // SAFETY: the caller's obligations.
        self.runs.iter().for_each(|run| unsafe { hasher.update(run.addr, 0, run.len) });
        hasher.finish()
    }
}

impl InPlace<'_> {
    #[inline(always)]
    #[cfg_attr(not(target_arch = "x86_64"), expect(dead_code))]
    unsafe fn observe(&self, observer: &mut impl Observer) {
        for (index, run) in self.runs.iter().enumerate() {
            let (end, next) = (run.addr + run.len, self.runs.get(index + 1).unwrap_or(run).addr);
            for line in (run.addr..end).step_by(LINE) {
                let later = line + PREFETCH_BYTES;
                prefetch(later.checked_sub(end).map_or(later, |past| next + past) as *const u8);
                // SAFETY: the line is a part of the run.
                unsafe { observer.observe(line as *const u8) };
            }
        }
    }
}
