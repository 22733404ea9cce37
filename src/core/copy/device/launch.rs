//! What a kernel is told about a slot. The structs mirror those of `kernels.cu`.

use crate::copy::Tile;
use crate::error::Result;
use crate::error::ensure;

pub(super) const THREADS: u32 = 512;
pub(super) const MAX_BLOCKS: usize = 512;
pub(super) const MAX_TILES: usize = 4096;

/// The kernels count in 31 bits.
const MAX_COUNT: usize = i32::MAX as usize;

/// Division by a constant as a multiplication and a shift (Granlund and Montgomery).
#[repr(C)]
#[derive(Clone, Copy, Debug)]
struct Divisor {
    value: u32,
    magic: u32,
    shift: u32,
}

impl Divisor {
    /// `value` is in `1..=MAX_COUNT`.
    fn new(value: usize) -> Self {
        let (value, shift) = (value as u64, value.next_power_of_two().ilog2());
        let magic = (((1 << shift) - value) << 32) / value + 1;
        Self { value: value as u32, magic: magic as u32, shift }
    }
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub(super) struct Descriptor {
    /// The address of the tile's first head in block 0.
    pool: u64,
    slot: u64,
    /// The address of the first table entry that the tile touches.
    table: u64,
    /// From one block, head, token and run to the next.
    strides: [u64; 4],
    /// The number of the tile's first unit among the launch's, and within the slot.
    first_unit: u32,
    bytes: u32,
    slot_unit: u32,
    /// The widest access to the pool that is always aligned.
    width: u32,
    /// Tokens of the first block that precede the tile.
    skipped: u32,
    /// A run is a row if rows are dense, and otherwise an element.
    run_bytes: Divisor,
    row_bytes: Divisor,
    tokens: Divisor,
    block_tokens: Divisor,
    padding: u32,
}

const _: () = assert!(size_of::<Descriptor>() == 128);

impl Descriptor {
    fn new(tile: &Tile, table: usize, slot: usize, first_unit: usize) -> Self {
        let Tile { view, heads, tokens, offset, .. } = tile;
        let row = view.shape[3] * view.element;
        let [block, head, token, dim] = view.strides;
        let pool = view.addr + heads.start * head;
        // An axis with one index has any stride, which must not narrow the accesses.
        let head = if heads.len() == 1 { 0 } else { head };
        let token = if view.shape[2] == 1 { 0 } else { token };
        // The kernels' 16-byte loop is for dense rows only.
        let (run, run_stride, widest) =
            if view.rows_are_dense() { (row, 0, Tile::ALIGN) } else { (view.element, dim, 8) };
        let width = 1 << (pool | block | head | token | run | run_stride | widest).trailing_zeros();
        Self {
            pool: pool as u64,
            slot: (slot + offset) as u64,
            table: table as u64,
            strides: [block, head, token, run_stride].map(|stride| stride as u64),
            first_unit: first_unit as u32,
            bytes: tile.bytes() as u32,
            slot_unit: (offset / Tile::ALIGN) as u32,
            width,
            skipped: (tokens.start % view.shape[2]) as u32,
            run_bytes: Divisor::new(run),
            row_bytes: Divisor::new(row),
            tokens: Divisor::new(tokens.len()),
            block_tokens: Divisor::new(view.shape[2]),
            padding: 0,
        }
    }
}

/// Replaces `descriptors` with those of the tiles that are not empty. `table` gives the device
/// address of a tile's first table entry.
pub(super) fn describe(
    descriptors: &mut Vec<Descriptor>,
    tiles: &[Tile],
    table: impl Fn(&Tile) -> usize,
    slot: usize,
) -> Result<()> {
    let count = tiles.len();
    ensure!(count <= MAX_TILES, Limit, "a slot has {count} tiles, and a GPU takes {MAX_TILES}");
    descriptors.clear();
    let mut units = 0;
    for tile in tiles.iter().filter(|tile| tile.bytes() > 0) {
        let end = tile.offset.max(units * Tile::ALIGN) + tile.bytes();
        let span = tile.view.shape[2] + tile.tokens.len();
        ensure!(end <= MAX_COUNT, Limit, "a slot has {end} bytes, and a GPU takes {MAX_COUNT}");
        ensure!(
            span <= MAX_COUNT,
            Limit,
            "a tile spans {span} tokens, and a GPU takes {MAX_COUNT}"
        );
        ensure!(
            (slot | tile.offset).is_multiple_of(Tile::ALIGN),
            InvalidArgument,
            "the slot at {slot:#x} or its tile at offset {} is not aligned to {} bytes",
            tile.offset,
            Tile::ALIGN
        );
        descriptors.push(Descriptor::new(tile, table(tile), slot, units));
        units += tile.bytes().div_ceil(Tile::ALIGN);
    }
    Ok(())
}

/// A kernel's one parameter.
#[repr(C)]
pub(super) struct Launch {
    /// The device addresses of the descriptors, and of one sum for each thread block.
    tiles: u64,
    sums: u64,
    seed: u64,
    units: u32,
    /// Units for each thread block.
    share: u32,
    first_tile: [u16; MAX_BLOCKS + 4],
}

impl Launch {
    /// Shares the work equally among at most `max_blocks` thread blocks. `None` if there is none.
    pub fn new(
        descriptors: &[Descriptor],
        max_blocks: usize,
        tiles: u64,
        sums: u64,
        seed: u64,
    ) -> Option<Self> {
        let last = descriptors.last()?;
        let units = last.first_unit + last.bytes.div_ceil(Tile::ALIGN as u32);
        let share = units.div_ceil(max_blocks.min(MAX_BLOCKS) as u32).next_multiple_of(THREADS);
        let mut launch = Self { tiles, sums, seed, units, share, first_tile: [0; _] };
        let mut tile = 0;
        for block in 0..=launch.blocks() {
            while descriptors.get(tile + 1).is_some_and(|next| next.first_unit <= block * share) {
                tile += 1;
            }
            launch.first_tile[block as usize] = tile as u16;
        }
        Some(launch)
    }

    pub fn blocks(&self) -> u32 {
        self.units.div_ceil(self.share)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_divisor_divides_exactly_below_the_limit() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..100_000 {
            let value = (rng.usize(..=MAX_COUNT) >> rng.u32(..31)).max(1);
            let Divisor { magic, shift, .. } = Divisor::new(value);
            let multiple = MAX_COUNT / value * value;
            for n in [0, value - 1, value, multiple - 1, MAX_COUNT, rng.usize(..MAX_COUNT)] {
                let high = ((n as u64 * u64::from(magic)) >> 32) as u32;
                assert_eq!((high + n as u32) >> shift, (n / value) as u32, "{n} / {value}");
            }
        }
    }
}
