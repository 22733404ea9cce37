//! The order in which a tile's blocks are visited.

use super::lanes::prefetch;
use crate::copy::Tile;

const PAGE: usize = 4096;

/// Pages whose addresses are translated together. More measured no faster.
const PAGES_AT_ONCE: usize = 32;

/// From this length on, a row gains more from being checksummed as it is copied than it loses when each
/// page is visited once for every head.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
const SHORTEST_LONE_ROW: usize = 128;

/// The patches of a tile, in the order in which they are copied.
#[derive(Clone)]
pub(super) struct Walk<'a> {
    tile: &'a Tile,
    /// The table entries that the tile touches.
    blocks: &'a [u32],
    /// Bytes in one token of one head.
    row: usize,
    /// One, or all where heads are interleaved: head by head would then visit each page many times.
    pub heads_at_once: usize,
    /// Whether each patch is at most a page, has its tokens packed together, and shares its page
    /// with no other head's.
    pub has_small_patches: bool,
    /// The next patch's head, block and first token, each counted from the tile's first.
    head: usize,
    block: usize,
    token: usize,
}

impl<'a> Walk<'a> {
    #[inline(always)]
    pub fn new(tile: &'a Tile, table: &'a [u32]) -> Self {
        let [_, _, block_tokens, dim] = tile.view.shape;
        let [_, head_stride, token_stride, _] = tile.view.strides;
        let interleaved = head_stride < token_stride && tile.view.rows_are_dense();
        let heads_at_once = if interleaved || block_tokens == 1 { tile.heads.len() } else { 1 };
        let row = dim * tile.view.element;
        let small = block_tokens.min(tile.tokens.len()) * row <= PAGE;
        Self {
            tile,
            blocks: &table[tile.blocks()],
            row,
            heads_at_once,
            has_small_patches: heads_at_once == 1 && token_stride <= row && small,
            head: 0,
            block: 0,
            token: 0,
        }
    }

    #[inline(always)]
    pub fn patch_bytes(&self) -> usize {
        self.heads_at_once * self.tile.view.shape[2].min(self.tile.tokens.len()) * self.row
    }

    /// Where the next patch starts in the slot.
    #[inline(always)]
    pub fn offset(&self) -> usize {
        self.tile.offset + (self.head * self.tile.tokens.len() + self.token) * self.row
    }

    /// A walk that visits the tile's place in the slot in order, a whole line at a time, if that pays.
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    #[inline(always)]
    pub fn line_by_line(&self) -> Option<Self> {
        let whole = self.tile.view.rows_are_dense() && self.row.is_multiple_of(super::lanes::LINE);
        let pays = self.heads_at_once == 1 || self.row >= SHORTEST_LONE_ROW;
        (whole && pays).then_some(Self { heads_at_once: 1, ..*self })
    }

    /// Prefetches the first line of each of the next patches, and returns how many there were.
    ///
    /// Every page misses the TLB, and the processor overlaps only page walks that start together.
    #[inline(always)]
    pub fn touch_pages(&mut self) -> usize {
        self.take(PAGES_AT_ONCE).inspect(|patch| prefetch(patch.block as *const u8)).count()
    }

    /// The next patch, which must exist.
    #[inline(always)]
    fn advance(&mut self) -> Patch {
        let Tile { view, heads, tokens, .. } = self.tile;
        let skipped = if self.block == 0 { tokens.start % view.shape[2] } else { 0 };
        let patch = Patch {
            block: view.addr
                + self.blocks[self.block] as usize * view.strides[0]
                + (heads.start + self.head) * view.strides[1],
            skipped,
            heads: self.heads_at_once,
            tokens: (view.shape[2] - skipped).min(tokens.len() - self.token),
            offset: self.offset(),
        };
        self.block += 1;
        self.token += patch.tokens;
        if self.block == self.blocks.len() {
            (self.head, self.block, self.token) = (self.head + self.heads_at_once, 0, 0);
        }
        patch
    }
}

impl Iterator for Walk<'_> {
    type Item = Patch;

    #[inline(always)]
    fn next(&mut self) -> Option<Patch> {
        (self.head < self.tile.heads.len()).then(|| self.advance())
    }
}

/// Some heads of a tile within one block.
pub(super) struct Patch {
    /// The address of the block's first token, in the patch's first head.
    pub block: usize,
    /// The block's tokens before the patch.
    pub skipped: usize,
    pub heads: usize,
    pub tokens: usize,
    /// Where the patch's first head is in the slot.
    pub offset: usize,
}
