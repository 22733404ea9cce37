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
    unsafe fn run<const CLMUL: usize>(&self) -> u64 {
        let mut hasher = Hasher::new(Checksum { algorithm: Algorithm::Crc, seed: self.seed });
        #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
        if let (Hasher::Crc(digest), true) = (&hasher, CLMUL > 0) {
            let mut fold = super::fold::Fold::<CLMUL>::new(digest);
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
    #[cfg_attr(not(any(target_arch = "x86_64", target_arch = "aarch64")), expect(dead_code))]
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

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;
    use crate::copy::host::vectors::Set;
    use crate::copy::tests::case::Case;
    use crate::copy::{Direction, View};

    /// A few tiles of a head-major plane with long pages. They start and end anywhere in a page.
    fn long_pages(rng: &mut Rng) -> Case {
        let (blocks, heads, row) = (rng.usize(1..5), rng.usize(1..4), LINE * rng.usize(1..6));
        let tokens = SHORTEST_RUN.div_ceil(row) + rng.usize(..9);
        let (addr, page) = (rng.choice([0, 2, 16]).unwrap(), tokens * row);
        let shape = [blocks, heads, tokens, row / 2];
        let view = View { addr, element: 2, shape, strides: [heads * page, page, row, 2] };
        let mut table: Vec<_> = (0..blocks as u32).collect();
        rng.shuffle(&mut table);

        let (mut tiles, mut offset) = (Vec::new(), 0);
        for _ in 0..rng.usize(1..4) {
            let (head, token) = (rng.usize(..heads), rng.usize(..blocks * tokens));
            let heads = head..rng.usize(head + 1..=heads);
            let tokens = token..rng.usize(token + 1..=blocks * tokens);
            let tile = Tile { view, table: 0, heads, tokens, offset };
            offset += tile.bytes();
            tiles.push(tile);
        }
        let slot = blocks * heads * page + LINE;
        let mut memory = vec![0; slot + offset];
        rng.fill(&mut memory);
        Case { memory, tiles, tables: vec![table], slot }
    }

    #[test]
    fn long_runs_have_the_slots_bytes_and_its_checksum_on_every_instruction_set() {
        for seed in 0..200 {
            let case = long_pages(&mut Rng::with_seed(seed));
            let checksum = Checksum { algorithm: Algorithm::Crc, seed };
            let (memory, expected) = case.on_cpu(Direction::Gather, checksum);

            let base = case.memory.as_ptr() as usize;
            let runs = long_runs(&case.tiles_at(base), &case.tables).expect("the pages are long");
            let bytes = runs.iter().map(|run| &case.memory[run.addr - base..][..run.len]);
            assert!(bytes.collect::<Vec<_>>().concat() == memory[case.slot..], "seed {seed}");
            // SAFETY: the runs were just seen to lie in the memory, and rows are whole lines.
            let got = unsafe { checksum_runs(&runs, seed) };
            assert_eq!(got, expected, "seed {seed}");
            for set in Set::available() {
                // SAFETY: as above.
                let got = unsafe { set.on(&InPlace { runs: &runs, seed }) };
                assert_eq!(got, expected, "seed {seed}");
            }
        }
    }

    #[test]
    fn pages_that_are_short_ragged_strided_or_too_many_are_left_to_the_copy() {
        let runs = |shape: [usize; 4], token_stride: usize| {
            let page = shape[2] * token_stride;
            let view = View { addr: 0, element: 1, shape, strides: [page, page, token_stride, 1] };
            let tile =
                Tile { view, table: 0, heads: 0..1, tokens: 0..shape[0] * shape[2], offset: 0 };
            long_runs(&[tile], &[(0..shape[0] as u32).collect()]).map(|runs| runs.len())
        };
        let tokens = SHORTEST_RUN / LINE;
        assert_eq!(runs([MOST_RUNS, 1, tokens, LINE], LINE), Some(MOST_RUNS));
        assert_eq!(runs([MOST_RUNS + 1, 1, tokens, LINE], LINE), None);
        assert_eq!(runs([2, 1, tokens - 1, LINE], LINE), None);
        assert_eq!(runs([2, 1, tokens, LINE + 16], LINE + 16), None);
        assert_eq!(runs([2, 1, tokens, LINE], 2 * LINE), None);
    }
}
