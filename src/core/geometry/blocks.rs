//! A sequence's block tables, and the checks that make them safe to copy through.

use std::ops::Range;

use super::group::{GroupLayout, Stretch};
use super::layout::Layout;
use super::spec::Kind;
use crate::error::{ErrorKind, Result, ensure};
use crate::limits;

const HOLE: u32 = u32::MAX;

/// A sequence's block tables: for each cache group, the pool's blocks in token order.
///
/// A pool without groups takes a plain list of block ids, which converts into this.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Blocks(pub(crate) Vec<Vec<u32>>);

impl Blocks {
    /// One table for each of the pool's groups, with `None` for a hole.
    pub fn groups<T: IntoIterator<Item = Option<u32>>>(
        tables: impl IntoIterator<Item = T>,
    ) -> Self {
        // An id equal to the marker is out of range in any pool, and must stay so.
        let entry = |block: Option<u32>| block.map_or(HOLE, |block| block.min(HOLE - 1));
        Self(tables.into_iter().map(|table| table.into_iter().map(entry).collect()).collect())
    }
}

impl<T: AsRef<[u32]>> From<T> for Blocks {
    fn from(table: T) -> Self {
        Self::groups([table.as_ref().iter().copied().map(Some)])
    }
}

impl Blocks {
    /// Checks that there is a table for each group, and that every entry is a hole or in the pool.
    pub(crate) fn check(&self, layout: &Layout) -> Result<()> {
        ensure!(
            self.0.len() == layout.groups.len(),
            InvalidBlocks,
            "got {} block tables for a pool with {} groups; give one for each",
            self.0.len(),
            layout.groups.len()
        );
        for (index, group) in layout.used_groups() {
            let table = &self.0[index];
            check_length(index, group, table.len())?;
            if let Some(at) = table.iter().position(|&id| id != HOLE && id as usize >= group.blocks)
            {
                return Err(ErrorKind::InvalidBlocks.because(format!(
                    "entry {at} of block table {index} is {}, out of range for a pool of {} blocks",
                    table[at], group.blocks
                )));
            }
        }
        Ok(())
    }

    /// These tables followed by `tail`.
    pub(crate) fn extended(&self, tail: &Self, layout: &Layout) -> Result<Self> {
        tail.check(layout)?;
        let tables = self.0.iter().zip(&tail.0).enumerate().map(|(index, (table, tail))| {
            check_length(index, &layout.groups[index], table.len() + tail.len())?;
            Ok([table.as_slice(), tail].concat())
        });
        tables.collect::<Result<_>>().map(Self)
    }

    /// Checks that a table names a block at each of `entries`.
    pub(crate) fn check_holds(&self, table: usize, entries: Range<usize>) -> Result<()> {
        if entries.is_empty() {
            return Ok(());
        }
        let held = self.0[table].len();
        ensure!(
            entries.end <= held,
            InvalidBlocks,
            "block table {table} is too short: it has {held} entries and the tokens need {}",
            entries.end
        );
        match entries.clone().find(|&at| self.0[table][at] == HOLE) {
            Some(at) => Err(ErrorKind::InvalidBlocks.because(format!(
                "block table {table} has a hole at entry {at}, inside the needed entries {entries:?}"
            ))),
            None => Ok(()),
        }
    }

    /// The entries from a table's first block to its last.
    pub(crate) fn extent(&self, table: usize) -> Range<usize> {
        let table = &self.0[table];
        let first = table.iter().position(|&id| id != HOLE).unwrap_or(0);
        first..table.iter().rposition(|&id| id != HOLE).map_or(0, |last| last + 1)
    }

    /// Checks that a pull of `tokens` has every block that it needs, and writes no byte twice and
    /// none of its skipped prefix. `wanted` says of each of the pool's layers whether it is pulled.
    pub(crate) fn check_destination(
        &self,
        layout: &Layout,
        wanted: &[bool],
        tokens: Range<usize>,
    ) -> Result<()> {
        let (stretch, seat) = (Stretch::last(tokens.clone()), layout.seat(tokens.end));
        let mut written = vec![Vec::new(); self.0.len()];
        // Each group's entries up to the last that is written.
        let mut in_use = vec![&[][..]; self.0.len()];
        for (index, group) in layout.used_groups() {
            if !group.layers.iter().any(|&layer| wanted[layer]) {
                continue;
            }
            if !tokens.is_empty() {
                group.check_start("skip_tokens", tokens.start)?;
            }
            let entries = group.places(&stretch, seat)?.unwrap_or_else(|| self.extent(index));
            if (tokens.is_empty() && !group.moves_whole()) || entries.is_empty() {
                let opaque = matches!(group.spec.kind, Kind::Opaque { .. });
                ensure!(
                    tokens.is_empty() || !opaque,
                    InvalidBlocks,
                    "block table {index} names no page for its opaque group, whose state would be left out"
                );
                continue;
            }
            self.check_holds(index, entries.clone())?;
            let mut blocks = self.0[index][entries.clone()].to_vec();
            blocks.sort_unstable();
            let repeated = blocks.windows(2).find(|pair| pair[0] == pair[1]).map(|pair| &pair[0]);
            let prefix = &self.0[index][..entries.start];
            let in_prefix = || prefix.iter().find(|id| blocks.binary_search(id).is_ok());
            if let Some(block) = repeated.or_else(in_prefix) {
                return Err(ErrorKind::InvalidBlocks.because(format!(
                    "block table {index} repeats destination block {block}; each may appear once"
                )));
            }
            written[index] = blocks;
            in_use[index] = &self.0[index][..entries.end];
        }
        for overlay in &layout.overlays {
            let [one, other] = overlay.groups;
            let named = in_use[one].iter().copied().filter(|&id| id != HOLE);
            if let Some([a, b]) = overlay.collision(named, &written[other]) {
                return Err(ErrorKind::InvalidBlocks.because(format!(
                    "block {a} of group {one} and block {b} of group {other} share memory, so the \
                     pull would write a byte twice or spoil its prefix"
                )));
            }
        }
        Ok(())
    }
}

fn check_length(table: usize, group: &GroupLayout, entries: usize) -> Result<()> {
    ensure!(
        entries <= 1 || !matches!(group.spec.kind, Kind::State { .. }),
        InvalidBlocks,
        "block table {table} has {entries} entries for a state; give only the block that holds the \
         state after the last token"
    );
    ensure!(
        entries <= limits::TABLE_ENTRIES,
        InvalidBlocks,
        "block table {table} has {entries} entries, past the limit of {}",
        limits::TABLE_ENTRIES
    );
    Ok(())
}
