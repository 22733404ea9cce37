//! Entries that are not consecutive in one of two pools: those that two context-parallel ranks have
//! in common, and those that go round a circular buffer.
//!
//! Both sides number such entries from 0, in the order of the sequence. The copy loops know only
//! consecutive tokens behind a block table, so each tile is given a table of its own that makes them so.

use std::ops::Range;

use num_integer::{gcd, lcm};

use super::context::Share;
use crate::copy::{Tile, View};
use crate::error::{Result, ensure};

/// Bounds the memory and the time that one pattern takes. Only ranks that split a sequence of
/// millions of tokens, and are paired with ranks that interleave single ones, come near it.
const MOST_RUNS: usize = 1 << 20;

/// Some of a sequence's entries, as a pattern that repeats.
#[derive(Debug)]
pub(crate) struct Picks {
    entries: Range<usize>,
    period: usize,
    /// Those of the first period.
    runs: Vec<Run>,
    per_period: usize,
    own: Share,
    /// The length of this pool's circular buffer, or else `usize::MAX`.
    capacity: usize,
}

#[derive(Debug)]
struct Run {
    entries: Range<usize>,
    /// How many picks come before it.
    before: usize,
}

impl Picks {
    /// Those of `entries` that are in both shares.
    pub(super) fn new(
        entries: Range<usize>,
        [own, other]: [Share; 2],
        capacity: Option<usize>,
    ) -> Result<Self> {
        let repeat = lcm(own.period() as u128, other.period() as u128);
        let whole = entries.len().max(1);
        let period = if repeat == 1 { whole } else { repeat.min(whole as u128) as usize };
        let end = entries.end.min(entries.start + period);
        let (mut runs, mut per_period, mut next) = (Vec::new(), 0, entries.start);
        for steps in 0.. {
            let ours = own.run_from(next);
            let theirs = other.run_from(ours.start);
            if theirs.start >= end {
                break;
            }
            ensure!(
                steps < MOST_RUNS,
                Limit,
                "the two sides' context-parallel ranks share this sequence in over {MOST_RUNS} \
                 irregular pieces; interleave by more tokens, or alike on both sides"
            );
            let common = theirs.start..ours.end.min(theirs.end).min(end);
            next = common.end.max(common.start);
            if !common.is_empty() {
                let before = per_period;
                per_period += common.len();
                runs.push(Run { entries: common, before });
            }
        }
        Ok(Self {
            entries,
            period,
            runs,
            per_period,
            own,
            capacity: capacity.unwrap_or(usize::MAX),
        })
    }

    pub fn len(&self) -> usize {
        self.before(self.entries.end)
    }

    /// The memory that the pattern takes.
    pub fn bytes(&self) -> usize {
        size_of::<Self>() + self.runs.capacity() * size_of::<Run>()
    }

    /// How many picks come before `entry`.
    pub fn before(&self, entry: usize) -> usize {
        let offset = entry.clamp(self.entries.start, self.entries.end) - self.entries.start;
        let like = self.entries.start + offset % self.period;
        let run = self.runs.get(self.runs.partition_point(|run| run.entries.end <= like));
        let within = |run: &Run| run.before + like.saturating_sub(run.entries.start);
        offset / self.period * self.per_period + run.map_or(self.per_period, within)
    }

    /// The rows of this pool's blocks that all picks lie within.
    pub fn reach(&self) -> Range<usize> {
        match self.capacity {
            usize::MAX => self.own.before(self.entries.start)..self.own.before(self.entries.end),
            capacity => 0..capacity,
        }
    }

    /// Where these picks are stored, in their order.
    pub fn rows(&self, mut picks: Range<usize>) -> Vec<Range<usize>> {
        let mut rows: Vec<Range<usize>> = Vec::new();
        while !picks.is_empty() {
            let (periods, within) = (picks.start / self.per_period, picks.start % self.per_period);
            let run = &self.runs[self.runs.partition_point(|run| run.before <= within) - 1];
            let entry = run.entries.start + (within - run.before);
            let row = self.own.before(entry + periods * self.period) % self.capacity;
            let len = (run.entries.end - entry).min(picks.len()).min(self.capacity - row);
            picks.start += len;
            match rows.last_mut() {
                Some(last) if last.end == row => last.end += len,
                _ => rows.push(row..row + len),
            }
        }
        rows
    }
}

/// Checks that [`relocate`] can number any row of the plane in 32 bits.
pub(super) fn check_relocatable(view: &View, layer: u32) -> Result<()> {
    let ([blocks, _, rows, _], [block, _, row, _]) = (view.shape, view.strides);
    let unit = if rows == 1 { block } else { gcd(block, row) };
    ensure!(
        (blocks * block + rows * row) / unit < u32::MAX as usize,
        PoolMismatch,
        "layer {layer}'s tokens lie only {unit} bytes apart in a plane of {} bytes, which is too \
         fine for context parallelism or a circular buffer; keep each token's elements together",
        blocks * block
    );
    Ok(())
}

/// Makes `tile` stand for `rows` of the blocks in `table`, and returns the table that it then needs.
pub(super) fn relocate(tile: &mut Tile, rows: &[Range<usize>], table: &[u32]) -> Vec<u32> {
    let View { addr, shape: [_, heads, per_block, dim], strides: [block, _, row, _], .. } =
        tile.view;
    let count = tile.tokens.len();
    if let [only] = rows {
        let skipped = only.start % per_block;
        tile.tokens = skipped..skipped + count;
        return table[only.start / per_block..only.end.div_ceil(per_block)].to_vec();
    }

    // The new blocks are the longest stretches that are all alike, and each within one real block.
    let in_blocks = |rows: &Range<usize>| {
        let Range { start, end } = *rows;
        (start / per_block..end.div_ceil(per_block))
            .map(move |at| start.max(at * per_block)..end.min((at + 1) * per_block))
    };
    let pieces: Vec<_> = rows.iter().flat_map(in_blocks).collect();
    let length = divisor(pieces[..pieces.len() - 1].iter().map(Range::len));
    let starts = pieces.into_iter().flat_map(|piece| piece.step_by(length));
    let offsets: Vec<_> =
        starts.map(|at| table[at / per_block] as usize * block + at % per_block * row).collect();
    let unit = divisor(offsets.iter().copied());
    let table: Vec<_> = offsets.iter().map(|offset| (offset / unit) as u32).collect();

    let blocks = table.iter().max().map_or(0, |&last| last as usize + 1);
    let mut strides = tile.view.strides;
    strides[0] = unit;
    tile.view = View { addr, shape: [blocks, heads, length, dim], strides, ..tile.view };
    tile.tokens = 0..count;
    table
}

/// The greatest that they have in common. Most numbers cost one division.
fn divisor(numbers: impl Iterator<Item = usize>) -> usize {
    let step = |so_far: usize, number: usize| match number.is_multiple_of(so_far) {
        true => so_far,
        false => gcd(so_far, number),
    };
    numbers.fold(0, step).max(1)
}
