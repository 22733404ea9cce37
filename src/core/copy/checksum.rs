//! The two checksums of a slot. Both cover the tiles' bytes and never the padding between them.

use std::mem::MaybeUninit;

use crc_fast::{CrcAlgorithm, Digest};
use serde::{Deserialize, Serialize};

use super::Tile;

/// How a slot's checksum is taken. Both ends of a transfer must use the same one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Algorithm {
    /// CRC-64/NVME of the tiles in order, starting from the seed. For two pools in host memory.
    Crc,
    /// The seed plus one [`term`] for each 16 bytes of the slot. The terms can be added in any
    /// order, so a GPU takes it while it copies. For transfers with a GPU at either end.
    Sum,
}

/// An algorithm, and the seed that ties its result to one slot of one pull.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Checksum {
    pub algorithm: Algorithm,
    pub seed: u64,
}

const UNIT: usize = Tile::ALIGN;

/// What the slot's `index`th unit adds to [`Algorithm::Sum`]. `kernels.cu` has the same function.
///
/// Every factor is odd, so a change within one word always changes the sum. Words are 32 bits wide
/// so that even a change to their top bits reaches 33 bits of it.
#[inline(always)]
fn term(seed: u64, index: u64, unit: [u64; 2]) -> u64 {
    let mut weight = seed.wrapping_add(index.wrapping_mul(0x9E37_79B9_7F4A_7C15));
    weight = (weight ^ (weight >> 32)).wrapping_mul(0xD6E8_FEB8_6659_FD93);
    weight = (weight ^ (weight >> 32)) | 1;
    let [low, high] = unit.map(u64::from_le);
    let value = (low & 0xFFFF_FFFF)
        .wrapping_mul(0xBF58_476D_1CE4_E5B9)
        .wrapping_add((low >> 32).wrapping_mul(0x94D0_49BB_1331_11EB))
        .wrapping_add((high & 0xFFFF_FFFF).wrapping_mul(0xFF51_AFD7_ED55_8CCD))
        .wrapping_add((high >> 32).wrapping_mul(0xC4CE_B9FE_1A85_EC53));
    weight.wrapping_mul(value)
}

/// A checksum under way on the CPU.
#[expect(clippy::large_enum_variant, reason = "there is one at a time, on the stack")]
pub(super) enum Hasher {
    Crc(Digest),
    Sum { seed: u64, total: u64 },
}

impl Hasher {
    pub fn new(Checksum { algorithm, seed }: Checksum) -> Self {
        match algorithm {
            Algorithm::Crc => Self::Crc(Digest::new_with_init_state(CrcAlgorithm::Crc64Nvme, seed)),
            Algorithm::Sum => Self::Sum { seed, total: seed },
        }
    }

    /// Adds the `len` bytes at `offset` in the slot. A piece starts on a multiple of
    /// [`Tile::ALIGN`], and ends on one unless it ends its tile.
    ///
    /// Inlined so that the sum is vectorised with the caller's instruction set.
    ///
    /// # Safety
    /// The piece is readable.
    #[inline(always)]
    pub unsafe fn update(&mut self, slot: usize, offset: usize, len: usize) {
        let piece = (slot + offset) as *const u8;
        match self {
            Self::Crc(digest) => {
                // Another process can change the piece, so no reference is made to it.
                let mut own = [MaybeUninit::<u8>::uninit(); 8 << 10];
                for at in (0..len).step_by(own.len()) {
                    let (to, len) = (own.as_mut_ptr().cast::<u8>(), own.len().min(len - at));
                    // SAFETY: these bytes are within the piece, and fill the start of `own`.
                    digest.update(unsafe {
                        piece.add(at).copy_to_nonoverlapping(to, len);
                        std::slice::from_raw_parts(to, len)
                    });
                }
            }
            Self::Sum { seed, total } => {
                let (seed, first, whole) = (*seed, (offset / UNIT) as u64, len / UNIT);
                let mut sum = *total;
                for i in 0..whole {
                    // SAFETY: unit `i` lies within the piece.
                    let unit = unsafe { piece.cast::<[u64; 2]>().add(i).read_unaligned() };
                    sum = sum.wrapping_add(term(seed, first.wrapping_add(i as u64), unit));
                }
                let mut last = [0u64; 2];
                // SAFETY: these are the piece's last bytes, and fewer than `last` holds.
                unsafe { piece.add(whole * UNIT).copy_to(last.as_mut_ptr().cast(), len % UNIT) };
                *total = sum.wrapping_add(term(seed, first + whole as u64, last));
            }
        }
    }

    pub fn finish(self) -> u64 {
        match self {
            Self::Crc(digest) => digest.finalize(),
            Self::Sum { total, .. } => total,
        }
    }
}
