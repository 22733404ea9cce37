//! The kernels that kvferry ships. Their results are the library's tests to check: these show that
//! the interpreter would notice a missing barrier.

use super::{BASE, Fault, Launch, parse, run_in};

const PTX: &str = include_str!("../../../../../src/core/copy/device/kernels.ptx");

/// More tiles than a thread block fetches at once, each of enough units for several warps.
const TILES: u64 = 20;
const TILE_BYTES: u64 = 2048;
const BYTES: u64 = TILES * TILE_BYTES;

/// Offsets in memory, after the tiles' descriptors. The block table is one entry of 0.
const TABLE: u64 = TILES * 128;
const SUM: u64 = TABLE + 8;
const POOL: u64 = SUM + 8;
const SLOT: u64 = POOL + BYTES;

/// The `Tile` of `kernels.cu`, for one dense row of the pool. Tiles are in reverse order there.
fn descriptor(tile: u64) -> Vec<u64> {
    let (pool, slot) = (POOL + (TILES - 1 - tile) * TILE_BYTES, SLOT + tile * TILE_BYTES);
    let (first_unit, log) = (tile * TILE_BYTES / 16, TILE_BYTES.ilog2().into());
    let (row, one) = ([TILE_BYTES, 1, log], [1, 1, 0]);
    let counts = [&[first_unit, TILE_BYTES, first_unit, 16, 0][..], &row, &row, &one, &one, &[0]];
    let counts = counts.concat();
    let addresses = [BASE + pool, BASE + slot, BASE + TABLE, 0, 0, 0, 0];
    addresses.into_iter().chain(counts.chunks(2).map(|pair| pair[0] | pair[1] << 32)).collect()
}

/// Runs one block of a kernel, and says whether the pool and the slot then agree.
fn copies(ptx: &str, name: &str) -> Result<bool, Fault> {
    let module = parse(ptx).unwrap();
    let kernel = module.kernels.iter().find(|kernel| kernel.name == name).unwrap();
    let descriptors = (0..TILES).flat_map(descriptor);
    let mut memory: Vec<u64> = descriptors.chain([0, 0]).chain(0..2 * BYTES / 8).collect();
    let units = BYTES / 16;
    let words = [BASE, BASE + SUM, 1, units | units << 32, (TILES - 1) << 16];
    let mut parameters = words.map(u64::to_le_bytes).concat();
    parameters.resize(kernel.parameters[0].end, 0);
    run_in(&mut memory, kernel, &Launch { grid: [1; 3], block: [512, 1, 1], parameters })?;

    let (pool, slot) = memory[POOL as usize / 8..].split_at(BYTES as usize / 8);
    let words = TILE_BYTES as usize / 8;
    Ok(pool.chunks(words).rev().eq(slot.chunks(words)))
}

#[test]
fn both_kernels_copy_without_a_race() {
    assert!(copies(PTX, "gather").unwrap());
    assert!(copies(PTX, "scatter").unwrap());
}

#[test]
fn taking_out_any_one_barrier_is_a_fault() {
    let barriers: Vec<_> = PTX.match_indices("bar.sync").map(|(at, _)| at).collect();
    assert_eq!(barriers.len(), 6);
    for at in barriers {
        let broken = format!("{}//{}", &PTX[..at], &PTX[at..]);
        let faults = ["gather", "scatter"].map(|name| copies(&broken, name).is_err());
        let line = PTX[..at].lines().count();
        assert!(faults[0] != faults[1], "without the barrier on line {line}: {faults:?}");
    }
}
