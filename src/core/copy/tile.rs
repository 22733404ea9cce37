//! The unit of a gather or a scatter.

use std::ops::Range;

/// A plane as the copy loops see it: `[blocks, heads, tokens, dim]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct View {
    /// The address of element `[0, 0, 0, 0]`, in host or device memory.
    pub addr: usize,
    /// Bytes in one element.
    pub element: usize,
    /// The extent of each axis.
    pub shape: [usize; 4],
    /// Bytes from one index to the next along each axis.
    pub strides: [usize; 4],
}

impl View {
    /// The bytes of one block's elements.
    pub fn page_bytes(&self) -> usize {
        self.shape[1..].iter().product::<usize>() * self.element
    }

    /// Whether the elements of one token of one head are next to each other.
    pub(super) fn rows_are_dense(&self) -> bool {
        self.shape[3] == 1 || self.strides[3] == self.element
    }
}

/// Some heads and some consecutive tokens of one plane of one sequence, and their place in a slot.
///
/// In the slot a tile is dense, in the order `[head][token][dim]`, whatever the pool's layout.
/// Token `t` of the sequence is token `t % shape[2]` of block `tables[table][t / shape[2]]`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tile {
    pub view: View,
    /// Which of the sequence's block tables applies.
    pub table: usize,
    /// Indices into the view's head axis.
    pub heads: Range<usize>,
    /// Positions in the sequence.
    pub tokens: Range<usize>,
    /// Where the tile starts in the slot: a multiple of [`Tile::ALIGN`].
    pub offset: usize,
}

impl Tile {
    /// The widest unit that the kernels move. The padding between tiles is neither read nor written.
    pub const ALIGN: usize = 16;

    /// The tile's size in the slot.
    pub fn bytes(&self) -> usize {
        self.heads.len() * self.tokens.len() * self.view.shape[3] * self.view.element
    }

    /// The entries of its block table that the tile touches.
    pub(super) fn blocks(&self) -> Range<usize> {
        self.tokens.start / self.view.shape[2]..self.tokens.end.div_ceil(self.view.shape[2])
    }
}

/// Which way a copy goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From the pool's blocks into the slot.
    Gather,
    /// From the slot into the pool's blocks.
    Scatter,
}
