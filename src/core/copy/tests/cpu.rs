use std::collections::HashSet;

use crc_fast::{CrcAlgorithm, Digest};

use super::case::Case;
use crate::copy::Direction::{Gather, Scatter};
use crate::copy::{Algorithm, Checksum};

const ALGORITHMS: [Algorithm; 2] = [Algorithm::Crc, Algorithm::Sum];

fn received(case: &Case, algorithm: Algorithm, seed: u64) -> u64 {
    case.on_cpu(Scatter, Checksum { algorithm, seed }).1
}

#[test]
fn any_layout_is_copied_like_the_reference_with_the_crc_of_its_tiles() {
    for seed in 0..1500 {
        let case = Case::random(seed);
        for direction in [Gather, Scatter] {
            let (memory, crc) =
                case.on_cpu(direction, Checksum { algorithm: Algorithm::Crc, seed });
            assert!(memory == case.reference(direction), "seed {seed}, {direction:?}");
            let mut expected = Digest::new_with_init_state(CrcAlgorithm::Crc64Nvme, seed);
            for tile in &case.tiles {
                expected.update(&memory[case.slot + tile.offset..][..tile.bytes()]);
            }
            assert_eq!(crc, expected.finalize(), "seed {seed}, {direction:?}");
        }
    }
}

#[test]
fn a_receiver_with_another_layout_gets_the_senders_checksum() {
    for seed in 0..200 {
        for algorithm in ALGORITHMS {
            let mut case = Case::random(seed);
            let sent;
            (case.memory, sent) = case.on_cpu(Gather, Checksum { algorithm, seed });
            // Each tile becomes one long row, which is checksummed in one piece.
            let pool = case.memory.len();
            case.memory.resize(2 * pool, 0);
            case.tables = vec![vec![0]];
            for tile in &mut case.tiles {
                tile.view.shape = [1, 1, 1, tile.bytes()];
                (tile.view.addr, tile.view.element, tile.view.strides) =
                    (pool + tile.offset, 1, [1; 4]);
                (tile.table, tile.heads, tile.tokens) = (0, 0..1, 0..1);
            }
            assert_eq!(received(&case, algorithm, seed), sent, "seed {seed}, {algorithm:?}");
        }
    }
}

/// Two tiles of 42 bytes, so that each is followed by padding.
fn ragged() -> Case {
    let mut case = Case::paged(2, 3);
    for tile in &mut case.tiles {
        tile.view.shape[3] = 7;
        tile.heads = 0..1;
    }
    case.tiles[1].offset = case.tiles[0].offset + 64;
    case
}

#[test]
fn every_bit_of_a_tile_counts_and_no_bit_of_the_padding() {
    for algorithm in ALGORITHMS {
        let mut case = ragged();
        let clean = received(&case, algorithm, 1);
        let mut seen = HashSet::from([clean]);
        for at in 0..160 {
            let in_tile = case.tiles.iter().any(|t| (t.offset..t.offset + t.bytes()).contains(&at));
            for bit in 0..8 {
                case.memory[case.slot + at] ^= 1 << bit;
                let flipped = received(&case, algorithm, 1);
                assert!(if in_tile { seen.insert(flipped) } else { flipped == clean }, "byte {at}");
                case.memory[case.slot + at] ^= 1 << bit;
            }
        }
    }
}

#[test]
fn swapped_bytes_words_units_and_rows_change_the_checksum() {
    for algorithm in ALGORITHMS {
        for width in [1, 4, 8, 16, 256, 4096] {
            let mut case = Case::paged(1, 16);
            let clean = received(&case, algorithm, 1);
            case.memory[case.slot + case.tiles[0].offset..][..2 * width].rotate_left(width);
            assert_ne!(received(&case, algorithm, 1), clean, "{algorithm:?}, {width} bytes");
        }
    }
}

#[test]
fn the_seed_changes_the_checksum_even_of_zeros() {
    let mut zeros = ragged();
    zeros.memory.fill(0);
    for case in [ragged(), zeros] {
        for algorithm in ALGORITHMS {
            let seeds = (0..64).map(|bit| 1 << bit).chain([0]);
            let sums: HashSet<_> = seeds.map(|seed| received(&case, algorithm, seed)).collect();
            assert_eq!(sums.len(), 65, "{algorithm:?}");
        }
    }
}
