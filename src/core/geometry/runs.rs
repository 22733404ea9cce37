//! The contiguous runs that two pools have in common, for the direct path.

use serde::{Deserialize, Serialize};

use super::Blocks;
use super::layout::Layout;
use super::parts::Part;

/// Bytes that are contiguous in both pools, each end given as a region and an offset in it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Run {
    pub from: (u32, u64),
    pub to: (u32, u64),
    pub len: u64,
}

/// Where an offer's parts lie in its pool's shared memory.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Whereabouts {
    parts: Vec<Place>,
    tables: Vec<Vec<u32>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Place {
    region: u32,
    /// From the start of the region to the part's first head in block 0.
    offset: u64,
    table: usize,
    block_tokens: usize,
    strides: [u64; 4],
}

impl Whereabouts {
    pub(crate) fn new(layout: &Layout, parts: &[Part], blocks: &Blocks) -> Self {
        let parts = parts.iter().map(|part| Place::new(layout, part)).collect();
        Self { parts, tables: blocks.0.clone() }
    }
}

impl Place {
    fn new(layout: &Layout, Part { region, tile, .. }: &Part) -> Self {
        let first = tile.view.addr + tile.heads.start * tile.view.strides[1];
        Self {
            region: *region as u32,
            offset: (first - layout.regions[*region].addr) as u64,
            table: tile.table,
            block_tokens: tile.view.shape[2],
            strides: tile.view.strides.map(|stride| stride as u64),
        }
    }

    /// The offset of a token's first head, and how many tokens its block holds from there on.
    fn locate(&self, tables: &[Vec<u32>], token: usize) -> Option<(u64, usize)> {
        let block = *tables.get(self.table)?.get(token.checked_div(self.block_tokens)?)?;
        let within = token % self.block_tokens;
        let offset =
            step(step(self.offset, block.into(), self.strides[0]), within as u64, self.strides[2]);
        Some((offset, self.block_tokens - within))
    }
}

/// A peer's nonsense may wrap here. The agent checks every run against the regions before it reads.
fn step(from: u64, count: u64, stride: u64) -> u64 {
    from.wrapping_add(count.wrapping_mul(stride))
}

/// Pairs this pool's parts with the source's, merging neighbours. Gives up past `most` runs.
pub(crate) fn runs(
    layout: &Layout,
    parts: &[Part],
    blocks: &Blocks,
    source: &Whereabouts,
    most: usize,
) -> Option<Vec<Run>> {
    (parts.len() == source.parts.len() && parts.iter().all(|it| it.picks.is_none()))
        .then_some(())?;
    let mut runs: Vec<Run> = Vec::new();
    for (part, theirs) in parts.iter().zip(&source.parts) {
        let (ours, tile) = (Place::new(layout, part), &part.tile);
        let mut token = tile.tokens.start;
        while token < tile.tokens.end {
            let (to, our_room) = ours.locate(&blocks.0, token)?;
            let (from, their_room) = theirs.locate(&source.tables, token)?;
            let tokens = our_room.min(their_room).min(tile.tokens.end - token);
            token += tokens;

            // Fold into the run each axis that continues it on both sides.
            let mut counts = [1, tile.heads.len(), tokens, tile.view.shape[3]].map(|n| n as u64);
            let mut len = tile.view.element as u64;
            while let Some(axis) = (1..4).find(|&axis| {
                counts[axis] > 1 && ours.strides[axis] == len && theirs.strides[axis] == len
            }) {
                len *= std::mem::replace(&mut counts[axis], 1);
            }
            for index in 0..counts.iter().product() {
                let at = [
                    index / counts[3] / counts[2],
                    index / counts[3] % counts[2],
                    index % counts[3],
                ];
                let offset = |base, place: &Place| {
                    at.iter().zip(&place.strides[1..]).fold(base, |sum, (&n, &by)| step(sum, n, by))
                };
                let run = Run {
                    from: (theirs.region, offset(from, theirs)),
                    to: (ours.region, offset(to, &ours)),
                    len,
                };
                let after = |(region, offset): (u32, u64), len| (region, step(offset, 1, len));
                match runs.last_mut() {
                    Some(last)
                        if (after(last.from, last.len), after(last.to, last.len))
                            == (run.from, run.to) =>
                    {
                        last.len += len;
                    }
                    _ => runs.push(run),
                }
                (runs.len() <= most).then_some(())?;
            }
        }
    }
    Some(runs)
}
